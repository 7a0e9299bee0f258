"""A solver's answer as a model and its out-of-sample outputs, in the user's units."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuelm.data.sample import class_boost
from gpuelm.linalg.convex.losses import Loss
from gpuelm.linalg.problem import Solution
from gpuelm.planner.shape import Outputs
from gpuelm.prediction.state import Model
from gpuelm.training.job import Settings
from gpuelm.training.readout.design import Design


class HeldOut(NamedTuple):
    """The first m sampled rows: targets and out-of-sample outputs, (m, K), and weights, (m,).

    An output is NaN where the row was not tested, or its leverage is 1.
    """

    targets: np.ndarray
    outputs: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, design: Design, residuals: np.ndarray) -> "HeldOut":
        """From ``Solution.residuals``."""
        sample = design.sample.head(len(residuals))
        if sample.y is None:  # an autoencoder has no use for them
            return cls(residuals[:0], residuals[:0], sample.weight[:0])
        targets, weight = sample.coding.encode(sample.y), sample.represented_weight
        outputs = targets - residuals * design.centering.targets.unit
        targets = np.broadcast_to(targets, outputs.shape)  # for each quantile
        return cls(targets, outputs, weight / design.centering.weight_unit)

    @property
    def is_known(self) -> np.ndarray:
        return np.isfinite(self.outputs).all(axis=1)

    def at(self, rows: np.ndarray | slice) -> "HeldOut":
        return HeldOut(self.targets[rows], self.outputs[rows], self.weight[rows])

    def faint_classes(self) -> np.ndarray:
        """The rare classes of which under a tenth is explained, unless that holds for all classes.

        What suits the other classes, in a ridge or in a map to logits, drowns their signal.
        """
        is_known = self.is_known
        if not is_known.any():
            return np.zeros(0, np.int64)
        weight = is_known * self.weight / (is_known @ self.weight)
        pairs = zip(self.targets.T, self.outputs.T, strict=True)
        shares, errors = np.transpose(
            [(weight @ (t > 0), np.nansum(weight * (t - o) ** 2)) for t, o in pairs]
        )
        is_weak = errors > 0.9 * 4 * shares * (1 - shares)
        boost = class_boost(shares)
        is_faint = is_weak & (boost is not None and boost > 1)
        return np.flatnonzero(is_faint & ~is_weak.all())

    def on_link_scale(self, loss: Loss | None) -> "HeldOut":
        """With the outputs before any exponential."""
        if loss is None or loss.link != "log":
            return self
        return self._replace(outputs=np.log(np.maximum(self.outputs, 1e-300)))

    def error(self, loss: Loss | None = None) -> float:
        """The known rows' loss, or squared error, over that of a constant."""
        targets, outputs, weight = self.known().on_link_scale(loss)
        if not len(weight):
            return np.inf
        if loss:
            best = np.diagonal(np.quantile(targets, np.resize(loss.levels, targets.shape[1]), 0))
            if loss.link == "log":
                best = np.log(np.maximum(np.average(targets, 0, weight), 1e-300))
            loss = loss.for_residuals(float(np.median(np.abs(targets - best))) or 1.0)
            error, constant = (
                weight @ loss.exact(np, targets, f).sum(1) for f in (outputs, best[None])
            )
            return float(error / (constant or 1))
        deviations = targets - np.average(targets, 0, weight)
        unit = np.abs(deviations).max() or 1
        error, variance = (
            weight @ np.sum((a / unit) ** 2, 1) for a in (targets - outputs, deviations)
        )
        return float(error / (variance or 1))

    def known(self) -> "HeldOut":
        return self.at(self.is_known)


@dataclass(frozen=True, eq=False)
class Readout:
    """The chosen ridges or ranks, each (K,) or (1,) for all outputs, and the error curve.

    `model` is None if only the choice has been made, and all the rows are still to be solved.
    """

    ridges: np.ndarray
    curve: dict[str, np.ndarray] | None = None
    ranks: np.ndarray | None = None
    model: Model | None = None
    held_out: HeldOut | None = None

    @classmethod
    def of(cls, design: Design, solution: Solution, settings: Settings, solver: str) -> "Readout":
        """For a solution whose ridges and curve are already in the user's units."""
        alpha, ranks, model = settings.options.alpha, solution.ranks, None
        ridges = np.array([alpha]) if alpha else solution.ridges
        if solution.coef is not None:
            coef, intercept = design.centering.weights(solution.coef)
            model = Model(
                design.layer,
                coef,
                intercept,
                solver,
                design.backend.name,
                alpha=reported_alpha(ridges, settings, len(coef)),
                rank=None if ranks is None else int(ranks.max()),
                n_iter=solution.n_iter,
                curve=solution.curve,
                tensor_cores=solution.gram_dtype == "float16",
                link=settings.loss.link if settings.loss else "identity",
                levels=settings.levels,
            )
        return cls(ridges, solution.curve, ranks, model, HeldOut.of(design, solution.residuals))

    def with_outputs_of(self, other: "Readout", is_taken: np.ndarray) -> "Readout":
        """This readout, except that the outputs marked in `is_taken`, (K,), are the other's."""
        model, held_out, ranks = self.model, self.held_out, self.ranks
        if model and other.model:
            coef = np.where(is_taken[:, None], other.model.coef, model.coef)
            intercept = np.where(is_taken, other.model.intercept, model.intercept)
            model = replace(model, coef=coef, intercept=intercept)
        if held_out and other.held_out:
            rows = slice(min(len(held_out.weight), len(other.held_out.weight)))
            outputs = np.where(is_taken, other.held_out.outputs[rows], held_out.outputs[rows])
            held_out = held_out.at(rows)._replace(outputs=outputs)
        if ranks is not None and other.ranks is not None:
            ranks = np.where(is_taken, other.ranks, ranks)
        ridges = np.where(is_taken, other.ridges, self.ridges)
        return Readout(ridges, self.curve, ranks, model, held_out)


def reported_alpha(ridges: np.ndarray, settings: Settings, n_outputs: int) -> float | np.ndarray:
    """``alpha_``: (K,), or the shared ridge, ignoring the huge ones that keep outputs constant."""
    if settings.options.outputs is Outputs.EACH:
        return np.full(n_outputs, ridges)
    return float(ridges.min())
