"""Dask collections, on a real cluster of worker processes."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuelm import ELMClassifier, ELMRegressor
from tests.harness.tools import require_module
from tests.helpers import curved, fixed_layer

distributed = require_module("distributed")
da = require_module("dask.array")
dd = require_module("dask.dataframe")
pd = require_module("pandas")
pytestmark = pytest.mark.xdist_group("dask")

X, y = curved(6000)
FIXED = {**fixed_layer(4, 24)[0], "alpha": 0.1, "solver": "direct", "random_state": 0}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=50,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.long
def test_arrays_with_unlike_chunks_weights_and_forgetting(client):
    Y, weight = np.column_stack([y, X[:, 0]]), np.arange(6000) % 3 * (np.arange(6000) > 1000)
    lazy = da.from_array(X, chunks=((900, 0, 3000, 2100), (1, 3)))
    options = {**FIXED, "forgetting": 0.9995}
    model = ELMRegressor(**options).fit(lazy, da.from_array(Y, chunks=(1700, 1)), weight)
    expected = ELMRegressor(**options).fit(X, Y, weight)
    predicted, (lower, _) = model.predict(lazy), model.predict_interval(lazy)
    assert isinstance(predicted, da.Array)
    assert predicted.shape == (6000, 2)
    assert_allclose(predicted.compute(), expected.predict(X), atol=1e-8)
    assert_allclose(lower.compute(), expected.predict_interval(X)[0], atol=1e-8)


@pytest.mark.long
def test_parquet_with_unknown_sizes_and_sorted_text_labels(client, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(label=np.digitize(y, [-1, 1]).astype(str))
    frame = frame.sort_values("label", kind="stable", ignore_index=True)
    dd.from_pandas(frame, npartitions=5).to_parquet(tmp_path)
    lazy, frame = (table[table["a"] > -1] for table in (dd.read_parquet(tmp_path), frame))
    options = {**FIXED, "class_weight": "balanced"}
    model = ELMClassifier(**options).fit(lazy[list("abcd")], lazy["label"])
    expected = ELMClassifier(**options).fit(frame[list("abcd")], frame["label"])
    assert model.feature_names_in_.tolist() == list("abcd")
    inputs = lazy[list("abcd")], frame[list("abcd")]
    assert_array_equal(model.predict(inputs[0]).compute(), expected.predict(inputs[1]))
    assert_allclose(
        model.predict_proba(inputs[0]).compute(), expected.predict_proba(inputs[1]), atol=1e-8
    )
    assert model.score(inputs[0], lazy["label"]) == expected.score(inputs[1], frame["label"])


@pytest.mark.long
def test_defaults_match_memory_and_a_stream_goes_on(client):
    lazy = da.from_array(X, chunks=(2000, 4))
    model, expected = (
        ELMRegressor(40, resumable=True, random_state=0).fit(rows, y) for rows in (lazy, X)
    )
    model.partial_fit(lazy[:900], y[:900])
    assert_allclose(model.predict(X), expected.partial_fit(X[:900], y[:900]).predict(X), atol=1e-6)
    assert_allclose(model.hidden_layer_.transform(lazy).compute(), model.hidden_layer_.transform(X))


@pytest.mark.long
def test_a_first_batch_of_one_row_leaves_the_layer_open(client):
    model = ELMRegressor(100, random_state=0).partial_fit(da.from_array(X[:1]), y[:1])
    assert model.partial_fit(X, y).score(X, y) > 0.9


def test_bad_collections(client):
    lazy = da.from_array(X, chunks=(2000, 4))
    with pytest.raises(ValueError, match="y contains NaN"):
        ELMRegressor(20).fit(lazy, np.ma.masked_greater(y, 3))
    with pytest.raises(ValueError, match="Use solver='direct'"):
        ELMRegressor(20, solver="sketch").fit(lazy, y)
    with pytest.raises(ValueError, match="y has 5999"):
        ELMRegressor(20).fit(lazy, y[1:])
    with pytest.raises(ValueError, match="infinity in column 0"):
        ELMRegressor(20).fit(da.where(lazy == X[-1, 0], np.inf, lazy), y)


def reordered(how, method):
    table = pd.DataFrame({"a": X[:900, 0], "key": np.arange(900) % 50, "y": np.sin(X[:900, 0])})
    lazy = dd.from_pandas(table.assign(weight=1.0 * (table.a > -2)), npartitions=3)
    if how == "merge":
        keys = dd.from_pandas(pd.DataFrame({"key": range(50), "z": 1.0}), npartitions=3)
        return table, lazy.merge(keys, on="key", shuffle_method=method, broadcast=False)
    return table, getattr(lazy, how)("key", shuffle_method=method)


@pytest.mark.parametrize(
    ("how", "method"), [("shuffle", "p2p"), ("merge", "p2p"), ("sort_values", "tasks")]
)
@pytest.mark.long
def test_the_rows_of_a_reordered_frame_stay_together(client, how, method):
    table, lazy = reordered(how, method)
    model = ELMRegressor(20, random_state=0).fit(lazy[["a"]], lazy.y, lazy.weight, groups=lazy.key)
    assert model.score(table[["a"]], table.y, table.a > -2) > 0.99
    assert model.score(lazy[["a"]], lazy.y, lazy.weight) > 0.999


@pytest.mark.parametrize("method", ["disk", "p2p"])
@pytest.mark.long
def test_rows_that_cannot_be_paired_are_refused_with_a_cure_that_works(client, method):
    table, lazy = reordered("shuffle", method)
    model = ELMRegressor(20, random_state=0).fit(table[["a"]].values, table.y)
    for pair in (lazy[["a"]].values, lazy.y.values), (lazy[["a"]].values, table.y):
        for call in model.fit, model.score:
            with pytest.raises(ValueError, match=r"X and y cannot be paired.*persist"):
                call(*pair)
    if method == "p2p":
        lazy = lazy.persist()
        assert model.fit(lazy[["a"]].values, lazy.y.values).score(lazy[["a"]].values, lazy.y) > 0.99


def test_frames_with_other_divisions(client):
    frame, expected = pd.DataFrame(X), ELMRegressor(**FIXED).fit(X, y)
    lazy = dd.from_pandas(frame, npartitions=3), dd.from_pandas(pd.Series(y), npartitions=7)
    model = ELMRegressor(**FIXED).fit(*lazy)
    assert_allclose(model.coef_, expected.coef_, atol=1e-8)
    assert model.score(*lazy, sample_weight=2) == pytest.approx(expected.score(X, y))


@pytest.mark.parametrize("declared", ["int64", "float32", "object"])
@pytest.mark.long
def test_blocks_that_are_not_of_the_declared_dtype(client, declared):
    whole = np.c_[np.round(3 * X[:, :2]), X[:, 2:]]
    lazy = da.from_array(whole, (2000, 2)).map_blocks(
        lambda block: block.astype(int) if (block % 1 == 0).all() else block, dtype=declared
    )
    model = ELMRegressor(**FIXED).fit(
        lazy, da.from_array(y, 2500).map_blocks(np.copy, dtype=declared)
    )
    predicted = model.predict(lazy)
    assert predicted.blocks[0].compute().dtype == predicted.dtype
    assert_allclose(predicted, ELMRegressor(**FIXED).fit(whole, y).predict(whole), atol=1e-5)


@pytest.mark.long
def test_a_worker_killed_in_the_middle_changes_nothing(client, tmp_path):
    marker = str(tmp_path / "died")

    def arm():
        from gpuelm.backend.cpu import CpuBackend

        syrk, calls = CpuBackend.syrk, []

        def fatal(*arguments):
            calls.append(1)
            if len(calls) == 2:
                try:
                    os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
                    os._exit(1)
                except FileExistsError:
                    pass
            syrk(*arguments)

        CpuBackend.syrk = staticmethod(fatal)

    lazy = da.from_array(X, chunks=(500, 4))
    expected = ELMRegressor(**FIXED).fit(lazy, y)
    client.run(arm)
    model = ELMRegressor(**FIXED).fit(lazy, y)
    assert os.path.exists(marker)
    assert_array_equal(model.coef_, expected.coef_)
    client.wait_for_workers(2)


@pytest.mark.long
def test_each_worker_uses_its_own_gpu(client, emulated):
    root = str(Path(__file__).parents[2])

    def install(dask_worker):
        sys.path.insert(0, root)
        from tests.harness import standin

        standin.install()
        standin.MODULES["cupy.cuda.runtime"].getDevice = lambda: dask_worker.name

    def gpus_used():
        from gpuelm.backend.cuda import devices

        return [index for _, index in devices._backends]

    def launches():
        from tests.harness import standin

        return sum(standin.COUNTERS.launches.values())

    client.run(install)
    model = ELMRegressor(device="cuda", **FIXED).fit(
        da.from_array(X[:900], chunks=(150, 4)), y[:900]
    )
    assert sum(client.run(launches).values()) >= 6
    assert sorted(client.run(gpus_used).values()) == [[0], [1]]
    assert_allclose(
        model.coef_, ELMRegressor(device="cpu", **FIXED).fit(X[:900], y[:900]).coef_, atol=1e-8
    )
