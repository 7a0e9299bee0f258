"""What every estimator shares: its one state attribute, and mapping new rows through a layer."""

from collections.abc import Callable
from os import PathLike
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from gpuelm.backend.devices import choose_backend
from gpuelm.backend.portable import Array, Backend
from gpuelm.data.inputs import Table, check_table, is_dask
from gpuelm.data.source import Rows
from gpuelm.files.storage import save
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import map_rows
from gpuelm.planner.costs import mapping_flops
from gpuelm.planner.rows import read_bytes
from gpuelm.training.settings import read_resources


def read_only(value: Any) -> Any:
    """A view of an array, or of a dict's arrays, through which the fitted state cannot change."""
    if isinstance(value, dict):
        return {name: read_only(array) for name, array in value.items()}
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


class LayerEstimator(BaseEstimator):
    """Fitted attributes are properties of ``_state``, so that a failed fit changes none of them."""

    _state: Any
    #: The ``device`` parameter at the last fit, which has warned if it was not usable.
    _tried_device: str | None = None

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

    def _layer(self) -> Layer:
        raise NotImplementedError

    @property
    def n_features_in_(self) -> int:
        return self._fitted().schema.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        names = self._fitted().schema.names
        if names is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns.")
        return read_only(names)

    @property
    def init_(self) -> str:
        return self._layer().init

    @property
    def gain_(self) -> float:
        return self._layer().gain

    @property
    def direct_links_(self) -> bool:
        return self._layer().direct_links

    @property
    def dtype_(self) -> str:
        return self._layer().dtype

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

    def _lazily(self, method: str, X: Any, *args: Any) -> Any:
        """The lazy result of a method if X is a Dask collection, and otherwise None."""
        if isinstance(X, np.ndarray) or not is_dask(X):
            return None
        from gpuelm.data.distributed import map_method

        return map_method(self._portable(), method, X, *args)

    def _portable(self) -> "LayerEstimator":
        """An estimator that answers as this one does now, and is light to send to workers."""
        return self._snapshot()

    def _snapshot(self) -> Self:
        """A shallow copy, whose state another thread's ``partial_fit`` cannot swap."""
        light = object.__new__(type(self))
        light.__dict__.update(vars(self))
        return light

    def _map(
        self,
        table: Table,
        layer: Layer,
        fitted_on: str,
        prepare: Callable[[Backend], Callable[[Any], Array]],
        n_outputs: int,
        labels: np.ndarray | None = None,
    ) -> Any:
        """Apply ``prepare(backend)`` to X's rows, and return the kind of array that X is.

        With `labels`, the results are positions among them. Only numbers can stay on a device.
        """
        resources, home, X = read_resources(self), table.home, table.X
        flops = mapping_flops(home.backend, X.shape[1], layer.n_nodes) * X.shape[0]
        warn = fitted_on != "cpu" or resources.device != self._tried_device
        backend = choose_backend(resources.device, home.backend, flops, warn=warn)
        with backend.active():
            rows = Rows(X, home=home.backend, read_bytes=read_bytes(resources.memory_limit))
            job = prepare(backend), n_outputs, self._state.schema.names, resources.memory_limit
            result, holder = map_rows(rows, layer, backend, *job)
            if labels is not None and labels.dtype.kind not in "biuf":
                return labels[holder.to_host(result)]
            result = result if labels is None else holder.take(holder.upload(labels), result)
        return home.deliver(result, holder)
