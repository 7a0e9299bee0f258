"""The ELM autoencoder, after Kasun, Zhou, Huang and Vong: a readout that reconstructs the inputs.

Random orthogonal nodes give H, and least squares the B with ``H B ≈ Z``. The rows of B become the
weights of the encoder's nodes. A second readout, from those, is the decoder.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuelm._checks import check_choice
from gpuelm.data import Schema
from gpuelm.hidden.activations import ACTIVATIONS, ADDITIVE
from gpuelm.hidden.coder import GAP, Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import AdditiveNodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import NodeSampler
from gpuelm.hidden.scaling import SCALINGS
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.problem import HeldOut
from gpuelm.planner.rows import pilot_size
from gpuelm.planner.shape import Options, Shape
from gpuelm.training.examples import examples_of
from gpuelm.training.readout import first_dtype
from gpuelm.training.sequence import Fit
from gpuelm.training.settings import (
    Settings,
    read_alpha,
    read_count,
    read_resources,
    read_tensor_cores,
    read_verbose,
)
from gpuelm.training.state import Model

# The spread of a node's argument, over its activation's usual gain. Nearly linear nodes lose least.
_GAIN = 0.5
_USUAL_RIDGE = 0.01


def read_autoencoder_settings(estimator: Any) -> Settings:
    activation = check_choice("activation", estimator.activation, ADDITIVE)
    scaling = check_choice("scaling", estimator.scaling, ("auto", *SCALINGS))
    dtype = check_choice("dtype", estimator.dtype, ("auto", "float32", "float64"))
    count, gain = read_count(estimator, "n_components"), _GAIN * ACTIVATIONS[activation].usual_gain
    return Settings(
        layer=LayerSpec(count, (activation,), "normal", gain, scaling, False),
        dtype=dtype,
        resources=read_resources(estimator),
        solver="direct",
        options=Options(read_alpha(estimator, ("auto",)), near=_USUAL_RIDGE),
        verbose=read_verbose(estimator),
        tensor_cores=read_tensor_cores(estimator, dtype),
        size_name="n_components",
    )


class Autoencoding(Fit):
    def shape(self, dtype: str) -> Shape:
        return replace(super().shape(dtype), n_targets=self.n_inputs)

    def fit_features(self) -> Recipe:
        """No target can choose a scaling, so columns that may share a unit do."""
        coder, scalers, inputs = self.fit_inputs()
        scaler, self.n_inputs = scalers[-1], len(scalers[0].center)
        sample = inputs.sample.head(pilot_size(self.n_inputs, 0, self.budget)[0]).on(self.backend)
        sampler = NodeSampler("normal", scaler, examples_of(scaler, inputs, sample, (), 0)[0])
        return Recipe(scaler, sampler, self.settings.layer.gain or 1.0, False, coder=coder)

    def _layer(self, recipe: Recipe, directions: np.ndarray, rng: np.random.Generator) -> Layer:
        """Nodes along these directions, (n_inputs, L), all as steep among the rows."""
        assert isinstance(recipe.origin, NodeSampler)
        backend, examples = self.backend, recipe.origin.examples
        directions = directions / np.maximum(np.abs(directions).max(axis=0), 1e-300)
        x = examples.Z @ (backend.upload(directions) * examples.varying[:, None])
        means, spreads, varying = backend.fetch(
            backend.xp.mean(x, axis=0), backend.xp.std(x, axis=0), examples.varying
        )
        factors = recipe.gain / np.where(spreads > 1e-9, spreads, 1.0)
        bias = recipe.gain * rng.uniform(-1, 1, len(means)) - means * factors
        nodes = AdditiveNodes(
            self.settings.layer.activations[0], directions * varying[:, None] * factors, bias
        )
        return recipe.layer((nodes,), first_dtype(self.settings, self.flops))

    def fit_readout(self, recipe: Recipe) -> tuple[Model, HeldOut]:
        rng = np.random.default_rng([self.settings.options.seed, 1])
        drawn = rng.standard_normal((self.n_inputs, self.settings.layer.n_hidden))
        is_tall = len(drawn) >= drawn.shape[1]
        orthogonal = np.linalg.qr(drawn)[0] if is_tall else np.linalg.qr(drawn.T)[0].T
        first = self.solve(self._layer(recipe, orthogonal, rng), self.settings)[0]
        return self.solve(self._layer(recipe, first.coef, rng), self.settings)

    def calibrate(self, held_out: HeldOut) -> None:
        return None

    def importances(self, model: Model) -> None:
        return None


def decode_columns(inputs: np.ndarray, coder: Coder, schema: Schema) -> np.ndarray:
    """A table from its coded inputs, with each category's likeliest common level."""
    types, n = schema.types or {}, len(coder.quantities)
    table = np.full((len(inputs), schema.n_features), np.nan)
    table[:, coder.quantities] = inputs[:, :n]
    first = n + len(coder.flags) + len(coder.waves)
    for j in np.unique(coder.indicators):
        (own,) = np.nonzero(coder.indicators == j)
        levels = coder.levels[own][inputs[:, first + own].argmax(axis=1)]
        table[:, j] = np.where(levels == GAP, np.nan, levels)
    if all(column.kind in ("category", "empty") for column in types.values()):
        return table
    decoded = table.astype(object)
    for j, column in types.items():
        if column.kind == "text":
            texts = {code: text for text, code in column.levels.items()}
            decoded[:, j] = [texts.get(code) for code in table[:, j].tolist()]
        elif column.kind in ("time", "zoned", "duration"):
            unit = "m8[us]" if column.kind == "duration" else "M8[us]"
            decoded[:, j] = (1e6 * table[:, j]).astype(np.int64).astype(unit).tolist()
    return decoded
