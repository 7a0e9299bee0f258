"""``SequenceELMClassifier``, ``SequenceELMRegressor`` and ``SequenceLayer``."""

from typing import Any, Self

import numpy as np

from gpuelm._checks import check_choice
from gpuelm.data import Schema
from gpuelm.data.series import read_series
from gpuelm.estimators.base import LayerEstimator, Transformer, fitted
from gpuelm.estimators.elm import OneSolve, OneSolveClassifier, OneSolveRegressor
from gpuelm.estimators.hidden_layer import fitted_layer
from gpuelm.estimators.parameters import read_count
from gpuelm.hidden.spec import LayerSpec
from gpuelm.prediction.answers import features
from gpuelm.training.job import Settings


class _OnSeries(LayerEstimator):
    _layer_class = "SequenceLayer"

    n_channels_: int = fitted("schema.n_channels")
    dtype_: str = fitted("model.layer.dtype")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.three_d_array = False, True
        return tags

    def _drawn_spec(self) -> LayerSpec:
        check_choice("init", self.init, ("auto",))
        return LayerSpec(read_count(self, "n_hidden"), (), "auto", 1.0, "robust", False)

    def _as_rows(self, X: Any, schema: Schema | None = None) -> tuple[Any, int]:
        return read_series(X, schema.n_channels if schema else 0)

    def _column_types(self, X: Any, *, is_batch: bool = False) -> None:
        return None

    def _check_columns(self, X: Any) -> None:
        """Series may have any length."""


class SequenceLayer(Transformer, _OnSeries):
    """The hidden layer of ``SequenceELMClassifier``, without the output weights.

    With ``dtype="auto"`` H is float32 if the series at ``fit`` are, and otherwise float64. Targets,
    if given, set the weight of the linear part.

    Attributes
    ----------
    n_channels_, dtype_, device_

    Examples
    --------
    >>> series = [[0, 1, 0, 1], [0, 1, 2, 3, 4, 5]]
    >>> SequenceLayer(20, random_state=0).fit_transform(series).shape  # 5 lags, a mean and a spread
    (2, 27)
    """

    def __init__(
        self,
        n_hidden: int = 10_000,
        *,
        init: Any = "auto",
        dtype: str = "auto",
        device: str = "auto",
        memory_limit: str | float = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Scale the channels and draw the nodes."""
        return self._keep(fitted_layer(self, X, y))

    def transform(self, X: Any) -> Any:
        """Return H: the nodes' outputs, and then the linear part."""
        return self._answer(X, features)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """``sequencelayer0``, … for the nodes, and then names such as ``sequencelayer_lag0_0``,
        which end in their channel."""
        nodes, summary = self._fitted().layer.groups
        kinds = [*(f"lag{k}" for k in range(summary.n_lags)), "mean", "std"]
        linear = [f"_{kind}_{c}" for kind in kinds for c in range(summary.n_channels)]
        return np.array([f"sequencelayer{name}" for name in (*range(nodes.size), *linear)], object)


class _SequenceELM(_OnSeries, OneSolve):
    def _settings(self, stream: str = "resumable=True") -> Settings:
        # The nodes have variance 1. The best ridge is mostly near a tenth of a row's squared norm.
        settings = super()._settings(stream)
        return settings.with_options(start_alpha=settings.layer.n_hidden / 10)

    @property
    def hidden_layer_(self) -> SequenceLayer:
        return self._as_transformer(SequenceLayer, self._fitted().model.layer.groups[0].size)


class SequenceELMClassifier(_SequenceELM, OneSolveClassifier):
    """An ELM that classifies whole time series, with random convolutional nodes.

    A node is a short dilated filter over one or a few channels, a threshold, and a pooling over
    time. Beside them are each channel's last values, its mean and its spread.

    X is (n_series, length), (n_series, channels, length), or a list of (length,) or
    (channels, length) arrays of any lengths. NaN is a gap, which is interpolated, or padding at
    the end. The parameters and attributes are those of ``ELMClassifier``, as far as they apply.
    ``init`` is "auto" or a fitted ``SequenceLayer``.

    Attributes
    ----------
    hidden_layer_ : SequenceLayer
    n_channels_ : int

    Examples
    --------
    >>> t = np.arange(60)
    >>> X = [np.sin(t / period + phase) for period in (2, 5) for phase in range(5)]
    >>> model = SequenceELMClassifier(random_state=0).fit(X, ["fast"] * 5 + ["slow"] * 5)
    >>> model.predict([np.cos(np.arange(80) / 5)]).tolist()
    ['slow']
    """

    def __init__(
        self,
        n_hidden: int = 10_000,
        *,
        init: Any = "auto",
        fit_intercept: bool = True,
        solver: str = "auto",
        alpha: str | float = "auto",
        rank: str | int | None = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        resumable: bool = False,
        forgetting: float = 1.0,
        dtype: str = "auto",
        device: str = "auto",
        tensor_cores: str | bool = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
        class_weight: Any = None,
    ) -> None:
        self._store_parameters(locals())


class SequenceELMRegressor(_SequenceELM, OneSolveRegressor):
    """An ELM that predicts numbers from whole time series, such as the values that follow.

    The nodes and X are as in ``SequenceELMClassifier``. The parameters and attributes are those of
    ``ELMRegressor``, as far as they apply.

    Examples
    --------
    >>> wave = np.sin(np.arange(300) / 4)
    >>> windows = np.lib.stride_tricks.sliding_window_view(wave, 31)
    >>> model = SequenceELMRegressor(random_state=0).fit(windows[:200, :-1], windows[:200, -1])
    >>> round(model.score(windows[200:, :-1], windows[200:, -1]), 3)
    1.0
    """

    def __init__(
        self,
        n_hidden: int = 10_000,
        *,
        init: Any = "auto",
        fit_intercept: bool = True,
        loss: str = "squared_error",
        quantile: Any = 0.5,
        power: float = 1.5,
        solver: str = "auto",
        alpha: str | float = "auto",
        rank: str | int | None = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        resumable: bool = False,
        forgetting: float = 1.0,
        dtype: str = "auto",
        device: str = "auto",
        tensor_cores: str | bool = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())
