"""Convex losses of targets y, (n, 1), and linear outputs f, (n, Q), entry by entry, in float64.

Q is 1, except for several quantiles.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from array_api_compat import device

from gpuelm.backend import Array

#: A log link's argument is capped here, so that its exponential is finite in float32.
LARGEST_EXPONENT = 80.0


@dataclass(frozen=True)
class Loss(ABC):
    """A loss that is quadratic in residuals smaller than `width`, if it has such a width."""

    #: The width as a multiple of the median absolute residual, or 0.
    relative_width: ClassVar[float] = 0.0
    #: Multiplying y, f and the width by c multiplies the loss by c to this power.
    degree: ClassVar[int] = 2
    link: ClassVar[str] = "identity"
    #: The share of the loss by which a fit may miss the minimum.
    tolerance: ClassVar[float] = 2e-4
    width: float = 0.0
    #: The quantile that each of the Q outputs aims at, or for other losses starts from.
    levels: tuple[float, ...] = (0.5,)

    @property
    def is_convex(self) -> bool:
        return True

    def for_residuals(self, median: float) -> "Loss":
        return replace(self, width=self.relative_width * median)

    @abstractmethod
    def value(self, xp: Any, y: Array, f: Array) -> Array: ...

    @abstractmethod
    def slope(self, xp: Any, y: Array, f: Array) -> Array:
        """The derivative in f."""

    @abstractmethod
    def curvature(self, xp: Any, y: Array, f: Array) -> Array:
        """The second derivative, raised above 0 where the loss is straight."""

    def exact(self, xp: Any, y: Array, f: Array) -> Array:
        """The loss that `value` is a smooth stand-in for, or else itself."""
        return self.value(xp, y, f)

    def decisive_share(self, Y: Any) -> float:
        """The share of the rows with these targets, (m, K), that a fit rests on."""
        return 1.0


@dataclass(frozen=True)
class Huber(Loss):
    """``r²`` up to ``|r| = width``, and a straight line beyond."""

    relative_width = 2.0  # 1.35 standard deviations of normal errors

    def value(self, xp: Any, y: Array, f: Array) -> Array:
        inside = xp.minimum(size := xp.abs(y - f), self.width)
        return inside * (2 * size - inside)

    def slope(self, xp: Any, y: Array, f: Array) -> Array:
        return 2 * xp.clip(f - y, -self.width, self.width)

    def curvature(self, xp: Any, y: Array, f: Array) -> Array:
        size = xp.maximum(xp.abs(y - f), self.width)
        return xp.where(size > self.width, 0.5 * self.width / size, 2.0)


@dataclass(frozen=True)
class Pinball(Loss):
    """``max(level r, (level - 1) r)``, with its corner rounded by a logistic kernel."""

    relative_width, degree = 0.15, 1

    def _levels(self, xp: Any, f: Array) -> Any:
        if len(self.levels) == 1:
            return self.levels[0]
        return xp.asarray(self.levels, dtype=f.dtype, device=device(f))

    def decisive_share(self, Y: Any) -> float:
        """That of the most central level, which has the most say in the ridge."""
        return max(min(level, 1 - level) for level in self.levels)

    def exact(self, xp: Any, y: Array, f: Array) -> Array:
        return self._levels(xp, f) * (y - f) + xp.maximum(f - y, 0.0)

    def value(self, xp: Any, y: Array, f: Array) -> Array:
        near = xp.exp(-xp.minimum(xp.abs(y - f) / self.width, 50.0))
        return self.exact(xp, y, f) + self.width * xp.log1p(near)

    def slope(self, xp: Any, y: Array, f: Array) -> Array:
        return 0.5 * xp.tanh((f - y) / (2 * self.width)) + (0.5 - self._levels(xp, f))

    def curvature(self, xp: Any, y: Array, f: Array) -> Array:
        t = (f - y) / (2 * self.width)
        return (1 - xp.tanh(t) ** 2 + 0.03 / (1 + t * t)) / (4 * self.width)


@dataclass(frozen=True)
class Tweedie(Loss):
    """The deviance of the mean ``μ = exp(f)``, if the variance is a multiple of ``μ ** power``.

    A power of 1 is Poisson's, and 2 the gamma distribution's. Outside those it is not convex in f,
    and a fit finds a local minimum.
    """

    link = "log"
    tolerance = 3e-8  # a low rate hardly counts in the deviance, and yet should be right to 1%
    power: float = 1.0

    @property
    def is_convex(self) -> bool:
        return 1 <= self.power <= 2

    def decisive_share(self, Y: Any) -> float:
        return float((Y > 0).mean(axis=0).min())

    def value(self, xp: Any, y: Array, f: Array) -> Array:
        p = self.power
        if p == 1:
            return 2 * (y * (xp.log(xp.where(y > 0, y, 1.0)) - f - 1) + inverse_log(xp, f))
        if p == 2:
            return 2 * (f - xp.log(y) + y * inverse_log(xp, -f) - 1)
        saturated = xp.maximum(y, 0.0) ** (2 - p) / ((1 - p) * (2 - p))
        return 2 * (saturated + self._tilt(xp, f) * (inverse_log(xp, f) / (2 - p) - y / (1 - p)))

    def _tilt(self, xp: Any, f: Array) -> Array:
        """``μ ** (1 - power)``"""
        return 1.0 if self.power == 1 else xp.exp(xp.minimum((1 - self.power) * f, 600.0))

    def slope(self, xp: Any, y: Array, f: Array) -> Array:
        return 2 * self._tilt(xp, f) * (inverse_log(xp, f) - y)

    def curvature(self, xp: Any, y: Array, f: Array) -> Array:
        """Where the loss is not convex, a positive estimate with the same expected value."""
        share = min(max(self.power - 1, 0.0), 1.0)
        mean = (1 - share) * inverse_log(xp, f) + share * y
        return 2 * self._tilt(xp, f) * (mean + math.exp(-LARGEST_EXPONENT / 2))


def inverse_log(xp: Any, f: Array) -> Array:
    return xp.exp(xp.minimum(f, LARGEST_EXPONENT))
