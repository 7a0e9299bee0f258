"""Fitting one output under a convex loss: its width, its ridge and its out-of-sample outputs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.descent import Descent, Sampled, Sums
from gpuelm.linalg.losses import Huber, Loss
from gpuelm.linalg.rounding import ROUNDING_SHARE
from gpuelm.linalg.selection import usual_ridge
from gpuelm.planner.shape import Options

#: The objective's share that may be left, the steps that may take, and the former in a search.
_TOLERANCE, _MOST_STEPS, _ROUGH = 2e-4, 500, 1e-3
# The rounds in which a width must settle, and by what share: in a search, and in the end.
_MOST_ROUNDS, _SETTLED = 8, (0.4, 0.01)
# Targets come in units of their spread. A residual below this counts as none.
_LEAST_RESIDUAL = 1e-6
_WORTH_A_STEP, _WARM = 5e-4, 1e-3


def weighted_quantiles(
    backend: Backend, values: Array, weight: Array, levels: list[float]
) -> Array:
    xp, order = backend.xp, backend.xp.argsort(values)
    shares = xp.cumulative_sum(backend.take(weight, order))
    places = xp.searchsorted(shares / shares[-1], backend.upload(np.array(levels)))
    return backend.take(values, backend.take(order, places))


class Split(NamedTuple):
    """Rows to fit, and other rows to test on. Without those, each sampled row is left out."""

    train: Sums
    test: Sampled | None = None


@dataclass(frozen=True, eq=False)
class Point:
    """The fits at one ridge: each split's unknowns, and the tested rows' out-of-sample outputs."""

    alpha: float
    loss: Loss
    unknowns: list[Array]
    outputs: Array
    influence: Array | None


class ConvexFit:
    """Output k's fit to all the `rows`, with its choices made on `splits` of them."""

    def __init__(
        self, rows: Sums, splits: list[Split], k: int, loss: Loss, options: Options
    ) -> None:
        self._backend, self._xp = backend, xp = rows.problem.backend, rows.problem.backend.xp
        self._rows, self._splits, self._k, self._options = rows, splits, k, options
        tested = [split.test or split.train.sampled for split in splits]
        self.targets = y = xp.concat([sampled.Y[:, k] for sampled in tested])
        self.weight = xp.concat([sampled.rows.represented for sampled in tested])
        self._total, shape = float(xp.sum(rows.sampled.rows.represented)), rows.problem.shape
        start, self._quantile = backend.zeros((shape.n_unknowns,)), getattr(loss, "quantile", 0.5)
        if shape.intercept and loss.link == "log":
            start[-1] = xp.log(xp.maximum(self.weight @ y / xp.sum(self.weight), 1e-12))
        elif shape.intercept:
            start[-1] = self._level(y)
        outputs = xp.concat([sampled.outputs(start) for sampled in tested])
        loss = self._for_residuals(loss, outputs)
        # A quantile's curvature sits on the few rows near the fit, so Huber's loss first gets near.
        self._rough = self._for_residuals(Huber(), outputs) if loss.degree == 1 else loss
        self._descents = [Descent(split.train, k, start, self._rough) for split in splits]
        self._start = Point(np.inf, loss, [start] * len(splits), outputs, None)
        self.tried: list[Point] = []
        #: Whether the error still fell at the least ridge that rounding allows.
        self.is_coarse = False

    def _for_residuals(self, loss: Loss, outputs: Array) -> Loss:
        """Where over half of the targets are one value, the median residual says nothing."""
        if not loss.relative_width:
            return loss
        sizes = self._xp.abs(self.targets - outputs)
        found = weighted_quantiles(self._backend, sizes, self.weight, [0.5, 0.85])
        median, large = self._backend.to_host(found).tolist()
        return loss.for_residuals(max(median, large / 20, _LEAST_RESIDUAL))

    def _usual(self, values: Array) -> float:
        """The mean of the tested rows' losses, with outliers counted as less."""
        cap = 10 * weighted_quantiles(self._backend, values, self.weight, [0.85])
        capped = self._xp.minimum(values, self._xp.where(cap > 0, cap, 1.0))
        return float(self.weight @ capped / self._xp.sum(self.weight))

    def _excess(self, loss: Loss, outputs: Array, share: float) -> float:
        usual = self._usual(loss.exact(self._xp, self.targets, outputs))
        return (
            share
            * self._total
            * max(usual, (10 * self._rows.problem.shape.eps) ** loss.degree, 1e-14)
        )

    def _left_out(self, loss: Loss, x: Array, influence: Array) -> Array:
        f = self._rows.sampled.outputs(x)
        return f + influence * loss.slope(self._xp, self.targets, f)

    def _warmed(self, alpha: float) -> Point:
        """Where to start at this ridge."""
        start, rough, xp, parts = self._start, self._rough, self._xp, []
        if rough is start.loss:
            return replace(start, alpha=alpha)
        excess = self._excess(rough, start.outputs, _WARM)
        for descent, split in zip(self._descents, self._splits, strict=True):
            ratio = descent.mean_curvature(rough) / descent.mean_curvature(start.loss)
            descent.minimise(rough, alpha * ratio, excess, self._options.max_iter or _MOST_ROUNDS)
            parts.append((split.test or split.train.sampled).outputs(descent.x))
        outputs, unknowns = xp.concat(parts), [1.0 * descent.x for descent in self._descents]
        if self._rows.problem.shape.intercept:
            outputs = outputs + (shift := self._level(self.targets - outputs))
            for x in unknowns:
                x[-1] += shift
        return Point(alpha, self._for_residuals(start.loss, outputs), unknowns, outputs, None)

    def _level(self, values: Array) -> Array:
        """The loss's own quantile of the tested rows' values, or their median."""
        return weighted_quantiles(self._backend, values, self.weight, [self._quantile])[0]

    def _at(self, alpha: float, near: Point, settled: float) -> Point:
        """Fit roughly, and again for as long as the residuals change the loss's width."""
        loss, outputs, influence = near.loss, near.outputs, None
        for descent, x in zip(self._descents, near.unknowns, strict=True):
            descent.x = x
        for _ in range(_MOST_ROUNDS):
            excess, parts = self._excess(loss, outputs, _ROUGH * min(1, 10 * settled)), []
            for descent, split in zip(self._descents, self._splits, strict=True):
                descent.minimise(loss, alpha, excess, self._options.max_iter or _MOST_STEPS // 5)
                if split.test is None:
                    influence = descent.influence(loss, alpha, self._options.seed)
                    parts.append(self._left_out(loss, descent.x, influence))
                else:
                    parts.append(split.test.outputs(descent.x))
            old, loss = loss, self._for_residuals(loss, outputs := self._xp.concat(parts))
            is_solved = excess <= 4 * self._excess(loss, outputs, _ROUGH)
            if is_solved and abs(loss.width - old.width) <= settled * loss.width:
                break
        return Point(alpha, loss, [descent.x for descent in self._descents], outputs, influence)

    def errors(self, points: list[Point]) -> np.ndarray:
        """Their mean out-of-sample losses, all at the narrowest width."""
        xp, loss = self._xp, min((point.loss for point in points), key=lambda loss: loss.width)
        values = xp.stack([loss.exact(xp, self.targets, point.outputs) for point in points])
        with np.errstate(all="ignore"):
            errors = self._backend.to_host(values @ self.weight / xp.sum(self.weight))
        return np.nan_to_num(errors, nan=np.inf)

    def _choose(self) -> Point:
        """Walk by decades while the error falls, and where fits are cheap by half of one."""
        descent, shape = self._descents[0], self._rows.problem.shape
        diagonal, floor = descent.diagonal[: shape.n_columns], np.median(descent.floor)
        usual = max(usual_ridge(diagonal, self._total), 30 * floor)
        first = 10 ** round(np.log10(usual * descent.mean_curvature(self._start.loss)))
        points = {0: self._at(float(first), self._warmed(float(first)), _SETTLED[0])}
        best, falls = 0, False
        for stride in (2,) if self._rows.hashing else (2, 1):
            for step in -stride, stride:
                before = best
                while True:
                    near, alpha = points[best], float(first * 10 ** ((best + step) / 2))
                    ridge = 2 * alpha / descent.mean_curvature(near.loss)
                    if not floor / 10 <= ridge <= 1e3 * diagonal.sum():
                        self.is_coarse |= step < 0 and best < before and falls
                        break
                    if best + step not in points:
                        points[best + step] = self._at(alpha, near, _SETTLED[0])
                    old, new = self.errors([near, points[best + step]])
                    worth = self._excess(near.loss, near.outputs, _WORTH_A_STEP) / self._total
                    # Of two that are as good, the larger ridge is safer.
                    if not new < old - (worth if step < 0 else 0):
                        break
                    best, falls = best + step, new < (1 - 2 * ROUNDING_SHARE) * old
                if best != before:
                    break
        self.tried = [points[step] for step in sorted(points)]
        return points[best]

    def solve(self) -> tuple[Point, bool]:
        """The answer, with one set of unknowns, and whether it has converged."""
        options, xp, tol = self._options, self._xp, self._options.tol or _TOLERANCE
        is_smoothed = self._start.loss.degree == 1
        point = self._choose() if options.alpha is None else self._warmed(options.alpha)
        if options.alpha is not None or (point.loss.width and not is_smoothed):
            point = self._at(point.alpha, point, _SETTLED[not is_smoothed])
        loss, sampled, descent = point.loss, self._rows.sampled, self._descents[0]
        if descent.sums is not self._rows:
            descent = Descent(self._rows, self._k, point.unknowns[0], loss)
        descent.x, y, weight = point.unknowns[0], sampled.Y[:, self._k], sampled.rows.represented
        excess, shape = self._excess(loss, point.outputs, tol), self._rows.problem.shape
        # With many rows, the smooth loss's minimum is far closer to the true one than its value is.
        slack = min(max(shape.n_rows / shape.n_unknowns / 10, 2), 10)
        while converged := descent.minimise(
            loss, point.alpha, excess, options.max_iter or _MOST_STEPS
        ):
            f = sampled.outputs(descent.x)
            gap = float(weight @ (loss.value(xp, y, f) - loss.exact(xp, y, f)))
            if gap <= (allowed := excess * slack):
                break
            loss = replace(loss, width=loss.width * min(0.7, max(0.3, (allowed / 2 / gap) ** 0.5)))
        outputs = point.outputs
        if point.influence is not None:
            outputs = self._left_out(loss, descent.x, point.influence)
        return replace(point, unknowns=[descent.x], outputs=outputs), converged
