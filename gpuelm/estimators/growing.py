"""``GrowingELMRegressor`` and ``GrowingELMClassifier``."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpuelm._checks import check_number, draw_seed
from gpuelm.data import Schema, is_dask
from gpuelm.data.inputs import as_array
from gpuelm.estimators.base import fitted
from gpuelm.estimators.parameters import read_count, read_flag, read_layer, read_settings
from gpuelm.estimators.predictors import Classifier, RandomPredictor, Regressor
from gpuelm.hidden.sampler import INITS
from gpuelm.hidden.spec import LayerSpec
from gpuelm.prediction.state import Grown
from gpuelm.training.job import Growth
from gpuelm.training.models.growth.fit import fit_growing

# Each "auto" is chosen for a layer of this size, so that it does not depend on ``max_hidden``.
_PLANNED_NODES = 400


def _read_growth(estimator: Any, classify: bool) -> Growth:
    max_hidden = read_count(estimator, "max_hidden")
    initial_hidden = read_count(estimator, "initial_hidden")
    if initial_hidden > max_hidden:
        raise ValueError(
            f"initial_hidden={initial_hidden} is above max_hidden={max_hidden}. Lower the first, "
            "or raise the second."
        )
    if not isinstance(estimator.init, str):
        raise ValueError(
            f"A growing layer draws its own nodes, so init must be one of {('auto', *INITS)}. "
            "ELMRegressor and ELMClassifier take given nodes."
        )
    name, high = ("target_accuracy", 1) if classify else ("target_rmse", np.inf)
    target = getattr(estimator, name)
    target = check_number(name, target, low=0, high=high, strict=classify, other=(None,))
    n_candidates = read_count(estimator, "n_candidates", ("auto",))
    if target is not None and isinstance(estimator.alpha, str) and estimator.alpha == "each":
        raise ValueError(
            f"alpha='each' does not work with {name}={target!r}, as the ridges are chosen after "
            f"growing. Use alpha='auto' or a number, or leave {name} at None."
        )
    return Growth(
        max_hidden=max_hidden,
        initial_hidden=initial_hidden,
        step=check_number("step", estimator.step, low=1, integer=True),
        n_candidates=None if n_candidates == "auto" else n_candidates,
        classify=classify,
        target=target,
        prune=read_flag(estimator, "prune"),
    )


def _check_continuation(spec: LayerSpec, growth: Growth, earlier: Grown, schema: Schema) -> None:
    """Refuse a warm start that cannot go on from the fitted nodes."""
    layer, cure = earlier.model.layer, "or set warm_start=False to start anew"
    if growth.max_hidden < layer.n_nodes:
        raise ValueError(
            f"max_hidden={growth.max_hidden} is below the {layer.n_nodes} fitted nodes that "
            f"warm_start=True goes on from. Raise it, {cure}."
        )
    for name, given, kept, is_open in (
        ("scaling", spec.scaling, layer.scaler.kind, spec.scaling == "auto"),
        ("init", spec.init, layer.init, spec.init == "auto"),
        ("gain", spec.gain, layer.gain, spec.gain is None),
        ("direct_links", spec.direct_links, layer.direct_links, spec.direct_links is None),
    ):
        if not is_open and given != kept:
            raise ValueError(
                f"warm_start=True goes on from a layer with {name}={kept!r}, but now "
                f"{name}={given!r}. Change it back, {cure}."
            )
    before, now = earlier.schema.coding, schema.coding
    if growth.classify and not np.array_equal(before.labels, now.labels):
        raise ValueError(
            f"warm_start=True goes on from a model of the classes {before.labels.tolist()}, but y "
            f"holds {now.labels.tolist()}. Pass the same classes, {cure}."
        )


class _GrowingELM(RandomPredictor):
    n_hidden_: int = fitted("model.layer.n_nodes")
    history_: dict[str, np.ndarray] = fitted("history")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Grow the model. If that fails or is interrupted, the estimator stays as it was.

        X may be an array of NumPy, CuPy or another library, a list, a DataFrame, a sparse matrix,
        a memmap, or an HDF5 or Zarr array. Weights multiply squared errors. Rows with the same
        label in `groups` are left out together whenever an error is estimated.
        """
        classify = isinstance(self, Classifier)
        growth = _read_growth(self, classify)
        settings = read_settings(self, read_layer(self, _PLANNED_NODES))
        settings = replace(settings, dtype=settings.precise_dtype)
        X = as_array(X)
        if is_dask(X):
            raise ValueError(
                f"{type(self).__name__} keeps a basis with an entry for every row, so it cannot "
                f"fit a Dask collection. Use {'ELMClassifier' if classify else 'ELMRegressor'}, "
                "which can, or compute the collection first."
            )
        earlier = vars(self).get("_state") if read_flag(self, "warm_start") else None
        if earlier is not None:
            self._check_columns(X)
        source, schema = self._read(X, y, sample_weight, groups, settings, earlier)
        if earlier is not None:
            _check_continuation(settings.layer, growth, earlier, schema)
        seed = draw_seed(self.random_state) if earlier is None else earlier.seed
        settings, growth = settings.with_options(seed=seed), replace(growth, earlier=earlier)
        return self._keep(fit_growing(source, schema, settings, growth))


class GrowingELMRegressor(Regressor, _GrowingELM):
    """An extreme learning machine that adds hidden nodes until it has enough (SMP-ELM).

    Each node updates the exact least-squares fit by Greville's method, in a factored form. Growing
    to L nodes on N rows takes ``2 N L²`` to ``4 N L²`` operations, ``2 N L²`` more for each
    further candidate, and memory for ``N * max_hidden`` numbers, of which none is kept.

    Parameters
    ----------
    max_hidden : int
        The most nodes to grow.
    initial_hidden, step : int
        The first size at which the errors are looked at, and the nodes added between looks.
    n_candidates : "auto" or int
        Draw this many nodes for each place, and keep the one that cuts the residual most. "auto"
        draws up to 16, fewer as steps grow dear, and chooses only where the gain is significant.
    target_rmse : None or float
        Stop once the training RMSE (weighted, in y's units, pooled over the outputs) is at most
        this, and give a ``ConvergenceWarning`` if ``max_hidden`` comes first. None stops once the
        leave-one-out error no longer falls, and keeps the size at which it was least.
    prune : bool
        Afterwards, remove the least useful nodes as far as that lowers the leave-one-out error. A
        target that was reached stays reached.
    warm_start : bool
        Go on from the fitted nodes, scaling and ridge. The output weights come from the new data.
    activation, gain, scaling, categorical_features, direct_links, fit_intercept
        As in ``ELMRegressor``. The activations of a tuple take turns.
    init : {"auto", "normal", "uniform", "pairs", "adaptive"}
    alpha : "auto", "each" or float
        The ridge. "auto" is settled before growing, by leave-one-out error on a sample of rows.
        "each" then fits the grown nodes again, with a ridge for each output.
    dtype : {"auto", "float32", "float64"}
        "auto" is float64.
    device, memory_limit, verbose, random_state
        As in ``ELMRegressor``.

    Attributes
    ----------
    n_hidden_ : int
        The nodes kept. One that depends numerically on earlier ones has the weight 0.
    history_ : dict of arrays
        "n_hidden", "train_error" and "loo_error" (both RMSE) and "seconds" since the fit began,
        at each step of growth. "loo_error" includes an allowance for choosing among candidates.
    hidden_layer_, coef_, intercept_, alpha_, scaling_, init_, gain_, direct_links_, dtype_, device_
        As in ``ELMRegressor``.

    Notes
    -----
    ``n_candidates=1, alpha=0, init="uniform", scaling="minmax", fit_intercept=False,
    direct_links=False`` is the algorithm of Randriamamonjy, Randimbindrainibe and Robinson,
    "Sequential Moore-Penrose Inverse Based Extreme Learning Machine with Growth of Hidden Nodes".

    Examples
    --------
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> model = GrowingELMRegressor(target_rmse=0.01, random_state=0).fit(X, np.sin(X[:, 0]))
    >>> model.n_hidden_ < 20, bool(model.history_["train_error"][-1] <= 0.01)
    (True, True)
    """

    def __init__(
        self,
        max_hidden: int = 1000,
        *,
        initial_hidden: int = 1,
        step: int = 1,
        n_candidates: str | int = "auto",
        target_rmse: float | None = None,
        prune: bool = False,
        warm_start: bool = False,
        activation: str | tuple[str, ...] = "sigmoid",
        init: str = "auto",
        gain: str | float = "auto",
        scaling: str | None = "auto",
        categorical_features: Any = "from_dtype",
        direct_links: str | bool = "auto",
        fit_intercept: bool = True,
        alpha: str | float = "auto",
        dtype: str = "auto",
        device: str = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())


class GrowingELMClassifier(Classifier, _GrowingELM):
    """A classifier that adds hidden nodes until it has enough (SMP-ELM).

    It fits ±1 targets by least squares and calibrates the outputs into probabilities. The cost, the
    parameters and the attributes are those of ``GrowingELMRegressor``, and these.

    Parameters
    ----------
    target_accuracy : None or float in (0, 1]
        Stop once the weighted training accuracy is at least this. It replaces ``target_rmse``.
    class_weight : None, "balanced" or dict
        As in ``ELMClassifier``.

    Attributes
    ----------
    classes_ : ndarray
    history_ : dict of arrays
        Its errors are the RMSE of the fit to the ±1 targets. It also holds "train_accuracy".

    Examples
    --------
    >>> X, y = [[0], [1], [2], [7], [8], [9]], ["low"] * 3 + ["high"] * 3
    >>> model = GrowingELMClassifier(target_accuracy=1.0, random_state=0).fit(X, y)
    >>> model.predict([[8.5]]).tolist()
    ['high']
    """

    def __init__(
        self,
        max_hidden: int = 1000,
        *,
        initial_hidden: int = 1,
        step: int = 1,
        n_candidates: str | int = "auto",
        target_accuracy: float | None = None,
        prune: bool = False,
        warm_start: bool = False,
        activation: str | tuple[str, ...] = "sigmoid",
        init: str = "auto",
        gain: str | float = "auto",
        scaling: str | None = "auto",
        categorical_features: Any = "from_dtype",
        direct_links: str | bool = "auto",
        fit_intercept: bool = True,
        alpha: str | float = "auto",
        dtype: str = "auto",
        device: str = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
        class_weight: Any = None,
    ) -> None:
        self._store_parameters(locals())
