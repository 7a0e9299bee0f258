"""Pictures of how a model was chosen. They need the ``plot`` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_classifier

from gpuelm.estimators.base import LayerEstimator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["growth", "importances", "selection"]

# Short curves get a dot at each point. Errors that span a larger ratio get a logarithmic axis.
_FEW_POINTS, _WIDE_RATIO = 40, 10
_MOST_BARS = 30


def growth(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw a growing model's training and leave-one-out errors against its number of nodes.

    A dashed line marks the size that was kept, and a dotted one ``target_rmse``. Draws on `ax`, or
    on a new figure, and returns the axes.
    """
    history = _fitted(model, "history_", "growth", "GrowingELMRegressor or GrowingELMClassifier")
    ax, sizes = _axes(ax), history["n_hidden"]
    names = {"train_error": "training", "loo_error": "leave-one-out"}
    shown = [_curve(ax, sizes, history[key], label) for key, label in names.items()]
    ax.axvline(model.n_hidden_, color="0.3", linestyle="--", label=f"kept: {model.n_hidden_}")
    if target := getattr(model, "target_rmse", None):
        ax.axhline(target, color="0.3", linestyle=":", label=f"target: {target:.3g}")
    _whole_ticks(ax)
    _finish(ax, "hidden nodes", "RMSE", model, np.concatenate(shown))
    return ax


def importances(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw a bar for each of the 30 largest ``feature_importances_``, the largest on top.

    Draws on `ax`, or on a new figure, and returns the axes.
    """
    shares = _fitted(model, "feature_importances_", "importances", "regressor or classifier")
    names = getattr(model, "feature_names_in_", [f"x{j}" for j in range(len(shares))])
    ax, order = _axes(ax), np.argsort(-shares, kind="stable")[:_MOST_BARS][::-1]
    ax.barh(range(len(order)), shares[order])
    ax.set_yticks(range(len(order)), [names[j] for j in order], parse_math=False, usetex=False)
    ax.set_xlabel("importance" + f" (the largest of {len(shares):,})" * (len(shares) > _MOST_BARS))
    return ax


def selection(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw the estimated error of each alpha or rank that was tried, and mark the one chosen.

    Draws on `ax`, or on a new figure, and returns the axes.
    """
    curve = _fitted(model, "selection_curve_", "selection", "ELMRegressor or ELMClassifier")
    if curve is None:
        raise ValueError(
            "This model has no selection curve, as its fit chose neither alpha nor the rank. Fit "
            "it with alpha='auto', or for solver='svd' and 'lanczos' with rank='auto'."
        )
    ax = _axes(ax)
    if "alpha" in curve:
        name, values, chosen = "alpha", curve["alpha"], model.alpha_
        ax.set_xscale("log")
    else:
        name = "Lanczos steps" if model.solver_ == "lanczos" else "rank"
        values, chosen = curve["rank"], model.rank_
        _whole_ticks(ax)
    shown = _curve(ax, values, curve["error"], "out-of-sample error")
    chosen = np.unique(chosen).tolist()  # with alpha="each" there are several
    ends = [
        f"{value:.3g}" if name == "alpha" else f"{value}"
        for value in sorted({chosen[0], chosen[-1]})
    ]
    for value in chosen:
        label = f"chosen: {' to '.join(ends)}" if value == chosen[0] else None
        ax.axvline(value, color="0.3", linestyle="--", label=label)
    if name == "alpha":
        shown = _zoom(ax, values, curve["error"], chosen)
    loss = getattr(model, "loss", "squared_error")
    _finish(
        ax,
        name,
        "mean squared error" if loss == "squared_error" else f"mean {loss} loss",
        model,
        shown,
    )
    if name == "alpha" and len(shown) and shown.max() > shown.min():
        ax.dataLim.intervaly = shown.min(), shown.max()
        ax.autoscale_view(scalex=False)
    return ax


def _zoom(ax: "Axes", alphas: np.ndarray, errors: np.ndarray, chosen: list[float]) -> np.ndarray:
    """Leave out the large alphas at which most of the gain is lost. Return the errors shown."""
    known = np.isfinite(errors)
    alphas, errors = alphas[known], errors[known]
    if len(alphas) < 2:
        return errors
    useful = alphas[errors <= errors.min() + (errors[-1] - errors.min()) / 2]
    shown = alphas <= max(3 * useful.max(), 100 * min(chosen), *chosen)
    ax.set_xlim(min(alphas[0], *chosen) / 1.5, max(alphas[shown].max(initial=0), *chosen) * 1.5)
    return errors[shown]


def _fitted(model: Any, attribute: str, function: str, wanted: str) -> Any:
    if not isinstance(model, LayerEstimator) or not hasattr(type(model), attribute):
        raise TypeError(f"plot.{function} takes a fitted {wanted}, not {type(model).__name__}.")
    return getattr(model, attribute)


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        pyplot = import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError(
            "gpuelm.plot needs matplotlib. Install it with: pip install matplotlib"
        ) from error
    return pyplot.subplots(layout="constrained")[1]


def _curve(ax: "Axes", x: np.ndarray, errors: np.ndarray, label: str) -> np.ndarray:
    """Draw a line with gaps where no error is known, and return the errors that it shows."""
    known = np.isfinite(errors)
    marker = "." if known.sum() <= _FEW_POINTS else ""
    ax.plot(x, np.where(known, errors, np.nan), marker=marker, label=label)
    return errors[known]


def _whole_ticks(ax: "Axes") -> None:
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)


def _finish(ax: "Axes", x_name: str, y_name: str, model: Any, errors: np.ndarray) -> None:
    positive = errors[errors > 0]
    if len(positive) and positive.max() / _WIDE_RATIO > positive.min():
        ax.set_yscale("log")
    ax.set_xlabel(x_name)
    ax.set_ylabel(f"{y_name} of the ±1 targets" if is_classifier(model) else y_name)
    ax.grid(alpha=0.3)
    ax.legend()
