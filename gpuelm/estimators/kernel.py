"""``KernelELMRegressor`` and ``KernelELMClassifier``."""

from typing import Any, Self

import numpy as np

from gpuelm._checks import check_choice, check_number, draw_seed
from gpuelm.estimators.base import fitted, read_only
from gpuelm.estimators.parameters import read_count, read_scaling, read_settings
from gpuelm.estimators.predictors import Classifier, OneReadout, Regressor, TablePredictor
from gpuelm.hidden.activations import KERNELS
from gpuelm.hidden.spec import LayerSpec
from gpuelm.training.job import Job
from gpuelm.training.models.kernel import fit_kernel

_USUAL_CENTERS = 2000


class _KernelELM(OneReadout, TablePredictor):
    gamma_: float = fitted("model.layer.gain")
    scaling_: str | None = fitted("model.layer.scaler.kind")
    dtype_: str = fitted("model.layer.dtype")
    tensor_cores_: bool = fitted("model.tensor_cores")

    @property
    def centers_(self) -> np.ndarray:
        layer = self._fitted().model.layer
        centers, scaler = layer.groups[0].centers, layer.scaler
        return read_only(centers if scaler.kind else centers * scaler.scale + scaler.center)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit the model, on the inputs that ``ELMRegressor.fit`` takes.

        If that fails or is interrupted, the estimator stays as it was.
        """
        kernel = check_choice("kernel", self.kernel, tuple(KERNELS))
        gamma = check_number("gamma", self.gamma, low=0, strict=True, other=("auto",))
        count = read_count(self, "n_centers", ("auto",))
        n_centers = _USUAL_CENTERS if count == "auto" else count
        scaling = read_scaling(self)
        layer = LayerSpec(n_centers, (kernel,), "normal", None, scaling, direct_links=False)
        settings = read_settings(self, layer, size_name="n_centers", warns=False)
        settings = settings.with_options(seed=draw_seed(self.random_state))
        source, schema = self._read(X, y, sample_weight, groups, settings)
        job = Job.of(source, schema, settings.with_layer(n_hidden=min(n_centers, source.n_rows)))
        gamma = None if gamma == "auto" else gamma
        return self._keep(fit_kernel(job, gamma, may_shrink=count == "auto"))


class KernelELMRegressor(Regressor, _KernelELM):
    """Huang's kernel ELM: a node on each of some training rows, under the kernel norm.

    It minimises ``‖K(X, C) c + b - y‖² + alpha cᵀ K(C, C) c`` for the centres C. With all rows as
    centres that is kernel ridge regression, in ``N³`` operations. L sampled centres take a few
    ``L³``, and either a few passes of ``N L`` or, where that is quicker, ``2 N L²``.

    Parameters
    ----------
    kernel : {"rbf", "laplacian", "cauchy"}
        ``exp(-gamma r²)``, ``exp(-gamma r)`` or ``1 / (1 + gamma r²)``, for the Euclidean distance
        r between scaled rows.
    gamma : "auto" or float
        "auto" chooses it by the leave-one-out error of small models.
    n_centers : "auto" or int
        The most centres. "auto" is 2,000, or fewer under a tight ``memory_limit``.
    dtype : {"auto", "float32", "float64"}
        "auto" is float64 where all rows are centres.
    alpha, scaling, fit_intercept, categorical_features, device, tensor_cores, memory_limit, \
verbose, random_state
        As in ``ELMRegressor``.

    Attributes
    ----------
    centers_ : ndarray of shape (L, n_inputs)
        Training rows, coded and scaled.
    coef_, intercept_ : ndarray
        c and b.
    gamma_, alpha_, scaling_, dtype_, device_, tensor_cores_
        What each "auto" became.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> KernelELMRegressor(random_state=0).fit(X, np.sin(X[:, 0])).predict([[1.0]]).round(2)
    array([0.84])
    """

    def __init__(
        self,
        kernel: str = "rbf",
        *,
        gamma: str | float = "auto",
        alpha: str | float = "auto",
        n_centers: str | int = "auto",
        scaling: str | None = "auto",
        fit_intercept: bool = True,
        dtype: str = "auto",
        categorical_features: Any = "from_dtype",
        device: str = "auto",
        tensor_cores: str | bool = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())


class KernelELMClassifier(Classifier, _KernelELM):
    """The kernel ELM for binary, multiclass and multilabel targets.

    It has the parameters and attributes of ``KernelELMRegressor``, and ``class_weight`` and
    ``classes_`` as ``ELMClassifier`` has.
    """

    def __init__(
        self,
        kernel: str = "rbf",
        *,
        gamma: str | float = "auto",
        alpha: str | float = "auto",
        n_centers: str | int = "auto",
        scaling: str | None = "auto",
        fit_intercept: bool = True,
        dtype: str = "auto",
        categorical_features: Any = "from_dtype",
        device: str = "auto",
        tensor_cores: str | bool = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
        class_weight: Any = None,
    ) -> None:
        self._store_parameters(locals())
