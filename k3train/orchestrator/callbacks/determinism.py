"""Checks that the steps which a restart runs again give the results that they first gave.

A restart goes back to the last checkpoint, so the metrics log already has the next few steps. If they now give other
results, the hardware may have corrupted one of the two runs silently.

An *attempt* is one start of the run. Only attempts with the same determinism fingerprint are compared. That is a hash
of all that decides a run's exact numbers: the settings, the code and the kind of device, and each earlier change of
those. A checkpoint carries it.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch
import xxhash

from k3train.config import Config
from k3train.config.serialize import as_dict, flatten
from k3train.monitoring.provenance import PACKAGE
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.orchestrator.callbacks.corruption import CorruptionReporter
from k3train.orchestrator.kernel_candidates import device_name
from k3train.plugins import loaded_source_files
from k3train.rundir.anomalies import last_sound_step
from k3train.rundir.events import Divergence, Ready, ReplayAgrees
from k3train.rundir.journal import Entry
from k3train.rundir.rollbacks import RollbackHistory

# The prefixes of the settings that decide a run's numbers, and of those among them that do not.
_DECISIVE_SETTINGS = (
    *("run.seed", "model.", "data.", "stages", "train.", "optim.", "parallel.", "memory.", "kernels."),
    *("rl.", "judge.", "distill.", "draft."),
)
_HARMLESS_SETTINGS = (
    *("data.cache_mb", "data.validation"),
    *("train.eval_", "train.peak_", "train.steps", "train.tokens", "parallel.timeout_"),
)
# Steps are compared only if these metrics are equal. A dataset may have been prepared again, and a change of
# train.steps may or may not have moved the learning rate.
_INPUTS = "batch_hash", "lr"
# Where kernels add in no fixed order, results drift apart from step to step. So only the first few steps are compared,
# within these relative tolerances.
_TOLERANCES = {"loss": 0.005, "mtp_loss": 0.005, "grad_norm": 0.1}
_INEXACT_STEPS = 10
# The search backward through the metrics log ends after this many records from before the resumed step.
_MAX_OLDER_RECORDS = 2000


def is_exact(config: Config, device: torch.device) -> bool:
    """Returns whether a step repeats bit for bit. One that samples on an engine does not: its batches go by timing."""
    uses_engine = bool(config.rl.tasks) and config.rl.engine.enabled
    return (device.type == "cpu" or config.train.deterministic) and not uses_engine


class DeterminismCallback(Callback):
    """Compares re-run steps with their first results, and reports a difference as corruption. It runs on rank 0."""

    def __init__(
        self, trainer: TrainerView, kernels: object, rollbacks: RollbackHistory, corruption: CorruptionReporter
    ) -> None:
        self._config = trainer.config
        self._reporter = trainer.reporter
        self._rollbacks = rollbacks
        self._corruption = corruption
        self._is_exact = is_exact(trainer.config, trainer.device)
        self._resumed_step = trainer.step
        self._setup_hash = _hash_setup(trainer.config, trainer.device, kernels)
        self.fingerprint = _hash(None, self._resumed_step, self._setup_hash)
        self._first_results: dict[int, Entry] = {}  # By step, for the steps that are still to be compared.
        self._steps_compared = 0
        corruption.add_listener(self._fork_fingerprint)

    def state_dict(self) -> dict[str, Any]:
        # Checkpoints store these keys. The `Ready` event calls the fingerprint ``course`` too.
        return {"circumstances": self._setup_hash, "course": self.fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["circumstances"] == self._setup_hash:
            self.fingerprint = state["course"]
        else:
            self.fingerprint = _hash(state, self._resumed_step, self._setup_hash)

    def pre_train(self, trainer: TrainerView) -> None:
        # In RL, the loss and the gradient can consist of rounding errors alone, which no tolerance allows for.
        if self._is_exact or not self._config.rl.tasks:
            self._first_results = self._read_first_results()
        if not self._is_exact:
            self._fork_fingerprint()

    def post_record(self, trainer: TrainerView, metrics: Metrics) -> None:
        first = self._first_results.pop(trainer.step, None)
        if first is None:
            return
        if any(first[key] != metrics[key] for key in _INPUTS):
            self._stop_comparing()
            return
        for key in _TOLERANCES:
            if key in first and self._differs(key, first[key], metrics.get(key)):
                reason = f"its {key} is {metrics.get(key)!r}, and was {first[key]!r} in attempt {first['attempt']}"
                self._corruption.report(Divergence(step=trainer.step, check="replay", reason=reason))
                self._stop_comparing()
                return
        self._steps_compared += 1
        if not self._first_results:
            self._reporter.record(ReplayAgrees(step=trainer.step, steps=self._steps_compared, exact=self._is_exact))

    def _fork_fingerprint(self) -> None:
        """Gives this attempt a fingerprint of its own, since its numbers may from now on differ from any other's."""
        self.fingerprint = _hash(self.fingerprint, self._reporter.attempt)

    def _stop_comparing(self) -> None:
        """Ends the comparison after a step that differs, since every later step would differ too."""
        self._first_results = {}
        self._fork_fingerprint()

    def _differs(self, key: str, first: float | None, now: float | None) -> bool:
        """Compares a metric with its first value. The log has None for a value that was not finite."""
        if now is None or not math.isfinite(now):
            return first is not None
        if first is None:
            return True
        return not math.isclose(first, now, rel_tol=0 if self._is_exact else _TOLERANCES[key])

    def _read_first_results(self) -> dict[int, Entry]:
        """Returns, by step, the records that attempts with this fingerprint have left of the steps to come."""
        records = self._without_doubtful(self._records_after_resumed_step())
        comparable = self._attempts_with_this_fingerprint({record["attempt"] for record in records})
        return {record["step"]: record for record in records if record["attempt"] in comparable}

    def _records_after_resumed_step(self) -> list[Entry]:
        """Returns the records of the steps that this attempt runs again, newest first."""
        records = []
        older_records = 0
        last_step = math.inf if self._is_exact else self._resumed_step + _INEXACT_STEPS
        for record in self._reporter.run.metrics.backward():
            if record["step"] <= self._resumed_step:
                older_records += 1
                if older_records > _MAX_OLDER_RECORDS:
                    break
            elif record["step"] <= last_step and self._rollbacks.repeats(record) and record.keys() >= {*_INPUTS}:
                keys = ("attempt", "step", *_INPUTS, *_TOLERANCES)
                records.append({key: record[key] for key in keys if key in record})
        return records

    def _attempts_with_this_fingerprint(self, attempts: set[int]) -> set[int]:
        matching: set[int] = set()
        unseen = set(attempts)
        if not unseen:
            return matching
        for ready in self._reporter.run.events_of(Ready):
            if ready.course == self.fingerprint:
                matching.add(ready.attempt)
            unseen.discard(ready.attempt)
            if not unseen:
                break
        return matching

    def _without_doubtful(self, records: list[Entry]) -> list[Entry]:
        """Drops the records that a finding of corruption has put in doubt. A correct re-run would differ from them."""
        if not records:
            return records
        for finding in self._reporter.run.events_of(Divergence):
            if finding.check != "loss":
                last = last_sound_step(finding, self._config.resilience.compare_every_steps)
                # Keep the steps from before the corruption, and all that later attempts have recorded.
                records = [each for each in records if each["step"] <= last or each["attempt"] > finding.attempt]
        return records


def _hash(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def _hash_setup(config: Config, device: torch.device, kernels: object) -> str:
    """Hashes the settings, the code of k3train and of the user's plugins, the kernels and the kind of device."""
    settings = sorted(
        (key, value)
        for key, value in flatten(as_dict(config)).items()
        if key.startswith(_DECISIVE_SETTINGS) and not key.startswith(_HARMLESS_SETTINGS)
    )
    files: list[Path] = [*sorted(PACKAGE.rglob("*.py")), *loaded_source_files(config.plugin_classes.values())]
    code = [xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files]
    cpu = [torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()] if device.type == "cpu" else None
    return _hash(settings, code, kernels, torch.__version__, device_name(device), cpu)
