"""A run's state, from its directory and, where there is one, from Slurm. It reads only the ends of the journals."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import islice, pairwise, takewhile
from statistics import median
from typing import Any

from k3train.checkpoint.store.tiers import Tier
from k3train.config import Config
from k3train.config.phases import stage_at
from k3train.launch.activity import ACTIVE, AskSlurm, RunActivity, activity, judged
from k3train.launch.slurm.client import recorded_end
from k3train.monitoring.format import duration
from k3train.monitoring.mlflow.url import mlflow_link
from k3train.monitoring.primary_metric import FIGURES, headline
from k3train.oncall.damaged_files import DamagedFiles
from k3train.oncall.next_steps import for_state
from k3train.oncall.run_warnings import RECENT_EVENTS, anomalies, findings, uploads
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import bad_nodes
from k3train.rundir.events import Event, Faulted, NodeExcluded, Ready, Signalled
from k3train.rundir.journal import Entry
from k3train.rundir.lease import Attempt
from k3train.rundir.rollbacks import RollbackHistory, asked_for, last_line
from k3train.rundir.salvage import last_known_config
from k3train.rundir.timing import read_timing

# A run is stalled after so many seconds without a step, or so many usual steps if that is longer.
_STEPPING = 30, 5
_AT_OTHER_WORK = 1800, 20  # As it starts or saves. Any event then counts as a sign of life.
_RECENT_STEPS = 50


def status(run: RunDir, ask_slurm: AskSlurm | None = None) -> dict[str, Any]:
    """A file that cannot be read costs only the parts that need it, and is named in `unreadable`."""
    damage = DamagedFiles(run)
    config = damage.config or last_known_config(run)
    seen = _with_recorded_end(run, config, activity(run, ask_slurm))
    attempt = seen.attempt
    job = seen.job
    slurm = seen.slurm
    events: list[Event] = damage.read("events.jsonl", lambda: list(islice(run.events.backward(), RECENT_EVENTS)), [])
    lineage = damage.read("rollbacks.json", lambda: RollbackHistory.of(run), None)
    lines: list[Entry] = damage.read("metrics.jsonl", lambda: _recent_lines(run, lineage), [])
    line = lines[0] if lines else {}
    tiers = [Tier.local(run), Tier.shared(run)]
    if lineage is None:  # All that their folders hold counts.
        tiers = [Tier(tier.name, tier.root) for tier in tiers]
    saved = {tier.name: damage.read("the checkpoints", tier.newest_step, None) for tier in tiers}
    uploaded, backlog = damage.read("the uploads", lambda: uploads(run, config, events), (None, None))
    state, reason = damage.read(
        "the progress", lambda: _health(run, config, seen, lines, events, bool(backlog)), (seen.state, seen.reason)
    )
    pace = _pace(lines)
    waits = slurm is not None and slurm.is_waiting
    left = max(config.train.steps - line.get("step", 0), 0)
    bad: list[str] = damage.read("bad-nodes", lambda: bad_nodes(run), [])
    found: list[dict[str, Any]] = damage.read("the findings", lambda: findings(run, events, bad, bool(backlog)), [])
    rollback = damage.read("the request for a rollback", lambda: asked_for(run), None)
    now = {
        "name": config.run.name,
        "dir": str(run),
        "state": state,
        "reason": reason,
        "step": line.get("step", 0),
        "steps": config.train.steps,
        "headline": headline(config),
        "loss": line.get("loss"),
        **{name: _newest(lines if name.startswith("val_") else lines[:1], name) for name in FIGURES},
        "tokens_per_second": line.get("tokens_per_second"),
        "mfu": line.get("mfu"),
        "step_seconds": line.get("seconds"),
        "step_age_seconds": time.time() - line["time"] if "time" in line else None,
        "seconds_left": left * pace if pace else None,
        "attempt": attempt.number if attempt else 0,
        "host": attempt and attempt.host,
        "checkpoint_step": max(filter(None, saved.values()), default=None),
        "local_checkpoint_step": saved["local"],
        "shared_checkpoint_step": saved["shared"],
        "remote_checkpoint_step": uploaded,
        "upload_backlog": backlog,
        "bad_nodes": bad,
        "job_id": job.id if job else attempt and attempt.job,
        "slurm_state": slurm and slurm.state,
        "slurm_reason": slurm and slurm.reason,
        "slurm_start_time": slurm.start if slurm and waits else None,
        "slurm_seconds_left": slurm.end - time.time() if slurm and slurm.end and slurm.is_running else None,
        "timing": _timing(run, attempt) if state == "running" else None,
        "pending_rollback_step": rollback.to if rollback else None,
        "mlflow_url": damage.read("run.json", lambda: mlflow_link(run), None),
        "findings": [finding for finding in found if state != "failed" or finding["kind"] != "fault"],
        "anomalies": damage.read("the anomalies", lambda: anomalies(run, is_active=state in ACTIVE), None) or [],
        "unreadable": damage.notes,
    }
    return now | {"next": for_state(run, now)}


def _with_recorded_end(run: RunDir, config: Config, seen: RunActivity) -> RunActivity:
    """Asks Slurm's accounting, which can be slow, only where the run has left no word of its end."""
    is_forgotten = seen.slurm is not None and seen.slurm.state == "GONE"
    if seen.job and is_forgotten and seen.state == "failed" and seen.reason != (seen.attempt and seen.attempt.reason):
        end = recorded_end(seen.job.id, config.slurm.options.get("job-name") or config.run.name)
        return judged(run, seen.attempt, seen.job, end) if end else seen
    return seen


def _recent_lines(run: RunDir, lineage: RollbackHistory | None) -> list[Entry]:
    """Newest first."""
    lines = list(islice(run.metrics.backward(), _RECENT_STEPS))
    if lineage and lines and lines[0].get("branch", 0) < lineage.branch:
        return [last_line(run)]  # It has been rolled back, and has made no step since.
    return lines


def _health(
    run: RunDir, config: Config, seen: RunActivity, lines: Sequence[Entry], events: Sequence[Event], uploading: bool
) -> tuple[str, str | None]:
    """The state and its reason. A run that is running may turn out to be stalled."""
    attempt = seen.attempt
    slurm = seen.slurm
    if seen.state == "running" and seen.reason == "starting":
        if slurm and slurm.start and (waited := time.time() - slurm.start) > config.resilience.start_timeout_seconds:
            return "stalled", f"its job has run for {duration(waited)}, and the trainer has not started"
    elif seen.state == "running" and attempt and attempt.state == "running":
        if slurm and slurm.state in ("SUSPENDED", "STOPPED"):
            return "stalled", "Slurm has suspended its job"
        if attempt.is_silent() or attempt.process_exists() is False:
            return "stalled", "its launcher has stopped beating"
        return _advance(run, config, attempt, lines, events, uploading)
    return seen.state, seen.reason


def _newest(lines: Sequence[Entry], name: str) -> float | None:
    return next((line[name] for line in lines if name in line and line.get("branch") == lines[0].get("branch")), None)


def _timing(run: RunDir, attempt: Attempt | None) -> dict[str, Any] | None:
    timing = read_timing(run)
    if timing and attempt and timing["attempt"] == attempt.number:
        return {key: timing[key] for key in ("step", "summary", "cause", "median", "slowest")}
    return None


def _pace(lines: Sequence[Entry]) -> float | None:
    """Seconds from step to step, with what lies between them. `lines` are newest first."""
    own = takewhile(lambda line: line.get("attempt") == lines[0].get("attempt"), lines)
    if len(times := [line["time"] for line in own if "time" in line]) > 1:
        return median(later - earlier for later, earlier in pairwise(times))
    return lines[0].get("seconds") if lines else None


def _advance(
    run: RunDir, config: Config, attempt: Attempt, lines: Sequence[Entry], events: Sequence[Event], uploading: bool
) -> tuple[str, str | None]:
    """Of an attempt that is alive."""
    line = lines[0] if lines else {}
    usual = _pace(lines) or 0.0
    train = config.train
    step = line.get("step", 0)
    own = list(takewhile(lambda event: event.attempt == attempt.number, events))
    kinds = {type(event) for event in own}
    stage = stage_at(config, step + 1)
    folder = Tier.shared(run).at(step)
    swapping = any(isinstance(event, NodeExcluded) and event.effect for event in own)
    ending = step >= train.steps or Signalled in kinds or run.requested("stop") or swapping
    work = None
    if isinstance(next((event for event in own if isinstance(event, Faulted | Ready)), None), Faulted):
        work = "restarting"
    elif line.get("attempt") != attempt.number:
        work = "in its first step" if Ready in kinds else "starting"
    elif folder.folder.names() and not folder.is_committed():
        work = f"saving step {step}"
    elif ending and uploading and folder.is_committed():
        work = "uploading its last checkpoint"
    elif stage.first_step == step + 1:
        work = f"in the first step of stage {stage.index}"
    if work:
        sign = max(attempt.started, line.get("time", 0), *(event.time for event in own[:1]))
        sampling = 60 * config.alerts.stall_minutes if config.rl.tasks else 0  # A first step of RL can take hours.
        if (idle := time.time() - sign) > max(_AT_OTHER_WORK[0], _AT_OTHER_WORK[1] * usual, sampling):
            return "stalled", f"{work}, with no sign of progress for {duration(idle)}"
        return "running", work
    validates = step + 1 == train.steps or (train.eval_every_steps and (step + 1) % train.eval_every_steps == 0)
    batch = config.rl.prompts if config.rl.tasks else stage.global_batch
    steps = _STEPPING[1] * (1 + (train.eval_sequences / batch if validates else 0))
    if (idle := time.time() - line.get("time", attempt.started)) > max(_STEPPING[0], steps * usual):
        return "stalled", f"no step for {duration(idle)}, where one takes {usual:.3g} s"
    return "running", None
