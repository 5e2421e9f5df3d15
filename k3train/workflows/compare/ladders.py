"""Sorts runs into ladders, and fits each.

A ladder's runs differ only in size, length and seed, and in settings that go with the size, such as a rate that falls
as the model grows. A setting with several values at one size makes a ladder for each value.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from k3train.config.serialize import text_of
from k3train.config.sweep import TOKENS_PER_PARAMETER_TAG
from k3train.rundir.experiment import is_operational
from k3train.workflows.compare.results import RunResult, natural_order
from k3train.workflows.compare.scaling_law import FEWEST_POINTS, Point, ScalingLaw
from k3train.workflows.compare.settings import Settings, varying
from k3train.workflows.compare.validation_sets import why_not_comparable

_SEED_AND_LENGTH = ("run.seed", "train.steps", "train.tokens")
_LEAST_RANGE = 2  # The most compute of a fit, over the least.
Item = TypeVar("Item")


@dataclass(frozen=True)
class ComparedRun:
    """A run within a comparison, with the `settings` in which it differs from the others."""

    name: str
    size: str
    settings: Settings
    result: RunResult

    def final(self, metric: str) -> float | None:
        """Returns a validation metric of the last step, if the run is one that may be fitted."""
        return None if self.why_not_fitted(metric) else self.result.validation[metric]

    def why_not_fitted(self, metric: str) -> str | None:
        result = self.result
        if result.divergence:
            return f"diverged: {result.divergence}"
        if result.state != "finished":  # Before the rate has decayed, the loss is not what that compute can reach.
            return "not finished"
        if result.flops is None or result.config.model.pretrained:
            return "not pre-trained from random weights, so the compute is not known"
        if result.validation.get("step") != result.step or not (result.validation.get(metric) or 0) > 0:
            return f"no {metric} at the last step"
        return None


@dataclass
class Ladder:
    """The runs of one ladder, the points that they give, and their `law`. Without one, `notes` says why."""

    name: str
    runs: list[ComparedRun]
    points: list[tuple[Point, list[ComparedRun]]] = field(default_factory=list)
    law: ScalingLaw | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def fitted_results(self) -> list[RunResult]:
        return [run.result for _, runs in self.points for run in runs]


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Returns the items in groups of equal key, in the order in which the keys first occur."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _keys_varying_within_a_size(runs: Sequence[ComparedRun]) -> list[str]:
    """Returns the settings that have several values at some size."""
    by_size = [[run.settings for run in group] for group in grouped(runs, lambda run: run.size)]
    return [key for key in runs[0].settings if any(varying(tables, [key]) for tables in by_size)]


def find_ladders(runs: Sequence[ComparedRun], best: Collection[str]) -> list[Ladder]:
    """Returns the ladders among the runs, not yet fitted. The settings in `best` make no ladders of their own.

    Each sweep's folder is sorted by itself, and so are the runs that were named one by one.
    """
    pools = grouped(runs, lambda run: run.result.sweep)
    folders = [pool[0].result.sweep or "" for pool in pools]
    has_twin_names = len({os.path.basename(folder) for folder in folders}) < len(folders)
    ladders = []
    for folder, pool in zip(folders, pools, strict=True):
        keys = [key for key in _keys_varying_within_a_size(pool) if _decides_the_loss(key) and key not in best]
        title = (folder if has_twin_names else os.path.basename(folder)) or "runs"
        by_name: dict[str, list[ComparedRun]] = {}
        for run in pool:
            words = [f"{key}={text_of(run.settings[key])}" for key in keys]
            by_name.setdefault(" ".join([title, *words] if len(pools) > 1 else words) or title, []).append(run)
        ladders += [Ladder(name, by_name[name]) for name in sorted(by_name, key=natural_order)]
    return ladders


def _decides_the_loss(key: str) -> bool:
    return key not in _SEED_AND_LENGTH and not is_operational(key)


def fit_ladder(ladder: Ladder, metric: str, *, assume_comparable: bool) -> None:
    """Fills in a ladder's points, its law and its notes."""
    for group in grouped(ladder.runs, lambda run: run.why_not_fitted(metric)):
        if reason := group[0].why_not_fitted(metric):
            ladder.notes.append(f"left out ({reason}): {', '.join(run.name for run in group)}")
    _choose_points(ladder, metric)
    points = [point for point, _ in ladder.points]
    difference = None if assume_comparable else why_not_comparable(ladder.fitted_results, metric)
    if difference:
        ladder.notes.append(f"no fit, since the losses are not comparable: {difference}")
    elif (count := len({point.flops for point in points})) < FEWEST_POINTS:
        ladder.notes.append(f"no fit: it takes {FEWEST_POINTS} finished runs of different compute, and has {count}")
    elif points[-1].flops < _LEAST_RANGE * points[0].flops:
        ladder.notes.append(f"no fit: the compute must vary by a factor of {_LEAST_RANGE} or more")
    elif (law := ScalingLaw(points)).exponent.value <= 0:
        ladder.notes.append("no fit: the loss does not fall as the compute grows")
    else:
        ladder.law = law
        if (law.exponent.low or 0) <= 0:
            ladder.notes.append("the points are too few or too scattered to show that the loss falls")


def _choose_points(ladder: Ladder, metric: str) -> None:
    """Makes a point of each size and length: the seeds of its best settings."""
    usable = [run for run in ladder.runs if run.final(metric)]
    rivals = 0
    for same_work in grouped(usable, lambda run: (run.size, _length(run))):
        candidates = [
            (_point(seeds, metric), seeds)
            for seeds in grouped(
                same_work, lambda run: str([v for k, v in run.settings.items() if _decides_the_loss(k)])
            )
        ]
        ladder.points.append(min(candidates, key=lambda candidate: candidate[0].loss))
        rivals = max(rivals, len(candidates))
    ladder.points.sort(key=lambda candidate: candidate[0].flops)
    if rivals > 1:
        ladder.notes.append(f"each point is the best of up to {rivals} settings, which the interval does not allow for")
    sizes = {run.size for run in usable}
    if 1 < len(sizes) < len(ladder.points):
        ladder.notes.append("a size has several points, so only those are fitted that beat all with less compute")
        every = ladder.points
        ladder.points = [
            each for index, each in enumerate(every) if all(each[0].loss < other.loss for other, _ in every[:index])
        ]


def _length(run: ComparedRun) -> object:
    """Returns a run's length as it was given, which the rounding to whole steps does not change."""
    config = run.result.config
    return config.mlflow.tags.get(TOKENS_PER_PARAMETER_TAG) or config.train.tokens or run.result.flops


def _point(runs: Sequence[ComparedRun], metric: str) -> Point:
    """Returns the point of runs with the same settings. Two of one seed, as in two layouts, count once."""
    by_seed = {run.result.config.run.seed: run.result.validation[metric] for run in runs}
    return Point(runs[0].result.flops or 0.0, tuple(by_seed.values()))
