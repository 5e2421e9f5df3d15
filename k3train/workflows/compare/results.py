"""Reads what a comparison needs of each run. Only the ends of the logs are read, so a long run is as quick as any."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from k3train.checkpoint.store.fingerprints import saved_fingerprints
from k3train.checkpoint.store.tiers import newest_run_state
from k3train.config import Config
from k3train.config.flops import token_flops, tower_flops
from k3train.config.token_counts import TokenCounts
from k3train.errors import InputError, K3Error
from k3train.launch.activity import ACTIVE, activity
from k3train.launch.slurm.client import job_states
from k3train.monitoring.format import one_line
from k3train.oncall.list_runs import find_runs
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.anomalies import open_anomalies
from k3train.rundir.jobs import likely_job
from k3train.rundir.journal import Entry
from k3train.rundir.parent import read_parent
from k3train.rundir.rollbacks import RollbackHistory, current_metrics_record
from k3train.rundir.scores import latest_scores
from k3train.storage.records import UNREADABLE

_DIVERGED_RATIO = 1.1  # A validation loss this many times an earlier one of the last few means that the run diverged.
_RECENT_VALIDATIONS = 3
_SHORT_LOG_BYTES = 1 << 20


@dataclass(frozen=True)
class RunResult:
    """Where a run stands. `sweep` is the folder that holds it, or None if the run was named itself."""

    run: RunDir
    sweep: str | None
    config: Config
    state: str
    record: Entry  # The metrics of its last step.
    validation: Entry  # Those of its last step with a validation.
    benchmarks: dict[str, dict[str, Any]]  # Each score's last `value`, with its `stderr` and `step`.
    divergence: str | None  # Why it counts as diverged.
    saved: dict[str, Any]  # The state of its newest checkpoint, or nothing.
    counts: TokenCounts  # With the batches that its steps really had, before a resume or a branch changed them.

    @property
    def step(self) -> int:
        return self.record.get("step", 0)

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        """Its name and fingerprint, if there is a checkpoint to tell."""
        return self.saved.get("tokenizer")

    @property
    def fingerprints(self) -> dict[str, str]:
        """Those of the datasets by path, if there is a checkpoint to tell."""
        return saved_fingerprints(self.saved)

    @property
    def flops(self) -> float | None:
        return training_flops(self.config, self.step, self.counts)


def training_flops(config: Config, step: int, counts: TokenCounts | None = None) -> float | None:
    """Returns the model FLOPs of a run's steps up to `step`, as ``k3 plan`` counts them. None for RL or a draft.

    Without `counts`, all steps have the batches that the config gives.
    """
    if config.rl.tasks or config.draft.tune:
        return None
    model = config.model
    return sum(
        tokens * (token_flops(model, seq_len / 2, config.lora) + tower_flops(model, seq_len, lora=config.lora))
        for seq_len, tokens in (counts or TokenCounts(config, None)).by_seq_len(step).items()
    )


def read_results(paths: Sequence[str]) -> tuple[list[RunResult], list[str]]:
    """Returns the result of each run that `paths` name or hold, and a note for each branch and unreadable run."""
    found: dict[str, tuple[RunDir, str | None]] = {}
    for path in paths:
        folder = RunDir(path).path
        if len(paths) > 1 and (folder.is_file() or folder.name == "mlartifacts"):  # A shell's runs/* names these too.
            continue
        inside = sorted(find_runs(folder, 2), key=lambda each: natural_order(str(each)))
        if not inside:
            raise InputError(f"{folder} {'is no run, and holds none' if folder.exists() else 'does not exist'}")
        for each in inside:
            found.setdefault(os.path.realpath(each), (RunDir(each), None if each == folder else str(each.parent)))
    jobs = set()
    for run, _ in found.values():
        with suppress(OSError):
            if job := likely_job(run):
                jobs.add(job.id)
    slurm_states = job_states(sorted(jobs)) if jobs else {}
    results = []
    notes = []
    for run, sweep in found.values():
        try:
            state = activity(run, slurm_states.get).state
            results.append(_read(run, sweep, status(run, slurm_states.get)["state"] if state in ACTIVE else state))
        except (K3Error, *UNREADABLE) as error:
            notes.append(f"{run} is left out, since it cannot be read: {error}")
            continue
        if parent := read_parent(run):
            notes.append(one_line(f"{run.path.name} is a branch of {parent.name} at step {parent.step}"))
    if not results:
        raise InputError("\n".join(notes) or "none of these is a run, or a folder of runs")
    return results, notes


def natural_order(text: str) -> list[str | float]:
    """Returns a key by which ``lr-3e-4`` comes before ``lr-1e-3``, and ``w8`` before ``w16``."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _read(run: RunDir, sweep: str | None, state: str) -> RunResult:
    config = run.config()
    record = current_metrics_record(run)
    validations = _recent_validations(run, config, record.get("step", 0))
    saved = newest_run_state(run)
    return RunResult(
        run=run,
        sweep=sweep,
        config=config,
        state=state,
        record=record,
        validation=validations[0] if validations else {},
        benchmarks={
            name: {"value": score.value, "stderr": score.stderr, "step": step}
            for name, (step, score) in latest_scores(run).items()
        },
        divergence=_divergence(run, config, record, validations),
        saved=saved or {},
        counts=TokenCounts(config, saved),
    )


def _recent_validations(run: RunDir, config: Config, step: int) -> list[Entry]:
    """Returns the last few records with a validation, newest first. A long log is not searched for more than it has."""
    every = config.train.eval_every_steps
    history = RollbackHistory.of(run)
    expected = (step // every if every else 0) + (step >= config.train.steps and not (every and step % every == 0))
    wanted = _RECENT_VALIDATIONS
    if run.metrics.size() > _SHORT_LOG_BYTES:
        wanted = min(wanted, expected) if config.train.eval_sequences else 0
    records = (each for each in run.metrics.backward(b'"val_') if each["step"] <= step and history.contains(each))
    return list(islice(records, wanted))


def _divergence(run: RunDir, config: Config, record: Entry, validations: Sequence[Entry]) -> str | None:
    losses = [each["val_loss"] for each in validations if "val_loss" in each]
    if record.get("loss", 0) is None or losses[:1] == [None]:
        return "its loss is not finite"
    if open_anomalies(run):
        return "it has an open anomaly"
    lowest = min(filter(None, losses), default=None)
    if lowest and not config.rl.tasks and losses[0] > _DIVERGED_RATIO * lowest:
        return f"its val_loss rose from {lowest:.4g} to {losses[0]:.4g}"
    return None
