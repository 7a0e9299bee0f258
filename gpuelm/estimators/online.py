"""``partial_fit`` and ``forget``: what a batch must agree on with the stream so far."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuelm._cache import ProcessLock
from gpuelm._checks import draw_seed
from gpuelm.backend import to_numpy
from gpuelm.data import Coding, Schema, Types, distinct_labels, read_dataset, union
from gpuelm.data.settling import later_types
from gpuelm.estimators.base import UnavailableError
from gpuelm.estimators.parameters import LOSSES
from gpuelm.hidden.comparison import are_one_map
from gpuelm.hidden.nodes import Nodes
from gpuelm.training.job import Settings
from gpuelm.training.models.streams.levels import LevelRows
from gpuelm.training.models.streams.removal import without_rows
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
        "dtype": settings.precise_dtype,
    }


def _with_classes(schema: Schema, classes: np.ndarray | None) -> Schema:
    if classes is None or schema.coding.kind != "classes":
        return schema
    labels = union(schema.coding.labels, classes)
    is_wider = len(labels) > len(schema.coding.labels)
    return replace(schema, coding=replace(schema.coding, classes=labels)) if is_wider else schema


def _later_types(estimator: Any, X: Any, stream: Stream) -> Types | None:
    schema = stream.schema
    if schema.types is None or stream.settings.layer.fixed:
        return schema.types
    n_held = stream.n_buffered + (stream.level_rows.n_rows if stream.level_rows else 0)
    if any(len(column.levels) > _MOST_LEVELS + n_held for column in schema.types.values()):
        schema = schema.keeping_levels(stream.codes_in_use)
    return later_types(X, estimator.categorical_features, schema.types or {})


def _check_structure(stream: Stream, settings: Settings) -> None:
    before, now = _structure(stream.settings), _structure(settings)
    changed = [name for name in now if now[name] != before[name]]
    if not are_one_map(stream.settings.layer.fixed, settings.layer.fixed):
        changed = ["init"]
    if changed:
        raise ValueError(
            f"{' and '.join(changed)} cannot change in the middle of a stream. Set it back, or "
            "call fit to start again."
        )


def _check_outputs(old: Coding, new: Coding) -> None:
    if (old.kind, old.shape) != (new.kind, new.shape):
        raise ValueError(
            f"The rows of y had the shape {old.shape} so far, but now {new.shape}. Every batch "
            "needs the same outputs."
        )


def _class_weight(estimator: Any, settings: Settings, coding: Coding) -> Any:
    """The weights that go into the sums."""
    if settings.balances and coding.kind == "multilabel":
        raise ValueError(
            "In a stream, class_weight='balanced' does not work with multilabel targets. Pass a "
            "dict for each label."
        )
    return None if settings.balances else getattr(estimator, "class_weight", None)


def exact_stream(estimator: Any, action: str) -> Stream:
    """The estimator's stream, if it holds plain sums over its rows."""
    stream = estimator._fitted()
    if not isinstance(stream, Stream):
        raise ValueError(
            f"{action} needs a model that kept the statistics of its rows. Fit it with "
            "resumable=True or by partial_fit, and save it with its training_state."
        )
    if min(stream.settings.forgetting, stream.checkpoint.settings.forgetting) < 1:
        raise ValueError(
            f"{action} does not work with forgetting below 1, which makes a row's weight depend on "
            "when it came. Fit with forgetting=1."
        )
    if estimator._settings(stream="partial_fit").balances and not stream.settings.balances:
        raise ValueError(
            f"{action} does not work on this model, whose sums were not kept for "
            "class_weight='balanced'. Fit it again, or pass the weights as a dict."
        )
    return stream


def forgetting_stream(estimator: Any, X: Any, y: Any, weight: Any) -> Stream:
    """The estimator's stream without these rows. Nothing is changed, whatever goes wrong."""
    stream = exact_stream(estimator, "forget")
    schema, limit = stream.schema, stream.settings.resources.memory_limit
    X = estimator._as_rows(X, schema)[0]
    estimator._check_columns(X)
    dataset = read_dataset(X, y, weight, schema.coding.kind != "regression", schema.types, limit)
    _check_outputs(schema.coding, dataset.schema.coding)
    if _with_classes(schema, dataset.schema.coding.classes) is not schema:
        unknown = np.setdiff1d(dataset.schema.coding.labels, schema.coding.labels).tolist()
        raise ValueError(f"y holds the labels {unknown}, so this model was never given those rows.")
    class_weight = _class_weight(estimator, stream.settings, schema.coding)
    source = replace(dataset, schema=schema).weighted(class_weight)
    return without_rows(stream, source) if source.n_rows else stream


def next_stream(
    estimator: Any, X: Any, y: Any, weight: Any, classify: bool, classes: Any = None
) -> Stream:
    """The estimator's stream after this batch. Nothing is changed, whatever goes wrong."""
    stream: Stream | None = vars(estimator).get("_state")
    settings = estimator._settings(stream="partial_fit")
    if stream is None:
        X, columns = estimator._training_rows(X, is_batch=True)
    else:
        X = estimator._as_rows(X, stream.schema)[0]
        _check_structure(stream, settings)
        estimator._check_columns(X)
        columns = replace(stream.schema, types=_later_types(estimator, X, stream))
    dataset = read_dataset(X, y, weight, classify, columns.types, settings.resources.memory_limit)
    schema = dataset.schema.under(columns)
    if stream is not None:
        _check_outputs(columns.coding, schema.coding)
        schema = _with_classes(columns, schema.coding.classes)
    class_weight = _class_weight(estimator, settings, schema.coding)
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
