"""Fitting one output under a convex loss: its width, its ridge and its out-of-sample outputs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuelm.linalg.choices import falls_at_last, usual_ridge
from gpuelm.linalg.convex.descent import Descent, Sampled, Sums
from gpuelm.linalg.convex.losses import Huber, Loss
from gpuelm.linalg.walk import Walk
from gpuelm.planner.shape import Options

_MAX_ITER = 500
_SEARCH_TOLERANCE = 1e-3
# A loss's width is estimated again from the residuals, until it changes by less than these shares.
_MAX_WIDTH_UPDATES = 8
_WIDTH_TOLERANCE, _SEARCH_WIDTH_TOLERANCE = 0.01, 0.4
# Targets come in units of their spread. A residual below this counts as none.
_LEAST_RESIDUAL = 1e-6


class Split(NamedTuple):
    """Rows to fit, and rows to test on. Where these are ``train.sampled``, each is left out."""

    train: Sums
    test: Sampled


@dataclass(frozen=True, eq=False)
class Point:
    """The fits at one ridge: each split's unknowns, and the tested rows' out-of-sample outputs."""

    alpha: float
    loss: Loss
    unknowns: list[np.ndarray]
    outputs: np.ndarray
    #: ``Descent.influence``, if single rows are left out.
    influence: np.ndarray | None = None


class ConvexFit:
    """Output k's fit to all the `rows`, with its choices made on `splits` of them."""

    def __init__(
        self, rows: Sums, splits: list[Split], k: int, loss: Loss, options: Options
    ) -> None:
        self._rows, self._splits, self._k, self._options = rows, splits, k, options
        self._shape = shape = rows.problem.shape
        self.targets = np.concatenate([split.test.Y[:, [k]] for split in splits])
        self._weight = np.concatenate([split.test.rows.represented for split in splits])
        self._total_weight = float(rows.sampled.rows.represented.sum())
        self._levels = loss.levels
        start = np.zeros((len(loss.levels), shape.n_unknowns))
        if shape.intercept and loss.link == "log":
            start[:, -1] = np.log(max(self._mean(self.targets), 1e-12))
        elif shape.intercept:
            start[:, -1] = [self._quantile(self.targets, level) for level in loss.levels]
        outputs = np.concatenate([split.test.outputs(start) for split in splits])
        loss = self._with_width(loss, outputs)
        # A quantile's curvature sits on the few rows near the fit, so Huber's loss first gets near.
        self._warm_up = self._with_width(Huber(), outputs) if loss.degree == 1 else loss
        self._descents = [Descent(split.train, k, start, self._warm_up) for split in splits]
        self._constant = Point(np.inf, loss, [start] * len(splits), outputs)
        #: The ridges that were tried, ascending, under "alpha", and their "error".
        self.curve: dict[str, np.ndarray] | None = None
        #: Whether the error still fell at the least ridge that rounding allows.
        self.needs_precision = False

    def _mean(self, values: np.ndarray) -> float:
        """Over the tested rows, by their weights, and over all columns."""
        return float(np.average(values.mean(axis=1), weights=self._weight))

    def _quantile(self, values: np.ndarray, level: float) -> float:
        """Likewise."""
        weights = np.repeat(self._weight, values.shape[1])
        return float(np.quantile(values.ravel(), level, weights=weights, method="inverted_cdf"))

    def _with_width(self, loss: Loss, outputs: np.ndarray) -> Loss:
        """The loss with the width that suits these outputs' residuals."""
        if not loss.relative_width:
            return loss
        sizes = np.abs(self.targets - outputs)
        # Where over half of the targets are one value, the median residual says nothing.
        typical = max(self._quantile(sizes, 0.5), self._quantile(sizes, 0.85) / 20)
        return loss.for_residuals(max(typical, _LEAST_RESIDUAL))

    def _excess(self, loss: Loss, outputs: np.ndarray, tol: float) -> float:
        """`tol` times the total loss of all rows, estimated with outliers capped.

        Out-of-sample outputs can be wild where a fit interpolates, but the least training loss is
        never above the constant model's.
        """
        means = []
        for each in outputs, self._constant.outputs:
            values = loss.exact(np, self.targets, each)
            capped = np.minimum(values, 10 * self._quantile(values, 0.85) or 1.0)
            means.append(self._mean(capped))
        rounding = max((10 * self._shape.eps) ** loss.degree, 1e-14)
        return tol * self._total_weight * max(min(means), rounding)

    def _left_out(self, loss: Loss, x: np.ndarray, influence: np.ndarray) -> np.ndarray:
        outputs = self._rows.sampled.outputs(x)
        return outputs + influence * loss.slope(np, self.targets, outputs)

    def _start_at(self, alpha: float) -> Point:
        """The constant model, or for a quantile a rough fit of Huber's loss, shifted to it."""
        constant, warm_up, parts = self._constant, self._warm_up, []
        if warm_up is constant.loss:
            return replace(constant, alpha=alpha)
        excess = self._excess(warm_up, constant.outputs, _SEARCH_TOLERANCE)
        for descent, split in zip(self._descents, self._splits, strict=True):
            ratio = descent.mean_curvature(warm_up) / descent.mean_curvature(constant.loss)
            max_steps = self._options.max_iter or _MAX_WIDTH_UPDATES
            descent.minimise(warm_up, alpha * ratio, excess, max_steps)
            parts.append(split.test.outputs(descent.x))
        unknowns = [descent.x for descent in self._descents]
        point = self._at_its_level(Point(alpha, constant.loss, unknowns, np.concatenate(parts)))
        return replace(point, loss=self._with_width(constant.loss, point.outputs))

    def _fit_at(self, alpha: float, start: Point, width_tolerance: float) -> Point:
        """Fit roughly, and again for as long as the residuals change the loss's width."""
        loss, outputs, influence = start.loss, start.outputs, None
        tol = _SEARCH_TOLERANCE * min(1, 10 * width_tolerance)
        for descent, x in zip(self._descents, start.unknowns, strict=True):
            descent.x = x
        for _ in range(_MAX_WIDTH_UPDATES):
            excess, parts = self._excess(loss, outputs, tol), []
            for descent, split in zip(self._descents, self._splits, strict=True):
                descent.minimise(loss, alpha, excess, self._options.max_iter or _MAX_ITER // 5)
                if split.test is split.train.sampled:
                    influence = descent.influence(loss, alpha, self._options.seed)
                    parts.append(self._left_out(loss, descent.x, influence))
                else:
                    parts.append(split.test.outputs(descent.x))
            outputs, old_width = np.concatenate(parts), loss.width
            loss = self._with_width(loss, outputs)
            is_solved = excess <= 4 * self._excess(loss, outputs, _SEARCH_TOLERANCE)
            if is_solved and abs(loss.width - old_width) <= width_tolerance * loss.width:
                break
        return Point(alpha, loss, [descent.x for descent in self._descents], outputs, influence)

    def _errors(self, points: list[Point]) -> np.ndarray:
        """The mean out-of-sample losses of the constant and of each point, all at one width."""
        loss = min((point.loss for point in points), key=lambda loss: loss.width)
        with np.errstate(all="ignore"):
            values = (loss.exact(np, self.targets, p.outputs) for p in (self._constant, *points))
            errors = np.array([self._mean(each) for each in values])
        return np.nan_to_num(errors, nan=np.inf)[None, :]

    def _choose(self) -> Point:
        descent, points = self._descents[0], list[Point]()
        diagonal, floor = descent.diagonal[: self._shape.n_columns], np.median(descent.floor)
        # The Gram matrix sees alpha as a ridge of 2 alpha / curvature.
        curvature = descent.mean_curvature(self._constant.loss)

        def attempt(alpha: float) -> bool:
            nearest = min(points, key=lambda p: abs(np.log(p.alpha / alpha)), default=None)
            if nearest and 2 * alpha / descent.mean_curvature(nearest.loss) < floor / 10:
                return False
            start = nearest or self._start_at(alpha)
            points.append(self._fit_at(alpha, start, _SEARCH_WIDTH_TOLERANCE))
            return True

        first = max(usual_ridge(diagonal, self._total_weight), 30 * floor) * curvature
        most, is_dear = 500 * diagonal.sum() * curvature, self._rows.hashing is not None
        walk = Walk(attempt, lambda: self._errors(points), 1e-300, most, whole_decades=is_dear)
        walk.descend_from(10.0 ** round(np.log10(first)))
        points.sort(key=lambda point: -point.alpha)
        alphas, errors = np.array([point.alpha for point in points]), self._errors(points)[:, 1:]
        self.curve = {"alpha": alphas[::-1], "error": errors[0, ::-1]}
        self.needs_precision = falls_at_last(alphas, errors, errors.argmin(axis=1))
        return points[errors.argmin()]

    def _at_its_level(self, point: Point) -> Point:
        """Shifted so that the right share of the tested rows lies below."""
        if not self._shape.intercept:
            return point
        errors = self.targets - point.outputs
        shift = [self._quantile(errors[:, [i]], level) for i, level in enumerate(self._levels)]
        unknowns = [np.c_[x[:, :-1], x[:, -1] + shift] for x in point.unknowns]
        return replace(point, unknowns=unknowns, outputs=point.outputs + shift)

    def solve(self) -> tuple[Point, bool]:
        """The answer, with one set of unknowns, and whether it has converged."""
        options, shape = self._options, self._shape
        is_smoothed = self._constant.loss.degree == 1
        point = self._choose() if options.alpha is None else self._start_at(options.alpha)
        if options.alpha is not None or (point.loss.width and not is_smoothed):
            width_tolerance = _SEARCH_WIDTH_TOLERANCE if is_smoothed else _WIDTH_TOLERANCE
            point = self._fit_at(point.alpha, point, width_tolerance)
        loss, sampled, descent = point.loss, self._rows.sampled, self._descents[0]
        if descent.sums is not self._rows:
            descent = Descent(self._rows, self._k, point.unknowns[0], loss)
        descent.x = point.unknowns[0]
        excess = self._excess(loss, point.outputs, options.tol or loss.tolerance)
        # Narrow a smoothed loss until it is close to the exact one. With many rows, its minimum is
        # far closer to the true one than its value is.
        allowed = excess * np.clip(shape.n_rows / shape.n_unknowns / 10, 2, 10)
        max_steps, y = options.max_iter or _MAX_ITER, sampled.Y[:, [self._k]]
        is_shared = len(self._levels) > 1
        if is_smoothed and options.alpha is None and (point.influence is None or is_shared):
            # The search has judged the rounded corner. With a sharp one, the fit would follow the
            # few rows beyond a far quantile more closely than it saw.
            converged = descent.minimise(loss, point.alpha, excess, max_steps)
            return self._at_its_level(replace(point, unknowns=[descent.x])), converged
        while converged := descent.minimise(loss, point.alpha, excess, max_steps):
            f = sampled.outputs(descent.x)
            gaps = sampled.rows.represented @ (loss.value(np, y, f) - loss.exact(np, y, f))
            gap = gaps.max()
            if gap <= allowed:
                break
            narrowing = float(np.clip((allowed / 2 / gap) ** 0.5, 0.3, 0.7))
            loss = replace(loss, width=loss.width * narrowing)
        outputs = point.outputs
        if point.influence is not None:
            outputs = self._left_out(loss, descent.x, point.influence)
        return replace(point, unknowns=[descent.x], outputs=outputs), converged
