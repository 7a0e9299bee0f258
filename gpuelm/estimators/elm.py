"""``ELMRegressor`` and ``ELMClassifier``."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpuelm._checks import check_choice, check_number, draw_seed
from gpuelm.estimators.base import fitted
from gpuelm.estimators.online import forgetting_stream, next_stream, turn_of, when_resumable
from gpuelm.estimators.parameters import read_flag, read_settings
from gpuelm.estimators.predictors import Classifier, OneReadout, RandomPredictor, Regressor
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner.shape import Outputs
from gpuelm.training.job import Job, Settings
from gpuelm.training.models.elm import fit_elm
from gpuelm.training.models.streams.update import fit_stream


class OneSolve(OneReadout):
    """A hidden layer of a given size, and one solve."""

    solver_: str = fitted("model.solver")
    rank_: int | None = fitted("model.rank")
    n_iter_: int = fitted("model.n_iter")
    selection_curve_: dict[str, np.ndarray] | None = fitted("model.curve")
    tensor_cores_: bool = fitted("model.tensor_cores")

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        X may be an array of NumPy, CuPy or another library, a list, a DataFrame, a sparse matrix,
        a memmap, an HDF5 or Zarr array, or a Dask collection. Weights multiply the losses.
        Rows with the same label in `groups` are left out together whenever an error is estimated.
        """
        settings = self._settings().with_options(seed=draw_seed(self.random_state))
        dataset = self._dataset(X, y, sample_weight, groups, settings, start=None)
        source = dataset.for_fit(getattr(self, "class_weight", None), settings.forgetting)
        job = Job.of(source, dataset.schema, settings)
        if not settings.resumable:
            return self._keep(fit_elm(job))
        if settings.balances and dataset.schema.coding.kind == "classes":
            unweighted = replace(job, source=dataset.for_fit(None, settings.forgetting))
            return self._keep(fit_stream(unweighted, balanced_rows=source))
        return self._keep(fit_stream(replace(job, settings=replace(settings, balances=False))))

    def forget(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take rows out of a resumable or streamed model, as if it had never been given them.

        Pass them as they were given, with the same weights. The nodes and the scaling stay.
        """
        with turn_of(self):
            return self._keep(forgetting_stream(self, X, y, sample_weight))

    def _settings(self, stream: str = "resumable=True") -> Settings:
        """Check the parameters. `stream` names the caller in messages.

        With "partial_fit", the settings are resumable whatever ``resumable`` says.
        """
        class_weight = getattr(self, "class_weight", None)
        settings = read_settings(
            self,
            self._layer_spec(),
            solver=check_choice("solver", self.solver, ("auto", *SOLVERS)),
            resumable=read_flag(self, "resumable") or stream == "partial_fit",
            balances=isinstance(class_weight, str) and class_weight == "balanced",
            forgetting=check_number("forgetting", self.forgetting, low=0, high=1, strict=True),
        )
        if settings.loss and self.resumable:
            raise ValueError(
                f"loss={self.loss!r} does not work with resumable=True: it reads the rows many "
                "times, and a stream keeps only their sums. Use loss='squared_error', or fit all "
                "rows at once."
            )
        rank = check_number("rank", self.rank, low=1, integer=True, other=("auto", "gcv", None))
        tol = check_number("tol", self.tol, low=0, high=1, strict=True, other=(None,))
        max_iter = check_number("max_iter", self.max_iter, low=1, integer=True, other=(None,))
        ridge_solvers = "auto", "direct", "sketch"
        iterative = ridge_solvers if settings.loss else ("auto", "lanczos", "sketch")
        for name, is_set, solvers in (
            ("rank", rank != "auto", ("svd", "lanczos")),
            ("loss", settings.loss is not None, ridge_solvers),
            ("tol", tol is not None, iterative),
            ("max_iter", max_iter is not None, iterative),
            ("alpha", settings.options.outputs is Outputs.EACH, ridge_solvers),
            ("resumable", settings.resumable, ("auto", "direct")),
        ):
            if is_set and settings.solver not in solvers:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} does not work with solver={self.solver!r}. "
                    f"Use solver={' or '.join(map(repr, solvers))}, or leave {name} at its default."
                )
            if is_set and settings.resumable and name in ("tol", "max_iter"):
                raise ValueError(
                    f"{name}={getattr(self, name)!r} does not work with {stream}, "
                    f"which solves directly. Leave {name} at its default."
                )
        if isinstance(rank, int) and rank > (max_iter or rank):
            raise ValueError(f"rank={rank} takes more steps than max_iter={max_iter}.")
        settings = replace(settings, tensor_cores=False) if settings.resumable else settings
        return settings.with_options(rank=rank, tol=tol, max_iter=max_iter)


class OneSolveRegressor(Regressor, OneSolve):
    @when_resumable
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from one more batch of any size. The solve waits until an answer is asked for."""
        with turn_of(self):
            return self._keep(next_stream(self, X, y, sample_weight, classify=False))


class OneSolveClassifier(Classifier, OneSolve):
    @when_resumable
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch of any size. The solve waits until an answer is asked for.

        Classes may first appear in any batch. `classes` announces them earlier.
        """
        with turn_of(self):
            return self._keep(next_stream(self, X, y, sample_weight, True, classes))


class ELMRegressor(OneSolveRegressor, RandomPredictor):
    """An extreme learning machine: a random hidden layer, and one least-squares solve.

    Parameters
    ----------
    n_hidden : int
        The number of hidden nodes, L.
    activation : {"sigmoid", "rbf", "tanh", "relu", "sine"}, or a tuple that shares the nodes
    init : {"auto", "normal", "uniform", "pairs", "adaptive"}, dict or a fitted HiddenLayer
        How nodes are drawn. A dict gives them: ``weights`` (n_features, L) and ``bias``, or
        ``centers`` (L, n_features) and ``widths``, acting on the scaled inputs. A layer is used
        as it is, with its column types and scaling, whatever the other parameters say of them.
    gain : "auto" or float
        How steep the nodes are. It divides RBF widths.
    scaling : {"auto", "robust", "shared", "standard", "minmax", None}
        "shared" divides all columns by one number, for pixels, embeddings and term weights. "auto"
        chooses between it and "robust".
    categorical_features : "from_dtype", None, or a list of positions, names or booleans
        Further columns to take as categories, besides text and those of a categorical dtype.
    direct_links : "auto" or bool
        Add the scaled inputs, unclipped, as further columns of H. "auto" gives them a ridge of
        their own, holds the inputs within their training range, and goes on linearly beyond it.
    fit_intercept : bool
        The intercept is never penalised.
    loss : {"squared_error", "huber", "quantile", "poisson", "gamma", "tweedie"}
        The fit minimises the rows' total loss plus ``alpha ‖coef_‖²``. "huber" is squared error up
        to twice the median residual, and straight beyond. "quantile" is the pinball loss. The last
        three are deviances of counts, positive amounts, and amounts with zeros. Their mean is the
        exponential of the readout.
    quantile : float in (0, 1), or a list of them
        What ``loss="quantile"`` predicts. With a list, ``predict`` gives a column for each level,
        and they never cross.
    power : float
        Under ``loss="tweedie"``, the variance is a multiple of the mean to this power.
    solver : {"auto", "direct", "svd", "lanczos", "sketch"}
        "auto" takes the faster of "direct" and "sketch", which both solve the ridge problem.
    alpha : "auto", "each" or float
        The ridge, as in scikit-learn's ``Ridge``. "auto" chooses it by leave-one-out error, and
        means 0 with "svd" and "lanczos". "each" chooses one for each output.
    rank : "auto", "gcv", int or None
        The singular values or Lanczos steps to keep. None is the numerical rank.
    tol, max_iter : None or number
        Limits for "sketch", "lanczos" and the losses that iterate.
    resumable : bool
        Let ``fit`` keep what ``partial_fit`` needs to go on.
    forgetting : float in (0, 1]
        Each row multiplies the weight of all earlier rows by this.
    dtype : {"auto", "float32", "float64"}
        The precision of H. "auto" is float32 where that pays and costs no accuracy.
    device : "auto", "cpu", "cuda" or like "cuda:1"
    tensor_cores : "auto" or bool
        Whether a GPU may make the Gram matrix from float16. The answer is checked in float32, and
        made again without them if it falls short. "auto" tries where that should be faster.
    memory_limit : "auto", bytes, or text such as "2GB"
        Working memory beyond the inputs, for each device or worker.
    verbose : "auto" or bool
        "auto" shows a progress bar on a terminal or in a notebook once a fit passes 2 s.
    random_state : None, int, RandomState or Generator

    Attributes
    ----------
    hidden_layer_ : HiddenLayer
    coef_, intercept_ : ndarray
        ``predict(X)`` is ``hidden_layer_.transform(X) @ coef_.T + intercept_``, or under a log
        link its exponential. Several quantiles are then sorted.
    feature_importances_ : ndarray of shape (n_features,)
        They add up to 1.
    alpha_, rank_, n_iter_
        The ridge, the rank (None for "direct" and "sketch"), and the solver's passes over H.
    selection_curve_ : dict or None
        The values tried, under "alpha" or "rank", and their mean squared "error".
    scaling_, init_, gain_, direct_links_, solver_, dtype_, device_
        What each "auto" became.
    tensor_cores_ : bool
        Whether tensor cores made the answer.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 200)[:, None]
    >>> ELMRegressor(random_state=0).fit(X, np.sin(X[:, 0])).predict([[1.0]]).round(3)
    array([0.841])
    """

    _layer_class = "HiddenLayer"

    def __init__(
        self,
        n_hidden: int = 1000,
        *,
        activation: str | tuple[str, ...] = "sigmoid",
        init: Any = "auto",
        gain: str | float = "auto",
        scaling: str | None = "auto",
        categorical_features: Any = "from_dtype",
        direct_links: str | bool = "auto",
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


class ELMClassifier(OneSolveClassifier, RandomPredictor):
    """An extreme learning machine for binary, multiclass and multilabel targets.

    It fits ±1 targets by least squares and calibrates the outputs into probabilities. The
    parameters and attributes are those of ``ELMRegressor`` but for the loss, and these.

    Parameters
    ----------
    class_weight : None, "balanced" or dict
        Multiplies each row's weight. For multilabel targets, a dict has the keys 0 and 1, a list
        gives one for each label, and a row's factors are multiplied.

    Attributes
    ----------
    classes_ : ndarray

    Examples
    --------
    >>> X, y = [[0], [1], [2], [7], [8], [9]], ["low"] * 3 + ["high"] * 3
    >>> ELMClassifier(random_state=0).fit(X, y).predict([[8.5]]).tolist()
    ['high']
    """

    _layer_class = "HiddenLayer"

    def __init__(
        self,
        n_hidden: int = 1000,
        *,
        activation: str | tuple[str, ...] = "sigmoid",
        init: Any = "auto",
        gain: str | float = "auto",
        scaling: str | None = "auto",
        categorical_features: Any = "from_dtype",
        direct_links: str | bool = "auto",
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
