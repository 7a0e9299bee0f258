"""Files that earlier releases wrote. Nothing here depends on which nodes a seed draws."""

import json

import numpy as np
import pytest
from sklearn.base import is_classifier

import gpuelm
from tests.files import layout
from tests.files.fixtures.write import FIXTURES, FOLDER, current_format
from tests.files.models import data
from tests.files.stored import all_answers, go_on, read_inputs
from tests.files.variants import VARIANTS, labels, numbers


def each(pattern):
    return pytest.mark.parametrize("file", sorted(FOLDER.glob(pattern)), ids=lambda f: f.stem)


def expectation(file):
    return json.loads(file.with_suffix(".json").read_text())


def rounding(model):
    return 1e4 * np.finfo(getattr(model, "dtype_", "float64")).eps


def assert_answers(model, X, expected, rtol):
    found = all_answers(model, read_inputs(X))
    for name, stored in expected.items():
        value = np.array(stored["values"], stored["dtype"])
        if value.dtype.kind == "f":
            size = np.abs(value[np.isfinite(value)]).max(initial=0)
            np.testing.assert_allclose(
                found[name], value, 0, rtol * size, err_msg=name, strict=True
            )
        else:
            np.testing.assert_array_equal(found[name], value, err_msg=name, strict=True)


def test_every_kind_of_state_and_of_node_has_a_fixture_of_this_format(path):
    version = current_format(path)
    wanted = {f"format{version}_{name}" for name in FIXTURES}
    assert wanted <= {file.stem for file in FOLDER.glob("*.elm")}


def test_every_public_estimator_has_a_fixture_of_this_format(path):
    files = FOLDER.glob(f"format{current_format(path)}_*.elm")
    estimators = {name for name in gpuelm.__all__ if hasattr(getattr(gpuelm, name), "save")}
    assert {expectation(file)["estimator"] for file in files} == estimators


@each("*.elm")
def test_an_old_file_answers_as_it_did(file):
    model, expected = gpuelm.load(file), expectation(file)
    assert type(model).__name__ == expected["estimator"]
    assert_answers(model, expected["X"], expected["answers"], rounding(model))


def back_to_format_2(document):
    """Take out what format 3 added, which must say nothing that format 2 did not."""
    past = document["stream"] and document["stream"]["checkpoint"]["past"]
    for layer in [document["layer"], *([past["layer"]] if past else [])]:
        assert layer.pop("beyond") is None
        assert not layer["taper"] or layer["taper"].pop("cap") == 1e15
        assert layer.pop("effects") == []
        if (first := layer["stages"][0])["stage"] == "code":
            arrays = [*first.pop("far").values(), *first.pop("calendar").values()]
            assert not any(map(len, arrays))
    assert document["inputs"].pop("n_channels") is None
    assert not document["solution"] or document["solution"].pop("levels") is None
    for column in document["inputs"]["types"] or ():
        assert [column.pop(name) for name in ("order", "zone", "is_format_2")] == [None, None, True]
    if stream := document["stream"]:
        assert [stream.pop("level_rows"), stream["checkpoint"].pop("n_since")] == [None, 0]
        for part in filter(None, (stream, stream["checkpoint"], past)):
            assert "settings" not in part or part["settings"].pop("balances") is False
            if statistics := part["statistics"]:
                assert not any([statistics.pop("n_forgotten"), statistics.pop("is_estimated")])
    if "knots" in (document["uncertainty"] or {}):
        assert document["uncertainty"].pop("own") == []
    elif document["uncertainty"]:
        assert [document["uncertainty"].pop(name) for name in ("n_errors", "spread")] == [None] * 2
    assert document.pop("background") is None


def back_to_format_1(document):
    """Take out what format 2 added, which must say nothing that format 1 did not."""
    assert [document["layer"].pop("taper"), document["inputs"].pop("types")] == [None] * 2
    scaling, clip = document["layer"].pop("stages")
    assert [scaling.pop("stage"), clip["soft"]] == ["scale", scaling["kind"] == "robust"]
    document["layer"]["scaling"] = scaling
    assert not any(group.pop("stages") for group in document["layer"]["nodes"])
    if document["solution"]:
        assert document["solution"].pop("tensor_cores") is False
        assert document["solution"].pop("link") == "identity"
    assert document.pop("importances") is None
    if "lower" in (intervals := document["uncertainty"] or {}):
        np.testing.assert_equal(intervals.pop("lower"), intervals["upper"])
        intervals |= intervals.pop("upper")
    if stream := document["stream"]:
        assert stream["frame"].pop("linear") is None
        assert stream["checkpoint"].pop("past") is None
        for statistics in filter(None, (stream["statistics"], stream["checkpoint"]["statistics"])):
            assert not statistics.pop("missing").any()
            assert statistics.pop("coverage")["n_rows"] == statistics["n_rows"]
            assert [statistics["sample"].pop(name) for name in ("boost", "groups")] == [None] * 2
        if selection := stream["checkpoint"]["selection"]:
            (selection["alpha"],) = selection["alpha"]


@each("*.elm")
def test_nothing_in_a_file_is_lost_by_loading_it(file, path):
    gpuelm.load(file).save(path)
    old, new = (layout.decode(each.read_bytes()) for each in (file, path))
    new["written_by"] = old["written_by"]
    new["parameters"] = {name: new["parameters"][name] for name in old["parameters"]}
    if not file.name.startswith("format3"):
        back_to_format_2(new)
    if file.name.startswith("format1"):
        back_to_format_1(new)
    np.testing.assert_equal(new, old)


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_file_cannot_hold_what_came_later(version, path):
    later = FOLDER / f"format{version + 1}_regressor.elm"
    path.write_bytes(layout.encode(layout.decode(later.read_bytes()), version))
    with pytest.raises(gpuelm.ModelFileError, match="no part of this file's format"):
        gpuelm.load(path)


def test_an_old_file_may_have_a_blank_class(path):
    document = layout.decode((FOLDER / "format2_text_classes.elm").read_bytes())
    document["targets"]["classes"] = {"objects": ["", " ", "nan"]}
    path.write_bytes(layout.encode(document, 2))
    assert set(gpuelm.load(path).predict(data()[0])) == {"", " ", "nan"}


@pytest.mark.filterwarnings("ignore:.*(missing values|new levels)")
@pytest.mark.parametrize("name", ["table_regressor", "fixed_table_stream"])
def test_a_model_of_format_2_reads_its_columns_as_it_did(name):
    model, X = gpuelm.load(FOLDER / f"format2_{name}.elm"), VARIANTS[name].rows(20, seed=1)[0]
    answer = getattr(model, "decision_function", model.predict)

    def are_alike(column, first, second):
        return np.array_equal(*(answer(X.assign(**{column: x})) for x in (first, second)))

    assert are_alike("paid", X.paid, X.paid.dt.tz_convert("Asia/Tokyo"))
    assert are_alike("receipt", X.receipt, None)
    assert are_alike("town", "nan", "Nowhere") and not are_alike("town", "None", None)
    with pytest.raises(ValueError, match="'town' of X held text at fit"):
        answer(X.assign(town=3))


@each("*_stream.elm")
def test_an_old_stream_goes_on(file):
    model, expected = gpuelm.load(file), expectation(file)
    rtol = max(1e-7, rounding(model))
    assert_answers(go_on(model, expected["batch"]), expected["X"], expected["after"], rtol)
    if "later" in expected:
        go_on(model, expected["later_batch"])
        assert_answers(model, expected["X"], expected["later"], rtol)
    before = model.coef_
    variant = VARIANTS.get(file.stem.partition("_")[2])
    rows = variant.rows if variant else labels if is_classifier(model) else numbers
    model.partial_fit(*rows(900, seed=1))  # past a short stream's next checkpoint
    assert not np.array_equal(model.coef_, before)


@each("*_grown_regressor.elm")
def test_an_old_grown_model_grows_on_from_its_nodes(file):
    model, (X, y, _) = gpuelm.load(file), data(300)
    before = model.hidden_layer_.transform(X)
    after = model.set_params(max_hidden=20).fit(X, y).hidden_layer_.transform(X)
    assert after.shape[1] > before.shape[1]
    gaps = np.abs(before[:, :, None] - after[:, None, :]).max(axis=0)
    assert gaps.min(axis=1).max() < 1e-12
