"""What a fitted state answers for a batch of rows, on a device and in the caller's dtype."""

from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.data import Coding
from gpuelm.hidden.derivatives import derivatives_of
from gpuelm.hidden.scaling import HARD_LIMIT
from gpuelm.hidden.stages import dense
from gpuelm.prediction.contributions import explain
from gpuelm.prediction.state import Fitted, FittedLayer


def features(state: Fitted | FittedLayer, backend: Backend, dtype: str, X: Any) -> Array:
    return backend.cast(state.model.layer.on(backend).transform(X), dtype)


def derivatives(
    state: FittedLayer, backend: Backend, dtype: str, X: Any, *, columns: tuple[int, ...]
) -> Array:
    """The derivatives of H, with NaN for a row that has a gap in one of the columns."""
    xp, X = backend.xp, dense(X, backend)
    has_gap = xp.isnan(X[:, columns[0]]) | xp.isnan(X[:, columns[-1]])
    values = derivatives_of(state.layer, backend).of_features(X, columns)
    return backend.cast(xp.where(has_gap[:, None], np.nan, values), dtype)


def gradients(state: Any, backend: Backend, dtype: str, X: Any) -> Array:
    """The input gradients of a regressor's predictions, or of a classifier's logits."""
    xp, X, model, coding = backend.xp, dense(X, backend), state.model, state.schema.coding
    weights = (row[None, :] for row in xp.unstack(backend.upload(model.coef)))
    G = xp.stack([*derivatives_of(model.layer, backend).gradients(X, weights)], axis=1)
    if model.levels:
        order = model.uncrossing(
            backend, model.readouts(backend, model.layer.on(backend).filled(X))
        )
        G = xp.take_along_axis(G, order[..., None], axis=1)
    elif coding.kind != "regression" or model.link == "log":
        outputs = model.outputs(backend, model.layer.on(backend).filled(X))
        is_log = model.link == "log"
        G = G * outputs[..., None] if is_log else state.uncertainty.gradients(outputs, G, backend)
    is_category = np.zeros(X.shape[1], bool)
    for j, column in (state.schema.types or {}).items():
        is_category[j] = column.is_categorical or column.kind == "unused"
    G = xp.where((xp.isnan(X) | backend.upload(is_category))[:, None, :], np.nan, G)
    return backend.cast(G[:, 0, :] if is_vector(coding) else G, dtype)


def negative_error(state: Fitted, backend: Backend, dtype: str, X: Any) -> Array:
    """Minus an autoencoder's mean squared error in each row's scaled inputs."""
    xp, scaled = backend.xp, state.model.layer.on(backend).scaled(X)
    errors = xp.clip(state.model.outputs(backend, X) - scaled, -HARD_LIMIT, HARD_LIMIT)
    return backend.cast(-xp.mean(errors * errors, axis=1), dtype)


def predictions(state: Fitted, backend: Backend, dtype: str, X: Any) -> Array:
    outputs = state.model.outputs(backend, X)
    return backend.cast(outputs if state.schema.coding.shape else outputs[:, 0], dtype)


def _spread(state: Any, backend: Backend, X: Any) -> Array:
    """The factor on each row's error sizes, (n, K) or (n, 1)."""
    if spread := state.uncertainty.spread:
        return spread(backend, state.model.layer, X)
    return backend.zeros((X.shape[0], 1)) + 1


def bounds(state: Any, backend: Backend, dtype: str, X: Any, *, coverage: float) -> Array:
    """The two ends of each interval, along a last axis."""
    outputs, offsets = state.model.outputs(backend, X), backend.upload(np.array([-np.inf, np.inf]))
    if state.uncertainty.are_known:
        offsets = state.uncertainty.offsets(backend, outputs, coverage)
        offsets = offsets * _spread(state, backend, X)[..., None]
    ends = outputs[..., None] + offsets
    ends = backend.cast(backend.xp.maximum(ends, 0.0) if state.model.link == "log" else ends, dtype)
    return ends if state.schema.coding.shape else ends[:, 0, :]


def with_deviations(state: Any, backend: Backend, dtype: str, X: Any) -> Array:
    """The predictions and a new target's standard deviation, along a last axis."""
    outputs = state.model.outputs(backend, X)
    deviations = state.uncertainty.deviations(backend, outputs) * _spread(state, backend, X)
    deviations = deviations if state.uncertainty.are_known else deviations + np.inf
    both = backend.cast(backend.xp.stack([outputs, deviations], axis=-1), dtype)
    return both if state.schema.coding.shape else both[:, 0, :]


def is_vector(coding: Coding) -> bool:
    """Whether a row's prediction, or its logit, is one number."""
    return len(coding.labels) == 2 if coding.kind == "classes" else not coding.shape


def contributions(state: Any, backend: Backend, dtype: str, X: Any) -> Array:
    model, X = state.model, state.model.layer.on(backend).filled(X)
    calibration = None if state.schema.coding.kind == "regression" else state.uncertainty
    parts = explain(model, state.background, calibration, backend, X)
    return backend.cast(parts[:, 0, :] if is_vector(state.schema.coding) else parts, dtype)


def decisions(state: Fitted, backend: Backend, dtype: str, X: Any) -> Array:
    """Each row's code, or for multilabel targets its indicators."""
    return _decide(state.schema.coding, backend, state.model.outputs(backend, X))


def _decide(coding: Coding, backend: Backend, outputs: Array) -> Array:
    if coding.kind == "classes" and len(coding.labels) != 2:
        return backend.xp.argmax(outputs, axis=1)
    return backend.cast((outputs[:, 0] if coding.kind == "classes" else outputs) > 0, "int64")


def scores(state: Any, backend: Backend, dtype: str, X: Any, *, form: str) -> Array:
    """A classifier's "logits", "probabilities" or their "logarithms"."""
    xp, coding, outputs = backend.xp, state.schema.coding, state.model.outputs(backend, X)
    values = state.uncertainty.logits(outputs, backend)
    if coding.kind == "classes" and len(coding.labels) == 2:
        if form == "logits":
            return backend.cast(values[:, 0], dtype)
        values = xp.concat([xp.zeros_like(values), values], axis=1)
    if form != "logits" and coding.kind == "classes":
        values -= xp.max(values, axis=1, keepdims=True)
        values -= xp.log(xp.sum(xp.exp(values), axis=1, keepdims=True))
    elif form != "logits":
        values = -xp.logaddexp(xp.zeros_like(values), -values)
    values = backend.cast(xp.exp(values) if form == "probabilities" else values, dtype)
    if coding.kind != "classes":
        return values
    # Where rounding has made a tie, the predicted class wins it.
    chosen = _decide(coding, backend, outputs)[:, None]
    first = xp.argmax(values, axis=1)[:, None]
    top = xp.take_along_axis(values, first, axis=1)
    wins = backend.arange(0, values.shape[1]) == xp.where(first == chosen, -1, chosen)
    next_up = xp.nextafter(top, xp.full_like(top, np.inf))  # from 0 a subnormal, which GPUs flush
    return xp.where(wins, xp.maximum(next_up, top + float(np.finfo(dtype).tiny)), values)
