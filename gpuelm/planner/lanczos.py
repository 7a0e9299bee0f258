"""The Lanczos solver's recurrences and steps, and how they share memory with the matrix."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

import numpy as np

from gpuelm.planner.blocks import Kept, keep
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import FLOAT64
from gpuelm.planner.rows import SAMPLE_ROWS
from gpuelm.planner.shape import Options, Shape

FOLDS = 5
#: The host looks at the scalars once in this many steps.
STEPS_BETWEEN_LOOKS = 8
# With more rows than this, one fold is enough to judge by.
_FEW_ROWS = 2500
_USUAL_STEPS = 256
_FEWEST_VALIDATED = 50


def n_folds(n_rows: int) -> int:
    return 0 if n_rows < 2 else 1 if n_rows > _FEW_ROWS else min(FOLDS, n_rows)


def n_recurrences(shape: Shape, options: Options) -> int:
    return shape.n_targets * (1 + n_folds(shape.n_rows) + (options.rank == "gcv"))


def max_steps(shape: Shape, options: Options) -> int:
    limits = [shape.n_rows - shape.intercept, shape.n_columns, options.max_iter, options.rank]
    return min(limit for limit in limits if isinstance(limit, int))


def _least_steps(shape: Shape, options: Options) -> int:
    steps = max_steps(shape, options)
    return min(steps, _USUAL_STEPS) if isinstance(options.rank, str) else steps


def lanczos_bytes(shape: Shape, options: Options, steps: int = 0, n_validated: int = 0) -> int:
    """The working memory besides the matrix and its blocks: by default, the least."""
    count, steps = n_recurrences(shape, options), steps or _least_steps(shape, options)
    vectors = 3 * count * shape.n_rows * shape.itemsize  # each recurrence's u, mask and start
    basis = FLOAT64 * count * shape.n_columns * (steps + 1)
    old_basis, projected_svd = basis // 2, 10 * FLOAT64 * steps**2
    outputs = 6 * FLOAT64 * (STEPS_BETWEEN_LOOKS + 1) * count * n_validated  # with their copies
    return vectors + basis + max(old_basis, projected_svd) + outputs


def validated_rows(shape: Shape, options: Options, budget: Budget) -> int:
    """Beyond the least memory, validation takes up to two thirds."""
    least = lanczos_bytes(shape, options)
    affordable = (budget.limit - least) / 1.5 // (lanczos_bytes(shape, options, 0, 1) - least)
    return int(np.clip(affordable, _FEWEST_VALIDATED, SAMPLE_ROWS))


def share_memory(
    shape: Shape, options: Options, budget: Budget, n_validated: int
) -> tuple[int, Kept, Kept]:
    """Return the most steps, and what to keep of the validation rows and of all rows.

    More steps take up to half of what is left beside the whole matrix, and kept rows the rest.
    """
    least = _least_steps(shape, options)
    needed = partial(lanczos_bytes, shape, options, n_validated=n_validated)
    sampled = keep(replace(shape, n_rows=n_validated), budget.less(needed(least)).share(0.2))
    left = budget.less(needed(least) + sampled.size)
    if (whole := keep(shape, left)).n_rows == shape.n_rows:
        left = whole.spare
    more = range(least + 1, max_steps(shape, options) + 1)
    steps = least + bisect_right(more, needed(least) + left.limit // 2, key=needed)
    kept = keep(shape, budget.less(needed(steps) + sampled.size))
    spare = Budget(min(sampled.spare.limit, kept.spare.limit))  # their blocks take turns in it
    return steps, sampled._replace(spare=spare), kept
