"""Cross-validation by folds of rows, from the Gram matrix of all rows less each fold's."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.choices import at_best_ridges, for_each, rank_grid
from gpuelm.linalg.direct.ridge import RidgeFit
from gpuelm.linalg.direct.spectrum import Path, Spectrum
from gpuelm.linalg.errors import Errors
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.problem import Solution, ValidationRows
from gpuelm.linalg.rounding import VISIBLE, rounding_floor
from gpuelm.planner.rows import fold_workers
from gpuelm.planner.shape import Options, Outputs

# Above this width, decompositions are so dear that two folds have to do, and BLAS spreads each.
_WIDE, _FOLDS_IF_WIDE = 2000, 2


class Folds:
    """Cross-validation on the float64 validation `rows`, where row i is in the fold ``fold[i]``.

    ``gram_of(f)`` is what fold f adds to the other folds' training Gram matrix: by default, that of
    its validation rows. At most `most_tested` folds are tested. The answers are ``Solution``s
    without coefficients.
    """

    def __init__(
        self,
        rows: ValidationRows,
        fold: np.ndarray,
        gram_of: Callable[[int], Array] | None = None,
        most_tested: int | None = None,
    ) -> None:
        self._backend, self._shape = backend, shape = rows.problem.backend, rows.problem.shape
        block, numbers = rows.problem.gather(), np.unique(fold).tolist()
        members = {f: np.flatnonzero(fold == f) for f in numbers}
        self._blocks = {f: backend.take(block, backend.upload(members[f])) for f in numbers}
        self._gram_of = gram_of or self._gram_of_block
        self._total = backend.zeros((shape.width,) * 2)
        for f in numbers:
            self._total += self._gram_of(f)
        self._tested = numbers[: _FOLDS_IF_WIDE if shape.width > _WIDE else None][:most_tested]
        self._rows, self._order = rows, np.concatenate([members[f] for f in self._tested])

    def _gram_of_block(self, fold: int) -> Array:
        gram = self._backend.zeros((self._shape.width,) * 2)
        self._backend.syrk(self._blocks[fold], gram)
        return gram

    def _splits(self) -> Iterator[tuple[Array, Array]]:
        """Each tested fold's block, and the Gram matrix of the other rows."""
        return ((self._blocks[f], self._total - self._gram_of(f)) for f in self._tested)

    def at_ridges(self, ridges: np.ndarray) -> Solution:
        """The residuals at a ridge for each output, or one for all."""
        backend, shape = self._backend, self._shape

        def solve(alpha: float) -> tuple[np.ndarray, np.ndarray]:
            parts = []
            for block, gram in self._splits():
                coef = RidgeFit(backend, gram, shape, alpha).coef
                fitted = block[:, : shape.n_unknowns] @ backend.upload(coef).T
                parts.append(backend.to_host(block[:, shape.n_columns + 1 :] - fitted))
            return coef, np.vstack(parts)

        _, residuals = for_each(ridges, solve)
        return Solution(None, self._rows.unweighted(residuals, self._order), ridges)

    def _choose(
        self, filters_of: Callable[[Spectrum], np.ndarray], outputs: Outputs
    ) -> tuple[Errors, np.ndarray, np.ndarray]:
        """The errors under every filter, each curve's choice, and the residuals under that."""
        backend, shape = self._backend, self._shape
        splits, paths = self._splits(), []
        # Small decompositions are fastest side by side.
        cores = 1 if shape.width > _WIDE else backend.workers(float(shape.width) ** 3)
        workers = fold_workers(shape, cores, self._rows.problem.budget)
        while some := list(islice(splits, workers)):
            spectra = backend.map(lambda split: Spectrum.of(backend, split[1], shape), some)
            parts = [(s, block, filters_of(s)) for s, (block, _) in zip(spectra, some, strict=True)]
            paths += backend.map(lambda part: Path(*part), parts)

        def errors_of(chosen: slice) -> Errors:
            squares = np.concatenate([path.squares(chosen, outputs) for path in paths], axis=1)
            return Errors.of(self._rows.at(self._order), squares)

        errors = Errors.in_parts(errors_of, shape.n_targets, outputs)
        best = errors.best(outputs)
        residuals = np.vstack([path.residuals(best) for path in paths])
        return errors, best, self._rows.unweighted(residuals, self._order)

    def choose_ridge(self, outputs: Outputs) -> Solution:
        alphas = np.empty(0)

        def filters_of(spectrum: Spectrum) -> np.ndarray:
            nonlocal alphas
            alphas = alphas if len(alphas) else spectrum.alphas()  # the first fold's serve all
            return spectrum.filters(alphas)

        errors, best, residuals = self._choose(filters_of, outputs)
        return at_best_ridges(None, residuals, alphas, errors.curve, best)

    def choose_rank(self, options: Options) -> Solution:
        """A rank of the truncated SVD, unless it is given, and the residuals at it."""
        n, alpha = self._shape.n_columns, options.alpha or 0.0
        chooses = isinstance(options.rank, str)
        ranks = rank_grid(n) if chooses else np.array([options.rank or n])
        is_kept = np.arange(n) >= n - ranks[:, None]

        def filters_of(spectrum: Spectrum) -> np.ndarray:
            is_visible = is_kept & (spectrum.values > VISIBLE * spectrum.floor)
            return 1 / np.where(is_visible, spectrum.values + alpha, np.inf)

        errors, best, residuals = self._choose(filters_of, options.outputs)
        curve = {"rank": ranks, "error": errors.curve.mean(axis=0)} if chooses else None
        return Solution(None, residuals, np.array([alpha]), ranks[best], curve=curve)

    def nested_errors(self, alpha: float, order: np.ndarray) -> np.ndarray:
        """Each output's mean error, (K, n_unknowns), as the unknowns are added in this order.

        The leading corners of one Cholesky factor are the factors of all the smaller models.
        """
        backend, xp, shape = self._backend, self._backend.xp, self._shape
        n, index = shape.n_columns, backend.upload(order)
        diagonal = diagonal_of(backend, self._total)[: shape.n_unknowns]
        penalty, floor = alpha * (order < n), rounding_floor(diagonal, shape.dtype)[order]
        shares, errors = self._rows.at(self._order).shares, np.zeros((shape.n_targets, len(order)))
        for block, gram in self._splits():
            gram = xp.take(backend.symmetric(gram), index, axis=1)
            factor = Factor.of(backend, backend.take(gram, index), penalty, floor, shape.dtype)
            Z, moments, Y = backend.fetch(
                factor.half_solve(xp.take(block, index, axis=1)),
                factor.half_solve(gram[n + 1 :, :]),
                block[:, n + 1 :],
            )
            for k in range(shape.n_targets):
                errors[k] += shares[: len(Z)] @ (Y[:, k, None] - np.cumsum(Z * moments[k], 1)) ** 2
            shares = shares[len(Z) :]
        return errors
