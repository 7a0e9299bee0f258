"""Estimators that are shared between threads, and forked."""

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from gpuelm import ELMRegressor
from gpuelm._cache import cached_property
from gpuelm.backend.cpu import CpuBackend
from tests.helpers import curved, fixed_layer

LAYER, features = fixed_layer(4, 24)
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.parametrize("size", [50, 2000])
def test_no_batch_is_lost(size):
    (X, y), model = curved(24 * size), ELMRegressor(alpha=0.1, **LAYER)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.partial_fit, np.split(X, 24), np.split(y, 24)))
    expected = Ridge(0.1).fit(features(X), y).coef_
    assert_allclose(pickle.loads(pickle.dumps(model)).coef_, expected, atol=1e-7)


def assert_a_child_is_not_held_up(start, job, patch):
    """Fork while a thread is stuck in `start`, at the function that `patch` was given."""
    inside, release, parent = threading.Event(), threading.Event(), os.getpid()

    def stall():
        if os.getpid() == parent:
            inside.set()
            release.wait(60)

    patch(stall)
    child = multiprocessing.get_context("fork").Process(target=job)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(start)
        assert inside.wait(60)
        child.start()
        child.join(20)
        release.set()
    child.kill()
    assert child.exitcode == 0


@forks
@pytest.mark.parametrize("method", ["predict", "partial_fit"])
def test_a_fork_while_another_thread_holds_a_lock(monkeypatch, method):
    X, y = curved(6000)
    model, name = ELMRegressor(alpha=0.1, **LAYER).partial_fit(X, y), "load_nodes"
    model = pickle.loads(pickle.dumps(model))  # with empty caches
    real = getattr(CpuBackend, name)

    def patch(stall):
        monkeypatch.setattr(CpuBackend, name, staticmethod(lambda *a: stall() or real(*a)))

    def job():
        model.predict(X) if method == "predict" else model.partial_fit(X, y)

    assert_a_child_is_not_held_up(job, job, patch)


@forks
def test_a_fork_while_another_thread_computes_a_property():
    stalls = []

    class Slow:
        value = cached_property(lambda self: stalls[0]())

    assert_a_child_is_not_held_up(lambda: Slow().value, lambda: Slow().value, stalls.append)
