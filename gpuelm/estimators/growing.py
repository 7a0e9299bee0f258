"""``GrowingELMRegressor`` and ``GrowingELMClassifier``."""

from typing import Any, Self

import numpy as np

from gpuelm._checks import draw_seed
from gpuelm.data import is_dask, read_dataset
from gpuelm.estimators.base import fitted
from gpuelm.estimators.predictors import Classifier, RandomPredictor, Regressor
from gpuelm.training.growth.sequence import Growth
from gpuelm.training.growth.settings import check_continuation, read_growth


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
        settings = read_growth(self, classify)
        if is_dask(X):
            raise ValueError(
                f"{type(self).__name__} keeps a basis with an entry for every row, so it cannot "
                f"fit a Dask collection. Use {'ELMClassifier' if classify else 'ELMRegressor'}, "
                "which can, or compute the collection first."
            )
        earlier = vars(self).get("_state") if settings.warm_start else None
        if earlier is not None:
            self._check_columns(X)
        types = earlier.schema.types if earlier else self._column_types(X)
        limit = settings.resources.memory_limit
        dataset = read_dataset(X, y, sample_weight, classify, types, limit, groups)
        source = dataset.for_fit(getattr(self, "class_weight", None))
        if earlier is not None:
            check_continuation(settings, earlier, dataset.schema)
        seed = draw_seed(self.random_state) if earlier is None else earlier.seed
        return self._keep(Growth(source, dataset.schema, settings.seeded(seed), earlier).run())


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
