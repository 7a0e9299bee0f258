"""How many of the data's rows to read, upload, sample, validate on and buffer."""

import math

import numpy as np

from gpuelm.backend import CPU, Backend
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import FLOAT64, square_bytes
from gpuelm.planner.shape import Shape

READ_BYTES = 1 << 23
#: The most rows in a sample. Their leave-one-out error chooses the ridge or the rank.
SAMPLE_ROWS = 5000
#: The size of a pilot, a small model that the hyperparameter search fits.
PILOT_NODES, PILOT_TARGETS = 256, 12
#: The search needs this many rows.
FEWEST_EXAMPLES = 20
#: The most indicators, or other inputs that are mostly zero, that enter a dense Gram matrix.
MOST_LEVELS = 1024
_MIN_SAMPLE_ROWS, MIN_VALIDATION_ROWS = 200, 50
# The n×n matrices of a fold: two Gram matrices, and four for an eigendecomposition.
_FOLD_SQUARES = 6


def read_bytes(memory_limit: int | None) -> int:
    """The bytes to read from disk at a time. Each worker holds a few such pieces."""
    if memory_limit is None:
        return READ_BYTES
    return min(READ_BYTES, memory_limit // (16 * CPU.workers()))


def survey_rows(home: Backend, row_bytes: int, most_read: int) -> int:
    """Rows per batch for column statistics. On the host, a batch should stay in cache."""
    size = min(most_read, 1 << 20) if home is CPU else home.block_bytes // 4
    return max(16, size // (row_bytes + 4 * FLOAT64))


def scalar_rows(home: Backend, most_read: int, y_shape: tuple[int, ...]) -> int:
    """Rows at a time for a pass over targets and weights alone, with seven temporaries."""
    size = most_read if home is CPU else home.block_bytes
    return max(1, size // (8 * FLOAT64 * max(1, sum(y_shape))))


def prediction_rows(backend: Backend, row_bytes: int, workers: int, limit: int | None) -> int:
    """Rows per batch. A worker holds up to four batches: two read, one computed, one sent."""
    size = 1 << 22 if backend is CPU else backend.block_bytes  # on the host, what stays in cache
    size = max(1024, size // row_bytes)
    return size if limit is None else max(1, min(size, limit // (4 * workers * row_bytes)))


def is_worth_uploading(size: int, spare: Budget) -> bool:
    """Whether rows of `size` bytes leave as much memory again for computing blocks."""
    return spare.holds(2 * size)


def sample_rows(row_bytes: int, budget: Budget, *, lasting: bool = False) -> int:
    """A sample takes 1/16 of the budget, and at most 62 MB if a stream keeps it (`lasting`)."""
    limit = min(budget.limit, 10**9) if lasting else budget.limit
    return int(np.clip(limit // (16 * row_bytes), _MIN_SAMPLE_ROWS, SAMPLE_ROWS))


def most_levels(n_sampled: int, budget: Budget) -> int:
    """The most one-hot columns in all, so that the encoded sample takes 1/8 of the budget."""
    return int(np.clip(budget.limit // (8 * FLOAT64 * n_sampled), 32, MOST_LEVELS))


def calibration_rows(n_rows: int) -> int:
    """Rows to compute leave-one-out outputs for, if these only calibrate and tune nothing."""
    return int(np.clip(n_rows // 16, 1000, 2000))


def gradient_rows(n_inputs: int, n_nodes: int, budget: Budget) -> int:
    """Rows to measure importances on. Each holds sixteen copies of its inputs, and four of H."""
    fitting = budget.limit // (FLOAT64 * (16 * n_inputs + 4 * n_nodes))
    return max(4, min(fitting, int(np.clip(100_000 // n_inputs, 32, 256))))


def posterior_rows(size: int, n_nodes: int, budget: Budget) -> int:
    """At most `size` rows to estimate leverages from. Each is held twice, beside five squares."""
    return max(4, min(size, budget.limit // (2 * FLOAT64 * (2 * n_nodes + 5 * size))))


def validation_rows(n_outputs: int, budget: Budget) -> int:
    """Per row, a solver keeps five numbers for each of up to 200 ridges or ranks, and calibration
    six for each output and piece of its map."""
    row = FLOAT64 * (5 * 200 + 50 * n_outputs)
    return max(MIN_VALIDATION_ROWS, budget.limit // row)


def pilot_size(n_features: int, n_outputs: int, budget: Budget) -> tuple[int, int]:
    """A pilot's rows and nodes. The search holds eight copies of each row's inputs, targets and
    node outputs, and twenty copies of each node while it draws them."""
    errors = 300 * (min(n_outputs, PILOT_TARGETS) - 1)  # per row: further targets, at every ridge
    fitting = budget.limit // (FLOAT64 * (8 * (n_features + n_outputs + PILOT_NODES) + errors))
    preferred = int(np.clip(4_000_000 // n_features, _MIN_SAMPLE_ROWS, 3000))
    n_nodes = int(np.clip(budget.limit // (20 * FLOAT64 * n_features), 4, PILOT_NODES))
    return max(FEWEST_EXAMPLES // 2, min(preferred, fitting)), n_nodes


def sampled_series(size: int, n_rows: int, row_bytes: int, budget: Budget) -> int:
    """At most `size` series, each of which is padded to the longest and held eight times."""
    least = min(n_rows, FEWEST_EXAMPLES)
    purpose = f"Padding {least} series to the length of the longest"
    budget.require(8 * least * row_bytes, purpose, "Cut the longest into pieces")
    return min(size, max(least, budget.limit // (16 * row_bytes)))


def series_rows(width: int, n_nodes: int, budget: Budget) -> int:
    """Series to scale convolutional nodes on. Each is held twelve times, and its nodes once."""
    return int(np.clip(budget.limit // (4 * FLOAT64 * (12 * width + n_nodes)), 2, 160))


def line_rows(width: int, budget: Budget) -> int:
    """Rows to fit a linear model to a model's outputs on. Each is held eight times."""
    return int(
        np.clip(budget.limit // (8 * FLOAT64 * (width + PILOT_NODES)), MIN_VALIDATION_ROWS, 1000)
    )


def buffered_rows(row_bytes: int, memory_limit: int | None) -> int:
    """The most rows that a stream buffers, in 100 MB and an eighth of the limit."""
    room = 10**8 if memory_limit is None else min(10**8, memory_limit // 8)
    return min(50_000, room // row_bytes)


def residual_rows(n_categories: int, n_links: int, n_outputs: int, budget: Budget) -> int:
    """Rows to fit the levels' effects on, in half of the budget. Each is held up to four times."""
    row = FLOAT64 * (2 * n_categories + n_links // 2 + 3 * n_outputs + 1)
    return max(_MIN_SAMPLE_ROWS, min(budget.limit // 2, 2 * 10**9) // (4 * row))


def level_rows(row_bytes: int, memory_limit: int | None) -> int:
    """The most rows that a stream keeps for its levels, in 100 MB and a sixteenth of the limit."""
    room = 10**8 if memory_limit is None else min(10**8, memory_limit // 16)
    return int(np.clip(room // row_bytes, 1, 500_000))


def twin_rows(n_hidden: int, chooses: bool) -> int:
    """Rows to search for near-duplicates. Rarer ones cannot be memorised. They matter most if
    the fit `chooses` its ridge or rank by validation error, which they bias."""
    return max(1000, n_hidden * (5 if chooses else 1))


def fold_rows(shape: Shape, n_sampled: int, budget: Budget) -> tuple[int, bool]:
    """Rows to cross-validate on, each held three times, and whether to use the primal form."""
    most = min(n_sampled, validation_rows(shape.n_targets, budget))
    spare = budget.less(_FOLD_SQUARES * square_bytes(shape))
    size = min(most, spare.limit // (3 * FLOAT64 * shape.width))
    if size >= shape.width:
        return size, True
    by_squares = math.isqrt(budget.limit // (2 * FLOAT64 * (_FOLD_SQUARES + 3)))
    size = min(most, 3000, by_squares, budget.limit // (2 * FLOAT64 * shape.width))
    return max(min(n_sampled, MIN_VALIDATION_ROWS), size), False


def fold_workers(shape: Shape, cores: int, budget: Budget) -> int:
    """How many folds to decompose at once, in half of the memory that the rows leave."""
    spare = budget.less(3 * FLOAT64 * shape.n_rows * shape.width).share(1 / 2)
    return max(1, min(cores, spare.limit // (_FOLD_SQUARES * square_bytes(shape))))
