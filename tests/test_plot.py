"""The pictures show the fitted curves, and mark what was chosen."""

import re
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


def test_selection_leaves_out_the_alphas_that_predict_the_mean(ax):
    model = ELMRegressor(50, random_state=0).fit(X, y)
    low, high = gpuelm.plot.selection(model, ax).get_xlim()
    assert low < model.alpha_ < high < model.selection_curve_["alpha"].max() / 1e4
    assert ax.get_ylim()[0] < model.selection_curve_["error"].min()


def test_importances_are_bars_under_the_columns_own_names(ax):
    names = ["$a", r"$\b$", "größe"]
    model = ELMRegressor(**SMALL).fit(require_module("pandas").DataFrame(X, columns=names), y)
    assert gpuelm.plot.importances(model, ax) is ax
    ax.figure.draw_without_rendering()  # it would fail on the names as mathematics
    bars = zip(ax.get_yticklabels(), ax.patches, strict=True)
    found = {label.get_text(): bar.get_width() for label, bar in bars}
    assert found == dict(zip(names, model.feature_importances_, strict=True))
    assert [*found.values()] == sorted(found.values())


@pytest.mark.parametrize(
    "options", [{}, {"solver": "sketch"}, {"solver": "lanczos"}, {"loss": "huber"}]
)
def test_the_progress_bar_has_a_stage_and_a_total(options, capsys):
    ELMRegressor(**SMALL, verbose=True, **options).fit(X, y)
    bars = [line for line in re.split("[\r\n]", capsys.readouterr().err) if line.strip()]
    assert len(bars) >= 2
    assert all(re.match(r"[A-Z][\w ]+: +\d+%.* \d+/\d+ ", bar) for bar in bars)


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
