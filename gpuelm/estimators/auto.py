"""``AutoELMRegressor`` and ``AutoELMClassifier``."""

from typing import Any, Self

from gpuelm._checks import draw_seed
from gpuelm.estimators.base import fitted
from gpuelm.estimators.parameters import read_count, read_settings
from gpuelm.estimators.predictors import Classifier, Regressor, TablePredictor
from gpuelm.hidden.spec import LayerSpec
from gpuelm.training.models.auto import fit_auto


class _AutoELM(TablePredictor):
    n_hidden_: int = fitted("model.layer.n_nodes")
    tensor_cores_: bool = fitted("model.tensor_cores")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit the model, on the inputs that ``ELMRegressor.fit`` takes.

        If that fails or is interrupted, the estimator stays as it was.
        """
        n_hidden = read_count(self, "n_hidden", ("auto",))
        layer = LayerSpec(1, ("sigmoid",), "auto", gain=None, scaling="auto", direct_links=None)
        settings = read_settings(self, layer, enough_tested=600, warns=False)
        settings = settings.with_options(seed=draw_seed(self.random_state))
        source, schema = self._read(X, y, sample_weight, groups, settings)
        n_hidden = None if n_hidden == "auto" else n_hidden
        return self._keep(fit_auto(source, schema, settings, n_hidden))


class AutoELMRegressor(Regressor, _AutoELM):
    """The most accurate model of a table that gpuelm makes without tuning.

    It is a small committee of ELMs, each from one closed-form solve. Its inside is not part of the
    API, and may improve.

    Parameters
    ----------
    n_hidden : "auto" or int
        The most nodes in all. "auto" adds nodes for as long as they pay, up to 4,700 in all.
    loss, quantile, power
        As in ``ELMRegressor``. A loss other than squared error takes several times as long.
    categorical_features, device, tensor_cores, memory_limit, verbose, random_state
        As in ``ELMRegressor``.

    Attributes
    ----------
    n_hidden_ : int
        The nodes kept.
    device_, tensor_cores_
        As in ``ELMRegressor``.

    Examples
    --------
    >>> X = [[town, area] for town in ("Bonn", "Cádiz") for area in range(30, 90)]
    >>> y = [area * (12 if town == "Bonn" else 8) for town, area in X]
    >>> AutoELMRegressor(random_state=0).fit(X, y).predict([["Bonn", 50]]).round(-1)
    array([600.])
    """

    def __init__(
        self,
        n_hidden: str | int = "auto",
        *,
        categorical_features: Any = "from_dtype",
        device: str = "auto",
        tensor_cores: str | bool = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
        loss: str = "squared_error",
        quantile: Any = 0.5,
        power: float = 1.5,
    ) -> None:
        self._store_parameters(locals())


class AutoELMClassifier(Classifier, _AutoELM):
    """AutoELM for binary, multiclass and multilabel targets.

    It has the parameters and attributes of ``AutoELMRegressor`` but for the loss, and
    ``class_weight`` and ``classes_`` as ``ELMClassifier`` has.
    """

    def __init__(
        self,
        n_hidden: str | int = "auto",
        *,
        categorical_features: Any = "from_dtype",
        device: str = "auto",
        tensor_cores: str | bool = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
        class_weight: Any = None,
    ) -> None:
        self._store_parameters(locals())
