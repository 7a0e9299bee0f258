"""Which sampled rows to leave out together: the user's groups, or twins found by their content.

A row's twin stays in when the row is left out, so leave-one-out rewards learning both by heart.
Twins are copies, rows much closer to each other than to the rest, or close rows with the very same
target. But where new rows will repeat old inputs too, as in a replicated design, learning them by
heart is right, and they are no twins.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import logit

from gpuelm.backend import CPU, Array, Backend, move
from gpuelm.data import Sample
from gpuelm.hidden.mapping import bring
from gpuelm.hidden.scaling import Scaler

# Twins matter once at most this share of the rows is distinct.
_MOST_DISTINCT = 0.85
# Distances are tried in these steps. Twins lie within one at which the number of distinct rows has
# levelled off: over the next step its log odds fall by less than `_LEVEL`. Even on a line,
# independent rows lose three times that.
_STEP, _N_STEPS, _LEVEL = 1.3, 40, 0.08
_PROBES, _CONFIRMING_PROBES, _MOST_NEIGHBOURS = 96, 1024, 256
# Up to these numbers of distinct rows are a design: in any case, if their targets agree, and if
# their inputs are discrete or clustered.
_ANY_DESIGN, _NOISE_FREE_DESIGN, _DISCRETE_DESIGN = 9, 32, 64
# Distances are found for so few rows at a time that they stay in cache.
_ROWS_AT_A_TIME, _MOST_WORKERS = 64, 8
# Sparse rows of up to this many inputs overlap so often that their dense product is faster.
_NARROW = 64


@dataclass(frozen=True, eq=False)
class Groups:
    """Each sampled row's group, on the host. If `are_given`, all rows have such a number."""

    numbers: np.ndarray
    are_given: bool

    @property
    def count(self) -> int:
        return _count(self.numbers)


class _Rows:
    """Scaled rows, dense on a backend or sparse on the host, and the distances between them."""

    def __init__(self, sample: Sample, scaler: Scaler, backend: Backend) -> None:
        self.backend, self.count, xp = backend, sample.n_rows, backend.xp
        X, self._y = bring(sample.X, sample.home, backend), None
        if sample.coding.kind == "regression":
            self._y = xp.reshape(move(sample.y, sample.home, backend), (self.count, -1))[:, 0]
        if scipy.sparse.issparse(X) and X.shape[1] <= _NARROW:
            X = backend.upload(X.toarray())
        if scipy.sparse.issparse(X):  # the centre changes no distance
            self.Z = scipy.sparse.csr_array(X / scaler.scale)
            self._squares = backend.upload((self.Z**2).sum(axis=1))
        else:
            Z = scaler.to(backend).apply(backend.cast(X, "float64"), xp)
            self.Z = xp.clip(Z, -1e15, 1e15)
            self._squares = xp.vecdot(self.Z, self.Z)

    def distances(self, start: int, stop: int) -> Array:
        """The squared distances from some rows to all, with 0 for what rounding cannot tell."""
        rows = slice(start, min(stop, self.count))
        squares = self.Z[rows, :] @ self.Z.T
        squares = self.backend.upload(squares.toarray()) if hasattr(squares, "nnz") else squares
        squares *= -2
        squares += self._squares
        squares += self._squares[rows, None] * (1 - 1e-12) - 1e-20
        return self.backend.xp.maximum(squares, 0.0)

    def radii(self, n_probes: int) -> list[float]:
        """The squared distances within which twins may lie, judged by the first rows.

        Infinity says that neighbours have the very same target, far more often than others do.
        """
        backend, xp = self.backend, self.backend.xp
        n_neighbours = min(max(4, self.count // 12), _MOST_NEIGHBOURS, self.count)
        distances = backend.cast(self.distances(0, n_probes), "float32")
        nearest = xp.sort(distances, axis=1, stable=False)[:, :n_neighbours]
        agreeing = backend.zeros((2,))
        if self._y is not None:
            agrees = self._y[: nearest.shape[0], None] == self._y
            counts = (
                xp.count_nonzero(pairs)
                for pairs in (agrees & (distances <= nearest[:, 1:2]), agrees)
            )
            agreeing = backend.cast(xp.stack([*counts]), "float64") / nearest.shape[0] - 1
        steps = backend.upload(np.r_[0, _STEP ** np.arange(-2.0 * _N_STEPS, 1, 2)], "float32")
        radii = steps * xp.sort(nearest[:, -1])[nearest.shape[0] // 2]
        within = xp.sum(backend.cast(nearest <= radii[:, None, None], "float32"), axis=2)
        distinct = xp.mean(1 / xp.maximum(within, 1.0), axis=1)
        radii, distinct, (neighbours, others) = backend.fetch(radii, distinct, agreeing)
        odds = logit(np.minimum(distinct, 1 - 1e-9))
        is_level = (odds[:-1] - odds[1:] < _LEVEL) & (distinct[1:] > 1.5 / n_neighbours)
        near = np.flatnonzero(
            is_level & (distinct[1:] < _MOST_DISTINCT * min(1, distinct[0] + 0.1))
        )
        found = [*radii[near[-1:] + 1].tolist(), *[0.0] * bool(distinct[0] < _MOST_DISTINCT)]
        return found + [np.inf] * bool(neighbours > max(0.25, 10 * others / self.count))

    def clusters(self, radius: float) -> np.ndarray:
        """Join each row, on the host, to the first one within the radius, unless clusters touch."""
        if not radius:
            return _equal_rows(self.Z)
        if radius == np.inf:
            return _equal_rows(np.c_[self._y])

        def ends(start: int) -> list[np.ndarray]:
            is_near = self.distances(start, start + _ROWS_AT_A_TIME) <= radius
            return [is_near.argmax(axis=1), self.count - 1 - is_near[:, ::-1].argmax(axis=1)]

        starts, alone = range(0, self.count, _ROWS_AT_A_TIME), np.arange(self.count)
        workers = min(CPU.workers(10.0 * self.count**2), _MOST_WORKERS)
        parts = CPU.split(lambda i, j: np.hstack([*map(ends, starts[i:j])]), len(starts), workers)
        first, last = np.hstack(parts)
        first = np.minimum(first, alone)
        if np.mean(first[last] == first) < 0.9:  # as on a grid
            return alone
        while (first[first] != first).any():
            first = first[first]
        return first


def _equal_rows(Z: Any) -> np.ndarray:
    """For each row, the position of the first that equals it."""
    if scipy.sparse.issparse(Z):
        keys = Z @ np.random.default_rng(0).standard_normal(Z.shape[1])
    else:
        Z = np.ascontiguousarray(Z + 0.0)  # -0.0 is 0.0
        keys = Z.view(f"V{Z[0].nbytes}").ravel()
    _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return first[numbers]


def _count(first: np.ndarray) -> int:
    return len(np.unique(first))


def _match_rate(values: np.ndarray) -> float:
    """The chance that two rows have the same value."""
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1)) / (len(values) * (len(values) - 1))


def _is_design(Z: np.ndarray, first: np.ndarray, targets_agree: bool) -> bool:
    """Whether new rows should repeat these inputs, which are few or recur as if by chance."""
    count = _count(first)
    by_chance = _match_rate(first) <= 4 * np.prod([_match_rate(column) for column in Z.T])
    if max(map(_count, Z.T)) < count / 2:  # every input is discrete
        return by_chance or count <= _DISCRETE_DESIGN
    return count <= _ANY_DESIGN or (
        by_chance and (count <= _NOISE_FREE_DESIGN or not targets_agree)
    )


def _are_tight(Z: np.ndarray, first: np.ndarray) -> bool:
    """Whether the inputs that vary within the clusters vary far more between them."""
    within = np.mean((Z - Z[first]) ** 2, axis=0)
    varies = within > 0
    return bool(varies.any() and np.median(within[varies] / Z[:, varies].var(axis=0)) < 0.5)


def _twins(sample: Sample, rows: _Rows, radius: float) -> np.ndarray | None:
    """The first of each row's twins within the radius, if they are twins."""
    first, Z, coding = rows.clusters(radius), rows.Z, sample.coding
    if scipy.sparse.issparse(Z):
        Z = Z[:, np.argsort(-np.bincount(Z.indices, minlength=Z.shape[1]))[:1024]].toarray()
    same_targets = _equal_rows(np.asarray(sample.y).reshape(rows.count, -1))
    copies = _equal_rows(np.column_stack([first, same_targets]))
    count, targets_agree = _count(first), _count(copies) <= 1.05 * _count(first)
    if coding.kind == "classes" and count < 5 * len(coding.labels):
        return None  # leaving out a cluster would leave out much of a class
    if radius:
        are_copies = targets_agree and coding.kind == "regression"
        is_many = count > (_ANY_DESIGN if are_copies else _DISCRETE_DESIGN)
        return first if is_many and _are_tight(Z, first) else None
    if not _is_design(Z, first, targets_agree):
        return first
    # Within a design, rows that also share a target that is otherwise unique are copies.
    are_copies = 1.2 * count < _count(copies) < 1.2 * _count(same_targets)
    return copies if are_copies and _count(copies) > _NOISE_FREE_DESIGN else None


def _find_twins(sample: Sample, scaler: Scaler, backend: Backend, size: int) -> np.ndarray | None:
    """A few probes on the device clear most data. Only the rest comes to the host."""
    if sample.n_rows <= 2 * _ANY_DESIGN or not _Rows(sample.head(size), scaler, backend).radii(
        _PROBES
    ):
        return None
    sample = sample.on(CPU)
    rows = _Rows(sample, scaler, CPU)
    for radius in rows.radii(_CONFIRMING_PROBES):
        first = _twins(sample, rows, radius)
        if first is not None and _count(first) < _MOST_DISTINCT * rows.count:
            return np.unique(first, return_inverse=True)[1]
    return None


def find_groups(sample: Sample, scaler: Scaler, backend: Backend, size: int) -> Groups | None:
    """The groups, or None where leaving out single rows will do. `size` rows are searched."""
    if sample.y is None:
        return None
    if sample.groups is None:
        twins = _find_twins(sample, scaler, backend, size)
        return None if twins is None else Groups(twins, False)
    numbers = sample.home.to_host(sample.groups)
    if not (are_given := numbers.min() >= 0):  # a stream's later rows are each on their own
        numbers = np.where(numbers < 0, numbers.max() + 1 + np.arange(len(numbers)), numbers)
    return Groups(numbers, are_given) if 1 < _count(numbers) < len(numbers) else None
