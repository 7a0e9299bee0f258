import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

from gpuelm import ELMRegressor
from gpuelm.backend.cpu import CPU, CpuBackend, threads
from tests.helpers import curved


def blas_threads():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


def fit(seed=0):
    return (
        ELMRegressor(150, solver="direct", random_state=seed)
        .fit(*curved(9000))
        .predict(curved(50)[0])
    )


@pytest.mark.parametrize("limit", [1, 2])
def test_the_users_limit_is_the_number_of_workers(monkeypatch, limit):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    seen, syrk = set(), CpuBackend.syrk

    def watched(self, A, out, **options):
        if len(A) > 3000:  # the real Gram matrix, not a pilot's
            seen.add((threading.get_ident(), max(blas_threads())))
        syrk(A, out, **options)

    monkeypatch.setattr(CpuBackend, "syrk", watched)
    with threadpool_limits(limit):
        fit()
        assert set(blas_threads()) == {limit}
    assert [count for _, count in seen] == [1] * limit


@pytest.mark.long
def test_concurrent_fits_leave_blas_as_it_was_and_agree(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    before = blas_threads()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fit, [0] * 6))
    assert blas_threads() == before
    for result in results:
        assert_allclose(
            result, results[0], atol=5e-5
        )  # one that outlives the others has BLAS's threads


@pytest.mark.parametrize("failing", [0, 1])
def test_one_workers_failure_stops_the_other(failing):
    stopped, running = threading.Event(), threading.Event()

    def task(start, stop):
        if start == failing:
            running.wait(20)
            raise KeyboardInterrupt
        running.set()
        try:
            for _ in range(2000):
                threads.stop_if_abandoned()
                stopped.wait(0.01)
        except BaseException:
            stopped.set()
            raise

    with threadpool_limits(2):
        with pytest.raises(KeyboardInterrupt):
            threads.split(task, 2, 2)
        assert set(blas_threads()) == {2}
    assert stopped.is_set()


@pytest.mark.long
def test_a_fit_may_outlive_the_main_thread():
    program = """if True:
        import threading, numpy as np, gpuelm
        def fit():
            threading.main_thread().join()
            X = np.random.default_rng(0).random((9000, 3))
            print(gpuelm.ELMRegressor(150, random_state=0).fit(X, X[:, 0]).score(X, X[:, 0]))
        gpuelm.ELMRegressor(5).fit([[0], [1]], [0, 1])
        threading.Thread(target=fit).start()
    """
    assert float(subprocess.check_output([sys.executable, "-c", program])) > 0.99


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize(
    "view", [np.s_[:, :], np.s_[3:, 2:9], np.s_[::2, ::3], np.s_[::-1], np.s_[:1], np.s_[:, :1]]
)
def test_rank_k_update_on_any_layout(dtype, outer, view):
    A = np.random.default_rng(0).standard_normal((23, 11)).astype(dtype)[view]
    expected = 1 + (A @ A.T if outer else A.T @ A)
    out = np.ones_like(expected)
    CPU.syrk(A, out, outer=outer)
    assert_allclose(np.tril(out), np.tril(expected), atol=1e-5)
