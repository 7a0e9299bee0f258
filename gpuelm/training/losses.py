"""The fit sequence under a loss other than squared error."""

import math
import warnings
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpuelm.backend import Array
from gpuelm.data import Rows, Survey
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import draw_nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import Examples, NodeSampler
from gpuelm.hidden.scaling import Scaler
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.batch import solve_batch
from gpuelm.linalg.convex import ConvexFit, Split
from gpuelm.linalg.descent import Sampled, Sums
from gpuelm.linalg.losses import Loss, inverse_log
from gpuelm.linalg.operators import Hashing
from gpuelm.linalg.problem import HeldOut
from gpuelm.linalg.rounding import power_of_two
from gpuelm.planner.lanczos import FOLDS
from gpuelm.planner.memory import descent_bytes
from gpuelm.planner.rows import SAMPLE_ROWS, pilot_size
from gpuelm.planner.shape import Options
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.examples import can_judge_by, examples_of
from gpuelm.training.grouped import fold_designs
from gpuelm.training.pilot import pilot_blocks
from gpuelm.training.readout import first_dtype, reported_alpha
from gpuelm.training.sequence import Fit
from gpuelm.training.settings import Settings
from gpuelm.training.state import Model

_SKETCH_SIZE = 6  # rows for each column
# The search sees residuals up to so many times their median, after so many pilot fits.
_CLIP, _PILOT_ROUNDS = 5.0, 3
_ENOUGH_GROUPS = 400


def _least_target(rows: Rows) -> float:
    with rows.home.active():
        parts = (rows.home.cast(rows.part_of(rows.y, *step), "float64") for step in rows.steps())
        return min(float(rows.home.xp.min(part)) for part in parts)


def _spreads(examples: Examples | Fit, residuals: Array) -> Array:
    """Each column's median size, among the entries that are not 0."""
    xp = examples.backend.xp
    sizes = xp.sort(xp.abs(residuals), axis=0, stable=False)
    places = sizes.shape[0] - 1 - xp.count_nonzero(sizes, axis=0)[None, :] // 2
    return examples.backend.nonzero_or_one(xp.take_along_axis(sizes, places, axis=0)[0, :])


def _clipped(
    examples: Examples, scaler: Scaler, Y: Array, n_nodes: int, level: float, seed: int
) -> Array:
    """Y with its residuals from a pilot clipped, and weighted to the side of the quantile."""
    backend, xp, rng = examples.backend, examples.backend.xp, np.random.default_rng([seed, 5])
    examples = replace(examples, Z=backend.cast(examples.Z, "float32"), Y=Y)
    nodes = draw_nodes(NodeSampler("normal", scaler, examples), "sigmoid", n_nodes, rng)
    blocks, fitted = pilot_blocks(examples, [[nodes.with_gain(2.0)]], None), xp.zeros_like(Y)
    H = backend.cast(blocks[0, :, :n_nodes], "float64")
    H -= xp.mean(H, axis=0)
    for number in range(_PILOT_ROUNDS + 1):
        limit = _CLIP * _spreads(examples, Y - fitted)
        left = xp.minimum(xp.maximum(Y - fitted, -limit), limit)
        if number < _PILOT_ROUNDS:
            blocks[0, :, :n_nodes] = backend.cast(H, "float32")
            job = fitted + left, examples.weight, 0, Options(outputs="each")
            coef = solve_batch(backend, blocks, *job)[0][0, ...]
            fitted = H @ coef[:, :-1].T + coef[:, -1]
    return fitted + left * (1 + (2 * level - 1) * xp.sign(left))


class LossFit(Fit):
    """Each output is fitted on its own, with its own ridge."""

    @property
    def loss(self) -> Loss:
        assert self.settings.loss is not None
        return self.settings.loss

    def reserve_memory(self) -> int:
        self.reserve_layer()
        size = descent_bytes(shape := self.shape(first_dtype(self.settings, self.flops)), 0)
        self.budget.require(
            2 * size, f"This loss on {shape.n_columns:,} hidden columns", "Lower n_hidden"
        )
        if self.loss.link == "log" and (least := self.source.fold(_least_target, min)) < 0:
            raise ValueError(
                f"loss='poisson' needs counts or rates of at least 0, but y holds {least:g}. "
                "Correct those rows, or use another loss."
            )
        return 2 * size

    def _centres(self) -> tuple[Array, Array, Array]:
        """The sample's targets, and their medians and spreads."""
        sample = self.survey.sample
        Y = sample.coding.encode(sample.on(self.backend).y, self.backend)
        centres = self.backend.upload(sample.targets[0] * self.settings.intercept)
        return Y, centres, _spreads(self, Y - centres)

    def search(
        self, spec: LayerSpec, coder: Coder | None, scalers: list[Scaler], inputs: Survey
    ) -> Recipe:
        """Pilots fit squared errors, so they get targets whose mean is near the loss's optimum."""
        xp, seed = self.backend.xp, self.settings.options.seed
        n_rows, n_nodes = pilot_size(
            len(scalers[0].center), inputs.sample.coding.n_outputs, self.budget
        )
        if isinstance(spec.init, str) and can_judge_by(inputs, n_rows):
            sample, (Y, centres, spreads) = (
                inputs.sample.head(n_rows).on(self.backend),
                self._centres(),
            )
            Y = Y[: sample.n_rows, :]
            if self.loss.link == "log":
                Y = xp.log(Y + self.backend.nonzero_or_one(centres + spreads) / 2)
            else:
                examples = examples_of(scalers[-1], inputs, sample, (), seed)[0]
                job = (
                    min(n_nodes // 2, sample.n_rows // 4),
                    getattr(self.loss, "quantile", 0.5),
                    seed,
                )
                Y = _clipped(examples, scalers[-1], (Y - centres) / spreads, *job)
            inputs = replace(
                inputs, sample=replace(sample, y=xp.reshape(Y, (-1, *sample.coding.shape)))
            )
        return super().search(spec, coder, scalers, inputs)

    def fit_links_first(self, recipe: Recipe) -> Recipe:
        return recipe

    def centering(self, layer: Layer, *, balance: bool = True) -> Centering:
        found = super().centering(layer)
        if self.loss.link == "log":
            return replace(found, target_shift=0.0, target_unit=1.0)
        spreads = np.maximum(
            self.backend.to_host(self._centres()[2]), self.survey.target_size / 1e30
        )
        return replace(found, target_unit=np.array([*map(power_of_two, spreads)]))

    def _rows(self, design: Design) -> tuple[Sums, list[Split]]:
        shape, settings = design.shape, self.settings
        size, least = _SKETCH_SIZE * shape.width, 1 if settings.solver == "sketch" else 2
        fits = design.budget.holds(2 * descent_bytes(shape, size))
        pays = shape.local and settings.solver != "direct" and shape.n_rows > least * size
        rows = Sums(design, Hashing(size, settings.options.seed) if fits and pays else None)
        if self.groups is None:
            return rows, [Split(rows)]
        count = min(FOLDS, math.ceil(_ENOUGH_GROUPS * FOLDS / self.groups.count))
        pairs = fold_designs(
            replace(design, budget=design.budget.share(1 / 8)), self.groups, SAMPLE_ROWS, count
        )
        return rows, [Split(Sums(train, None), Sampled(test)) for train, test in pairs]

    def solve(self, layer: Layer, settings: Settings) -> tuple[Model, HeldOut]:
        design, backend, xp, alpha = (
            self.design(layer),
            self.backend,
            self.backend.xp,
            settings.options.alpha,
        )
        centering, n_outputs, loss = design.centering, design.shape.n_targets, self.loss
        units = np.broadcast_to(centering.target_unit, n_outputs)
        ridge_units = centering.weight_unit * units ** (loss.degree - 2.0)
        self.progress.stage("Iterating", 30 * n_outputs, "passes")
        (rows, splits), points, columns, converged, curve = self._rows(design), [], [], True, None
        for k in range(n_outputs):
            options = replace(settings.options, alpha=alpha and min(alpha / ridge_units[k], 1e30))
            point, has_converged = (fit := ConvexFit(rows, splits, k, loss, options)).solve()
            is_widened = (
                layer.dtype == "float32" and settings.dtype == "auto" and not options.max_iter
            )
            if is_widened and (fit.is_coarse or not has_converged):
                del rows, splits, fit
                return self.solve(replace(layer, dtype="float64"), settings)
            if fit.tried and not k:
                alphas = np.array([each.alpha for each in fit.tried]) * ridge_units[k]
                curve = {"alpha": alphas, "error": fit.errors(fit.tried) * units[k] ** loss.degree}
            points.append(point)
            columns.append(fit.targets)
            converged &= has_converged
        if not converged:
            warnings.warn(
                f"The loss did not converge in {rows.n_passes} passes, so the best fit so far is "
                "used. Raise max_iter, tol or alpha to avoid this.",
                ConvergenceWarning,
                stacklevel=5,
            )
        coef, intercept = centering.weights(
            backend.to_host(xp.stack([p.unknowns[0] for p in points]))
        )
        ridges = np.array([alpha] if alpha else [p.alpha for p in points] * ridge_units)
        how = (
            "sketch" if rows.hashing else "direct",
            backend.name,
            reported_alpha(ridges, settings.options, n_outputs),
        )
        model = Model(layer, coef, intercept, *how, None, rows.n_passes, curve, link=loss.link)
        outputs = xp.stack([point.outputs for point in points], axis=1)
        outputs = inverse_log(xp, outputs) if loss.link == "log" else outputs
        n_rows = outputs.shape[0] if self.source.n_rows > 1 else 0  # a lone row has no error
        found = HeldOut(
            backend,
            xp.stack(columns, axis=1)[:n_rows, :],
            outputs[:n_rows, :],
            fit.weight[:n_rows],
            backend.arange(0, n_rows),
        )
        return model, centering.outputs(found)
