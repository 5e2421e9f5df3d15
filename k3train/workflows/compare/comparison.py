"""`Comparison`: all that ``k3 compare`` says of some runs."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from k3train.config.flops import parameters
from k3train.errors import InputError, did_you_mean, some
from k3train.workflows.compare.ladders import ComparedRun, Ladder, find_ladders, fit_ladder, grouped
from k3train.workflows.compare.results import RunResult, read_results
from k3train.workflows.compare.scaling_law import compute_multiplier, shared_losses
from k3train.workflows.compare.settings import differing_settings, sizes_of
from k3train.workflows.compare.validation_sets import why_not_comparable

DEFAULT_METRIC = "val_loss"
_LOSS_METRICS = ("val_loss", "val_bits_per_byte")


@dataclass(frozen=True)
class CompareOptions:
    """The flags of ``k3 compare`` that bear on the fits."""

    metric: str = DEFAULT_METRIC
    baseline: str | None = None  # A part of the name of the ladder against which the others are measured.
    best: Sequence[str] = ()  # The settings of which the best value at each size counts.
    assume_comparable: bool = False


class Comparison:
    """The `runs` under some paths, the `ladders` among them, and each other ladder's multiplier against the baseline.

    Runs that all have one size and one length have no ladders.
    """

    def __init__(self, paths: Sequence[str], options: CompareOptions) -> None:
        self.options = options
        results, self.notes = read_results(paths)
        self.runs = _compared(results)
        self._check_options()
        validated = [result for result in results if options.metric in result.validation]
        if difference := why_not_comparable(validated, options.metric):
            verdict = "is taken as comparable, although" if options.assume_comparable else "is not comparable:"
            self.notes.append(f"{options.metric} {verdict} {difference}")
        self.notes += [
            f"{run.name} has diverged: {run.result.divergence}" for run in self.runs if run.result.divergence
        ]
        ladders = find_ladders(self.runs, options.best)
        varies = any(len({(run.size, run.result.config.train.steps) for run in each.runs}) > 1 for each in ladders)
        self.ladders = ladders if varies else []
        for ladder in self.ladders:
            fit_ladder(ladder, options.metric, assume_comparable=options.assume_comparable)
        baseline = self._baseline()
        self.multipliers = [self._multiplier(baseline, each) for each in self.ladders if baseline and each != baseline]

    def _check_options(self) -> None:
        metric = self.options.metric
        logged = sorted({key for run in self.runs for key in run.result.validation if key.startswith(_LOSS_METRICS)})
        if metric not in (DEFAULT_METRIC, *logged):
            raise InputError(f"--metric {metric} is none of the validation losses of these runs: {some(logged, 20)}")
        keys = list(self.runs[0].settings)
        for key in self.options.best:
            if key not in keys:
                raise InputError(f"--best {key} is no setting in which the runs differ.{did_you_mean(key, keys)}")

    def _baseline(self) -> Ladder | None:
        wanted = self.options.baseline
        if wanted is None:
            return next(iter(self.ladders), None)
        folder = os.path.abspath(wanted)
        matches = (
            [ladder for ladder in self.ladders if ladder.name == wanted]
            or [ladder for ladder in self.ladders if ladder.runs[0].result.sweep == folder]
            or [ladder for ladder in self.ladders if wanted in ladder.name]
        )
        if len(matches) != 1:
            names = "; ".join(ladder.name for ladder in self.ladders) or "there are none"
            raise InputError(f"--baseline {wanted} must match one of the ladders, and matches {len(matches)}: {names}")
        return matches[0]

    def _multiplier(self, baseline: Ladder, other: Ladder) -> dict[str, Any]:
        """Returns the multiplier in the middle of the losses that both ladders reach and at their ends, or why not."""
        names = {"ladder": other.name, "baseline": baseline.name}
        without: dict[str, Any] = names | dict.fromkeys(("value", "low", "high", "loss")) | {"ends": []}
        base_law = baseline.law
        law = other.law
        if base_law is None or law is None:
            return without | {"reason": f"{(other if base_law else baseline).name} has no fit"}
        difference = why_not_comparable([*baseline.fitted_results, *other.fitted_results], self.options.metric)
        if difference and not self.options.assume_comparable:
            return without | {"reason": f"the losses are not comparable: {difference}"}
        shared = shared_losses(base_law, law)
        if shared is None:
            ranges = " against ".join("{:.4g} to {:.4g}".format(*each.loss_range) for each in (law, base_law))
            return without | {"reason": f"they reach no loss in common ({ranges}). Extend one of them"}

        def at(loss: float) -> dict[str, Any]:
            return asdict(compute_multiplier(base_law, law, loss)) | {"loss": loss}

        return names | at(math.sqrt(shared[0] * shared[1])) | {"ends": [at(shared[1]), at(shared[0])], "reason": None}

    def as_json(self) -> dict[str, Any]:
        """Returns what ``k3 compare --json`` prints."""
        return {
            "metric": self.options.metric,
            "settings": list(self.runs[0].settings),
            "runs": [_run_json(run) for run in self.runs],
            "ladders": [_ladder_json(ladder) for ladder in self.ladders],
            "multipliers": self.multipliers,
            "notes": self.notes,
        }


def _compared(results: Sequence[RunResult]) -> list[ComparedRun]:
    """Names each run by its path below the folder that holds them all."""
    root = os.path.commonpath([result.run.path.parent for result in results])
    sizes: dict[Path, str] = {}
    for pool in grouped(results, lambda result: result.sweep):
        sizes |= dict(zip((each.run.path for each in pool), sizes_of([each.config for each in pool]), strict=True))
    settings = differing_settings([result.config for result in results])
    return [
        ComparedRun(os.path.relpath(result.run.path, root), sizes[result.run.path], own, result)
        for result, own in zip(results, settings, strict=True)
    ]


def _run_json(run: ComparedRun) -> dict[str, Any]:
    result = run.result
    counts = parameters(result.config.model)
    return {
        "name": run.name,
        "dir": str(result.run),
        "state": result.state,
        "diverged": result.divergence,
        "size": run.size,
        "settings": run.settings,
        "parameters": counts.total,
        "active_parameters": counts.active,
        "step": result.step,
        "steps": result.config.train.steps,
        "tokens": result.record.get("tokens_seen"),
        "flops": result.flops,
        "tokens_per_second": result.record.get("tokens_per_second"),
        "loss": result.record.get("loss"),
        "val_step": result.validation.get("step"),
        "val_loss": None,
        **{key: value for key, value in result.validation.items() if key.startswith("val_")},
        "benchmarks": result.benchmarks,
    }


def _ladder_json(ladder: Ladder) -> dict[str, Any]:
    law = ladder.law
    points = [
        {"size": runs[0].size, "flops": point.flops, "loss": point.loss, "runs": [run.name for run in runs]}
        | {"fitted": asdict(law.loss_at(point.flops)) if law else None}
        for point, runs in ladder.points
    ]
    fit = None
    if law:
        floor = asdict(law.floor) if law.has_floor else None
        fit = {"exponent": asdict(law.exponent), "scale": law.scale, "floor": floor, "scatter": law.scatter}
    return {"name": ladder.name, "points": points, "fit": fit, "notes": ladder.notes}
