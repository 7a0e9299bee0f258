"""One member of a committee: first tried on the splits of the sample, and then fitted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpuelm._progress import SILENT
from gpuelm.hidden.layer import Layer
from gpuelm.prediction.state import Model
from gpuelm.training.inputs.prepare import Inputs
from gpuelm.training.job import Job, Settings
from gpuelm.training.readout.design import Design
from gpuelm.training.readout.result import HeldOut, Readout
from gpuelm.training.selection.blend import weighted_sum
from gpuelm.training.selection.judging import Split, joined, judge
from gpuelm.training.selection.kernels import USUAL_RIDGE
from gpuelm.training.selection.select import fit_readout, solve_at_choices
from gpuelm.training.selection.validation import Validation

# A layer is doubled for as long as the last doubling has cut the squared error by this share of
# itself, and by this share of the targets' variance.
_WORTHWHILE, _NOTICEABLE = 0.01, 0.002
# Above this many rows, layers are tried on the sample, which spares most passes over all of them.
_MANY_ROWS = 30_000

#: Layers of growing size, from a job and the rows that may shape their nodes.
Layers = Callable[[Job, Inputs, Validation], Iterator[Layer]]


class Trial(NamedTuple):
    """A layer that one split has shaped, and its judges' verdict."""

    layer: Layer
    readout: Readout

    @property
    def held_out(self) -> HeldOut:
        assert self.readout.held_out is not None
        return self.readout.held_out


def verdict_on(trials: list[Trial]) -> Trial:
    """Each split's trial as one, with the first one's layer."""
    return Trial(trials[0].layer, reduce(joined, (trial.readout for trial in trials)))


@dataclass(frozen=True, eq=False)
class Member:
    job: Job
    inputs: Inputs
    validation: Validation
    splits: list[Split]
    layers: Layers
    #: After two halves have taken turns: True shapes a new layer on all rows, False keeps theirs.
    is_reshaped: bool = False
    #: Whether the penalty is the kernel norm, in place of a plain ridge.
    has_norm: bool = False
    #: Whether the final solve is an ELM's, which chooses its own ridge and precision.
    is_plain: bool = False

    def among(self, count: int) -> "Member":
        """The member as one of `count` that run at once: silent, with its share of the memory."""
        job = replace(self.job, budget=self.job.budget.share(1 / count), progress=SILENT)
        return self if count == 1 else replace(self, job=job)

    @property
    def _is_tried_on_the_sample(self) -> bool:
        return self.job.source.n_rows > _MANY_ROWS or not self.job.source.local

    def _problem(self, layer: Layer) -> tuple[Design, Settings]:
        design, settings = Design.of(self.job, self.inputs, layer), self.job.settings
        if self.is_plain:
            return design, settings
        design, settings = replace(design, is_shaped=True), replace(settings, dtype=layer.dtype)
        if self.has_norm:
            return design.with_kernel_norm(), settings.with_options(start_alpha=USUAL_RIDGE)
        return design, settings

    def _tried_layers(self, split: Split) -> Iterator[Layer]:
        """Where two halves take turns, each gets half of the nodes, in float32 if they allow it."""
        job = self.job
        if len(self.splits) > 1:
            job = job.with_layer(n_hidden=max(1, job.settings.layer.n_hidden // 2))
            job = replace(job, settings=replace(job.settings, dtype="float32"))
        return self.layers(job, split.inputs, split.validation)

    def _judged(self, layer: Layer, split: Split, smaller: Trial | None = None) -> Readout:
        design, settings = self._problem(layer)
        if self._is_tried_on_the_sample:
            design = design.on_sample()
        if len(self.splits) > 1:
            settings = replace(settings, dtype=layer.dtype)
        ridges = None
        if smaller and self.validation.is_grouped and not settings.loss:  # a search would be slow
            ridges = smaller.readout.ridges
        elif smaller:
            start = design.centering.ridge(float(smaller.readout.ridges.min()))
            settings = settings.with_options(start_alpha=start)
        design, settings = replace(design, is_shaped=True), replace(settings, solver="direct")
        return judge(design, self.validation, split.judges, settings, ridges)

    def best_trial(self, split: Split) -> Trial | None:
        """Grow the layer for as long as that pays. None if the split shapes no nodes."""
        best, least = None, np.inf
        for layer in self._tried_layers(split):
            trial = Trial(layer, self._judged(layer, split, best))
            error = trial.held_out.error(self.job.settings.loss)
            if best is None or error < least:
                best = trial
            if error > (1 - _WORTHWHILE) * least or error > least - _NOTICEABLE:
                break
            least = error
        return best

    def fit(self, trials: list[Trial]) -> tuple[Model, HeldOut]:
        """The model of all the rows, and its out-of-sample outputs, from each split's trial."""
        if len(trials) == 1:
            return self._solved(trials[0])
        verdict = verdict_on(trials)
        if self.is_reshaped:
            layer = next(self.layers(self.job, self.inputs, self.validation))
            return self._solved(verdict._replace(layer=layer))[0], verdict.held_out
        models = [self._solved(trial)[0] for trial in trials]
        return weighted_sum(models, np.full((2, 1), 0.5)), verdict.held_out

    def _solved(self, trial: Trial) -> tuple[Model, HeldOut]:
        if trial.readout.model and not self._is_tried_on_the_sample:
            return trial.readout.model, trial.held_out
        design, settings = self._problem(trial.layer)
        if len(self.splits) == 1 and not self.validation.is_grouped:
            # The trial had only the sample, so the judges test this readout of all the rows anew.
            ridges = None if self.is_plain else trial.readout.ridges
            readout = judge(design, self.validation, self.splits[0].judges, settings, ridges)
            assert readout.model is not None and readout.held_out is not None
            return readout.model, readout.held_out
        if self.is_plain:
            return fit_readout(design, self.validation, settings)[0], trial.held_out
        design = replace(design, is_shaped=False)  # so that the solver validates on fewer rows
        return solve_at_choices(design, trial.readout, settings)[0], trial.held_out
