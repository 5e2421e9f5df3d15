"""Works out the findings of ``k3 status`` about checkpoints that lack their benchmark scores."""

from __future__ import annotations

import time
from typing import Any

from k3train.checkpoint.store.holds import BenchmarkHold
from k3train.checkpoint.store.tiers import Tier
from k3train.launch.benchmarks.liveness import cause_of_death
from k3train.launch.benchmarks.scheduler import held_checkpoints
from k3train.monitoring.format import duration
from k3train.oncall.next_steps import advise
from k3train.rundir import RunDir
from k3train.rundir.events import BenchmarksFailed
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.side_jobs import SideJob, last_side_jobs

_MOST_FINDINGS = 3
_RECENT_CHECKPOINTS = 20  # Of those that are no longer held, only so many are looked at.
_LONG_WAIT_SECONDS = 3600.0


def side_job_findings(run: RunDir) -> list[dict[str, Any]]:
    """Returns a finding for each of the newest checkpoints whose side job has failed, has died, or keeps it waiting."""
    if not (run.path / "benchmarks").exists():
        return []
    history = RollbackHistory.of(run)
    jobs = {key: job for key, job in last_side_jobs(run).items() if history.course_of(job.step) == job.course}
    holds = {key: hold for key, (_, hold) in held_checkpoints(run).items()}
    findings = []
    for key in sorted({*list(jobs)[-_RECENT_CHECKPOINTS:], *holds}, reverse=True):
        if trouble := _trouble(jobs.get(key), holds.get(key)):
            findings.append(_finding(run, key[0], *trouble, is_held=key in holds))
        if len(findings) == _MOST_FINDINGS:
            break
    return findings


def _trouble(job: SideJob | None, hold: BenchmarkHold | None) -> tuple[float, str] | None:
    """Returns since when and why a checkpoint lacks its scores, unless all is well. `job` is its last try."""
    end = job.end() if job else None
    if end and end.reason and not end.called_off and (hold or end.gave_up):
        return end.time, end.reason
    if hold is None or (end and end.reason is None and job and job.number > hold.earlier_tries):
        return None
    if job and not end and (cause := cause_of_death(job)) and not job.end():
        return hold.time, cause
    waited = time.time() - hold.time
    start = job.start() if job and not end else None
    awaited = start.name if start and start.name else "a side job"
    return (hold.time, f"it has waited for {awaited} for {duration(waited)}") if waited > _LONG_WAIT_SECONDS else None


def _finding(run: RunDir, step: int, since: float, reason: str, *, is_held: bool) -> dict[str, Any]:
    advice = []
    if Tier.shared(run).at(step).is_committed():
        advice.append(advise(run, f"Score step {step}", "eval", "--step", step, "--side-job"))
    if is_held:
        advice.append(advise(run, "Or do without its scores", "checkpoint release", "--step", step))
    text = f"step {step} has no benchmark scores, and is {'still held' if is_held else 'given up'}: {reason}"
    facts = {"kind": BenchmarksFailed.kind, "time": since, "attempt": None, "step": step, "node": None, "rank": None}
    return facts | {"text": text, "count": 1, "next": advice}
