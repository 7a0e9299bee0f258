"""What every estimator shares: its one state attribute, and mapping new rows through a layer."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from os import PathLike
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import validate_data

from gpuelm.backend import CPU, Array, Backend, Resources, choose_backend
from gpuelm.backend.devices import check_device
from gpuelm.backend.errors import memory_advice
from gpuelm.data import NO_TARGETS, Rows, Schema, Table, Types, check_table, is_dask
from gpuelm.data.inputs import as_array
from gpuelm.data.settling import column_types, n_columns_of, require_numbers
from gpuelm.estimators.parameters import read_count, read_layer, read_memory_limit
from gpuelm.estimators.surprises import warn_of_gaps, warn_of_new_levels
from gpuelm.files.storage import save
from gpuelm.hidden.mapping import map_rows
from gpuelm.hidden.spec import LayerSpec
from gpuelm.planner.costs import mapping_flops
from gpuelm.planner.rows import read_bytes
from gpuelm.prediction.answers import decisions, features
from gpuelm.prediction.state import Fitted, FittedLayer

_FEW_ROWS = 16
_USUAL_RESOURCES = ("auto", "auto"), ("cpu", "auto")


def read_only(value: Any) -> Any:
    """A view of an array, or of a dict's arrays, through which the fitted state cannot change."""
    if isinstance(value, dict):
        return {name: read_only(array) for name, array in value.items()}
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def fitted(path: str) -> Any:
    """A read-only attribute that lies at this dotted path of the fitted state."""
    return property(lambda self: read_only(attrgetter(path)(self._fitted())))


class UnavailableError(AttributeError, ValueError):
    """``hasattr`` sees a missing method, and a caller sees why."""


class Transformer(TransformerMixin):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class LayerEstimator(BaseEstimator):
    """Fitted attributes are properties of ``_state``, so that a failed fit changes none of them."""

    _state: Any
    #: The ``device`` at the last fit. Prediction does not repeat its warning about that device.
    _tried_device: str | None = None

    n_features_in_: int = fitted("schema.n_features")
    device_: str = fitted("model.device")

    #: The class of the fitted layers that ``init`` may be.
    _layer_class: str | None = None

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Keep each of a constructor's ``locals()`` unchecked, as scikit-learn asks."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def __sklearn_clone__(self) -> Self:
        """A layer that is given as ``init`` stays fitted."""
        fresh: Any = super().__sklearn_clone__()
        if isinstance(init := getattr(self, "init", None), BaseEstimator):
            fresh.init = init
        return fresh

    def _given_layer(self) -> Any:
        """The fitted transformer that ``init`` holds, if it holds one."""
        init = getattr(self, "init", None)
        init = init.estimator if isinstance(init, FrozenEstimator) else init
        if not (self._layer_class and isinstance(init, BaseEstimator)):
            return None
        if self._layer_class not in (cls.__name__ for cls in type(init).__mro__):
            raise ValueError(
                f"init may be a fitted {self._layer_class}, not {type(init).__name__}."
            )
        if not init.__sklearn_is_fitted__():
            raise NotFittedError(
                f"The {self._layer_class} in init is not fitted. Fit it first. A parameter grid "
                "makes unfitted clones, so there wrap it in sklearn.frozen.FrozenEstimator."
            )
        return init

    def _layer_spec(self) -> LayerSpec:
        given = self._given_layer()
        return LayerSpec.of_layer(given._fitted().layer) if given else self._drawn_spec()

    def _drawn_spec(self) -> LayerSpec:
        return read_layer(self, read_count(self, "n_hidden"))

    def _training_rows(self, X: Any, *, is_batch: bool = False) -> tuple[Any, Schema]:
        """X for a new model, and its columns. A given layer has settled those."""
        if given := self._given_layer():
            X = self._as_rows(X, given._fitted().schema)[0]
            given._check_columns(X)
            return X, given._fitted().schema
        X, n_channels = self._as_rows(X)
        return X, Schema(0, None, NO_TARGETS, self._column_types(X, is_batch=is_batch), n_channels)

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = not isinstance(getattr(self, "init", None), Mapping)
        return tags

    def _fitted(self) -> Any:
        try:
            return self._state
        except AttributeError:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            ) from None

    def _resources(self) -> Resources:
        limit = read_memory_limit(getattr(self, "memory_limit", "auto"))
        return Resources(check_device(self.device), limit)

    def _keep(self, state: Any) -> Self:
        """Store the state of a fit that has succeeded, and return the estimator."""
        self._state, self._tried_device = state, self.device
        return self

    @property
    def feature_names_in_(self) -> np.ndarray:
        names = self._fitted().schema.names
        if names is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns.")
        return read_only(names)

    @feature_names_in_.setter
    def feature_names_in_(self, names: Any) -> None:
        """SHAP sets its copy's names to None, so that it can pass bare arrays."""
        state = self._fitted()
        names = None if names is None else np.array(names, object)
        if names is not None and names.shape != (state.schema.n_features,):
            raise ValueError(f"feature_names_in_ needs {state.schema.n_features} names, or None.")
        self._state = replace(state, schema=replace(state.schema, names=names))

    def save(self, path: str | PathLike[str], *, training_state: bool = True) -> None:
        """Write the fitted estimator to one file, which ``gpuelm.load`` opens in any later release.

        If the save fails or is interrupted, a file already at `path` stays whole. A stream's file
        holds its statistics and some training rows, so that ``partial_fit`` can go on;
        ``training_state=False`` leaves those out.
        """
        save(self, path, training_state)

    def _as_rows(self, X: Any, schema: Schema | None = None) -> tuple[Any, int]:
        """X as a table or a matrix, and the number of channels if its rows are series."""
        return as_array(X), 0

    def _column_types(self, X: Any, *, is_batch: bool = False) -> Types | None:
        """The types for a new model. The user's own nodes take complete numbers alone."""
        if isinstance(getattr(self, "init", None), Mapping):
            require_numbers(X, self.categorical_features)
            return None
        return column_types(X, self.categorical_features, is_batch=is_batch)

    def _check_columns(self, X: Any) -> None:
        """Check that X has the columns of the training data, by name and by number."""
        schema = self._fitted().schema
        if not isinstance(X, np.ndarray) and is_dask(X):
            from gpuelm.data.distributed import example_row

            X = example_row(X)
        if hasattr(X, "columns") or schema.names is not None:
            validate_data(self, as_array(X), reset=False, skip_check_array=True)
        if (n_features := n_columns_of(X)) != schema.n_features:
            raise ValueError(
                f"X has {n_features} features, but {type(self).__name__} is expecting "
                f"{schema.n_features} features as input."
            )

    def _answer(self, X: Any, question: Callable[..., Array], differentiates: bool = False) -> Any:
        """Apply a function of ``prediction.answers`` to X's rows. Return the kind of array X is.

        If it `differentiates`, NaNs are passed on to it, and it needs room for H and its gradients.
        """
        X = self._as_rows(X, self._fitted().schema)[0]
        return self._answer_rows(X, question, differentiates)

    def _answer_rows(self, X: Any, question: Callable[..., Array], differentiates: bool) -> Any:
        state = self._fitted()  # read once, as another thread's partial_fit may swap it
        self._check_columns(X)
        if isinstance(X, np.ndarray) or not is_dask(X):
            table = check_table(X, state.schema.types)
            return self._answer_for(table, state, question, differentiates)
        from gpuelm.data.distributed import example_row, map_method

        light = copy.copy(self)  # a stream's statistics stay behind
        if not isinstance(state, FittedLayer):
            answers = state.model, state.uncertainty, None
            light._state = Fitted(state.schema, *answers, background=state.background)
        table = Table(np.asarray(example_row(X)))
        example = self._answer_for(table, state, question, differentiates)
        method = partial(light._answer_rows, question=question, differentiates=differentiates)
        return map_method(method, X, example)

    def _answer_for(
        self, table: Table, state: Any, question: Callable[..., Array], differentiates: bool
    ) -> Any:
        X, coding = table.X, state.schema.coding
        holder: Backend
        if self._needs_no_plan(X):
            result, holder = question(state, CPU, table.output_dtype, np.ascontiguousarray(X)), CPU
        else:
            result, holder = self._in_batches(table, state, question, differentiates)
        warn_of_new_levels(table, state.model.layer, state.schema.names)
        if question is decisions and coding.kind == "classes":
            with memory_advice(), holder.active():
                if coding.labels.dtype.kind not in "biuf":  # only numbers can stay on a device
                    return coding.labels[holder.to_host(result)]
                result = holder.take(holder.upload(coding.labels), result)
        return table.home.deliver(result, holder)

    def _needs_no_plan(self, X: Any) -> bool:
        """Whether X is a few complete rows for the CPU, too few to be worth planning batches."""
        where = self.device, getattr(self, "memory_limit", "auto")
        is_small = type(X) is np.ndarray and len(X) <= _FEW_ROWS
        is_usual = type(where[0]) is type(where[1]) is str and where in _USUAL_RESOURCES
        return is_small and is_usual and np.count_nonzero(np.isfinite(X)) == X.size

    def _in_batches(
        self, table: Table, state: Any, question: Callable[..., Array], differentiates: bool
    ) -> tuple[Array, Backend]:
        resources, model, schema = self._resources(), state.model, state.schema
        rows = Rows(table.X, home=table.home.backend, read_bytes=read_bytes(resources.memory_limit))
        depth = min(model.layer.depth, rows.row_bytes // 8)  # a sparse row has few entries
        flops = rows.n_rows * mapping_flops(rows.home, depth, model.layer.n_nodes)
        n_bytes = rows.n_rows * rows.row_bytes
        if question is features:  # H comes back
            n_bytes += 8 * rows.n_rows * model.layer.n_nodes
        warn = model.device != "cpu" or resources.device != self._tried_device
        backend = choose_backend(resources.device, rows.home, flops, n_bytes, warn=warn)
        coding, compute = schema.coding, partial(question, state, backend, table.output_dtype)
        layer, n_outputs = model.layer, coding.n_outputs or model.layer.n_inputs
        if differentiates:
            n_outputs = 2 * layer.n_columns + (4 + coding.n_outputs) * layer.n_inputs
            layer = layer.filling()
        elif question is features:
            n_outputs = layer.n_columns // 2
        gaps: set[int] | None = None if schema.types is None else set()
        with memory_advice(), backend.active():
            limit = resources.memory_limit
            result = map_rows(rows, layer, backend, compute, n_outputs, schema.names, limit, gaps)
        if gaps:
            warn_of_gaps(gaps, model.layer, schema.names)
        return result


class RandomNodes(LayerEstimator):
    """An estimator whose layer is drawn, or given, as its parameters say."""

    scaling_: str | None = fitted("model.layer.scaler.kind")
    init_: str = fitted("model.layer.init")
    gain_: float = fitted("model.layer.gain")
    direct_links_: bool = fitted("model.layer.direct_links")
    dtype_: str = fitted("model.layer.dtype")
