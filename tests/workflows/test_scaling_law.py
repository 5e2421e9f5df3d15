"""The fit and its intervals, on synthetic laws whose compute multiplier is known."""

import math
import random

import pytest

from k3train.workflows.compare.scaling_law import Point, ScalingLaw, compute_multiplier, shared_losses

MULTIPLIER = 2.5
EXPONENT = 0.15


def true_loss(flops, floor=1.7):
    return floor + 2 * (flops / 1e18) ** -EXPONENT


def ladder(sizes, gain=1.0, *, floor=1.7, generator=None, seeds=1, size_noise=0.0, seed_noise=0.0):
    """Returns the law fitted to sizes that span a factor of 1,000 in compute."""
    generator = generator or random.Random(0)
    points = []
    for index in range(sizes):
        flops = 1e18 * 1000 ** (index / (sizes - 1))
        loss = true_loss(gain * flops, floor) * math.exp(generator.gauss(0, size_noise))
        points.append(Point(flops, tuple(loss * math.exp(generator.gauss(0, seed_noise)) for _ in range(seeds))))
    return ScalingLaw(points)


def middle_multiplier(baseline, other):
    return compute_multiplier(baseline, other, math.sqrt(math.prod(shared_losses(baseline, other))))


def test_an_exact_law_is_recovered():
    law = ladder(6)
    assert (law.floor.value, law.exponent.value) == pytest.approx((1.7, EXPONENT), rel=1e-5)
    assert law.floor.value + law.scale * 1e20**-law.exponent.value == pytest.approx(true_loss(1e20))
    found = middle_multiplier(law, ladder(5, MULTIPLIER))
    assert (found.value, found.low, found.high) == pytest.approx([MULTIPLIER] * 3, rel=1e-4)


@pytest.mark.parametrize("sizes", [3, 4])
def test_with_few_sizes_the_interval_takes_in_the_curvature_that_is_not_fitted(sizes):
    found = middle_multiplier(ladder(sizes), ladder(sizes, MULTIPLIER))
    assert found.value == pytest.approx(MULTIPLIER, rel=0.02)
    assert found.low is None or found.low < MULTIPLIER < found.high


def test_a_power_law_s_interval_is_that_of_linear_regression():
    law = ScalingLaw([Point(math.exp(x), (math.exp(y),)) for x, y in enumerate([1.0, 0.92, 0.79, 0.71])])
    # The slope is -0.1, the squared errors add up to 0.0005, and t is 4.303 for two degrees of freedom.
    margin = 4.303 * math.sqrt(0.0005 / 2 / 5)
    assert (law.exponent.low, law.exponent.high) == pytest.approx((0.1 - margin, 0.1 + margin))


def test_ladders_that_reach_no_common_loss_share_none():
    assert shared_losses(ladder(5), ladder(5, 2000)) is None


def test_points_that_are_mostly_noise_bound_no_multiplier():
    noisy = ScalingLaw([Point(1e18, (3.5,)), Point(1e19, (3.7,)), Point(1e20, (3.1,))])
    assert middle_multiplier(noisy, ladder(5)).low is None


def test_seeds_that_disagree_widen_the_interval_of_means_that_lie_on_the_curve():
    points = [Point(10.0**n, (true_loss(10.0**n) * 1.01, true_loss(10.0**n) / 1.01)) for n in range(18, 23)]
    assert ScalingLaw(points).scatter == pytest.approx(math.log(1.01))


def coverage(trials, sizes, **noise):
    """Returns the shares of trials whose intervals hold the true multiplier, loss and exponent; and a median width."""
    generator = random.Random(sizes)
    hits = []
    widths = []
    for _ in range(trials):
        baseline, other = (ladder(sizes, gain, generator=generator, **noise) for gain in (1, MULTIPLIER))
        found = middle_multiplier(baseline, other)
        truths = (MULTIPLIER, true_loss(3e19, noise.get("floor", 1.7)), EXPONENT)
        estimates = (found, baseline.loss_at(3e19), baseline.exponent)
        hits.append([e.low is None or e.low <= truth <= e.high for e, truth in zip(estimates, truths, strict=True)])
        widths.append(found.high / found.low if found.low else math.inf)
    return [sum(column) / trials for column in zip(*hits, strict=True)], sorted(widths)[trials // 2]


@pytest.mark.parametrize("trials", [60, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("sizes", "noise"),
    [
        (4, {"floor": 0, "seed_noise": 0.003}),
        (5, {"seed_noise": 0.003}),
        (6, {"seeds": 3, "size_noise": 0.003, "seed_noise": 0.001}),  # The seeds alone would understate the scatter.
        (10, {"seed_noise": 0.003}),
    ],
)
def test_the_intervals_cover_the_truth_and_are_of_use(sizes, noise, trials):
    shares, width = coverage(trials, sizes, **noise)
    assert min(shares) >= 0.95 - 2.5 * math.sqrt(0.95 * 0.05 / trials)
    assert width < 1.6
