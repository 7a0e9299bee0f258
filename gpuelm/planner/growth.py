"""The memory of a growing fit: the refusal of what cannot fit, and the use of what is left."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import FLOAT64, layer_bytes
from gpuelm.planner.shape import Shape

# The most columns that are scored at once, unless one place has more candidates.
_POOL = 256
# An automatic number of candidates is halved while a place takes more operations than this. A
# node's output takes as long as the second number of them.
_FLOPS_PER_PLACE, _NODE_FLOPS = 2e8, 400


@dataclass(frozen=True)
class Footprint:
    """`shape` is the problem with no nodes. A place has at least `n_candidates`."""

    shape: Shape
    n_features: int
    max_hidden: int
    n_candidates: int
    ridge: bool
    prune: bool
    budget: Budget

    @property
    def scratch(self) -> Budget:
        """For making blocks of rows. As much again holds the sample of rows."""
        return Budget(self.budget.limit // 16)

    def needed(self, n_hidden: int, pool: int) -> int:
        """The bytes to grow `n_hidden` nodes, `pool` columns at a time."""
        shape, n_columns = self.shape, n_hidden + self.shape.n_unknowns
        length = shape.n_rows + self.ridge * n_columns
        rank = min(n_columns, length + 1)
        basis = shape.itemsize * rank * length
        residuals = 5 * FLOAT64 * (shape.n_targets + 2) * length  # with targets and temporaries
        triangles = FLOAT64 * rank**2 * (2 + 4 * self.prune)
        candidates = 3 * FLOAT64 * pool * (length + rank + pool)
        nodes = layer_bytes(self.n_features, n_hidden + pool)
        return basis + residuals + triangles + candidates + nodes + 2 * self.scratch.limit

    def fits(self) -> bool:
        return self.budget.holds(self.needed(self.max_hidden, self.n_candidates))

    def pool(self) -> int:
        """How many columns to handle at once. Raises if not even one place's candidates fit."""
        most, least, limit = self.max_hidden, self.n_candidates, self.budget.limit
        if not self.fits():
            fits = bisect_right(range(1, most), limit, key=lambda n: self.needed(n, least))
            self.budget.require(
                self.needed(most, least),
                f"Growing to max_hidden={most:,} nodes on {self.shape.n_rows:,} rows",
                f"The largest that fits is max_hidden={fits}. Use that"
                if fits
                else "No size fits. Use fewer rows or candidates, or ELMRegressor or ELMClassifier",
            )
        pool = _POOL
        while pool > least and self.needed(most, pool) > limit:
            pool //= 2
        return max(pool, least)


def affordable_candidates(most: int, n_rows: int, rank: int, n_features: int) -> int:
    while most > 1 and most * n_rows * (4 * rank + 2 * n_features + _NODE_FLOPS) > _FLOPS_PER_PLACE:
        most //= 2
    return most


def affordable_width(budget: Budget) -> int:
    """Columns to choose a ridge on. That takes five squares, in a quarter of the budget."""
    return math.isqrt(budget.limit // (4 * 5 * FLOAT64))
