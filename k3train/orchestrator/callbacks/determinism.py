"""Rank 0 compares the steps that a restart repeats with their first results.

A course names all that decides a run's numbers: its settings, code and kind of device, and each change of those on
the way. A checkpoint carries its course, and attempts on the same course must agree.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash

import k3train
from k3train.config import Config
from k3train.config.serialize import as_dict, flatten
from k3train.orchestrator.kernel_candidates import device_name
from k3train.rundir.anomalies import last_sound_step
from k3train.rundir.events import Divergence, Ready, ReplayAgrees
from k3train.rundir.journal import Entry
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import RollbackHistory

_SETTINGS = (
    *("run.seed", "model.", "data.", "stages", "train.", "optim.", "parallel.", "memory.", "kernels."),
    *("rl.", "judge.", "distill.", "draft."),
)
_HARMLESS = ("data.cache_mb", "data.validation", "train.eval_", "train.peak_", "train.steps", "parallel.timeout_")
# A dataset may have been prepared again, and another train.steps may or may not have moved the schedule.
_INPUTS = "batch_hash", "lr"
# Where kernels add in no fixed order, results drift apart from step to step. So only the first few say anything.
_TOLERANCES = {"loss": 0.005, "mtp_loss": 0.005, "grad_norm": 0.1}
_TOLERANT_STEPS = 10
# An attempt that got further than the last one lies behind this many lines of earlier steps at most.
_LINES_BEHIND = 2000


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def _circumstances(config: Config, device: torch.device, kernels: object) -> str:
    values = flatten(as_dict(config))
    settings = sorted((k, v) for k, v in values.items() if k.startswith(_SETTINGS) and not k.startswith(_HARMLESS))
    code = [xxhash.xxh3_64_hexdigest(f.read_bytes()) for f in sorted(Path(k3train.__file__).parent.rglob("*.py"))]
    on_cpu = device.type == "cpu" and [torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()]
    return _digest(settings, code, kernels, torch.__version__, device_name(device), on_cpu)


def is_exact(config: Config, device: torch.device) -> bool:
    return device.type == "cpu" or config.train.deterministic


class DeterminismCheck:
    """`saved` is what `state` gave when the checkpoint of `step` was made."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        kernels: object,
        link: RankReporter,
        lineage: RollbackHistory,
        step: int,
        saved: dict[str, str] | None,
        report: Callable[[Divergence], None],
    ) -> None:
        self._report = report
        self._compare_every_steps = config.resilience.compare_every_steps
        self._link = link
        self._exact = is_exact(config, device)
        self._start = step
        self._circumstances = _circumstances(config, device, kernels)
        unchanged = saved is not None and saved["circumstances"] == self._circumstances
        self.course = saved["course"] if saved and unchanged else _digest(saved, step, self._circumstances)
        # RL's loss and gradient can be nothing but rounding, which no tolerance allows for.
        self._first = self._first_results(lineage) if self._exact or not config.rl.tasks else {}
        self._compared = 0
        if not self._exact:
            self.start_own_course()

    def state(self) -> dict[str, str]:
        return {"circumstances": self._circumstances, "course": self.course}

    def start_own_course(self) -> None:
        """From here on, the run's numbers may differ from those of any other attempt on its course."""
        self.course = _digest(self.course, self._link.attempt)

    def _first_results(self, lineage: RollbackHistory) -> dict[int, Entry]:
        run = self._link.run
        lines = list[Entry]()
        behind = 0
        last = math.inf if self._exact else self._start + _TOLERANT_STEPS
        for line in run.metrics.backward():
            if self._start < line["step"] <= last and lineage.repeats(line) and line.keys() >= {*_INPUTS}:
                lines.append({key: line[key] for key in ("attempt", "step", *_INPUTS, *_TOLERANCES) if key in line})
            elif (behind := behind + (line["step"] <= self._start)) > _LINES_BEHIND:
                break
        unknown = {line["attempt"] for line in lines}
        alike = set()
        for ready in run.events_of(Ready) if unknown else ():
            if ready.course == self.course:
                alike.add(ready.attempt)
            unknown.discard(ready.attempt)
            if not unknown:
                break
        return {line["step"]: line for line in self._sound(lines) if line["attempt"] in alike}

    def _sound(self, lines: list[Entry]) -> list[Entry]:
        """Without the results that a finding has put in doubt. A sound replay would differ from those."""
        for finding in self._link.run.events_of(Divergence) if lines else ():
            if finding.check != "loss":
                last = last_sound_step(finding, self._compare_every_steps)
                lines = [line for line in lines if line["step"] <= last or line["attempt"] > finding.attempt]
        return lines

    def after_step(self, line: Entry) -> None:
        step = line["step"]
        if (first := self._first.pop(step, None)) is None:
            return
        if any(first[key] != line[key] for key in _INPUTS):
            return self._give_up()
        recorded = (key for key in _TOLERANCES if key in first)
        if key := next((key for key in recorded if self._differs(key, first[key], line.get(key))), None):
            reason = f"its {key} is {line.get(key)!r}, and was {first[key]!r} in attempt {first['attempt']}"
            self._report(Divergence(step=step, check="replay", reason=reason))
            return self._give_up()
        self._compared += 1
        if not self._first:
            self._link.record(ReplayAgrees(step=step, steps=self._compared, exact=self._exact))

    def _give_up(self) -> None:
        """Every later step would differ too."""
        self._first = {}
        self.start_own_course()

    def _differs(self, key: str, first: float | None, now: Any) -> bool:
        """The journal has null for what was not finite."""
        if first is None or now is None or not math.isfinite(now):
            return first is not None or (now is not None and math.isfinite(now))
        return not math.isclose(first, now, rel_tol=0 if self._exact else _TOLERANCES[key])
