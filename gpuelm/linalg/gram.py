"""The Gram matrix of a problem's blocks: the one statistic that adds up over rows."""

from gpuelm.backend.portable import Array
from gpuelm.linalg.problem import Problem

# float32 sums are moved to float64 after this many rows, which bounds their rounding error.
_FLUSH_ROWS = 8192


def gather_gram(problem: Problem) -> Array:
    """The lower triangle of ``BᵀB`` for ``B = [A | 1 | Y]``, in float64, without storing B."""
    backend, shape = problem.backend, problem.shape
    square = (shape.width, shape.width)
    workers, size = problem.passes().gram()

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
