"""``ELMAutoencoder``."""

from typing import Any, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin

from gpuelm._checks import check_choice, draw_seed
from gpuelm.backend import CPU
from gpuelm.backend.errors import memory_advice
from gpuelm.data import check_finite, check_table, is_dask, read_dataset
from gpuelm.data.inputs import as_array, dense_array
from gpuelm.estimators.base import LayerEstimator, Transformer, fitted
from gpuelm.estimators.parameters import read_count, read_scaling, read_settings
from gpuelm.hidden.activations import ACTIVATIONS, ADDITIVE
from gpuelm.hidden.decoding import decode_columns
from gpuelm.hidden.spec import LayerSpec
from gpuelm.prediction import answers
from gpuelm.training.job import Job
from gpuelm.training.models.autoencoder import fit_autoencoder

# A pre-activation's standard deviation, as a multiple of the activation's usual gain. It is small
# because nearly linear nodes reconstruct best.
_GAIN = 0.5
_USUAL_RIDGE = 0.01
# Above this, there may be no more components than rows.
_MANY_COMPONENTS = 100_000


class ELMAutoencoder(ClassNamePrefixFeaturesOutMixin, Transformer, LayerEstimator):
    """Kasun's ELM autoencoder. Several in a ``Pipeline`` make a multilayer ELM.

    Random orthogonal nodes are fitted to reconstruct the scaled inputs, and their output weights
    become the encoder's nodes. A second solve gives the decoder. Each takes ``N (L + d)²``
    operations, for L components of d inputs.

    Parameters
    ----------
    n_components : int
        At most 100,000, or the number of rows if that is larger.
    activation : {"sigmoid", "tanh", "relu", "sine"}
    alpha : "auto" or float
        The ridge of both solves.
    scaling : {"auto", "robust", "shared", "standard", "minmax", None}
        "auto" is "shared" for many columns of like range, such as pixels, and otherwise "robust".
    dtype, categorical_features, device, tensor_cores, memory_limit, verbose, random_state
        As in ``ELMRegressor``.

    Attributes
    ----------
    alpha_, scaling_, dtype_, device_, tensor_cores_
        What each "auto" became.

    Examples
    --------
    >>> t = np.linspace(0, 3, 100)
    >>> model = ELMAutoencoder(2, random_state=0).fit(np.column_stack([t, 2 * t]))
    >>> usual, novel = model.score_samples([[1.0, 2.0], [1.0, 5.0]])
    >>> bool(usual > -0.01 > novel)
    True
    """

    alpha_: float = fitted("model.alpha")
    scaling_: str | None = fitted("model.layer.scaler.kind")
    dtype_: str = fitted("model.layer.dtype")
    tensor_cores_: bool = fitted("model.tensor_cores")
    _n_features_out: int = fitted("model.layer.n_nodes")

    def __init__(
        self,
        n_components: int = 100,
        *,
        activation: str = "sigmoid",
        alpha: str | float = "auto",
        scaling: str | None = "auto",
        dtype: str = "auto",
        categorical_features: Any = "from_dtype",
        device: str = "auto",
        tensor_cores: str | bool = "auto",
        memory_limit: str | float = "auto",
        verbose: str | bool = "auto",
        random_state: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the encoder and the decoder, on what ``ELMRegressor.fit`` takes. y is ignored."""
        activation = check_choice("activation", self.activation, ADDITIVE)
        count, gain = read_count(self, "n_components"), _GAIN * ACTIVATIONS[activation].usual_gain
        scaling = read_scaling(self)
        layer = LayerSpec(count, (activation,), "normal", gain, scaling, direct_links=False)
        settings = read_settings(self, layer, solver="direct", size_name="n_components")
        seed = draw_seed(self.random_state)
        settings = settings.with_options(start_alpha=_USUAL_RIDGE, seed=seed)
        X = as_array(X)
        types, limit = self._column_types(X), settings.resources.memory_limit
        dataset = read_dataset(X, None, sample_weight, False, types, limit, needs_targets=False)
        source = dataset.for_fit()
        if count > max(_MANY_COMPONENTS, source.n_rows):
            raise ValueError(
                f"n_components={count:,} is more than {_MANY_COMPONENTS:,}, and more than the "
                f"{source.n_rows:,} rows can determine. Lower n_components."
            )
        return self._keep(fit_autoencoder(Job.of(source, dataset.schema, settings)))

    def transform(self, X: Any) -> Any:
        """Return each row's code, (n_samples, n_components)."""
        return self._answer(X, answers.features)

    def score_samples(self, X: Any) -> Any:
        """Return minus each row's mean squared reconstruction error, in the scaled inputs.

        It is lowest for the rows that are least like the training rows.
        """
        return self._answer(X, answers.negative_error)

    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that these codes stand for, in the columns' own units.

        A category gets its likeliest level. A table with text or times comes back as an object
        array, with zoned times in UTC.
        """
        state = self._fitted()
        model, layer = state.model, state.model.layer
        if is_dask(X):
            from gpuelm.data.distributed import example_row, map_method

            return map_method(self.inverse_transform, X, self.inverse_transform(example_row(X)))
        table = check_table(X)
        if table.X.shape[1] != layer.n_nodes:
            raise ValueError(
                f"X has {table.X.shape[1]} columns, but codes have {layer.n_nodes}. Pass what "
                "transform returns."
            )
        home, scaler = table.home.backend, layer.scaler
        with memory_advice(), home.active():
            codes = home.cast(dense_array(table.X) if home is CPU else table.X, "float64")
            check_finite(codes, home, None)
            rows = codes @ home.upload(model.coef.T * scaler.scale)
            rows += home.upload(model.intercept * scaler.scale + scaler.center)
            if layer.coder is None:
                return table.home.deliver(home.cast(rows, table.output_dtype), home)
            decoded = decode_columns(home.to_host(rows), layer.coder, state.schema)
        if decoded.dtype == object:
            return decoded
        return table.home.deliver(decoded.astype(table.output_dtype))
