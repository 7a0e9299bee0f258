"""The Gram matrix of a problem's blocks: the one statistic that adds up over rows."""

from gpuelm.backend.portable import Array
from gpuelm.linalg.problem import Problem, Shape

# float32 sums are moved to float64 after this many rows, which bounds their rounding error.
_FLUSH_ROWS = 8192


def gram_bytes(shape: Shape) -> int:
    """What one worker holds while it gathers the matrix."""
    return shape.width**2 * (12 if shape.dtype == "float32" else 8)


def gather_gram(problem: Problem) -> Array:
    """The lower triangle of ``BᵀB`` for ``B = [A | 1 | Y]``, in float64, without storing B."""
    backend, shape = problem.backend, problem.shape
    square = (shape.width, shape.width)
    # With few rows, a matrix for each worker costs more than one worker's shared updates do.
    flops = shape.width**2 if shape.n_rows > 2 * shape.width else 0
    workers, size = problem.plan(flops, gram_bytes(shape), problem.budget.limit)

    def task(start: int, stop: int) -> Array:
        recent, total, pending = backend.zeros(square, shape.dtype), None, 0
        for first, block in problem.blocks(start, stop, size):
            backend.syrk(block, recent)
            pending += block.shape[0]
            last = first + block.shape[0] == stop
            if last or (pending >= _FLUSH_ROWS and shape.dtype == "float32"):
                if total is None:
                    total = backend.cast(recent, "float64")
                else:
                    total += recent
                if not last:
                    recent[...], pending = 0.0, 0
            problem.progress.advance(block.shape[0])
        return total

    problem.progress.stage("Gram matrix", shape.n_rows)
    gram, *others = backend.split(task, shape.n_rows, workers)
    for other in others:
        gram += other
    return gram
