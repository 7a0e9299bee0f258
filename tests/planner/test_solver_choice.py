import pytest

from gpuelm.backend import cuda
from gpuelm.backend.cpu import CPU
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import choose_solver
from gpuelm.planner.shape import Options, Shape


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_targets", "alpha", "expected"),
    [
        (200_000, 4000, 1, 0.1, "sketch"),
        (200_000, 4000, 1, None, "sketch"),
        (200_000, 4000, 1, 0.0, "direct"),
        (200_000, 1000, 200, 0.1, "direct"),
        (200_000, 100, 1, 0.1, "direct"),
        (3000, 4000, 1, 0.1, "direct"),
        (12_000, 4000, 1, None, "direct"),
        (20_000, 4000, 10, None, "sketch"),
    ],
)
def test_clear_cases(n_rows, n_columns, n_targets, alpha, expected):
    shape = Shape(n_rows, n_columns, n_targets, True, "float32")
    assert choose_solver(shape, Options(alpha), CPU, Budget(10**10, 4 * 10**9), 80) == expected


def test_recomputing_wide_inputs_counts_against_the_sketch():
    shape, options = Shape(200_000, 2000, 1, True, "float32"), Options(0.1)
    assert choose_solver(shape, options, CPU, Budget(10**10, 10**10), 2000) == "sketch"
    assert choose_solver(shape, options, CPU, Budget(10**9, 10**9), 2000) == "direct"


def test_a_gpu_chooses_by_its_own_rates(emulated):
    """The sketch's launches and its hashing on the host outweigh a GPU's whole Gram matrix."""
    job, budget = (Shape(200_000, 1000, 1, True, "float32"), Options(0.1)), Budget(10**10, 10**10)
    assert choose_solver(*job, CPU, budget, 120) == "sketch"
    assert choose_solver(*job, cuda.get_backend(0), budget, 120) == "direct"
