"""``lanczos_lstsq`` and ``sketch_lstsq``: the iterative solvers on the caller's own matrices."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpuelm._checks import check_number, draw_seed
from gpuelm.backend import Array
from gpuelm.linalg.krylov import KrylovSolver
from gpuelm.linalg.matrices import Matrix, MatrixOperator
from gpuelm.linalg.preconditioned import SketchedRidge
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import sketch_size
from gpuelm.planner.shape import Options


@dataclass(frozen=True, eq=False)
class LstsqResult:
    """The answer to ``minimise ‖A x - b‖² + alpha ‖x‖²``.

    Attributes
    ----------
    solution : array of shape (L,) or (L, K), as B is
    n_iter : int
        Bidiagonalization steps taken.
    converged : bool
        Whether the iteration reached the minimum itself.
    residual_norm : float, or array of shape (K,)
        ``‖A x - b‖`` for each column, computed from the solution.
    """

    solution: Any
    n_iter: int
    converged: bool
    residual_norm: Any


class _System:
    """``A x = B`` in units that keep every product within range."""

    def __init__(self, matrix: Matrix, B: Any, alpha: float) -> None:
        self.matrix, self._is_vector = matrix, len(getattr(B, "shape", None) or np.shape(B)) == 1
        self.targets, self._units = matrix.columns(B, "B", (1, 2))
        self.operator = MatrixOperator(matrix, self.targets)
        self.alpha = min(alpha / matrix.unit / matrix.unit, 1e30)

    def result(self, coef: Array, n_iter: int, converged: bool) -> LstsqResult:
        matrix, backend, xp = self.matrix, self.matrix.backend, self.matrix.backend.xp
        residuals = xp.asarray(self.targets, copy=True)
        squares = matrix.sweep(coef, residuals, xp.ones_like(coef[:, 0]))[:, -1]
        norms = np.sqrt(backend.to_host(squares)) * self._units[:, 0]
        solution = backend.cast(coef * backend.upload(self._units / matrix.unit), matrix.dtype)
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
    stops early when ``‖r‖ <= eps ‖b‖`` or ``‖Aᵀr - alpha x‖ <= eps ‖A‖ ‖r‖``.

    Parameters
    ----------
    A : array, sparse matrix or LinearOperator of shape (N, L)
    B : array of shape (N,) or (N, K)
    rank : int or None
        The dimension of the subspace. None goes on to the minimum-norm solution.
    alpha : float
    random_state : None, int, RandomState or Generator
        Accepted so that both solvers are called alike. This one draws no random numbers.

    Examples
    --------
    >>> A = np.vander(np.linspace(-1, 1, 30), 3)
    >>> lanczos_lstsq(A, A @ [1.0, 2.0, 3.0]).solution.round(9)
    array([1., 2., 3.])
    """
    alpha = check_number("alpha", alpha, low=0)
    rank = check_number("rank", rank, low=1, integer=True, other=(None,))
    matrix = Matrix(A)
    with matrix.exclusive():
        system = _System(matrix, B, alpha)
        shape, full = system.operator.shape, min(matrix.shape)
        targets = np.arange(shape.n_targets)
        solver = KrylovSolver(system.operator, targets, min(rank or full, full), system.alpha)
        for k, monitor, _ in solver.projection.run():
            if converged := bool(k == full or monitor.solved(shape.eps).all()):
                break
        return system.result(solver.solution(k, shape.n_targets)[:, :-1], k, converged)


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
    float64 gives the answer.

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
    matrix = Matrix(A)
    backend = matrix.backend
    with matrix.exclusive():
        system = _System(matrix, B, alpha)
        operator, options = system.operator, Options(system.alpha, tol=tol)
        budget = Budget.of(None, backend)
        size = sketch_size(operator.shape, options, backend, budget, is_stored=True)
        found = SketchedRidge(operator, size, seed).solve(system.alpha, None, tol, max_iter)
        coef = found.coef
        if not found.converged:
            warnings.warn(
                f"sketch_lstsq did not converge in {found.n_steps} steps, so a direct solve in "
                "float64 finishes the job. Raise max_iter or alpha, or pass float64, to avoid it.",
                ConvergenceWarning,
                stacklevel=2,
            )
            coef = backend.upload(operator.solve_directly(system.alpha))
        return system.result(coef, found.n_steps, found.converged)
