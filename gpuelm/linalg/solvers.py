"""The solvers by name, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass

from gpuelm.backend.memory import Budget
from gpuelm.backend.portable import Backend
from gpuelm.linalg.costs import direct_cost, sketch_bytes, sketch_cost, sketch_size
from gpuelm.linalg.direct import direct_bytes, solve_direct
from gpuelm.linalg.lanczos import lanczos_bytes, solve_lanczos
from gpuelm.linalg.problem import Options, Problem, Shape, Solution
from gpuelm.linalg.sketch import solve_sketch
from gpuelm.linalg.svd import solve_svd, svd_bytes

# With fewer rows, many have leverages near 1, which a sketch cannot resolve to choose alpha by.
_ROWS_PER_COLUMN = 4


@dataclass(frozen=True)
class Solver:
    """`fallback` names the solver that finishes, in float64, what this one could not."""

    solve: Callable[[Problem, Options], Solution]
    least_bytes: Callable[[Shape, Options], int]
    fallback: str | None = None


SOLVERS = {
    "direct": Solver(solve_direct, direct_bytes),
    "svd": Solver(solve_svd, svd_bytes),
    "lanczos": Solver(solve_lanczos, lanczos_bytes),
    "sketch": Solver(solve_sketch, sketch_bytes, fallback="direct"),
}


def choose_solver(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry_flops: float
) -> str:
    """Return "direct" or "sketch": whichever fits in memory and should be faster."""
    if not shape.local or options.alpha == 0 or sketch_bytes(shape, options) > budget.limit:
        return "direct"
    if direct_bytes(shape, options) > budget.limit:
        return "sketch"
    if options.alpha is None and shape.n_rows < _ROWS_PER_COLUMN * shape.width:
        return "direct"
    size = sketch_size(shape, options, backend, budget)
    sketch = sketch_cost(shape, options, backend, budget, entry_flops, size)
    # The direct solver is exact, so it keeps the close calls.
    faster = size < shape.n_rows and sketch < 0.85 * direct_cost(shape, options, entry_flops)
    return "sketch" if faster else "direct"
