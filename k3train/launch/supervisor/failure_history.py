"""What a requeued job knows of its own earlier starts, so that no bound on restarts is reset by a requeue."""

from __future__ import annotations

from k3train.launch.supervisor.restart_policy import FailureKind, Fault, PastFailure, Symptom
from k3train.rundir import RunDir
from k3train.rundir.events import Event, Faulted, PreemptedWithGrace, Signalled, Start, TimedOut
from k3train.rundir.lease import latest_attempt


def _events_of(run: RunDir, job: str | None) -> list[Event]:
    """Oldest first."""
    events: list[Event] = []
    attempt: list[Event] = []
    for event in run.events.backward():
        attempt.append(event)
        if isinstance(event, Start):
            if event.job != job:
                break
            events += attempt
            attempt = []
    return events[::-1]


def strikes(run: RunDir, job: str | None) -> list[PastFailure]:
    """A rollback wipes them out, since the steps after it would not count as progress."""
    found: list[PastFailure] = []
    for fault in (event for event in _events_of(run, job) if isinstance(event, Faulted)):
        if fault.fault_class == FailureKind.SPIKE:
            found = []
        elif fault.counts:
            found.append(PastFailure(fault.fault_class, fault.message, fault.node, fault.step, fault.checkpoint_step))
    return found


def was_preempted_with_grace(run: RunDir, job: str | None) -> bool:
    return any(isinstance(event, PreemptedWithGrace) for event in _events_of(run, job))


def unexplained_end(run: RunDir, job: str | None) -> list[Fault]:
    """A fault if the job's last attempt had no time to say how it ended. Preemption is not the run's fault."""
    last = latest_attempt(run)
    if last is None or last.job != job or last.state != "running":
        return []
    kinds = {type(event) for event in _events_of(run, job) if event.attempt == last.number}
    if TimedOut in kinds:
        return [Fault(Symptom.TIMED_OUT, f"attempt {last.number} was killed at its time limit")]
    if Signalled in kinds:
        return []
    return [Fault(Symptom.LOST, f"attempt {last.number} was killed, or lost its batch host {last.host}")]
