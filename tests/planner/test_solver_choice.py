import pytest

from gpuelm.backend import Backend, cuda
from gpuelm.backend.cpu import CPU
from gpuelm.backend.cuda.card import rates_of
from gpuelm.backend.cuda.decompositions import DecomposingBackend
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import choose_solver, mapping_flops, plan_proposal, prefers_factors
from gpuelm.planner.memory import direct_bytes
from gpuelm.planner.shape import Options, Outputs, Shape
from tests.harness.standin.runtime import card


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


CARDS = {
    "T4": card("Tesla T4", (7, 5), 40, 1590, 5001, 256, 32),
    "H100": card("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 2619, 5120, 2),
}


def on(name):
    backend = Backend(None, None)
    backend.rates, backend.sync_interval = rates_of(CARDS[name]), 8
    backend.largest_eigh = DecomposingBackend.largest_eigh
    return backend


@pytest.mark.parametrize(
    ("name", "float32", "half", "bandwidth"),
    [("T4", 8.1e12, 65e12, 320e9), ("H100", 67e12, 989e12, 3.35e12)],
)
def test_rates_are_those_of_the_data_sheet(name, float32, half, bandwidth):
    rates = rates_of(CARDS[name])
    assert rates.byte == pytest.approx(float32 / bandwidth, rel=0.02)
    assert rates.half == pytest.approx(float32 / half, rel=0.1)


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_targets", "alpha", "expected"),
    [
        (10**6, 1000, 1, 1.0, {"direct"}),
        (10**6, 4000, 1, 1.0, {"direct", "sketch"}),
        (10**6, 32_000, 1, 1e4, {"direct", "sketch"}),
        (10**6, 4000, 200, None, {"direct"}),
        (60_000, 32_000, 10, 1.0, {"direct"}),
        (10**6, 4000, 1, 0.0, {None}),
        (5000, 200, 1, 1.0, {None}),
        (10**6, 50, 1, 1.0, {None}),
    ],
)
def test_tensor_cores_are_used_where_they_pay(name, n_rows, n_columns, n_targets, alpha, expected):
    job = Shape(n_rows, n_columns, n_targets, True, "float32"), Options(alpha), on(name)
    budget, entry = Budget(64 * 10**9, 64 * 10**9), mapping_flops(job[2], 20, 1)
    assert plan_proposal("float16", "auto", *job, budget, entry, insists=False) in expected


@pytest.mark.parametrize("name", CARDS)
def test_a_large_eigendecomposition_gives_way_to_factors(name):
    small, large = (Shape(10**6, n, 1, True, "float32") for n in (100, 16_000))
    assert not prefers_factors(small, on(name), Outputs.POOLED)
    assert prefers_factors(large, on(name), Outputs.POOLED)


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("outputs", Outputs)
@pytest.mark.parametrize("n_targets", [100, 1000])
@pytest.mark.parametrize(("n_rows", "local"), [(25_000, True), (1_280_000, True), (500, False)])
def test_many_outputs_on_30_000_nodes_take_factors(name, outputs, n_targets, n_rows, local, dtype):
    """A stream's Gram matrix has the full order, however few its rows."""
    assert prefers_factors(Shape(n_rows, 30_000, n_targets, True, dtype, local), on(name), outputs)


@pytest.mark.parametrize("n_rows", [25_000, 50_000])
def test_no_memory_is_reserved_for_a_decomposition_that_cannot_run(n_rows):
    shape, budget = Shape(n_rows, 30_000, 100, True, "float32"), Budget(25 * 10**9)
    assert not budget.holds(direct_bytes(shape, Options(), CPU))
    assert budget.holds(direct_bytes(shape, Options(), on("H100")))
    assert choose_solver(shape, Options(), on("H100"), budget, 1600) == "direct"


def test_many_curves_count_against_factors():
    shape = Shape(6000, 1000, 200, True, "float32")
    assert prefers_factors(shape, CPU, Outputs.POOLED)
    assert not prefers_factors(shape, CPU, Outputs.SHARED)


def test_the_slower_card_turns_to_the_sketch_sooner():
    def choice(name):
        job = Shape(10**6, 16_000, 1, True, "float32"), Options(100.0), on(name)
        budget, entry = Budget(64 * 10**9, 64 * 10**9), mapping_flops(job[2], 20, 1)
        return plan_proposal("float16", "auto", *job, budget, entry, insists=False)

    assert (choice("T4"), choice("H100")) == ("sketch", "direct")
