"""The size of a job, before its layer is made."""

from gpuelm.backend.memory import Budget
from gpuelm.data.source import Source
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.problem import Shape


def problem_shape(source: Source, spec: LayerSpec, intercept: bool, dtype: str) -> Shape:
    """The problem's size before the layer is made, which may still add direct links."""
    n_columns = spec.n_hidden + bool(spec.direct_links) * source.n_features
    return Shape(source.n_rows, n_columns, source.coding.n_outputs, intercept, dtype, source.local)


def fit_flops(source: Source, n_hidden: int) -> float:
    return float(source.n_rows) * n_hidden * (min(source.n_rows, n_hidden) + 2 * source.n_features)


def layer_bytes(n_features: int, n_hidden: int) -> int:
    """The nodes, and their copy on the device."""
    return 24 * (n_features + 2) * n_hidden


def less_layer(budget: Budget, n_features: int, n_hidden: int) -> Budget:
    """What is left beside the layer, and a tenth for the sample."""
    size = layer_bytes(n_features, n_hidden)
    budget.require(
        size, f"A layer of {n_hidden:,} nodes on {n_features:,} inputs", "Use fewer nodes"
    )
    return budget.less(size + budget.limit // 10)
