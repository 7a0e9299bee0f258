"""``lanczos_lstsq`` and ``sketch_lstsq``: the iterative solvers on the caller's own matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpuelm._checks import check_number, draw_seed, warn_caller
from gpuelm.backend import Array
from gpuelm.linalg.krylov.matrix import Matrix, MatrixOperator
from gpuelm.linalg.krylov.sketch import SketchedRidge
from gpuelm.linalg.krylov.subspace import KrylovSolver
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import sketch_size
from gpuelm.planner.shape import Options

# Columns whose sizes differ by more than this factor cost an iteration that many digits.
_UNLIKE = 100.0


@dataclass(frozen=True, eq=False)
class LstsqResult:
    """The answer to ``minimise ‖A x - b‖² + alpha ‖x‖²``.

    Attributes
    ----------
    solution : array of shape (L,) or (L, K), as B is
    n_iter : int
        Bidiagonalization steps taken: after a second solve, those of the longer one.
    converged : bool
        Whether the objective is at its minimum: to rounding for ``lanczos_lstsq``, and to `tol`
        for ``sketch_lstsq``. That holds whatever the sizes of A's columns, but leaves out any
        combination of them that cancels to rounding. It bounds the error of ``A x``, not of x.
    residual_norm : float, or array of shape (K,)
        ``‖A x - b‖`` for each column, computed from the solution.
    """

    solution: Any
    n_iter: int
    converged: bool
    residual_norm: Any


class _Answer(NamedTuple):
    coef: Array
    n_iter: int
    converged: bool


class _System:
    """``A x = B`` in units that keep every product within range."""

    def __init__(self, matrix: Matrix, B: Any, alpha: float) -> None:
        self.matrix, self._is_vector = matrix, len(getattr(B, "shape", None) or np.shape(B)) == 1
        self.targets, self._units = matrix.columns(B, "B", (1, 2))
        self.operator = MatrixOperator(matrix, self.targets)
        self.alpha = min(alpha / matrix.unit / matrix.unit, 1e30)

    def _residuals(self, coef: Array) -> tuple[Array, Array]:
        """``A x - b`` for each right-hand side, and its sum of squares."""
        xp = self.matrix.backend.xp
        residuals = xp.asarray(self.targets, copy=True)
        return residuals, self.matrix.sweep(coef, residuals, xp.ones_like(coef[:, 0]))[:, -1]

    def _unscaled(self, coef: Array) -> Array:
        return coef * self.matrix.backend.upload(self._units / self.matrix.unit)

    def _corrected(self, first: _Answer, method: Callable[["_System"], _Answer]) -> _Answer:
        """Solve again for what is left, with columns of one size, if theirs are far apart.

        Rounding in the large columns hides the small ones from the first solve. Scaling from the
        start would not give the solution of least norm, and a correction keeps that.
        """
        matrix, backend, root = self.matrix, self.matrix.backend, self.alpha**0.5
        sizes = np.hypot(matrix.column_sizes(), root)
        sizes = np.where(sizes > float(np.finfo(matrix.dtype).tiny) ** 0.5, sizes, sizes.max())
        if sizes.max() <= _UNLIKE * sizes.min():
            return first
        factors = 2.0 ** -np.round(np.log2(sizes))
        left = backend.cast(self._residuals(first.coef)[0], "float64")
        left = backend.xp.concat([left, root * first.coef], axis=1) if root else left
        system = _System(matrix.equilibrated(factors, self.alpha), left.T, 0.0)
        step = method(system)
        coef = first.coef - system._unscaled(step.coef) * backend.upload(factors)
        return _Answer(coef, max(first.n_iter, step.n_iter), step.converged)

    def solve(self, method: Callable[["_System"], _Answer]) -> LstsqResult:
        matrix, backend, first = self.matrix, self.matrix.backend, method(self)
        coef, n_iter, converged = self._corrected(first, method) if first.converged else first
        norms = np.sqrt(backend.to_host(self._residuals(coef)[1])) * self._units[:, 0]
        solution = backend.cast(self._unscaled(coef), matrix.dtype)
        if self._is_vector:
            solution, norm = solution[0, :], float(norms[0])
        else:
            solution, norm = backend.contiguous(solution.T), matrix.home.deliver(norms)
        return LstsqResult(matrix.home.deliver(solution, backend), n_iter, converged, norm)


def lanczos_lstsq(
    A: Any, B: Any, *, rank: int | None = None, alpha: float = 0.0, random_state: Any = None
) -> LstsqResult:
    """Minimise ``‖A x - b‖² + alpha ‖x‖²`` over the Krylov subspace of each column b of B.

    Partial Lanczos bidiagonalization (after Tang and Han, 2009) takes `rank` steps from b, and
    then the SVD of the small bidiagonal matrix. Each step reads A once for all the columns. It
    stops early when ``‖r‖ <= eps ‖b‖`` or ``‖Aᵀr - alpha x‖ <= eps ‖A‖ ‖r‖``. If the sizes of
    A's columns differ by over 100 times, a second solve on a scaled copy then corrects the answer.

    Parameters
    ----------
    A : array, sparse matrix or LinearOperator of shape (N, L)
    B : array of shape (N,) or (N, K)
    rank : int or None
        The dimension of the subspace. None goes on to the minimum-norm solution.
    alpha : float
    random_state : None, int, RandomState or Generator
        Accepted so that both solvers are called alike. It changes nothing here.

    Examples
    --------
    >>> A = np.vander(np.linspace(-1, 1, 30), 3)
    >>> lanczos_lstsq(A, A @ [1.0, 2.0, 3.0]).solution.round(9)
    array([1., 2., 3.])
    """
    alpha = check_number("alpha", alpha, low=0)
    rank = check_number("rank", rank, low=1, integer=True, other=(None,))

    def method(system: _System) -> _Answer:
        shape, full = system.operator.shape, min(system.matrix.shape)
        targets = np.arange(shape.n_targets)
        solver = KrylovSolver(system.operator, targets, min(rank or full, full), system.alpha)
        for k, monitor in solver.projection.run():
            converged = bool(k == full or monitor.solved(shape.eps).all())
            if converged:
                break
        return _Answer(solver.solution(k, shape.n_targets)[:, :-1], k, converged)

    matrix = Matrix(A)
    with matrix.exclusive():
        return _System(matrix, B, alpha).solve(method)


def sketch_lstsq(
    A: Any,
    B: Any,
    *,
    alpha: float = 0.0,
    tol: float | None = None,
    max_iter: int | None = None,
    random_state: Any = None,
) -> LstsqResult:
    """Minimise ``‖A x - b‖² + alpha ‖x‖²`` for each column b of B, in a few passes over a tall A.

    The rows are hashed into a sketch a few times as tall as A is wide, whose Cholesky factor
    preconditions the bidiagonalization. That costs ``O(L³)`` and then one pass a step. If it has
    not converged after `max_iter` steps, a ``ConvergenceWarning`` says so and a direct solve in
    float64 gives the answer. Columns of unlike sizes take a second solve, as in ``lanczos_lstsq``.

    Parameters
    ----------
    A : array, sparse matrix or LinearOperator of shape (N, L)
    B : array of shape (N,) or (N, K)
    alpha : float
    tol : float or None
        Stop once the objective is estimated to be within this share of its minimum. None means
        1e-3 in float32 and 1e-10 in float64.
    max_iter : int or None
        None means 100.
    random_state : None, int, RandomState or Generator

    Examples
    --------
    >>> A = np.vander(np.linspace(-1, 1, 300), 3)
    >>> sketch_lstsq(A, A @ [1.0, 2.0, 3.0], random_state=0).solution.round(9)
    array([1., 2., 3.])
    """
    alpha = check_number("alpha", alpha, low=0)
    tol = check_number("tol", tol, low=0, high=1, strict=True, other=(None,))
    max_iter = check_number("max_iter", max_iter, low=1, integer=True, other=(None,))
    seed = draw_seed(random_state)

    def method(system: _System) -> _Answer:
        operator, options = system.operator, Options(system.alpha, tol=tol)
        backend, budget = operator.backend, Budget.of(None, operator.backend)
        size = sketch_size(operator.shape, options, backend, budget, entry=0.0)
        last, _ = SketchedRidge(operator, size, Options(seed=seed)).solve(
            system.alpha, tol=tol, max_steps=max_iter
        )
        coef = last.coef if last.converged else operator.solve_directly(system.alpha)
        return _Answer(backend.upload(coef), last.n_steps, last.converged)

    matrix = Matrix(A)
    with matrix.exclusive():
        result = _System(matrix, B, alpha).solve(method)
    if not result.converged:
        warn_caller(
            f"sketch_lstsq did not converge in {result.n_iter} steps, so a direct solve in "
            "float64 finishes the job. Raise max_iter or alpha, or pass float64, to avoid it.",
            ConvergenceWarning,
        )
    return result
