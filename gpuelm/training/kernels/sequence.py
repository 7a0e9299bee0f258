"""The fit sequence for nodes that sit on training rows, with the kernel norm as the penalty."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from gpuelm._checks import check_choice, check_number
from gpuelm.backend import Array
from gpuelm.data import Rows, Survey
from gpuelm.hidden.activations import KERNELS
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import RadialNodes
from gpuelm.hidden.recipe import Recipe, stages_of
from gpuelm.hidden.scaling import SCALINGS, Scaler
from gpuelm.hidden.spec import LayerSpec
from gpuelm.hidden.stages import Chain
from gpuelm.linalg.errors import is_significant
from gpuelm.linalg.norm import Norm
from gpuelm.linalg.problem import HeldOut
from gpuelm.planner.kernels import affordable_centers, kernel_pilot_size, norm_bytes
from gpuelm.planner.rows import sample_rows
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.examples import arranged, can_judge_by, examples_of
from gpuelm.training.handful import HANDFUL
from gpuelm.training.kernels.pilots import Pilot, distinct_rows, kernel_factor, nodes_at
from gpuelm.training.readout import first_dtype
from gpuelm.training.search import choose_scaler
from gpuelm.training.sequence import Fit
from gpuelm.training.settings import (
    Settings,
    read_count,
    read_readout,
    read_resources,
    read_tensor_cores,
)
from gpuelm.training.state import Model

_USUAL_CENTERS = 2000
#: Where a search for alpha starts, for a kernel of size 1 and rows of weight 1.
USUAL_RIDGE = 0.2
# The search for a width starts at the rows' usual distance, and goes at most so many steps of √2.
_MOST_STEPS, _EVIDENCE = 12, 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelSettings(Settings):
    """``layer.n_hidden`` is the most centres, which if `is_sized` the user has set."""

    gamma: float | None = None
    is_sized: bool = False


def read_kernel_settings(estimator: Any) -> KernelSettings:
    kernel, count = (
        check_choice("kernel", estimator.kernel, tuple(KERNELS)),
        read_count(estimator, "n_centers", ("auto",)),
    )
    gamma = check_number("gamma", estimator.gamma, low=0, strict=True, other=("auto",))
    scaling = check_choice("scaling", estimator.scaling, ("auto", *SCALINGS))
    dtype = check_choice("dtype", estimator.dtype, ("auto", "float32", "float64"))
    settings = KernelSettings(
        layer=LayerSpec(
            _USUAL_CENTERS if count == "auto" else count, (kernel,), "normal", None, scaling, False
        ),
        dtype=dtype,
        resources=read_resources(estimator),
        tensor_cores=read_tensor_cores(estimator, dtype),
        size_name="n_centers",
        warns=False,
        gamma=None if gamma == "auto" else gamma,
        is_sized=count != "auto",
    )
    return read_readout(estimator, settings)


class NormFit(Fit):
    """A fit whose radial nodes are penalised by their kernel norm."""

    settings: KernelSettings

    @property
    def most_centers(self) -> int:
        return self.source.n_rows

    def resize(self, n_centers: int) -> None:
        self.settings = replace(
            self.settings, layer=replace(self.settings.layer, n_hidden=n_centers)
        )

    def reserve_memory(self) -> int:
        settings, n_centers = self.settings, min(self.settings.layer.n_hidden, self.most_centers)
        self.resize(
            n_centers if settings.is_sized else min(n_centers, affordable_centers(self.budget))
        )
        size = norm_bytes(n_centers := self.settings.layer.n_hidden)
        self.budget.require(
            3 * size, f"A kernel matrix of {n_centers:,} centres", f"Lower {settings.size_name}"
        )
        self.budget = self.budget.less(size)
        return super().reserve_memory()

    def centering(self, layer: Layer, *, balance: bool = True) -> Centering:
        found = super().centering(layer, balance=balance)
        if layer.init != "rows":
            return found
        factor = partial(kernel_factor, self.backend, dtype=layer.dtype)
        return replace(found, norm=Norm(self.backend, self.backend.map(factor, layer.groups)))


class KernelFit(NormFit):
    """Huang's kernel ELM. With all rows as centres it solves ``(K + alpha I) c = y``."""

    _is_exact = False

    def survey_rows(self, size: int | None = None) -> None:
        n_centers = self.settings.layer.n_hidden
        super().survey_rows(max(n_centers, sample_rows(self.source.row_bytes, self.budget)))
        if n_centers >= self.source.n_rows:  # the sample holds every row, wherever they lay
            sample = self.survey.sample.on(self.backend)
            order = np.argsort(self.backend.to_host(sample.numbers))
            rows = sample.reordered(order)
            self.source, self._is_exact = replace(rows.rows, groups=rows.groups), True
            ranks = self.backend.upload(np.argsort(order))
            self.survey = replace(self.survey, sample=replace(sample, numbers=ranks))

    def fit_features(self) -> Recipe:
        settings, backend, (coder, scalers, inputs) = self.settings, self.backend, self.fit_inputs()
        (kernel,), options = settings.layer.activations, self.pilot_options
        scaler = choose_scaler(
            settings.layer, scalers, inputs, self.groups, backend, self.budget, options
        )
        unit, power = 1.0 if scaler.kind else float(scaler.scale[0]), KERNELS[kernel]
        gamma = settings.gamma or (unit * self._choose_width(kernel, scaler, inputs)) ** -power
        rows = self.source if self._is_exact else self.survey.sample.on(backend).rows
        assert isinstance(rows, Rows)
        Z = Chain(stages_of(coder, scaler), backend)(rows.X)[0]
        if not self._is_exact:
            Z = backend.take(
                Z, backend.upload(distinct_rows(backend, Z)[: settings.layer.n_hidden])
            )
        centers = np.asfortranarray(backend.to_host(Z))
        widths = np.full(len(centers), np.clip(gamma ** (-1 / power) / unit, 1e-15, 1e15))
        return Recipe(scaler, RadialNodes(kernel, centers, widths), gamma, False, coder=coder)

    def _choose_width(self, kernel: str, scaler: Scaler, inputs: Survey) -> float:
        """Step by factors of 2, and then of √2, for as long as a pilot's error clearly falls."""
        backend, xp, options = self.backend, self.backend.xp, self.pilot_options
        n_rows, n_centers = kernel_pilot_size(
            len(scaler.center), self.source.coding.n_outputs, self.budget
        )
        sample, splits = arranged(inputs.sample.head(n_rows).on(backend), self.groups)
        examples = examples_of(scaler, inputs, sample, splits, options.seed)[0]
        usual = float(backend.nonzero_or_one(2 * xp.sum(examples.variance))) ** 0.5
        if not can_judge_by(inputs, n_rows):
            return usual / 2
        Z, rows = backend.cast(examples.Z, "float32"), distinct_rows(backend, examples.Z)
        centers = backend.take(Z, backend.upload(rows[:n_centers]))

        @cache
        def errors(step: int) -> Array:
            nodes = nodes_at(backend, kernel, centers, usual * 2 ** (step / 2))
            return Pilot.fit(examples, Z, nodes, options).squares

        def best_of(*steps: int) -> int:
            found = xp.stack(backend.map(errors, steps))
            gains = found[0, :] - found
            is_clear = is_significant(xp, gains, _EVIDENCE)[:, 0]
            return steps[int(xp.argmax(xp.where(is_clear, xp.mean(gains, axis=1), 0.0)))]

        # Nodes that are far too wide all predict the mean, and show no way down.
        best = best_of(0, -2, 2, -5)
        for stride in 2, 1:
            while abs(best) < _MOST_STEPS:
                if best == (best := best_of(best, best - stride, best + stride)):
                    break
        # More rows and centres than the pilots have resolve finer detail.
        larger = min(self.settings.layer.n_hidden / n_centers, inputs.columns.count / len(examples))
        return usual * 2 ** (best / 2) / max(1.0, larger) ** 0.25

    def fit_readout(self, recipe: Recipe) -> tuple[Model, HeldOut]:
        settings, nodes = self.settings, recipe.origin
        assert isinstance(nodes, RadialNodes)
        if self._is_exact:
            settings = replace(settings, solver="direct", tensor_cores=False)
        else:  # a few Cholesky factors cost less than one decomposition
            settings = replace(settings, options=replace(settings.options, near=USUAL_RIDGE))
        dtype = first_dtype(settings, 0 if self._is_exact else self.flops)
        return self.solve(replace(recipe.layer((nodes,), dtype), init="rows"), settings)

    def design(self, layer: Layer, centering: Centering | None = None) -> Design:
        """Folds and a handful of rows take the general form, which gives the same predictions."""
        if not self._is_exact or self.groups is not None or self.source.n_rows <= HANDFUL:
            return super().design(layer, centering)
        found = Fit.centering(self, layer)
        found = replace(found, shift=None if found.shift is None else 0 * found.shift)
        return replace(super().design(layer, found), is_kernel=True)
