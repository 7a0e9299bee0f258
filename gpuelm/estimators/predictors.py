"""Predictions, probabilities and intervals from a fitted state, however it was trained."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_consistent_length

from gpuelm._checks import check_number, warn_caller
from gpuelm.data import (
    NO_TARGETS,
    Dataset,
    Schema,
    Source,
    host_array,
    is_dask,
    read_dataset,
    union,
)
from gpuelm.data.inputs import are_columns_of_a_table, as_array, as_numbers
from gpuelm.data.settling import with_later_levels
from gpuelm.estimators.base import LayerEstimator, RandomNodes, UnavailableError, fitted, read_only
from gpuelm.estimators.hidden_layer import HiddenLayer
from gpuelm.prediction import answers
from gpuelm.prediction.contributions import baseline
from gpuelm.prediction.state import Fitted, FittedLayer
from gpuelm.prediction.uncertainty import Intervals
from gpuelm.training.job import Settings

_NO_BACKGROUND = (
    "This model comes from an older file, which holds no background points for contributions. Fit "
    "it again, or use input_gradient."
)


def _in_memory(values: Any) -> Any:
    """Targets, weights or predictions as a NumPy array."""
    if values is None:
        return None
    return np.asarray(host_array(values.compute() if is_dask(values) else values))


class Predictor(LayerEstimator):
    def _read(
        self, X: Any, y: Any, weight: Any, groups: Any, settings: Settings, start: Any = None
    ) -> tuple[Source, Schema]:
        dataset = self._dataset(X, y, weight, groups, settings, start)
        class_weight = getattr(self, "class_weight", None)
        return dataset.for_fit(class_weight, settings.forgetting), dataset.schema

    def _dataset(
        self, X: Any, y: Any, weight: Any, groups: Any, settings: Settings, start: Fitted | None
    ) -> Dataset:
        """Check the training rows. A warm `start` fixes the types, though not the levels."""
        if start is None:
            X, columns = self._training_rows(X, is_batch=settings.resumable)
            types = columns.types
        else:
            X, columns = as_array(X), Schema(0, None, NO_TARGETS)
            types = start.schema.types
            types = types and with_later_levels(X, self.categorical_features, types)
        classify, limit = isinstance(self, Classifier), settings.resources.memory_limit
        dataset = read_dataset(X, y, weight, classify, types, limit, groups)
        if settings.levels and dataset.schema.coding.n_outputs > 1:
            raise ValueError(
                "A list of quantiles needs one target, but y has several "
                "columns. Fit a model for each, or pass one level as a number."
            )
        return replace(dataset, schema=dataset.schema.under(columns))

    def _scored(self, X: Any, y: Any, weight: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        """The targets, predictions and weights of ``score``, in memory."""
        predicted = self.predict(X)
        if is_dask(X):
            from gpuelm.data.distributed import compute_together

            predicted, y, weight = compute_together(predicted, X, y, weight)
        y, predicted, weight = map(_in_memory, (y, predicted, weight))
        if weight is not None and weight.ndim == 0:
            value = check_number("sample_weight", weight.item(), low=0, strict=True)
            weight = np.full(len(y), value)
        return y, predicted, weight


class TablePredictor(Predictor):
    """A predictor that can say how its columns matter."""

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the gradients among the training rows, in units of its spread."""
        if (importances := self._fitted().importances) is None:
            raise AttributeError(
                "This model comes from a file that holds no feature_importances_. Fit it again, "
                "or use input_gradient or sklearn.inspection.permutation_importance."
            )
        return read_only(importances)

    def input_gradient(self, X: Any) -> Any:
        """Return the exact derivative of ``predict``, or of ``decision_function``, in each column.

        It is (n_samples, n_features), or (n_samples, K, n_features) where those have K columns.
        Times count in seconds. A category or a missing entry gives NaN.
        """
        return self._answer(X, answers.gradients, differentiates=True)

    @property
    def baseline_(self) -> Any:
        """What ``contributions`` start from: the mean answer at a few typical points."""
        state = self._fitted()
        if state.background is None:
            raise UnavailableError(_NO_BACKGROUND)
        calibration = state.uncertainty if isinstance(self, Classifier) else None
        values = baseline(state.model, state.background, calibration)
        return values[0] if answers.is_vector(state.schema.coding) else values

    def contributions(self, X: Any) -> Any:
        """Return each column's part in each row's answer, by integrated gradients.

        With ``baseline_`` they add up to ``predict``, to its logarithm under a log link, or to
        ``decision_function``. The shape is that of ``input_gradient``.
        """
        if self._fitted().background is None:
            raise UnavailableError(_NO_BACKGROUND)
        return self._answer(X, answers.contributions, differentiates=True)


class OneReadout(Predictor):
    """A predictor whose output weights are public."""

    alpha_: Any = fitted("model.alpha")

    def _by_output(self, values: np.ndarray) -> Any:
        coding = self._fitted().schema.coding
        return read_only(values if coding.shape or coding.kind != "regression" else values[0])

    def _as_transformer(self, cls: Any, n_hidden: int) -> Any:
        """The hidden layer as a fitted instance of `cls`, with this estimator's parameters."""
        state, names = self._fitted(), set(cls._get_param_names()) - {"n_hidden"}
        layer = cls(n_hidden, **{name: getattr(self, name) for name in names})
        layer._state = FittedLayer(state.schema, state.model.layer, state.model.device)
        layer._tried_device = self._tried_device
        return layer

    @property
    def coef_(self) -> np.ndarray:
        # scikit-learn's selectors take any coef_ for the inputs' weights. No tag tells them not
        # to, but they go on to feature_importances_ if there is none.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("sklearn.feature_selection"):
            raise AttributeError("coef_ weighs nodes, not inputs. Select by feature_importances_.")
        return self._by_output(self._fitted().model.coef)

    @property
    def intercept_(self) -> Any:
        return self._by_output(self._fitted().model.intercept)


class RandomPredictor(RandomNodes, OneReadout, TablePredictor):
    @property
    def hidden_layer_(self) -> HiddenLayer:
        return self._as_transformer(HiddenLayer, self._fitted().model.layer.n_nodes)


class Regressor(RegressorMixin, Predictor):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _intervals(self) -> Intervals:
        intervals = self._fitted().uncertainty
        if not intervals.are_known:
            warn_caller(
                "The intervals are infinite: this model passes through every training row, so it "
                "knows none of its errors. Fit it on more rows, or with fewer nodes or a ridge.",
            )
        return intervals

    def predict(self, X: Any, *, return_std: bool = False) -> Any:
        """Predict targets: (n_samples,) or (n_samples, K), as y was, or a column for each quantile.

        With `return_std`, also return the standard deviation of a new target about the prediction.
        It follows the noise, and grows where the training rows were few.
        """
        if not return_std:
            return self._answer(X, answers.predictions)
        intervals = self._intervals()
        if intervals.are_known and intervals.spread is None:
            warn_caller(
                "This model comes from an older file, so its standard deviations follow only its "
                "predictions, and do not grow away from the training rows. Fit it again for that."
            )
        both = self._answer(X, answers.with_deviations)
        return both[..., 0], both[..., 1]

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """Return ``(lower, upper)``, which hold about a share `coverage` of new targets.

        The widths come from out-of-sample errors on the training data. They follow the inputs and
        the prediction where those errors do, and grow where the training rows were few.
        """
        if check_number("coverage", coverage, low=0, high=1, strict=True) == 1:
            raise ValueError("coverage must be below 1: no finite interval holds every target.")
        if not (intervals := self._intervals()).supports(coverage):
            warn_caller(
                f"A coverage of {coverage:g} needs about {coverage / (1 - coverage):.0f} training "
                f"rows, but the intervals rest on {intervals.n_errors:.0f}. They will hold fewer "
                "targets than that. Ask for a lower coverage, or fit on more rows."
            )
        bounds = self._answer(X, partial(answers.bounds, coverage=float(coverage)))
        return bounds[..., 0], bounds[..., 1]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the outputs. Of several quantiles, the most central counts."""
        targets, predicted, weight = self._scored(X, y, sample_weight)
        if levels := self._fitted().model.levels:
            predicted = predicted[:, np.argmin(np.abs(np.subtract(levels, 0.5)))]
        targets = as_numbers(targets, "y")
        if are_columns_of_a_table(X, y) and np.isnan(targets).any():
            check_consistent_length(targets, predicted, weight)
            has_target = ~np.isnan(targets).reshape(len(targets), -1).any(axis=1)
            targets, predicted = targets[has_target], predicted[has_target]
            weight = None if weight is None else weight[has_target]
        return float(r2_score(targets, predicted, sample_weight=weight))


class Classifier(ClassifierMixin, Predictor):
    classes_: np.ndarray = fitted("schema.coding.labels")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any) -> Any:
        """Predict labels, or for multilabel targets an indicator matrix."""
        return self._answer(X, answers.decisions)

    def decision_function(self, X: Any) -> Any:
        """Return calibrated logits: (n_samples,) for two classes, otherwise (n_samples, K)."""
        return self._answer(X, partial(answers.scores, form="logits"))

    def predict_proba(self, X: Any) -> Any:
        """Return each class's probability, or each label's, as (n_samples, K).

        They are calibrated on out-of-sample outputs for the training data.
        """
        return self._answer(X, partial(answers.scores, form="probabilities"))

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of ``predict_proba``, which stays finite where that is 0."""
        return self._answer(X, partial(answers.scores, form="logarithms"))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. A multilabel row counts only if all its labels are right."""
        y, predicted, weight = self._scored(X, y, sample_weight)
        y = y.reshape(len(y), -1)
        check_consistent_length(y, predicted, weight)
        if y.size != predicted.size:
            raise ValueError(f"y has the shape {y.shape}, but the predictions {predicted.shape}.")
        union(y[:1, 0], predicted.ravel()[:1])  # refuses text for numbers, and numbers for text
        return float(np.average((y == predicted.reshape(y.shape)).all(axis=1), weights=weight))
