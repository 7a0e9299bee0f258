"""What a fitted state answers for a batch of rows, on a device and in the caller's dtype."""

from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.data import Coding
from gpuelm.training.state import Fitted, FittedLayer


def features(state: FittedLayer, backend: Backend, dtype: str, X: Any) -> Array:
    return backend.cast(state.layer.on(backend).transform(X), dtype)


def predictions(state: Fitted, backend: Backend, dtype: str, X: Any) -> Array:
    outputs = state.model.outputs(backend, X)
    return backend.cast(outputs if state.schema.coding.shape else outputs[:, 0], dtype)


def bounds(state: Any, backend: Backend, dtype: str, X: Any, *, coverage: float) -> Array:
    """The two ends of each interval, along a last axis."""
    outputs = state.model.outputs(backend, X)
    ends = backend.cast(state.uncertainty.ends(backend, outputs, coverage), dtype)
    return ends if state.schema.coding.shape else ends[:, 0, :]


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
    values = state.uncertainty.logits(outputs, xp)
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
    chosen, first = _decide(coding, backend, outputs)[:, None], xp.argmax(values, axis=1)[:, None]
    top = xp.take_along_axis(values, first, axis=1)
    wins = backend.arange(0, values.shape[1]) == xp.where(first == chosen, -1, chosen)
    next_up = xp.nextafter(top, xp.full_like(top, np.inf))  # from 0 a subnormal, which GPUs flush
    return xp.where(wins, xp.maximum(next_up, top + float(np.finfo(dtype).tiny)), values)
