"""``HiddenLayer``: the scaled random feature map as a transformer."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import _check_feature_names_in

from gpuelm._checks import check_number, draw_seed
from gpuelm.backend import choose_backend, to_numpy
from gpuelm.data import NO_TARGETS, Rows, Schema, Source, read_dataset
from gpuelm.data.column_types import NUMBER
from gpuelm.data.inputs import check_table, feature_names, is_dask
from gpuelm.estimators.base import RandomNodes, Transformer, read_only
from gpuelm.estimators.parameters import read_settings
from gpuelm.planner.shape import Outputs
from gpuelm.prediction.answers import derivatives, features
from gpuelm.prediction.state import FittedLayer
from gpuelm.training.job import Job
from gpuelm.training.models.elm import fit_layer

# Integer targets with more values than this are taken for quantities, not classes.
_MOST_CLASSES = 100


def _are_labels(y: Any) -> bool:
    values = np.asarray(to_numpy(y))
    if values.ndim != 1 or values.dtype.kind == "f":
        return False
    if values.dtype == object:
        return not any(isinstance(value, float) for value in values)
    return values.dtype.kind not in "iu" or len(np.unique(values)) <= _MOST_CLASSES


def _positions(columns: Any, schema: Schema) -> tuple[int, ...]:
    columns = np.ravel(np.array(columns, object)).tolist()
    if len(columns) not in (1, 2):
        raise ValueError(
            "columns must name one column for a first derivative, or two for a second, "
            f"not {columns!r:.80}."
        )
    names, positions = [] if schema.names is None else schema.names.tolist(), []
    for column in columns:
        j = names.index(column) if column in names else column
        j = check_number("Each of columns", j, low=0, high=schema.n_features - 1, integer=True)
        if (schema.types or {}).get(j, NUMBER).is_categorical:
            raise ValueError(
                f"Column {column!r} is a category, which has no derivative. Name a quantity."
            )
        positions.append(j)
    return tuple(positions)


def fitted_layer(estimator: Any, X: Any, y: Any) -> FittedLayer:
    """The state of a transformer after ``fit``."""
    spec = estimator._layer_spec()
    settings = read_settings(estimator, spec).with_options(seed=draw_seed(estimator.random_state))
    if is_dask(X):
        raise ValueError(
            f"{type(estimator).__name__} is not fitted on a Dask collection. Fit it on a sample, "
            "or use the hidden_layer_ of an estimator; transform does take Dask collections."
        )
    if y is None and spec.init == "adaptive":
        raise ValueError("init='adaptive' needs targets. Pass y to fit, or use init='normal'.")
    X, columns = estimator._training_rows(X)
    types, is_open = columns.types, None in (spec.gain, spec.direct_links)
    source: Source
    if y is not None and (is_open or spec.init in ("auto", "pairs", "adaptive")):
        source = read_dataset(X, y, None, _are_labels(y), types, None).for_fit()
    else:
        table = check_table(X, types)
        source = Rows(table.X, home=table.home.backend)
    assert isinstance(source, Rows)
    outputs = Outputs.SHARED if source.coding.kind == "regression" else Outputs.POOLED
    settings = settings.with_options(outputs=outputs, rank=None)  # no readout will choose one
    schema = Schema(source.n_features, feature_names(X), NO_TARGETS, types)
    backend = choose_backend(settings.resources.device, source.home, 0)
    dtype = source.home.dtype_of(source.X) if settings.dtype == "auto" else settings.dtype
    return fit_layer(Job.of(source, schema.under(columns), settings, backend), dtype)


class HiddenLayer(Transformer, RandomNodes):
    """An ELM's input scaling and random hidden nodes, without the output weights.

    The parameters are those of ``ELMRegressor``. With ``dtype="auto"`` it computes in float32 if
    it is fitted on float32, and otherwise in float64. If ``fit`` is given targets, the search and
    the supervised inits use them: floats as quantities, text and small integers as classes.

    Attributes
    ----------
    nodes_ : list of dict
        The nodes of each activation, as ``init`` takes them.
    scaling_, init_, gain_, direct_links_, dtype_, device_
        What each ``"auto"`` became.

    Examples
    --------
    >>> HiddenLayer(5, random_state=0).fit_transform([[0.0, 1.0], [1.0, 3.0]]).shape
    (2, 5)
    """

    _layer_class = "HiddenLayer"

    def __init__(
        self,
        n_hidden: int = 1000,
        *,
        activation: str | tuple[str, ...] = "sigmoid",
        init: str | dict[str, Any] = "auto",
        gain: str | float = "auto",
        scaling: str | None = "auto",
        categorical_features: Any = "from_dtype",
        direct_links: str | bool = "auto",
        dtype: str = "auto",
        device: str = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the scaling and draw the nodes."""
        return self._keep(fitted_layer(self, X, y))

    def transform(self, X: Any) -> Any:
        """Return H: the nodes' outputs, and then those of any direct links."""
        return self._answer(X, features)

    def derivative(self, X: Any, columns: Any) -> Any:
        """Return the exact derivative of ``transform`` in one or two columns, by position or name.

        ``(0,)`` gives ∂/∂x₀, ``(0, 0)`` ∂²/∂x₀² and ``(0, 1)`` ∂²/∂x₀∂x₁. Times count in seconds.
        A row with a gap in such a column gives NaN.
        """
        state = self._fitted()
        positions = _positions(columns, state.schema)
        for group in state.layer.groups:
            if len(group.arrays.activation.derivatives) < len(positions):
                raise ValueError(
                    f"{group.activation!r} nodes have no second derivative at their kinks. Use a "
                    "smooth activation, such as 'tanh'."
                )
        return self._answer(X, partial(derivatives, columns=positions), differentiates=True)

    @property
    def nodes_(self) -> list[dict[str, np.ndarray]]:
        """The nodes of each activation as ``init`` takes them, with the gain included."""
        layer = self._fitted().layer
        groups = (group.before(layer.scaler) for group in layer.groups)
        return [read_only({key: getattr(group, key) for key in group.keys}) for group in groups]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the nodes ``hiddenlayer0``, ``hiddenlayer1``, …, and direct links by their input."""
        layer, inputs = self._fitted().layer, _check_feature_names_in(self, input_features)
        if layer.coder:
            inputs = layer.coder.names(inputs, self._state.schema.types or {})
        nodes = [f"hiddenlayer{i}" for i in range(layer.n_nodes)]
        links = [f"hiddenlayer_{name}" for name in inputs] if layer.direct_links else []
        effects = [f"hiddenlayer_levels{k}" for k in range(layer.n_effects)]
        beyond = [f"{name}_beyond" for name in links[: layer.n_held]]
        return np.array(nodes + links + effects + beyond, dtype=object)
