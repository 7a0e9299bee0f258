"""The pictures show the fitted curves, and mark what was chosen."""

import sys

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import gpuelm
from gpuelm import ELMRegressor
from tests.files.models import GROWN, MODELS, SMALL, data
from tests.harness.tools import require_module

pytestmark = pytest.mark.filterwarnings("error::UserWarning:gpuelm.plot")

X, y, _ = data()


@pytest.fixture
def ax():
    return require_module("matplotlib.figure").Figure().subplots()


def assert_line(line, x, errors):
    np.testing.assert_array_equal(line.get_xdata(), x)
    np.testing.assert_array_equal(line.get_ydata(), np.where(np.isfinite(errors), errors, np.nan))


@pytest.mark.parametrize("name", ["grown_regressor", "grown_classifier"])
def test_growth_shows_both_errors_and_the_size_kept(name, ax):
    model = MODELS[name]()
    assert gpuelm.plot.growth(model, ax) is ax
    training, held_out, kept = ax.lines
    assert_line(training, model.history_["n_hidden"], model.history_["train_error"])
    assert_line(held_out, model.history_["n_hidden"], model.history_["loo_error"])
    assert kept.get_xdata()[0] == model.n_hidden_
    assert ("±1" in ax.get_ylabel()) == (name == "grown_classifier")


def test_growth_marks_the_target_on_a_logarithmic_axis(ax):
    model = gpuelm.GrowingELMRegressor(**GROWN, target_rmse=1e-3, alpha=0)
    gpuelm.plot.growth(model.fit(X[:, :1], np.sin(2 * X[:, 0])), ax)
    assert ax.lines[-1].get_ydata()[0] == 1e-3
    assert ax.get_yscale() == "log"


@pytest.mark.parametrize(
    ("name", "key", "label"),
    [
        ("regressor", "alpha", "alpha"),
        ("open_stream", "alpha", "alpha"),
        ("given_nodes_by_svd", "rank", "rank"),
        ("two_outputs_by_lanczos", "rank", "Lanczos steps"),
    ],
)
def test_selection_shows_the_curve_and_the_choice(name, key, label, ax):
    model = MODELS[name]()
    assert gpuelm.plot.selection(model, ax=ax) is ax
    curve, chosen = ax.lines
    assert_line(curve, model.selection_curve_[key], model.selection_curve_["error"])
    assert chosen.get_xdata()[0] == getattr(model, f"{key}_")
    assert (ax.get_xlabel(), ax.get_xscale()) == (label, "log" if key == "alpha" else "linear")


def test_a_perfect_fit_is_drawn_on_a_linear_axis(ax):
    gpuelm.plot.selection(ELMRegressor(**SMALL).fit(X, np.zeros(len(X))), ax)
    ax.figure.draw_without_rendering()
    assert ax.get_yscale() == "linear"


def test_without_axes_each_picture_gets_a_figure():
    require_module("matplotlib").use("agg")
    model = MODELS["regressor"]()
    first, second = (gpuelm.plot.selection(model).figure for _ in range(2))
    assert first is not second
    for figure in (first, second):
        require_module("matplotlib.pyplot").close(figure)


def test_errors_say_what_to_do(monkeypatch):
    model = MODELS["regressor"]()
    with pytest.raises(NotFittedError):
        gpuelm.plot.selection(ELMRegressor())
    with pytest.raises(TypeError, match="GrowingELMRegressor or GrowingELMClassifier"):
        gpuelm.plot.growth(model)
    with pytest.raises(ValueError, match="alpha='auto'"):
        gpuelm.plot.selection(ELMRegressor(**SMALL, alpha=1.0).fit(X, y))
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"pip install matplotlib"):
        gpuelm.plot.selection(model)
