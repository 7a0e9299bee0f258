"""Cross-validation by folds of rows, from the Gram matrix of all rows less each fold's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.direct import RidgeFit
from gpuelm.linalg.errors import Errors, pooled
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.problem import Solution, ValidationRows
from gpuelm.linalg.rounding import rounding_floor
from gpuelm.linalg.selection import by_ridge, for_each, held_out, rank_grid, residuals_of
from gpuelm.linalg.spectrum import Spectrum
from gpuelm.planner.rows import fold_workers
from gpuelm.planner.shape import Options

_NO_COEFFICIENTS = np.zeros((0, 0))
# Above this width, decompositions are so dear that two folds have to do, and BLAS spreads each.
_WIDE, _FOLDS_IF_WIDE = 2000, 2


class _Path:
    """One fold's rows under every filter of the other folds' spectrum."""

    def __init__(self, spectrum: Spectrum, block: Array, filter_factors: Array) -> None:
        n = spectrum.shape.n_columns
        centred = block - block[:, n : n + 1] * spectrum.means
        self._Z, self._targets = centred[:, :n] @ spectrum.vectors, centred[:, n + 1 :]
        self._moments, self._filters = spectrum.moments, filter_factors
        self._take = spectrum.backend.take

    def residuals(self, chosen: slice) -> Array:
        """Those of the `chosen` outputs under each filter: (k, m, count)."""
        weights = self._moments[chosen, :, None] * self._filters.T
        return self._targets[:, chosen].T[..., None] - self._Z @ weights

    def residuals_at(self, best: Array) -> Array:
        """All outputs' residuals, (m, K), each under its `best` filter."""
        return self._targets - self._Z @ (self._moments * self._take(self._filters, best)).T


class Folds:
    """The float64 validation `rows`, each in the fold that the host array `fold` gives.

    Models are fitted to these rows, or to those whose Gram matrix for each fold `gram_of` gives.
    At `most` so many folds are tested.
    The answers are ``Solution``s without coefficients.
    """

    def __init__(
        self,
        rows: ValidationRows,
        fold: np.ndarray,
        gram_of: Callable[[int], Array] | None = None,
        most: int | None = None,
    ) -> None:
        self._backend, self._shape = backend, shape = rows.problem.backend, rows.problem.shape
        block, every = rows.problem.gather(), np.unique(fold).tolist()
        members = {f: backend.upload(np.flatnonzero(fold == f)) for f in every}
        self._blocks = {f: backend.take(block, own) for f, own in members.items()}
        self._gram_of, self._total = gram_of or self._own_gram, backend.zeros((shape.width,) * 2)
        for f in every:
            self._total += self._gram_of(f)
        self._tested = every[:_FOLDS_IF_WIDE] if shape.width > _WIDE else every
        self._tested = self._tested[:most]
        order = backend.xp.concat([members[f] for f in self._tested])
        self._rows = rows.at(order)
        self._targets = backend.take(block[:, shape.n_columns + 1 :], order)

    def _own_gram(self, fold: int) -> Array:
        gram = self._backend.zeros((self._shape.width,) * 2)
        self._backend.syrk(self._blocks[fold], gram)
        return gram

    def _splits(self) -> Iterator[tuple[Array, Array]]:
        """Each tested fold's block, and the Gram matrix of the other rows."""
        return ((self._blocks[f], self._total - self._gram_of(f)) for f in self._tested)

    def at_ridges(self, ridges: np.ndarray) -> Solution:
        """The held-out outputs at a ridge for each output, or one for all."""
        backend, shape = self._backend, self._shape

        def solve(alpha: float) -> tuple[np.ndarray, Array]:
            fits = (
                (block, RidgeFit(backend, gram, shape, alpha)) for block, gram in self._splits()
            )
            parts = [residuals_of(block, backend.upload(fit.coef), shape)[1] for block, fit in fits]
            return np.zeros((len(ridges), 0)), backend.xp.concat(parts)

        outputs = held_out(self._rows, self._targets, for_each(backend, ridges, solve)[1])
        return Solution(_NO_COEFFICIENTS, outputs, float(ridges.min()), ridges=ridges)

    def _paths(self, filters_of: Callable[[Spectrum], Array]) -> list[_Path]:
        """Each tested fold's path. Small decompositions are fastest side by side."""
        backend, shape, splits, paths = self._backend, self._shape, self._splits(), []
        cores = 1 if shape.width > _WIDE else backend.workers(float(shape.width) ** 3)
        workers = fold_workers(shape, cores, self._rows.problem.budget)
        while some := list(islice(splits, workers)):
            spectra = backend.map(lambda split: Spectrum.of(backend, split[1], shape), some)
            jobs = [(s, block, filters_of(s)) for s, (block, _) in zip(spectra, some, strict=True)]
            paths += backend.map(lambda job: _Path(*job), jobs)
        return paths

    def _choose(self, paths: list[_Path], outputs: str) -> tuple[Errors, Array, Array]:
        xp = self._backend.xp

        def errors_of(chosen: slice) -> Errors:
            squares = [pooled(xp, path.residuals(chosen) ** 2, outputs) for path in paths]
            return Errors.of(self._rows, xp.concat(squares, axis=1))

        errors = Errors.in_parts(errors_of, self._shape.n_targets, outputs)
        best = errors.best(outputs)
        return errors, best, xp.concat([path.residuals_at(best) for path in paths])

    def choose_ridge(self, outputs: str) -> Solution:
        backend, alphas = self._backend, None

        def filters_of(spectrum: Spectrum) -> Array:
            nonlocal alphas
            alphas = spectrum.ridges(self._total)[0] if alphas is None else alphas
            return 1 / (backend.xp.maximum(spectrum.values, 0.0) + alphas[:, None])

        errors, best, residuals = self._choose(self._paths(filters_of), outputs)
        unseen = held_out(self._rows, self._targets, residuals)
        return by_ridge(_NO_COEFFICIENTS, unseen, *backend.fetch(alphas, errors.curve, best))

    def choose_rank(self, options: Options) -> Solution:
        """A rank of the truncated SVD, unless it is given, and the held-out outputs at it."""
        backend, xp, n = self._backend, self._backend.xp, self._shape.n_columns
        chooses, alpha = isinstance(options.rank, str), options.alpha or 0.0
        ranks = rank_grid(n) if chooses else np.array([options.rank or n])
        is_kept = backend.arange(0, n) >= backend.upload(n - ranks[:, None])

        def filters_of(spectrum: Spectrum) -> Array:
            is_visible = is_kept & (spectrum.values > 4 * spectrum.floor(self._total))
            return 1 / xp.where(is_visible, spectrum.values + alpha, np.inf)

        errors, best, residuals = self._choose(self._paths(filters_of), options.outputs)
        curves, best = backend.fetch(errors.curve, best)
        found = Solution(_NO_COEFFICIENTS, held_out(self._rows, self._targets, residuals), alpha)
        curve = {"rank": ranks, "error": curves.mean(axis=0)} if chooses else None
        return replace(found, ranks=ranks[best.astype(np.int64)], curve=curve)

    def nested_errors(self, alpha: float, order: np.ndarray) -> np.ndarray:
        """Each output's mean error, (K, n_unknowns), as the unknowns are added in this order.

        The corners of one Cholesky factor are the factors of all the smaller models.
        """
        backend, xp, shape, start = self._backend, self._backend.xp, self._shape, 0
        n, index, errors = shape.n_columns, backend.upload(order), 0.0
        diagonal = diagonal_of(backend, self._total)[: shape.n_unknowns]
        penalty, floor = alpha * (order < n), rounding_floor(diagonal, shape.dtype)[order]
        for block, gram in self._splits():
            gram = xp.take(backend.symmetric(gram), index, axis=1)
            factor = Factor.of(backend, backend.take(gram, index), penalty, floor, shape.dtype)
            Z, along = map(factor.half_solve, (xp.take(block, index, axis=1), gram[n + 1 :, :]))
            shares = self._rows.shares[start : (start := start + block.shape[0])]
            residuals = (
                block[:, n + 1 + k, None] - xp.cumulative_sum(Z * along[k, :], axis=1)
                for k in range(shape.n_targets)
            )
            errors += xp.stack([shares @ each**2 for each in residuals])
        return backend.to_host(errors)
