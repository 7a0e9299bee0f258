"""New nodes for a stream whose rows have left the old ones, with what those learnt carried over.

The earlier rows are gone, so their sample stands in for them: each sampled row with the weight of
all that it represents, and with the old model's output as their target.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Coding, Rows, Sample, Source, Survey
from gpuelm.data.survey import measure
from gpuelm.hidden.scaling import Scaler, fit_scalers, varying_columns
from gpuelm.linalg.direct import RidgeFit, choose_ridge
from gpuelm.linalg.gram import gather_gram
from gpuelm.linalg.selection import held_out
from gpuelm.planner.rows import calibration_rows
from gpuelm.training.design import Design
from gpuelm.training.streams.totals import StreamFit, Surveyed, Totals

_FEWEST_SHAPING_ROWS = 1000
# The old nodes stay if the new ones have this many times their error, as after a burst of bad rows.
_CLEARLY_WORSE = 1.05


def _total_weight(sample: Sample) -> float:
    return float(sample.represented_weight.sum())


class Redraw(StreamFit):
    _recent: Survey | None = None

    def anew(self, past: Totals | None, *sources: Source) -> Totals:
        """The totals of `past` and these rows: on new nodes, unless the old ones do better."""
        if past is None:
            return self.absorb(None, *sources)
        with copy(self).running() as fit:
            return fit._better_of_both(past.recoded(self.schema.coding), sources)

    def _better_of_both(self, past: Totals, sources: tuple[Source, ...]) -> Totals:
        surveyed, alpha = self.survey_sources(past, sources), self._ridge(past)
        old, new = past.survey.decayed(surveyed.decay), surveyed.new
        # The new rows are the ones that will be asked about, so they count for at least half.
        share = min(0.5, _total_weight(old.sample) / _total_weight(surveyed.whole.sample))
        kept = self.add_rows(past.with_survey(surveyed.whole), sources)
        fresh = self._on_new_nodes(old, surveyed, share)
        carried = self._carry(past, alpha, fresh)
        fresh = self.add_rows(replace(fresh, gram=carried), sources)
        parts = [(1 - share, new.sample), *[(share, old.sample)] * (share > 1e-3)]
        if self._error(fresh, self._ridge(fresh), parts) <= _CLEARLY_WORSE * self._error(
            kept, alpha, parts
        ):
            return fresh
        return replace(kept, coverage=replace(past.coverage, quiet_until=self._wait(kept.n_rows)))

    def _wait(self, n_rows: int) -> int:
        """Until when not to try again: for half of the remembered rows."""
        return n_rows + int(min(n_rows, 1 / (1 - self.settings.forgetting + 1e-300))) // 2

    def _ridge(self, totals: Totals) -> float:
        """alpha, as a solver sees it."""
        if (alpha := self.settings.options.alpha) is not None:
            return totals.centering.ridge(alpha)
        outputs = self.settings.options_for(self.schema.coding).outputs
        return choose_ridge(self.problem(totals), self.backend.upload(totals.gram), outputs).alpha

    def _solution(self, totals: Totals, alpha: float) -> tuple[Design, RidgeFit]:
        design, gram = self.problem(totals), self.backend.upload(totals.gram)
        return design, RidgeFit(self.backend, gram, design.shape, alpha)

    def _error(self, totals: Totals, alpha: float, parts: list[tuple[float, Sample]]) -> float:
        """The leave-one-out error on each sample, times its share."""
        (design, ridge), error = self._solution(totals, alpha), 0.0
        for share, sample in parts:
            rows = replace(design, sample=sample).validation_rows(calibration_rows(totals.n_rows))
            error += share * design.centering.outputs(held_out(rows, *ridge.left_out(rows))).error
        return error

    def _on_new_nodes(self, old: Survey, surveyed: Surveyed, share: float) -> Totals:
        """Empty totals of a layer that is drawn for new rows, and this share of old ones."""
        new, whole = surveyed.new, surveyed.whole
        n_new = min(new.sample.n_rows, 2 * _total_weight(new.sample) / new.sample.weight.max())
        size = int(min(whole.sample.n_rows, max(_FEWEST_SHAPING_ROWS, n_new / (1 - share))))
        wanted = share / (1 - share) * _total_weight(new.sample)
        sample = old.decayed(wanted / (_total_weight(old.sample) + 1e-300)).sample
        sample = sample.merge(new.sample, size)
        count = min(
            whole.columns.count, max(size, int(_total_weight(whole.sample) / sample.weight.max()))
        )
        columns = replace(measure(sample.X, CPU), count=count)
        self.survey, self._recent = (
            Survey(columns, whole.target_size, sample),
            replace(new, sample=new.sample.head(size)),
        )
        return self.empty_totals(whole.columns.count).with_survey(whole)

    def fit_scalers(self) -> list[Scaler]:
        scalers = super().fit_scalers()
        if self._recent is not None and scalers[0].kind == "robust":  # idle rows narrow quartiles
            scale = fit_scalers(["robust"], self._recent)[0].scale * varying_columns(self._recent)
            scalers[0] = replace(scalers[0], scale=np.maximum(scalers[0].scale, scale))
        return scalers

    def _carry(self, past: Totals, alpha: float, fresh: Totals) -> np.ndarray:
        """The Gram matrix of the past rows on the fresh nodes."""
        (design, ridge), sample, backend = (
            self._solution(past, alpha),
            past.survey.sample,
            self.backend,
        )
        coef, intercept = past.centering.weights(ridge.coef)
        features = past.layer.on(CPU)
        outputs = features.predict(sample.X, features.load(coef, intercept))
        # A row's own residual counts with its own weight, so a sample of all rows loses nothing.
        weight = sample.represented_weight
        own = np.where(
            past.coverage.is_unseen(sample, past.layer.coder), 1.0, sample.weight / weight
        )[:, None]
        residuals = own * (sample.coding.encode(sample.y) - outputs)
        rows = Rows(sample.X, outputs + residuals, weight, Coding("regression", intercept.shape))
        gram = backend.to_host(gather_gram(replace(self.problem(fresh), source=rows)))
        # The rest of the residuals adds to the targets' squares alone.
        n, K = design.shape.n_unknowns, len(intercept)
        V = np.hstack([-ridge.coef, np.zeros((K, design.shape.width - n - K)), np.eye(K)])
        squares = np.sum(V @ CPU.symmetric(past.gram) * V, axis=1)
        old, new = past.centering, fresh.centering
        squares = squares * old.weight_unit * np.square(old.target_unit) - weight @ residuals**2
        last = np.arange(-K, 0)
        gram[last, last] += squares.clip(0) / (new.weight_unit * np.square(new.target_unit))
        return gram
