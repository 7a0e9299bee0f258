"""What a fit would cost on the CPU, which ``device="auto"`` weighs against a GPU."""

from gpuelm.backend import CPU
from gpuelm.planner import costs
from gpuelm.planner.budget import Budget
from gpuelm.planner.shape import Options, Shape


def cpu_fit_cost(
    shape: Shape, options: Options, solver: str, depth: int, memory_limit: int | None
) -> float:
    """The cost of the cheapest solver that `solver` allows, in float32 operations.

    The search for the nodes is left out, so a close call stays on the CPU.
    """
    entry = costs.mapping_flops(CPU, depth, 1)
    direct = costs.direct_cost(shape, options, CPU, entry)
    is_small = direct < costs.WORTH_FLOAT32  # far too small for a GPU, whatever the solver
    if is_small or solver in ("direct", "svd") or not shape.local:
        return direct
    budget = Budget.of(memory_limit, CPU)
    size = costs.sketch_size(shape, options, CPU, budget, entry)
    return min(direct, costs.sketch_cost(shape, options, CPU, budget, entry, size))
