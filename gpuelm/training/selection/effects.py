"""The linear part for the levels that have no link, since they are too many or too rare.

After the solve, one pass gives every row's residual. Each level then gets the mean residual of its
rows, shrunk as in a random-effects model, whose variances are fitted by maximum likelihood. The
slopes of the numeric inputs are corrected with them: if dear shops are also good ones, only rows of
the same shop show what a price does.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, Backend, move
from gpuelm.backend.columns import GAP
from gpuelm.data import Coding, Source, Survey
from gpuelm.data.level_rows import Quota
from gpuelm.data.source import Batch
from gpuelm.hidden.effects import LevelEffects, level_keys
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import bring
from gpuelm.hidden.stages import dense
from gpuelm.linalg.convex.losses import Loss, Pinball, Tweedie
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.planner.costs import mapping_flops
from gpuelm.planner.memory import output_bytes
from gpuelm.planner.rows import prediction_rows, residual_rows
from gpuelm.prediction.state import Model
from gpuelm.training.job import Job
from gpuelm.training.readout.result import HeldOut
from gpuelm.training.selection.pilots import clipped
from gpuelm.training.selection.validation import Validation

# The ratios of the noise's variance to the effects' that are tried, for rows of mean weight 1.
_RIDGES = np.logspace(4, -3, 22)
# The columns are fitted in turn, this many times each.
_ROUNDS = 6
_MOST_SLOPES = 32
# An effect multiplies a rate by at least this.
_LEAST_FACTOR = 1e-3


class _Records(NamedTuple):
    """Rows on the host: levels, (n, c), links of numeric inputs, (n, d), and the rest (n, K)."""

    keys: np.ndarray
    links: np.ndarray
    targets: np.ndarray
    outputs: np.ndarray
    #: (n, 1)
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class _Recorder:
    model: Model
    coding: Coding
    columns: list[int]
    n_links: int
    backend: Backend

    def __call__(self, batch: Batch, home: Backend) -> _Records:
        backend, n = self.backend, batch.n_rows
        X = dense(bring(batch.X, home, backend), backend)
        entries = backend.xp.take(X, backend.upload(np.array(self.columns)), axis=1)
        links = np.zeros((n, 0), np.float32)
        if self.n_links:
            links = self.model.layer.on(backend).links(X)[:, : self.n_links]
            links = backend.to_host(links).astype(np.float32)
        weight = np.ones(n) if batch.weight is None else move(batch.weight, home, CPU)
        return _Records(
            keys=level_keys(backend.to_host(entries).astype(np.float64), np),
            links=links,
            targets=self.coding.encode(move(batch.y, home, CPU)),
            outputs=backend.to_host(self.model.outputs(backend, X)),
            weight=weight[:, None],
        )


def _working(rows: _Records, loss: Loss | None) -> tuple[np.ndarray, np.ndarray]:
    """The residuals, (n, K), whose weighted means are effects, and their weights."""
    residuals = rows.targets - rows.outputs
    if loss is None:
        return residuals, rows.weight
    if isinstance(loss, Tweedie):
        rates = np.maximum(rows.outputs, 1e-30)
        return residuals / rates, rows.weight * rates ** (2 - loss.power)
    residuals = clipped(residuals - np.median(residuals, axis=0))
    return residuals - np.average(residuals, 0, rows.weight[:, 0]), rows.weight


def _likeliest_ridges(
    sums: np.ndarray, totals: np.ndarray, squares: np.ndarray, n_rows: int
) -> np.ndarray:
    """Each output's ridge, (K,), from its levels' weighted sums and weights and its sum of squares.

    They are infinite, and switch the effects off, unless Akaike's criterion prefers these.
    """
    deviances = np.zeros((1 + len(_RIDGES), len(squares)))
    for i, ridge in enumerate(_RIDGES, 1):
        left = 1 - np.sum(sums**2 / (totals + ridge), axis=0) / nonzero_or_one(squares)
        deviances[i] = np.log1p(totals / ridge).sum(axis=0) + n_rows * np.log(left.clip(1e-12))
    is_worthwhile = deviances.min(axis=0).sum() < -2 * len(squares)
    return np.r_[np.inf, _RIDGES][deviances.argmin(axis=0) * is_worthwhile]


class _Category:
    """One column's levels during the fit. `weight` is (n, 1) or (n, K), with the mean 1."""

    def __init__(self, keys: np.ndarray, weight: np.ndarray, Z: np.ndarray, n_outputs: int) -> None:
        self.levels, self.codes = np.unique(keys, return_inverse=True)
        ones = np.ones(len(keys), np.float32), self.codes, np.arange(len(keys) + 1)
        self._by_level, self._weight = scipy.sparse.csc_array(ones), weight
        self.totals = self._by_level @ weight
        self._link_sums = self._by_level @ (weight[:, :1].astype(Z.dtype) * Z)
        self.effects = np.zeros((len(self.levels), n_outputs))
        self.ridges = np.full(n_outputs, np.inf)

    def refit(
        self, residuals: np.ndarray, Z: np.ndarray, gram: np.ndarray, slopes: np.ndarray
    ) -> None:
        """Solve for the effects and Z's `slopes`, given all else. Both arrays change in place."""
        residuals += self.effects[self.codes]
        weighted = self._weight * residuals
        sums, squares = self._by_level @ weighted, np.sum(weighted * residuals, axis=0)
        self.ridges = _likeliest_ridges(sums, self.totals, squares, len(residuals))
        for k in np.flatnonzero(np.isfinite(self.ridges) & bool(len(gram))):
            # With the effects eliminated, what is left is the Schur complement.
            means = self._link_sums / (self.totals + self.ridges[k])
            penalty = self.ridges[k] * len(gram)  # all slopes together vary as the effects do
            matrix = gram - means.T @ self._link_sums + penalty * np.eye(len(gram))
            gradient = weighted[:, k].astype(Z.dtype) @ Z - sums[:, k] @ means
            step = np.linalg.solve(matrix, gradient - penalty * slopes[:, k])
            slopes[:, k] += step
            residuals[:, k] -= Z @ step.astype(Z.dtype)
            sums[:, k] -= self._link_sums @ step
        self.effects = sums / (self.totals + self.ridges)
        residuals -= self.effects[self.codes]


@dataclass(frozen=True, eq=False)
class Effects:
    """What is to be added to a model, in the units of the working residuals."""

    recorder: _Recorder
    loss: Loss | None
    tables: list[LevelEffects]
    #: For each table, its levels' total weights plus the ridge, (n_levels, K).
    precisions: list[np.ndarray]
    #: (K, n_links) and (K,).
    slopes: np.ndarray
    intercept: np.ndarray

    def _on_link_scale(self, effects: np.ndarray) -> np.ndarray:
        """For counts, 1 + effect is ``(Σy + ridge) / (Σrate + ridge)``, the factor on a rate."""
        is_log = self.recorder.model.link == "log"
        return np.log(np.maximum(1 + effects, _LEAST_FACTOR)) if is_log else effects

    def model(self) -> Model:
        model = self.recorder.model
        tables = [replace(each, effects=self._on_link_scale(each.effects)) for each in self.tables]
        coef, first = np.hstack([model.coef, np.eye(len(model.coef))]), model.layer.n_nodes
        coef[:, first : first + self.recorder.n_links] += self.slopes
        layer = replace(model.layer, effects=tuple(tables))
        return replace(model, layer=layer, coef=coef, intercept=model.intercept + self.intercept)

    def left_out(self, rows: _Records) -> np.ndarray:
        """What each of these training rows would gain, (n, K), from effects fitted without it."""
        residuals, weight = _working(rows, self.loss)
        total = rows.links @ self.slopes.T + self.intercept
        parts = []
        for table, precisions in zip(self.tables, self.precisions, strict=True):
            keys = rows.keys[:, self.recorder.columns.index(table.column)]
            positions, is_known = table.find(keys, np)
            leverage = np.minimum(is_known[:, None] * weight / precisions[positions], 1 - 1e-9)
            parts.append((is_known[:, None] * table.effects[positions], leverage))
        residuals = residuals - total - sum(effects for effects, _ in parts)
        for effects, leverage in parts:
            total += self._on_link_scale(effects - leverage / (1 - leverage) * residuals)
        return total

    def held_out(self, held_out: HeldOut, survey: Survey, validation: Validation) -> HeldOut:
        """With the effects, unless a row's twins may have taught its level's."""
        if validation.alike is not None:
            return held_out
        batch = survey.sample.rows.read(0, len(held_out.weight))
        gains = self.left_out(replace(self.recorder, backend=CPU)(batch, CPU))
        is_log, outputs = self.recorder.model.link == "log", held_out.outputs
        return held_out._replace(outputs=outputs * np.exp(gains) if is_log else outputs + gains)


def _columns_without_links(layer: Layer, survey: Survey) -> list[int]:
    """The categories that may have a level without a link."""
    coder, columns = layer.coder, []
    if coder is None:
        return []
    spans = survey.columns.maximum - survey.columns.minimum
    for j in coder.categories.tolist():
        n_linked = np.sum((coder.indicators == j) & (coder.levels != GAP)) * layer.direct_links
        if (
            spans[j] >= n_linked
            or coder.is_rare(j, dense(survey.sample.X[:, [j]], CPU)[:, 0]).any()
        ):
            columns.append(j)
    return columns


def _residuals(job: Job, source: Source, recorder: _Recorder, survey: Survey) -> _Records:
    layer, backend, K = recorder.model.layer, recorder.backend, len(recorder.model.coef)
    quota = Quota(residual_rows(len(recorder.columns), recorder.n_links, K, job.budget))
    row_bytes = layer.on(CPU).row_bytes(survey.sample.X) + output_bytes(K)
    size = prediction_rows(backend, row_bytes, backend.workers(), job.budget.limit)
    flops = mapping_flops(backend, layer.depth, layer.n_nodes)
    task = partial(quota.gather, record=recorder, size=size, backend=backend, flops=flops)
    return _Records(*source.fold(task, quota.merge))


def _solve(rows: _Records, recorder: _Recorder, job: Job) -> Effects | None:
    loss, (residuals, weight) = job.settings.loss, _working(rows, job.settings.loss)
    unit, weight_unit = nonzero_or_one(np.abs(residuals).max(axis=0)), weight.mean(axis=0)
    residuals, weight, K = residuals / unit, weight / weight_unit, len(unit)
    has_intercept = job.settings.intercept and loss is None
    center = rows.links.mean(axis=0) * has_intercept
    scale = nonzero_or_one(rows.links.std(axis=0))
    ones = np.ones((len(weight), int(has_intercept)), np.float32)
    Z = np.hstack([(rows.links - center) / scale, ones])
    gram = (Z.T @ (weight[:, :1] * Z)).astype(np.float64)
    slopes = np.zeros((len(gram), K))
    categories = [_Category(keys, weight, Z, K) for keys in rows.keys.T]
    for _ in range(_ROUNDS):
        for category in sorted(categories, key=lambda each: len(each.levels)):
            category.refit(residuals, Z, gram, slopes)
        if not any(category.effects.any() for category in categories):
            return None
    pairs = zip(recorder.columns, categories, strict=True)
    kept = {j: category for j, category in pairs if category.effects.any()}
    on_links, intercept = np.vsplit(slopes * unit, [recorder.n_links])
    on_links = on_links.T / scale
    return Effects(
        recorder,
        loss,
        tables=[LevelEffects(j, each.levels, each.effects * unit) for j, each in kept.items()],
        precisions=[(each.totals + each.ridges) * weight_unit for each in kept.values()],
        slopes=on_links,
        intercept=intercept.sum(axis=0) - on_links @ center,
    )


def fit_effects(job: Job, source: Source, model: Model, survey: Survey) -> Effects | None:
    """The effects that the rows of `source` show, if links are automatic and there are any."""
    layer, settings = model.layer, job.settings
    columns = _columns_without_links(layer, survey) if settings.layer.direct_links is None else []
    if not (columns and layer.coder):
        return None
    has_slopes = layer.direct_links and settings.loss is None
    n_links = min(_MOST_SLOPES, len(layer.coder.quantities)) * has_slopes
    backend = job.backend if source.local else CPU
    recorder = _Recorder(model, source.coding, columns, n_links, backend)
    job.progress.stage("Fitting the levels")
    rows = _residuals(job, source, recorder, survey)
    effects = _solve(rows, recorder, job)
    if effects and settings.intercept and isinstance(settings.loss, Pinball):
        # The effects narrow the errors, which moves their quantile.
        errors = rows.targets - rows.outputs - effects.left_out(rows)
        levels, weight = np.resize(settings.loss.levels, errors.shape[1]), rows.weight[:, 0]
        shifts = np.quantile(errors, levels, 0, weights=weight, method="inverted_cdf")
        return replace(effects, intercept=shifts.diagonal())
    return effects
