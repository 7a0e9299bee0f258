"""Predictions, probabilities and intervals from a fitted state, however it was trained."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_consistent_length

from gpuelm._checks import check_number
from gpuelm.backend.portable import Array, Backend
from gpuelm.data.inputs import Table, host_array, is_dask
from gpuelm.data.tally import union
from gpuelm.estimators.base import LayerEstimator, read_only
from gpuelm.estimators.hidden_layer import HiddenLayer
from gpuelm.hidden.layer import Layer
from gpuelm.training.state import Fitted, Model

Finish = Callable[[Backend, Array], Array]


def _in_memory(values: Any) -> Any:
    """Targets, weights or predictions as a NumPy array."""
    if values is None:
        return None
    return np.asarray(host_array(values.compute() if is_dask(values) else values))


class Predictor(LayerEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _model(self) -> Model:
        return self._fitted().model

    def _layer(self) -> Layer:
        return self._model().layer

    @property
    def hidden_layer_(self) -> HiddenLayer:
        return HiddenLayer._around(self, self._fitted().schema, self._model())

    @property
    def alpha_(self) -> float:
        return self._model().alpha

    @property
    def device_(self) -> str:
        return self._model().device

    def _portable(self) -> LayerEstimator:
        light, state = super()._portable(), self._fitted()
        light._state = Fitted(state.schema, state.model, state.uncertainty)
        return light

    def _scored(self, X: Any, y: Any, weight: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        """The targets, predictions and weights of ``score``, in memory."""
        y, predicted, weight = map(_in_memory, (y, self.predict(X), weight))
        if weight is not None and weight.ndim == 0:
            weight = np.full(
                len(y), check_number("sample_weight", weight.item(), low=0, strict=True)
            )
        return y, predicted, weight

    def _outputs(self, table: Table, finish: Finish, labels: np.ndarray | None = None) -> Any:
        """``finish(backend, H @ coef.T + intercept)``, batch by batch on the device."""
        model = self._model()

        def prepare(backend: Backend) -> Callable[[Any], Array]:
            features, weights = model.layer.on(backend), model.output_weights(backend)
            return lambda X: finish(backend, features.predict(X, weights))

        return self._map(table, model.layer, model.device, prepare, len(model.coef), labels)


class Regressor(RegressorMixin, Predictor):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    def coef_(self) -> np.ndarray:
        coef = read_only(self._model().coef)
        return coef if self._state.schema.coding.shape else coef[0]

    @property
    def intercept_(self) -> Any:
        intercept = read_only(self._model().intercept)
        return intercept if self._state.schema.coding.shape else intercept[0]

    def predict(self, X: Any) -> Any:
        """Predict targets: (n_samples,) or (n_samples, K), as y was."""
        if (lazy := self._lazily("predict", X)) is not None:
            return lazy
        table = self._check_columns(X)
        columns = slice(None) if self._state.schema.coding.shape else 0
        return self._outputs(table, lambda on, Y: on.cast(Y[:, columns], table.output_dtype))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """Return ``(lower, upper)``, which hold about a share `coverage` of new targets.

        The widths come from out-of-sample errors on the training data, and follow the size of those
        errors where it varies with the prediction. They hold for rows like the training rows.
        """
        if check_number("coverage", coverage, low=0, high=1, strict=True) == 1:
            raise ValueError("coverage must be below 1: no finite interval holds every target.")
        if not self._fitted().uncertainty.are_known:
            warnings.warn(
                "The intervals are infinite: this model passes through every training row, so it "
                "knows none of its errors. Fit it on more rows, or with fewer nodes or a ridge.",
                stacklevel=2,
            )
        bounds = self._bounds(X, float(coverage))
        return bounds[..., 0], bounds[..., 1]

    def _bounds(self, X: Any, coverage: float) -> Any:
        if (lazy := self._lazily("_bounds", X, coverage)) is not None:
            return lazy
        self = self._snapshot()
        table, state = self._check_columns(X), self._state
        intervals, shape = state.uncertainty, (-1, *state.schema.coding.shape, 2)

        def finish(backend: Backend, outputs: Array) -> Array:
            half = intervals.half_widths(backend, outputs, coverage)
            bounds = backend.xp.stack([outputs - half, outputs + half], axis=-1)
            return backend.cast(backend.xp.reshape(bounds, shape), table.output_dtype)

        return self._outputs(table, finish)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the outputs."""
        y, predicted, weight = self._scored(X, y, sample_weight)
        return float(r2_score(y, predicted, sample_weight=weight))


class Classifier(ClassifierMixin, Predictor):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> np.ndarray:
        return read_only(self._fitted().schema.coding.labels)

    @property
    def coef_(self) -> np.ndarray:
        return read_only(self._model().coef)

    @property
    def intercept_(self) -> np.ndarray:
        return read_only(self._model().intercept)

    def predict(self, X: Any) -> Any:
        """Predict labels, or for multilabel targets an indicator matrix."""
        if (lazy := self._lazily("predict", X)) is not None:
            return lazy
        self = self._snapshot()
        table, coding = self._check_columns(X), self._state.schema.coding
        labels = coding.labels if coding.kind == "classes" else None
        return self._outputs(table, lambda backend, Y: coding.decide(Y, backend), labels)

    def decision_function(self, X: Any) -> Any:
        """Return calibrated logits: (n_samples,) for two classes, otherwise (n_samples, K)."""
        return self._scores(X, "logits")

    def predict_proba(self, X: Any) -> Any:
        """Return each class's probability, or each label's, as (n_samples, K).

        They are calibrated on out-of-sample outputs for the training data.
        """
        return self._scores(X, "probabilities")

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of ``predict_proba``, which stays finite where that is 0."""
        return self._scores(X, "logarithms")

    def _scores(self, X: Any, form: str) -> Any:
        if (lazy := self._lazily("_scores", X, form)) is not None:
            return lazy
        self = self._snapshot()
        table, state = self._check_columns(X), self._state
        link = partial(state.uncertainty.scores, state.schema.coding, form, table.output_dtype)
        return self._outputs(table, link)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. A multilabel row counts only if all its labels are right."""
        y, predicted, weight = self._scored(X, y, sample_weight)
        y = y.reshape(len(y), -1)
        check_consistent_length(y, predicted, weight)
        if y.size != predicted.size:
            raise ValueError(f"y has the shape {y.shape}, but the predictions {predicted.shape}.")
        union(y[:1, 0], predicted.ravel()[:1])  # refuses text for numbers, and numbers for text
        return float(np.average((y == predicted.reshape(y.shape)).all(axis=1), weights=weight))
