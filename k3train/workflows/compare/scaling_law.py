"""Fits loss against compute, and gives the compute multiplier between two such fits, with 95% intervals.

The law is ``loss = floor + scale * flops ** -exponent``, by least squares in log loss. A point is the mean over the
seeds of one size. The scatter comes from the points' distances to the curve, and not from the seeds alone: each size is
off the curve in its own way, which no number of seeds averages out.

For a given floor the law is a straight line in logarithms, with exact intervals. An interval here is the union of those
over all floors that fit nearly as well as the best (a profile likelihood). It is plain Python, which starts quickly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

FEWEST_POINTS = 3
FEWEST_POINTS_FOR_FLOOR = 5  # With fewer, the floor is 0. Three parameters would leave too little to judge the scatter.
_FLOORS = 48
_BISECTIONS = 40
_GOLDEN = (math.sqrt(5) - 1) / 2
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306)  # The 97.5% points, from 1 degree of freedom.


@dataclass(frozen=True)
class Point:
    """The final losses, one for each seed, of training with some compute."""

    flops: float
    losses: tuple[float, ...]

    @property
    def loss(self) -> float:
        """The geometric mean of the losses."""
        return math.exp(fmean(map(math.log, self.losses)))


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. The ends are None if the data do not bound it."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class _Line:
    """The weighted regression of log(loss - floor) on log compute, for one floor."""

    floor: float
    centre: float  # The weighted mean of log compute.
    level: float  # The line's value there.
    slope: float
    weight: float  # The sum of the weights.
    spread: float  # The weighted sum of squares of log compute about its centre.
    squares: float  # The sum of the squared errors in log loss.

    @classmethod
    def fit(cls, xs: Sequence[float], losses: Sequence[float], floor: float) -> _Line:
        # An error in log(loss - floor) is that in log loss, times loss / (loss - floor). The weights undo that.
        rows = [((1 - floor / loss) ** 2, x, math.log(loss - floor)) for x, loss in zip(xs, losses, strict=True)]
        weight = sum(w for w, _, _ in rows)
        centre = sum(w * x for w, x, _ in rows) / weight
        level = sum(w * y for w, _, y in rows) / weight
        spread = sum(w * (x - centre) ** 2 for w, x, _ in rows)
        slope = sum(w * (x - centre) * (y - level) for w, x, y in rows) / spread
        fitted = [floor + math.exp(level + slope * (x - centre)) for x in xs]
        squares = sum(math.log(fit / loss) ** 2 for fit, loss in zip(fitted, losses, strict=True))
        return cls(floor, centre, level, slope, weight, spread, squares)

    def loss(self, x: float, slack: float = 0.0, side: int = 0) -> float:
        """Returns the loss at log compute `x`. A `side` of ±1 gives its extreme if `squares` may grow by `slack`."""
        offset = x - self.centre
        margin = math.sqrt(slack * (1 / self.weight + offset**2 / self.spread))
        return self.floor + math.exp(self.level + self.slope * offset + side * margin)

    def log_compute(self, loss: float, slack: float = 0.0) -> tuple[float, float]:
        """Returns the range of log compute at which the line may reach `loss`, by Fieller's theorem."""
        steepness = self.slope**2 - slack / self.spread
        if loss <= self.floor or steepness <= 0:
            return -math.inf, math.inf
        gap = math.log(loss - self.floor) - self.level
        margin = math.sqrt(slack * (steepness / self.weight + gap**2 / self.spread))
        middle = self.centre + self.slope * gap / steepness
        return middle - margin / steepness, middle + margin / steepness


class ScalingLaw:
    """The law that fits at least `FEWEST_POINTS` points of different compute."""

    def __init__(self, points: Sequence[Point]) -> None:
        self.points = sorted(points, key=lambda point: point.flops)
        self.has_floor = len(points) >= FEWEST_POINTS_FOR_FLOOR
        xs = [math.log(point.flops) for point in self.points]
        losses = [point.loss for point in self.points]

        def line(floor: float) -> _Line:
            return _Line.fit(xs, losses, floor)

        highest_floor = 0.999 * min(losses) if self.has_floor else 0.0
        self._best = line(_minimum(lambda floor: line(floor).squares, highest_floor))
        freedom = len(points) - (3 if self.has_floor else 2)
        # A few points may lie on a curve by chance, so their scatter is taken as no less than the seeds imply.
        noise = max(self._best.squares / freedom, _seed_variance(points))
        self.scatter = math.sqrt(noise)  # Of a point's loss, as a share of it.
        limit = self._best.squares + _student_t(freedom) ** 2 * noise
        low, high = (_edge(lambda f: line(f).squares <= limit, self._best.floor, end) for end in (0.0, highest_floor))
        lines = [self._best, *(line(low + (high - low) * index / _FLOORS) for index in range(_FLOORS + 1))]
        # Each plausible floor's line, and by how much its squares may still grow.
        self._plausible = [(each, limit - each.squares) for each in lines if each.squares <= limit]

    @property
    def scale(self) -> float:
        return math.exp(min(self._best.level - self._best.slope * self._best.centre, 700))

    @property
    def floor(self) -> Estimate:
        floors = [line.floor for line, _ in self._plausible]
        return Estimate(self._best.floor, min(floors), max(floors))

    @property
    def exponent(self) -> Estimate:
        ends = [
            side * math.sqrt(slack / line.spread) - line.slope for line, slack in self._plausible for side in (-1, 1)
        ]
        return Estimate(-self._best.slope, min(ends), max(ends))

    @property
    def loss_range(self) -> tuple[float, float]:
        """The fitted losses at the most and at the least compute that was measured."""
        return self._best.loss(math.log(self.points[-1].flops)), self._best.loss(math.log(self.points[0].flops))

    def loss_at(self, flops: float) -> Estimate:
        """Returns the curve's loss at some compute. A single run scatters about it."""
        x = math.log(flops)
        ends = [line.loss(x, slack, side) for line, slack in self._plausible for side in (-1, 1)]
        return Estimate(self._best.loss(x), min(ends), max(ends))

    def log_compute_for(self, loss: float) -> tuple[float, float, float]:
        """Returns the log of the compute that reaches `loss`, and the ends of its interval, which may be infinite."""
        ends = [end for line, slack in self._plausible for end in line.log_compute(loss, slack)]
        return self._best.log_compute(loss)[0], min(ends), max(ends)


def shared_losses(first: ScalingLaw, second: ScalingLaw) -> tuple[float, float] | None:
    """Returns the lowest and the highest loss that both laws reach within their measured compute, if there is any."""
    low = max(first.loss_range[0], second.loss_range[0])
    high = min(first.loss_range[1], second.loss_range[1])
    return (low, high) if low < high else None


def compute_multiplier(baseline: ScalingLaw, other: ScalingLaw, loss: float) -> Estimate:
    """Returns the compute with which `baseline` reaches `loss`, over that with which `other` does.

    The two laws' margins are added in quadrature, as those of independent estimates.
    """
    base, base_low, base_high = baseline.log_compute_for(loss)
    own, own_low, own_high = other.log_compute_for(loss)
    below = math.hypot(base - base_low, own_high - own)
    above = math.hypot(base_high - base, own - own_low)
    ratio = base - own
    if max(below, above) > 50:
        return Estimate(math.exp(ratio), None, None)
    return Estimate(math.exp(ratio), math.exp(ratio - below), math.exp(ratio + above))


def _seed_variance(points: Sequence[Point]) -> float:
    """Returns the variance of a point's mean log loss that its seeds account for, or 0 if no point has two."""
    repeated = [[math.log(loss) for loss in point.losses] for point in points if len(point.losses) > 1]
    if not repeated:
        return 0.0
    pooled = fmean(map(variance, repeated), [len(logs) - 1 for logs in repeated])
    return pooled * fmean(1 / len(point.losses) for point in points)


def _student_t(freedom: int) -> float:
    """Returns the 97.5% point of Student's t. Beyond the table, its expansion in 1 / freedom is within 0.2%."""
    return _STUDENT_T[freedom - 1] if freedom <= len(_STUDENT_T) else 1.96 + 2.372 / freedom + 2.823 / freedom**2


def _minimum(function: Callable[[float], float], end: float) -> float:
    """Returns where a function is least from 0 to `end`: the best of a grid, refined by golden-section search."""
    step = end / _FLOORS
    best = min((step * index for index in range(_FLOORS + 1)), key=function)
    low = max(best - step, 0.0)
    high = min(best + step, end)
    for _ in range(_BISECTIONS):
        reach = _GOLDEN * (high - low)
        if function(high - reach) < function(low + reach):
            high = low + reach
        else:
            low = high - reach
    return min(best, low, key=function)


def _edge(holds: Callable[[float], bool], inside: float, end: float) -> float:
    """Returns how far from `inside` towards `end` a condition holds, by bisection."""
    if holds(end):
        return end
    for _ in range(_BISECTIONS):
        middle = (inside + end) / 2
        if holds(middle):
            inside = middle
        else:
            end = middle
    return inside
