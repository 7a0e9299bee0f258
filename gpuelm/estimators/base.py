"""What every estimator shares: its one state attribute, and mapping new rows through a layer."""

import copy
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from os import PathLike
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from gpuelm.backend import Array, choose_backend
from gpuelm.data import Rows, Table, check_table, is_dask
from gpuelm.files.storage import save
from gpuelm.hidden.mapping import map_rows
from gpuelm.planner.costs import mapping_flops
from gpuelm.planner.rows import read_bytes
from gpuelm.training.answers import decisions, features
from gpuelm.training.settings import read_resources
from gpuelm.training.state import Fitted, FittedLayer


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


class LayerEstimator(BaseEstimator):
    """Fitted attributes are properties of ``_state``, so that a failed fit changes none of them."""

    _state: Any
    #: The ``device`` parameter at the last fit, which has warned if it was not usable.
    _tried_device: str | None = None

    n_features_in_: int = fitted("schema.n_features")
    init_: str = fitted("model.layer.init")
    gain_: float = fitted("model.layer.gain")
    direct_links_: bool = fitted("model.layer.direct_links")
    dtype_: str = fitted("model.layer.dtype")
    device_: str = fitted("model.device")

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Keep each of a constructor's ``locals()`` unchecked, as scikit-learn asks."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fitted(self) -> Any:
        try:
            return self._state
        except AttributeError:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            ) from None

    def _keep(self, state: Any) -> Self:
        """End a fit that has succeeded."""
        self._state, self._tried_device = state, self.device
        return self

    @property
    def feature_names_in_(self) -> np.ndarray:
        names = self._fitted().schema.names
        if names is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns.")
        return read_only(names)

    def save(self, path: str | PathLike[str], *, training_state: bool = True) -> None:
        """Write the fitted estimator to one file, which ``gpuelm.load`` opens in any later release.

        If the save fails or is interrupted, a file already at `path` stays whole. A stream's file
        holds its statistics and some training rows, so that ``partial_fit`` can go on;
        ``training_state=False`` leaves those out.
        """
        save(self, path, training_state)

    def _check_columns(self, X: Any) -> Table:
        """Check that X has the columns of the training data, by name and by number."""
        schema = self._fitted().schema
        if hasattr(X, "columns") or schema.names is not None:
            validate_data(self, X, reset=False, skip_check_array=True)
        table = check_table(X)
        if table.X.shape[1] != schema.n_features:
            raise ValueError(
                f"X has {table.X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{schema.n_features} features as input."
            )
        return table

    def _answer(self, X: Any, question: Callable[..., Array]) -> Any:
        """Apply a function of ``training.answers`` to X's rows. Return the kind of array X is."""
        state = self._fitted()  # read once, as another thread's partial_fit may swap it
        if not isinstance(X, np.ndarray) and is_dask(X):
            from gpuelm.data.distributed import map_method

            light = copy.copy(self)  # a stream's statistics stay behind
            if not isinstance(state, FittedLayer):
                light._state = Fitted(state.schema, state.model, state.uncertainty)
            return map_method(partial(light._answer, question=question), X)
        table, resources, model = self._check_columns(X), read_resources(self), state.model
        rows = Rows(table.X, home=table.home.backend, read_bytes=read_bytes(resources.memory_limit))
        flops = rows.n_rows * mapping_flops(rows.home, rows.n_features, model.layer.n_nodes)
        warn = model.device != "cpu" or resources.device != self._tried_device
        backend = choose_backend(resources.device, rows.home, flops, warn=warn)
        coding, compute = state.schema.coding, partial(question, state, backend, table.output_dtype)
        n_outputs = model.layer.n_columns // 2 if question is features else coding.n_outputs
        with backend.active():
            job = compute, n_outputs, state.schema.names, resources.memory_limit
            result, holder = map_rows(rows, model.layer, backend, *job)
            if question is decisions and coding.kind == "classes":
                if coding.labels.dtype.kind not in "biuf":  # only numbers can stay on a device
                    return coding.labels[holder.to_host(result)]
                result = holder.take(holder.upload(coding.labels), result)
        return table.home.deliver(result, holder)
