"""The memory of a growing fit: the refusal of what cannot fit, and the use of what is left."""

from bisect import bisect_right
from dataclasses import dataclass

from gpuelm.backend.memory import Budget
from gpuelm.data.source import Source
from gpuelm.linalg.greville.fit import fit_bytes
from gpuelm.training.growth.settings import GrowthSettings
from gpuelm.training.sizing import layer_bytes

#: The most columns that are scored at once, unless one place has more candidates.
POOL = 256


@dataclass(frozen=True)
class Footprint:
    source: Source
    settings: GrowthSettings
    limit: int
    direct_links: bool
    ridge: bool

    @property
    def scratch(self) -> Budget:
        """For making blocks of rows. As much again holds the sample of rows."""
        return Budget(self.limit // 16, 0)

    def needed(self, n_hidden: int, pool: int) -> int:
        """The bytes to grow `n_hidden` nodes, `pool` columns at a time."""
        source, settings = self.source, self.settings
        itemsize = 4 if settings.dtype == "float32" else 8
        n_columns = n_hidden + settings.intercept + self.direct_links * source.n_features
        length = source.n_rows + self.ridge * n_columns
        rank = min(n_columns, length)
        return (
            fit_bytes(source.n_rows, source.coding.n_outputs, n_columns, self.ridge, itemsize)
            + 24 * pool * (length + rank + pool)
            + 32 * settings.prune * rank**2
            + layer_bytes(source.n_features, n_hidden + pool)
            + 2 * self.scratch.limit
        )

    def fits(self, n_hidden: int) -> bool:
        return self.needed(n_hidden, self.settings.n_candidates or 1) <= self.limit

    def pool(self) -> int:
        """How many columns to handle at once. Raises if not even one place's candidates fit."""
        most, least = self.settings.max_hidden, self.settings.n_candidates or 1
        if (size := self.needed(most, least)) > self.limit:
            fits = bisect_right(range(1, most), self.limit, key=lambda n: self.needed(n, least))
            Budget(self.limit, 0).require(
                size,
                f"Growing to max_hidden={most:,} nodes on {self.source.n_rows:,} rows",
                f"The largest that fits is max_hidden={fits}. Use that"
                if fits
                else "No size fits. Use fewer rows or candidates, or ELMRegressor or ELMClassifier",
            )
        pool = POOL
        while pool > least and self.needed(most, pool) > self.limit:
            pool //= 2
        return max(pool, least)
