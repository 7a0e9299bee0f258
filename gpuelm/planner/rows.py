"""How many of the data's rows to read, upload, sample, validate on and buffer."""

import math

import numpy as np

from gpuelm.backend import CPU, Backend
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import FLOAT64, square_bytes
from gpuelm.planner.shape import Shape

READ_BYTES = 1 << 23
#: The most rows in a sample. All of them choose a ridge or a rank by their leave-one-out error.
SAMPLE_ROWS = 5000
PILOT_NODES, PILOT_TARGETS = 256, 12
_ERRORS_PER_TARGET = 300
#: The search needs this many rows.
FEWEST_EXAMPLES = 20
_FEWEST_SAMPLED, _FEWEST_VALIDATED, _MOST_EXAMPLES, _MOST_EXAMPLE_ENTRIES = 200, 50, 3000, 4_000_000
# For each validation row, a solver keeps five numbers for each of up to 200 ridges or ranks, and
# calibration six for each output and piece of its map.
_NUMBERS_PER_ROW, _NUMBERS_PER_OUTPUT = 1000, 50
_HOST_SURVEY_BYTES, _HOST_PREDICTION_BYTES = 1 << 20, 1 << 22  # what stays in cache
_FEWEST_LEVELS, _MOST_LEVELS = 32, 1024
_FOLD_SQUARES, _MOST_ROW_SPACE = 6, 3000
_MOST_BUFFERED_ROWS, _MOST_BUFFERED_BYTES = 50_000, 10**8


def read_bytes(memory_limit: int | None) -> int:
    """The bytes to read from disk at a time. Each worker holds a few such pieces."""
    if memory_limit is None:
        return READ_BYTES
    return min(READ_BYTES, memory_limit // (16 * CPU.workers()))


def survey_rows(home: Backend, row_bytes: int, most_read: int) -> int:
    """Rows to take statistics of at a time."""
    size = min(most_read, _HOST_SURVEY_BYTES) if home is CPU else home.block_bytes // 4
    return max(16, size // (row_bytes + 4 * FLOAT64))


def scalar_rows(home: Backend, most_read: int, y_shape: tuple[int, ...]) -> int:
    """Rows at a time for a pass over targets and weights alone, with seven temporaries."""
    size = most_read if home is CPU else home.block_bytes
    return max(1, size // (8 * FLOAT64 * max(1, sum(y_shape))))


def prediction_rows(backend: Backend, row_bytes: int, workers: int, limit: int | None) -> int:
    """Rows to map at a time. A worker holds up to four batches: two read, one made, one sent."""
    size = _HOST_PREDICTION_BYTES if backend is CPU else backend.block_bytes
    size = max(1024, size // row_bytes)
    return size if limit is None else max(1, min(size, limit // (4 * workers * row_bytes)))


def is_worth_uploading(size: int, spare: Budget) -> bool:
    """Whether rows of `size` bytes leave at least as much again to make blocks in."""
    return spare.holds(2 * size)


def sample_rows(row_bytes: int, budget: Budget, *, lasting: bool = False) -> int:
    """A sample takes a sixteenth of the budget, and one that a stream keeps at most 62 MB."""
    limit = min(budget.limit, 10**9) if lasting else budget.limit
    return int(np.clip(limit // (16 * row_bytes), _FEWEST_SAMPLED, SAMPLE_ROWS))


def most_levels(n_sampled: int, budget: Budget) -> int:
    """Inputs for all categories together, with which the coded sample takes an eighth."""
    return int(np.clip(budget.limit // (8 * FLOAT64 * n_sampled), _FEWEST_LEVELS, _MOST_LEVELS))


def calibration_rows(n_rows: int) -> int:
    """Rows to find out-of-sample outputs for where nothing is chosen: few beside all the rows."""
    return int(np.clip(n_rows // 16, 1000, 2000))


def gradient_rows(n_inputs: int, n_nodes: int, budget: Budget) -> int:
    """Rows to measure importances on. Each holds sixteen copies of its inputs, and four of H."""
    fitting = budget.limit // (FLOAT64 * (16 * n_inputs + 4 * n_nodes))
    return max(4, min(fitting, int(np.clip(100_000 // n_inputs, 32, 256))))


def validation_rows(n_outputs: int, budget: Budget) -> int:
    row = FLOAT64 * (_NUMBERS_PER_ROW + _NUMBERS_PER_OUTPUT * n_outputs)
    return max(_FEWEST_VALIDATED, budget.limit // row)


def pilot_size(n_features: int, n_outputs: int, budget: Budget) -> tuple[int, int]:
    """The search's rows and nodes. Its pilots hold eight copies of each row of inputs, targets and
    node outputs, and twenty of each node while they draw. Each further target has its errors at
    every ridge."""
    errors = _ERRORS_PER_TARGET * (min(n_outputs, PILOT_TARGETS) - 1)
    fitting = budget.limit // (FLOAT64 * (8 * (n_features + n_outputs + PILOT_NODES) + errors))
    liked = min(_MOST_EXAMPLES, max(_FEWEST_SAMPLED, _MOST_EXAMPLE_ENTRIES // n_features))
    n_nodes = int(np.clip(budget.limit // (20 * FLOAT64 * n_features), 4, PILOT_NODES))
    return max(FEWEST_EXAMPLES // 2, min(liked, fitting)), n_nodes


def buffered_rows(row_bytes: int, memory_limit: int | None) -> int:
    """The most rows that a stream holds back: an eighth of the limit."""
    room = _MOST_BUFFERED_BYTES if memory_limit is None else memory_limit // 8
    return min(_MOST_BUFFERED_ROWS, min(room, _MOST_BUFFERED_BYTES) // row_bytes)


def twin_rows(n_hidden: int, chooses: bool) -> int:
    """Rows to search for twins. Those that more rows would show are too sparse to be learnt by
    heart, or unless the fit `chooses` by its errors, to matter."""
    return max(1000, n_hidden * (5 if chooses else 1))


def fold_rows(shape: Shape, n_sampled: int, budget: Budget) -> tuple[int, bool]:
    """Rows to cross-validate on, and whether in the problem's columns, or else as many as rows.

    It holds the rows three times, two Gram matrices and a decomposition.
    """
    most = min(n_sampled, validation_rows(shape.n_targets, budget))
    spare = budget.less(_FOLD_SQUARES * square_bytes(shape))
    size = min(most, spare.limit // (3 * FLOAT64 * shape.width))
    if size >= shape.width:
        return size, True
    by_squares = math.isqrt(budget.limit // (2 * FLOAT64 * (_FOLD_SQUARES + 3)))
    size = min(most, _MOST_ROW_SPACE, by_squares, budget.limit // (2 * FLOAT64 * shape.width))
    return max(min(n_sampled, _FEWEST_VALIDATED), size), False


def fold_workers(shape: Shape, cores: int, budget: Budget) -> int:
    """Folds of these rows to decompose at once, in half of the memory that the rows leave."""
    spare = budget.less(3 * FLOAT64 * shape.n_rows * shape.width).share(1 / 2)
    return max(1, min(cores, spare.limit // (_FOLD_SQUARES * square_bytes(shape))))
