"""``partial_fit``: when it exists, and what a batch must agree on with the stream so far."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuelm._cache import ProcessLock
from gpuelm._checks import draw_seed
from gpuelm.backend import to_numpy
from gpuelm.data import Schema, Types, distinct_labels, read_dataset, union
from gpuelm.data.settling import later_types
from gpuelm.estimators.parameters import LOSSES
from gpuelm.hidden.nodes import Nodes
from gpuelm.training.job import Settings
from gpuelm.training.models.streams.levels import LevelRows
from gpuelm.training.models.streams.stream import Stream, stream_backend
from gpuelm.training.models.streams.update import (
    Update,
    add_batch,
    open_layer,
    require_stream_memory,
)

# Past this many levels in a column, those of no row that is still held are dropped.
_MOST_LEVELS = 20_000
# A lock cannot be an attribute, since estimators are copied and pickled.
_LOCKS: WeakKeyDictionary[Any, ProcessLock] = WeakKeyDictionary()


def turn_of(estimator: Any) -> AbstractContextManager[Any]:
    """This estimator's lock, so that threads add their batches one after another."""
    return _LOCKS.setdefault(estimator, ProcessLock())()


class UnavailableError(AttributeError, ValueError):
    """``hasattr`` sees a missing method, and a caller sees why."""


class when_resumable:
    """Hides ``partial_fit`` where it would drop earlier data or the solver cannot stream.

    scikit-learn's ``available_if`` would replace the message, which has to name the cure.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self._method
        if not isinstance(vars(estimator).get("_state"), Stream | None):
            raise UnavailableError(
                "partial_fit is not available: this model kept no statistics of its training data, "
                "which would be lost. Fit it with resumable=True (and save it with its "
                "training_state), or start a new model with partial_fit."
            )
        loss = getattr(estimator, "loss", None)
        if isinstance(loss, str) and loss in LOSSES[1:]:
            raise UnavailableError(
                f"partial_fit is not available with loss={loss!r}, which reads the rows many "
                "times. Use loss='squared_error', or fit on a file or a Dask collection."
            )
        if estimator.solver in ("svd", "lanczos", "sketch"):
            raise UnavailableError(
                f"partial_fit is not available with solver={estimator.solver!r}. Use "
                "solver='direct' or 'auto'."
            )
        return self._method.__get__(estimator, owner)


def _structure(settings: Settings) -> dict[str, Any]:
    """The parameters that the statistics so far depend on."""
    spec, init = settings.layer, settings.layer.init
    arrays = init.arrays if isinstance(init, Nodes) else None
    return {
        "n_hidden": spec.n_hidden,
        "activation": spec.activations,
        "init": (arrays.matrix.tobytes(), arrays.vector.tobytes()) if arrays else init,
        "gain": spec.gain,
        "scaling": spec.scaling,
        "direct_links": spec.direct_links,
        "fit_intercept": settings.intercept,
        "dtype": "float64" if settings.dtype == "auto" else settings.dtype,
    }


def _with_classes(schema: Schema, classes: np.ndarray | None) -> Schema:
    if classes is None or schema.coding.kind != "classes":
        return schema
    labels = union(schema.coding.labels, classes)
    is_wider = len(labels) > len(schema.coding.labels)
    return replace(schema, coding=replace(schema.coding, classes=labels)) if is_wider else schema


def _types(estimator: Any, X: Any, stream: Stream | None) -> Types | None:
    if stream is None:
        return estimator._column_types(X, is_batch=True)
    schema = stream.schema
    if schema.types is None:
        return None
    n_held = stream.n_buffered + (stream.level_rows.n_rows if stream.level_rows else 0)
    if any(len(column.levels) > _MOST_LEVELS + n_held for column in schema.types.values()):
        schema = schema.keeping_levels(stream.codes_in_use)
    return later_types(X, estimator.categorical_features, schema.types or {})


def next_stream(
    estimator: Any, X: Any, y: Any, weight: Any, classify: bool, classes: Any = None
) -> Stream:
    """The estimator's stream after this batch. Nothing is changed, whatever goes wrong."""
    stream: Stream | None = vars(estimator).get("_state")
    X, n_channels = estimator._as_rows(X, stream and stream.schema)
    settings = estimator._settings(stream="partial_fit")
    class_weight = getattr(estimator, "class_weight", None)
    if isinstance(class_weight, str) and class_weight == "balanced":
        raise ValueError(
            "class_weight='balanced' does not work with partial_fit, since the class counts are "
            "not known yet. Pass a dict, such as from sklearn.utils.compute_class_weight."
        )
    if stream is not None:
        before, now = _structure(stream.settings), _structure(settings)
        if changed := [name for name in now if now[name] != before[name]]:
            raise ValueError(
                f"{' and '.join(changed)} cannot change in the middle of a stream. Set it back, "
                "or call fit to start again."
            )
        estimator._check_columns(X)
    types = _types(estimator, X, stream)
    dataset = read_dataset(X, y, weight, classify, types, settings.resources.memory_limit)
    schema = dataset.schema.of_series(n_channels)
    if stream is not None:
        old, new = stream.schema.coding, schema.coding
        if (old.kind, old.shape) != (new.kind, new.shape):
            raise ValueError(
                f"The rows of y had the shape {old.shape} so far, but now {new.shape}. "
                "Every batch needs the same outputs."
            )
        schema = _with_classes(replace(stream.schema, types=types), new.classes)
    if classes is not None and schema.coding.kind == "classes":
        declared = distinct_labels(np.asarray(to_numpy(classes)).ravel())
        seen = dataset.schema.coding.labels
        if len(union(declared, seen)) > len(declared):
            unknown = np.setdiff1d(seen, declared).tolist()
            raise ValueError(f"y holds the labels {unknown}, which are not in classes. Add them.")
        schema = _with_classes(schema, declared)
    dataset = replace(dataset, schema=schema)
    source = dataset.weighted(class_weight, settings.forgetting, stream.n_rows if stream else 0)
    if source.n_rows == 0:
        if stream is None:
            raise ValueError("All weights are zero. A stream must start with a weight above zero.")
        return stream
    seed = draw_seed(estimator.random_state) if stream is None else stream.settings.options.seed
    warn = settings.resources.device != estimator._tried_device
    backend = stream_backend(settings, source.n_rows, source.home, warn, source.row_bytes)
    level_rows = LevelRows() if stream is None else stream.level_rows
    level_rows = level_rows and level_rows.after(source, schema, settings)
    update = Update(source, schema, settings.with_options(seed=seed), backend, level_rows)
    if stream is None or stream.settings.resources != settings.resources:
        require_stream_memory(update.job())
    return open_layer(update) if stream is None else add_batch(stream, update)
