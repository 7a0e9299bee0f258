"""The layer of a model on time series: its nodes' scales, and the weight of its linear part."""

from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Sample
from gpuelm.hidden.filter_draw import draw_filters
from gpuelm.hidden.layer import Layer, series_layer
from gpuelm.hidden.series import FilterNodes, Summary
from gpuelm.hidden.stages import Chain
from gpuelm.planner.costs import pilot_backend
from gpuelm.planner.rows import series_rows
from gpuelm.training.inputs.prepare import Inputs, can_compare_pilots, targets_of
from gpuelm.training.job import Job
from gpuelm.training.selection.pilots import clear_winner, fit_pilot
from gpuelm.training.selection.validation import Validation

_MOST_LAGS, _MOST_LAGGED_VALUES = 48, 256
# The summary's weight, beside nodes of variance 1. A later one must win by a standard error.
_WEIGHTS, _EVIDENCE = (1.0, 10.0, 100.0), 1.0
# A node that hardly varies on the sample is scaled as if it had this share of the usual spread.
_LEAST_SPREAD = 0.05


def _standardised(job: Job, nodes: FilterNodes, Z: np.ndarray) -> tuple[FilterNodes, np.ndarray]:
    """The nodes with variance 1 on these series, and their centred outputs."""
    backend = pilot_backend(job.backend, 2.0 * len(Z) * nodes.size * nodes.depth)
    with backend.active():
        H = backend.to_host(nodes.on(backend, "float32").outputs(backend.upload(Z)))
    H -= H.mean(axis=0)
    spread = np.sqrt(np.einsum("ij,ij->j", H, H) / len(H))
    scale = 1 / np.maximum(spread, max(_LEAST_SPREAD * spread.mean(), 1e-4))
    H *= scale
    return replace(nodes, filters=replace(nodes.filters, scale=scale)), H


def _weight(
    job: Job, inputs: Inputs, sample: Sample, n_trained: int, H: np.ndarray, values: np.ndarray
) -> float:
    """By pilots on the sample. With groups, they learn from the first `n_trained` series alone."""
    products = np.zeros((len(H),) * 2, np.float32)
    CPU.syrk(H, products, outer=True)
    squares, vectors = CPU.eigh(products)
    root = vectors * np.sqrt(squares.clip(0), dtype=np.float64)  # predicts as H does
    Y, weight = targets_of(inputs, sample, job.seed)
    if n_trained:
        weight[n_trained:] *= 1e-8
    outputs = job.settings.options.outputs
    pilots = CPU.map(
        lambda w: fit_pilot([root, w * values], Y, weight, n_trained, outputs),
        _WEIGHTS,
        len(H) ** 3 * 50.0,
    )
    return _WEIGHTS[clear_winner([pilot.squares for pilot in pilots], _EVIDENCE)]


def draw_series_layer(job: Job, inputs: Inputs, validation: Validation, dtype: str) -> Layer:
    (scaler,), size, n_channels = inputs.scalers, job.settings.layer.n_hidden, inputs.n_inputs
    sample = inputs.survey.sample
    sample, splits = validation.in_halves(
        sample.head(series_rows(sample.X.shape[1], size, job.budget))
    )
    Z = Chain((scaler,))(sample.X)
    nodes = draw_filters(Z, n_channels, size, np.random.default_rng([job.seed, 1]))
    if np.isnan(sample.X).any():
        nodes = replace(nodes, is_fixed_length=False)
    nodes, H = _standardised(job, nodes, Z)
    n_lags = min(nodes.length, _MOST_LAGS, max(1, _MOST_LAGGED_VALUES // n_channels))
    summary = Summary(n_channels, n_lags, _WEIGHTS[0])
    if can_compare_pilots(inputs, len(Z)):
        values, n_trained = summary.on(CPU, "float64").outputs(Z), splits[0] if splits else 0
        summary = replace(summary, weight=_weight(job, inputs, sample, n_trained, H, values))
    return series_layer(scaler, nodes, summary, dtype)
