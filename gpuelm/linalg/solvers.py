"""The solvers by name."""

from collections.abc import Callable
from dataclasses import dataclass

from gpuelm.linalg.checked import solve_checked
from gpuelm.linalg.direct import solve_direct
from gpuelm.linalg.lanczos import solve_lanczos
from gpuelm.linalg.problem import Problem, Solution
from gpuelm.linalg.sketch import solve_sketch
from gpuelm.linalg.svd import solve_svd
from gpuelm.planner.lanczos import lanczos_bytes
from gpuelm.planner.memory import direct_bytes, sketch_bytes, svd_bytes
from gpuelm.planner.shape import Options, Shape


@dataclass(frozen=True)
class Solver:
    """`fallback` names the solver that finishes, in float64, what this one could not.

    `on_tensor_cores` takes the place of `solve` where ``Options.tensor_cores`` is set.
    """

    solve: Callable[[Problem, Options], Solution]
    least_bytes: Callable[[Shape, Options], int]
    fallback: str | None = None
    on_tensor_cores: Callable[[Problem, Options], Solution] | None = None


SOLVERS = {
    "direct": Solver(solve_direct, direct_bytes, on_tensor_cores=solve_checked),
    "svd": Solver(solve_svd, svd_bytes),
    "lanczos": Solver(solve_lanczos, lanczos_bytes),
    "sketch": Solver(solve_sketch, sketch_bytes, "direct", on_tensor_cores=solve_sketch),
}
