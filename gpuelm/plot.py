"""Pictures of how a model was chosen, and of its reasons. They need the ``plot`` extra."""

from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
import scipy.sparse
from sklearn.base import is_classifier

from gpuelm._checks import check_number, import_optional
from gpuelm.backend import to_numpy
from gpuelm.data.frames import is_missing
from gpuelm.estimators.base import LayerEstimator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["contributions", "growth", "importances", "selection"]

_MAX_MARKED_POINTS = 40
_LOG_AXIS_RATIO = 10
_MAX_BARS, _MAX_REASONS = 30, 12


def contributions(model: Any, X: Any, row: int = 0, ax: "Axes | None" = None) -> "Axes":
    """Draw the 12 largest contributions to the answer for one row of X, by its position.

    Each bar is labelled with its column and the row's value. Of several classes the predicted one
    is shown, and of other outputs the first. Draws on `ax`, or on a new figure, and returns the
    axes.
    """
    baseline = _fitted(model, "baseline_", "contributions", "regressor or classifier of tables")
    one, values = _row_of(X, row)
    parts, title = np.atleast_2d(to_numpy(model.contributions(one))[0]), "contribution"
    output = int(np.argmax(baseline + parts.sum(axis=1))) if is_classifier(model) else 0
    if is_classifier(model):
        title += f" to the logit of {model.classes_[output if np.ndim(baseline) else 1]}"
    parts, start = parts[output], np.atleast_1d(baseline)[output]
    names = getattr(model, "feature_names_in_", [f"x{j}" for j in range(len(parts))])
    order = np.argsort(-np.abs(parts), kind="stable")[:_MAX_REASONS][::-1]
    ax = _axes(ax)
    ax.barh(range(len(order)), parts[order], color=np.where(parts[order] > 0, "C3", "C0"))
    labels = [f"{names[j]} = {_shown(values[j])}" for j in order]
    ax.set_yticks(range(len(order)), labels, parse_math=False, usetex=False)
    ax.axvline(0, color="0.3", linewidth=0.8)
    label = f"{title} (from {start:.4g} to {start + parts.sum():.4g})"
    ax.set_xlabel(label, parse_math=False, usetex=False)
    return ax


def _row_of(X: Any, row: int) -> tuple[Any, Any]:
    """One row as a table of X's own kind, and its values."""
    n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
    row = check_number("row", row, low=-n_rows, high=n_rows - 1, integer=True) % n_rows
    frame = nw.from_native(X, pass_through=True, eager_only=True)
    if isinstance(frame, nw.DataFrame):
        return frame[row : row + 1].to_native(), frame.row(row)
    one = (X.tocsr() if scipy.sparse.issparse(X) else X)[row : row + 1]
    if isinstance(one, list | tuple):
        return one, one[0]
    return one, (one.toarray() if scipy.sparse.issparse(one) else to_numpy(one))[0]


def _shown(value: Any) -> str:
    if is_missing(value):
        return "missing"
    return f"{value:.6g}" if isinstance(value, float | np.floating) else f"{value!s:.40}"


def growth(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw a growing model's training and leave-one-out errors against its number of nodes.

    A dashed line marks the size that was kept, and a dotted one ``target_rmse``. Draws on `ax`, or
    on a new figure, and returns the axes.
    """
    history = _fitted(model, "history_", "growth", "GrowingELMRegressor or GrowingELMClassifier")
    ax = _axes(ax)
    names = {"train_error": "training", "loo_error": "leave-one-out"}
    shown = [_curve(ax, history["n_hidden"], history[key], label) for key, label in names.items()]
    ax.axvline(model.n_hidden_, color="0.3", linestyle="--", label=f"kept: {model.n_hidden_}")
    if target := getattr(model, "target_rmse", None):
        ax.axhline(target, color="0.3", linestyle=":", label=f"target: {target:.3g}")
    _integer_ticks(ax)
    _label_axes(ax, "hidden nodes", "RMSE", model, np.concatenate(shown))
    return ax


def importances(model: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw a bar for each of the 30 largest ``feature_importances_``, the largest on top.

    Draws on `ax`, or on a new figure, and returns the axes.
    """
    shares = _fitted(model, "feature_importances_", "importances", "regressor or classifier")
    names = getattr(model, "feature_names_in_", [f"x{j}" for j in range(len(shares))])
    ax = _axes(ax)
    order = np.argsort(-shares, kind="stable")[:_MAX_BARS][::-1]
    ax.barh(range(len(order)), shares[order])
    ax.set_yticks(range(len(order)), [names[j] for j in order], parse_math=False, usetex=False)
    note = f" (the largest of {len(shares):,})" if len(shares) > _MAX_BARS else ""
    ax.set_xlabel(f"importance{note}")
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
        _integer_ticks(ax)
    shown = _curve(ax, values, curve["error"], "out-of-sample error")
    chosen = np.unique(chosen).tolist()  # with alpha="each" there are several
    ends = [format(value, ".3g" if name == "alpha" else "") for value in chosen]
    legend = f"chosen: {ends[0]} to {ends[-1]}" if len(chosen) > 1 else f"chosen: {ends[0]}"
    for value in chosen:
        ax.axvline(value, color="0.3", linestyle="--", label=legend if value == chosen[0] else None)
    if name == "alpha":
        shown = _zoom(ax, values, curve["error"], chosen)
    loss = getattr(model, "loss", "squared_error")
    y_name = "mean squared error" if loss == "squared_error" else f"mean {loss} loss"
    _label_axes(ax, name, y_name, model, shown)
    if name == "alpha" and len(shown) and shown.max() > shown.min():
        ax.dataLim.intervaly = shown.min(), shown.max()
        ax.autoscale_view(scalex=False)
    return ax


def _zoom(ax: "Axes", alphas: np.ndarray, errors: np.ndarray, chosen: list[float]) -> np.ndarray:
    """Crop large alphas whose error is over halfway to the last one's. Return the errors shown."""
    finite = np.isfinite(errors)
    alphas, errors = alphas[finite], errors[finite]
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
    pyplot = import_optional("matplotlib.pyplot", "gpuelm.plot needs matplotlib")
    return pyplot.subplots(layout="constrained")[1]


def _curve(ax: "Axes", x: np.ndarray, errors: np.ndarray, label: str) -> np.ndarray:
    """Draw a line with gaps where the error is not finite, and return the errors that it shows."""
    finite = np.isfinite(errors)
    marker = "." if finite.sum() <= _MAX_MARKED_POINTS else ""
    ax.plot(x, np.where(finite, errors, np.nan), marker=marker, label=label)
    return errors[finite]


def _integer_ticks(ax: "Axes") -> None:
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)


def _label_axes(ax: "Axes", x_name: str, y_name: str, model: Any, errors: np.ndarray) -> None:
    positive = errors[errors > 0]
    if len(positive) and positive.max() / _LOG_AXIS_RATIO > positive.min():
        ax.set_yscale("log")
    ax.set_xlabel(x_name)
    ax.set_ylabel(f"{y_name} of the ±1 targets" if is_classifier(model) else y_name)
    ax.grid(alpha=0.3)
    ax.legend()
