"""``k3 status``: a run's state and progress, from its directory and from Slurm.

Only the ends of the metrics log and the event log are read, so a long run answers as quickly as a short one.

An attempt is one start of the run, and each restart begins another. A course is the stretch between two rollbacks.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice, pairwise, takewhile
from statistics import median
from typing import Any

from k3train.checkpoint.store.tiers import Tier
from k3train.config import Config
from k3train.config.parallel_checks import world_size
from k3train.config.phases import phase_at
from k3train.launch.activity import ACTIVE, AskSlurm, RunActivity, activity, judged
from k3train.launch.slurm.client import recorded_end
from k3train.monitoring.budget.forecast import seconds_left
from k3train.monitoring.budget.gpus import HOUR_SECONDS, gpus_held
from k3train.monitoring.budget.sources import run_sources
from k3train.monitoring.event_text import event_line
from k3train.monitoring.format import duration
from k3train.monitoring.mlflow.url import mlflow_link
from k3train.monitoring.primary_metric import POSTTRAINING_METRICS, primary_metric_key
from k3train.monitoring.report.evaluations import newest_benchmarks
from k3train.oncall.damaged_files import DamagedFiles
from k3train.oncall.next_steps import advice_for_status
from k3train.oncall.run_warnings import RECENT_EVENTS, describe_anomalies, recent_findings, upload_state
from k3train.rundir import RunDir, changes
from k3train.rundir.bad_nodes import bad_nodes
from k3train.rundir.events import ChangeDue, Evaluating, Event, Faulted, NodeExcluded, Ready, Signalled
from k3train.rundir.journal import Entry
from k3train.rundir.lease import Attempt
from k3train.rundir.parent import read_parent
from k3train.rundir.rollbacks import RollbackHistory, current_metrics_record, pending_rollback
from k3train.rundir.salvage import last_known_config
from k3train.rundir.timing import read_timing
from k3train.storage.records import LATEST_TIME

# A run is stalled after this many seconds without a step, or after this many usual step times if that is longer.
_STALL_SECONDS = 30
_STALL_STEPS = 5
# The same two limits during work that is slower than a step, such as starting or saving. Any event counts as progress.
_SLOW_WORK_STALL_SECONDS = 1800
_SLOW_WORK_STALL_STEPS = 20
_RECENT_STEPS = 50
_VALIDATION_BYTES = 1 << 24  # How far back a validation is looked for. That is about 25,000 steps.


def status(run: RunDir, ask_slurm: AskSlurm | None = None, *, brief: bool = False) -> dict[str, Any]:
    """Returns what ``k3 status --json`` prints.

    A file that cannot be read loses only the keys that need it, and is named under ``unreadable``. `ask_slurm` replaces
    the call to Slurm, for a caller that already knows the job's state. `brief` leaves out ``sources`` and
    ``benchmarks``, which take many files.
    """
    damage = DamagedFiles(run)
    config = damage.config or last_known_config(run)
    observed = _with_recorded_end(run, config, activity(run, ask_slurm))
    attempt = observed.attempt
    job = observed.job
    slurm = observed.slurm
    events: list[Event] = damage.read("events.jsonl", lambda: list(islice(run.events.backward(), RECENT_EVENTS)), [])
    rollbacks = damage.read("rollbacks.json", lambda: RollbackHistory.of(run), None)
    records: list[Entry] = damage.read("metrics.jsonl", lambda: _recent_records(run, rollbacks), [])
    record = records[0] if records else {}
    tiers = [Tier.local(run), Tier.shared(run)]
    if rollbacks is None:  # Without the rollback history, every checkpoint in the tiers' folders counts.
        tiers = [Tier(tier.name, tier.root) for tier in tiers]
    saved = {tier.name: damage.read("the checkpoints", tier.newest_step, None) for tier in tiers}
    uploaded, backlog = damage.read("the uploads", lambda: upload_state(run, config, events), (None, None))
    state, reason = damage.read(
        "the progress",
        lambda: _state_and_reason(run, config, observed, records, events, bool(backlog)),
        (observed.state, observed.reason),
    )
    checkpoint_step = max(filter(None, saved.values()), default=None)
    is_queued = slurm is not None and slurm.is_waiting
    # Unless its ranks are at work, a run goes on from its checkpoint.
    is_at_work = state in ("running", "stalled") and attempt is not None and record.get("attempt") == attempt.number
    goes_on_from = (
        record["step"] if is_at_work or (state == "finished" and record) else checkpoint_step or uploaded or 0
    )
    left = damage.read("the speed", lambda: seconds_left(run, config, records, goes_on_from), None)
    gpus = gpus_held(config, world_size(config), submitted=job is not None)
    gpu_hours_left = None if left is None else left * gpus / HOUR_SECONDS
    excluded_nodes: list[str] = damage.read("bad-nodes", lambda: bad_nodes(run), [])
    findings: list[dict[str, Any]] = damage.read(
        "the findings", lambda: recent_findings(run, events, excluded_nodes, bool(backlog)), []
    )
    rollback = damage.read("the request for a rollback", lambda: pending_rollback(run), None)
    now = {
        "name": config.run.name,
        "dir": str(run),
        "state": state,
        "reason": reason,
        "step": record.get("step", 0),
        "steps": config.train.steps,
        "parent": asdict(parent) if (parent := read_parent(run)) else None,
        "headline": primary_metric_key(config),
        "loss": record.get("loss"),
        # Validation does not run at every step, so its metrics may come from an earlier one.
        **{
            name: _newest_value(records if name.startswith("val_") else records[:1], name)
            for name in POSTTRAINING_METRICS
        },
        "tokens_per_second": record.get("tokens_per_second"),
        "mfu": record.get("mfu"),
        "step_seconds": record.get("seconds"),
        "step_age_seconds": time.time() - record["time"] if "time" in record else None,
        "val_loss": damage.read("metrics.jsonl", lambda: _newest_val_loss(run, config, rollbacks), None),
        "seconds_left": left,
        "expected_end": _expected_end(state, slurm.start if slurm and is_queued else None, left),
        "gpus": gpus,
        "gpu_hours_left": gpu_hours_left,
        "cost_left": config.budget.cost(gpu_hours_left),
        "attempt": attempt.number if attempt else 0,
        "host": attempt and attempt.host,
        "checkpoint_step": checkpoint_step,
        "local_checkpoint_step": saved["local"],
        "shared_checkpoint_step": saved["shared"],
        "remote_checkpoint_step": uploaded,
        "upload_backlog": backlog,
        "bad_nodes": excluded_nodes,
        "job_id": job.id if job else attempt and attempt.job,
        "slurm_state": slurm and slurm.state,
        "slurm_reason": slurm and slurm.reason,
        "slurm_start_time": slurm.start if slurm and is_queued else None,
        "slurm_seconds_left": slurm.end - time.time() if slurm and slurm.end and slurm.is_running else None,
        "timing": _timing_summary(run, attempt) if state == "running" else None,
        "pending_rollback_step": rollback.to if rollback else None,
        "pending_changes": damage.read("requests", lambda: list(map(changes.summary, changes.pending(run))), []),
        "last_change": changes.last_applied(events),
        "mlflow_url": damage.read("run.json", lambda: mlflow_link(run), None),
        "findings": [finding for finding in findings if state != "failed" or finding["kind"] != "fault"],
        "anomalies": damage.read("the anomalies", lambda: describe_anomalies(run, is_active=state in ACTIVE), None)
        or [],
        "unreadable": damage.notes,
    }
    if not brief:
        now["benchmarks"] = damage.read("the scores", lambda: newest_benchmarks(run), {})
        now["sources"] = damage.read("the sources", lambda: run_sources(run, config, record.get("step", 0)), [])
    return now | {"next": advice_for_status(run, now)}


def _with_recorded_end(run: RunDir, config: Config, observed: RunActivity) -> RunActivity:
    """Adds how the job ended from Slurm's accounting, if Slurm has forgotten it and the run did not record its end.

    Accounting can be slow, so it is asked in no other case.
    """
    is_forgotten = observed.slurm is not None and observed.slurm.state == "GONE"
    recorded_reason = observed.attempt.reason if observed.attempt else None
    is_unexplained = observed.state == "failed" and observed.reason != recorded_reason
    if observed.job and is_forgotten and is_unexplained:
        end = recorded_end(observed.job.id, config.slurm.options.get("job-name") or config.run.name)
        return judged(run, observed.attempt, observed.job, end) if end else observed
    return observed


def _recent_records(run: RunDir, rollbacks: RollbackHistory | None) -> list[Entry]:
    """Returns the last metrics records, newest first."""
    records = list(islice(run.metrics.backward(), _RECENT_STEPS))
    if rollbacks and records and records[0].get("branch", 0) < rollbacks.course:
        return [current_metrics_record(run)]  # It has been rolled back, and has made no step since.
    return records or list(filter(None, [current_metrics_record(run)]))  # A new branch stands at its parent's step.


def _state_and_reason(
    run: RunDir,
    config: Config,
    observed: RunActivity,
    records: Sequence[Entry],
    events: Sequence[Event],
    uploading: bool,
) -> tuple[str, str | None]:
    """Returns the run's state and the reason for it. A run that appears to be running may turn out to be stalled."""
    attempt = observed.attempt
    slurm = observed.slurm
    if observed.state == "running" and observed.reason == "starting":
        waited = time.time() - slurm.start if slurm and slurm.start else 0
        if waited > config.resilience.start_timeout_seconds:
            return "stalled", f"its job has run for {duration(waited)}, and the trainer has not started"
    elif observed.state == "running" and attempt and attempt.state == "running":
        if slurm and slurm.state in ("SUSPENDED", "STOPPED"):
            return "stalled", "Slurm has suspended its job"
        if attempt.is_silent() or attempt.process_exists() is False:
            return "stalled", "its launcher has stopped beating"
        return _judge_progress(run, config, attempt, records, events, uploading)
    return observed.state, observed.reason


def _newest_value(records: Sequence[Entry], name: str) -> float | None:
    """Returns a metric's newest value since the last rollback."""
    for record in records:
        if name in record and record.get("branch") == records[0].get("branch"):
            return record[name]
    return None


def _newest_val_loss(run: RunDir, config: Config, rollbacks: RollbackHistory | None) -> float | None:
    """Returns the newest validation loss that no rollback has undone, if it is within the log's last bytes."""
    if config.rl.tasks:
        return None
    records = run.metrics.backward(b'"val_loss"', within=_VALIDATION_BYTES)
    kept = (record for record in records if rollbacks is None or rollbacks.contains(record))
    return next((record["val_loss"] for record in kept if "val_loss" in record), None)


def _expected_end(state: str, slurm_start: float | None, left: float | None) -> float | None:
    """Returns when the run will end: if it is running, or if Slurm expects its job to start at `slurm_start`."""
    if left is None or not (state == "running" or (state == "queued" and slurm_start)):
        return None
    end = max(time.time(), slurm_start or 0) + left
    return end if end < LATEST_TIME else None


def _timing_summary(run: RunDir, attempt: Attempt | None) -> dict[str, Any] | None:
    """Returns the latest timing of the ranks, if the current attempt made it."""
    timing = read_timing(run)
    if timing and attempt and timing["attempt"] == attempt.number:
        return {key: timing[key] for key in ("step", "summary", "cause", "median", "slowest")}
    return None


def _seconds_per_step(records: Sequence[Entry]) -> float | None:
    """Returns the newest attempt's median time from one step to the next. `records` are newest first."""
    of_attempt = takewhile(lambda record: record.get("attempt") == records[0].get("attempt"), records)
    times = [record["time"] for record in of_attempt if "time" in record]
    if len(times) > 1:
        return median(later - earlier for later, earlier in pairwise(times))
    return records[0].get("seconds") if records else None


def _judge_progress(
    run: RunDir, config: Config, attempt: Attempt, records: Sequence[Entry], events: Sequence[Event], uploading: bool
) -> tuple[str, str | None]:
    """Returns ``running`` or ``stalled``, and the reason, for an attempt whose supervisor is alive."""
    record = records[0] if records else {}
    usual_seconds = _seconds_per_step(records) or 0.0
    attempt_events = list(takewhile(lambda event: event.attempt == attempt.number, events))
    if work := _slow_work(run, config, attempt, record, attempt_events, uploading):
        last_event_time = attempt_events[0].time if attempt_events else 0
        idle = time.time() - max(attempt.started, record.get("time", 0), last_event_time)
        sampling = 60 * config.alerts.stall_minutes if config.rl.tasks else 0  # A first step of RL can take hours.
        if idle > max(_SLOW_WORK_STALL_SECONDS, _SLOW_WORK_STALL_STEPS * usual_seconds, sampling):
            return "stalled", f"{work}, with no sign of progress for {duration(idle)}"
        return "running", work

    train = config.train
    next_step = record.get("step", 0) + 1
    # The work that is expected before the next record, in units of one training step.
    work_in_steps = 1.0
    if next_step == train.steps or (train.eval_every_steps and next_step % train.eval_every_steps == 0):
        batch = config.rl.prompts if config.rl.tasks else phase_at(config, next_step).global_batch
        work_in_steps += train.eval_sequences / batch  # The step is followed by a validation.
    idle = time.time() - record.get("time", attempt.started)
    if idle > max(_STALL_SECONDS, _STALL_STEPS * work_in_steps * usual_seconds):
        return "stalled", f"no step for {duration(idle)}, where one takes {usual_seconds:.3g} s"
    return "running", None


def _slow_work(
    run: RunDir, config: Config, attempt: Attempt, record: Entry, attempt_events: Sequence[Event], uploading: bool
) -> str | None:
    """Names what the attempt is doing, if that may take much longer than a step. `record` is of the last step."""
    step = record.get("step", 0)
    kinds = {type(event) for event in attempt_events}
    fault_or_start = next((event for event in attempt_events if isinstance(event, Faulted | Ready)), None)
    if isinstance(fault_or_start, Faulted):
        return "restarting"
    progress = next((event for event in attempt_events if isinstance(event, Evaluating)), None)
    if progress and (progress.step == step + 1 or (record.get("attempt") != attempt.number and progress.step)):
        return event_line(progress)
    if ChangeDue in kinds:
        return "saving for a change"
    if record.get("attempt") != attempt.number:
        return "in its first step" if Ready in kinds else "starting"
    checkpoint = Tier.shared(run).at(step)
    if checkpoint.folder.names() and not checkpoint.is_committed():
        return f"saving step {step}"
    is_replacing_node = any(isinstance(event, NodeExcluded) and event.effect for event in attempt_events)
    is_ending = step >= config.train.steps or Signalled in kinds or run.requested("stop") or is_replacing_node
    if is_ending and uploading and checkpoint.is_committed():
        return "uploading its last checkpoint"
    phase = phase_at(config, step + 1)
    if phase.first_step == step + 1:
        return f"in the first step of stage {phase.index}"
    return None
