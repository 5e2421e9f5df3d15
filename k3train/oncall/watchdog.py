"""What a run's watchdog job does: all that needs doing when nothing of the run's own job is left to do it."""

from __future__ import annotations

import itertools
from contextlib import suppress

from k3train.errors import InputError, K3Error
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.client import JobState
from k3train.launch.slurm.submit import Submission
from k3train.launch.slurm.watchdog_job import FIRST_LOOK_SECONDS, WatchdogJob
from k3train.monitoring.alerts import Alerts
from k3train.monitoring.webhook import Undelivered
from k3train.oncall import ui
from k3train.oncall.control import pauses
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.events import Ended, Event, Failed, JobEnding, JobHeld, JobRevived, Stopped
from k3train.rundir.experiment import Intent
from k3train.rundir.jobs import current_job
from k3train.rundir.lease import Attempt, latest_attempt, record_end

_LONGEST_LOOK_SECONDS = 1800
# Slurm holds a job whose prolog or launch has failed on a node, and drains that node.
_HELD_FOR_A_NODE = "failed requeued held"


def main(path: str, job: str, waited: str, last_waiting: str) -> None:
    run = RunDir(path)
    if _is_current(run, job):
        Watchdog(run, job, int(waited), float(last_waiting)).look()


def _is_current(run: RunDir, job: str) -> bool:
    current = current_job(run)
    return current is not None and current.id == job


class Watchdog:
    """`waited` is the pause with which it was queued, and `last_waiting` when the job was then known to be queued."""

    def __init__(self, run: RunDir, job: str, waited: int, last_waiting: float) -> None:
        self._last_waiting = last_waiting
        self._run = run
        self._job = job
        self._config = run.config()
        self._waited = waited
        self._next_pause = min(max(2 * waited, FIRST_LOOK_SECONDS), _LONGEST_LOOK_SECONDS)
        self._successor = WatchdogJob(run, self._config.slurm, job)

    def look(self) -> None:
        offset = self._run.events.size()
        now = next(filter(None, (client.job_state(self._job) for _ in pauses(None))))  # Slurm may be restarting.
        if now.is_running or now.is_ending:
            self._successor.schedule(None if now.is_running else FIRST_LOOK_SECONDS)
            return
        if now.is_waiting:
            self._successor.schedule(self._next_pause)
            self._deal_with_hold(now)
        else:
            self._deal_with_end(now)
        has_told = [self._send_alerts(offset), self._update_mlflow()]
        # A server that is away gets a few more tries, over an hour.
        if not all(has_told) and now.is_over and self._waited < _LONGEST_LOOK_SECONDS:
            self._successor.schedule(self._next_pause)

    def _record(self, event: Event) -> None:
        attempt = latest_attempt(self._run)
        self._run.events.drop_torn_line()
        self._run.record(attempt.number if attempt else 0, event)

    def _may_try_again(self) -> bool:
        """Whether the watchdog has started the run fewer times since its last step than the restarts allow."""
        stepped = next(self._run.metrics.backward(), {}).get("time", 0.0)
        since = itertools.takewhile(
            lambda e: e.time > stepped and not isinstance(e, Failed), self._run.events.backward()
        )
        tries = sum(isinstance(event, JobRevived) or (isinstance(event, JobHeld) and event.released) for event in since)
        return tries < self._config.resilience.max_restarts_without_progress

    def _deal_with_hold(self, now: JobState) -> None:
        was_asked_for = not now.restarts and "hold" in self._config.slurm.resolved().sbatch_flags
        told = next(self._run.events_of(JobHeld), None)
        if not now.is_held or was_asked_for or (told and (told.job, told.restarts) == (self._job, now.restarts)):
            return
        released = False
        if _HELD_FOR_A_NODE in (now.reason or "") and self._may_try_again():
            with suppress(K3Error):
                client.release(self._job)
                released = True
        self._record(JobHeld(job=self._job, restarts=now.restarts, reason=now.reason or "held", released=released))

    def _deal_with_end(self, now: JobState) -> None:
        run = self._run
        attempt = latest_attempt(run)
        own = attempt if attempt and attempt.job == self._job else None
        job = current_job(run)
        has_ended = own is not None and own.state in ("finished", "stopped", "failed")
        has_ended = has_ended or bool(
            job and (failure := next(run.events_of(Failed), None)) and failure.time > job.time
        )
        end = now if now.state != "GONE" else self._recorded_end(own)
        if has_ended:
            return
        if run.requested("stop") or end.state == "CANCELLED":
            if own and own.state == "running":  # It was killed in its last save. That is no failure to wake anyone for.
                self._end(Stopped, "k3 stop" if run.requested("stop") else "scancel")
            return
        has_started = own is not None and (now.state == "GONE" or own.restarts == now.restarts)
        is_unseen = not has_started and not self._has_logged_since(now.start)
        if not (has_started or is_unseen or end.was_killed):
            self._end(Failed, f"job {self._job} ended before the trainer started; see k3 logs")
            return
        how = ", ".join(filter(None, [end.state, end.reason]))
        reason = f"job {self._job} ended without saying why ({how})"
        if not self._may_try_again():
            self._end(Failed, f"{reason}, and has used the restarts of resilience.max_restarts_without_progress")
            return
        try:
            self._record(JobRevived(job=self._queue_again(now, now.batch_host if is_unseen else None), reason=reason))
        except (K3Error, OSError) as error:
            self._end(Failed, f"{reason}, and cannot be queued again: {error}")

    def _recorded_end(self, attempt: Attempt | None) -> JobState:
        """Of a job that Slurm has forgotten. Without accounting it counts as cancelled, unless it was seen to die."""
        name = self._config.slurm.options.get("job-name") or self._config.run.name
        if recorded := client.recorded_end(self._job, name):
            return recorded
        if attempt is None or attempt.state != "running" or attempt.heartbeat < self._last_waiting:
            return JobState("CANCELLED")
        ending = next(self._run.events_of(JobEnding), None)
        return JobState("CANCELLED" if ending and ending.attempt == attempt.number else "GONE")

    def _has_logged_since(self, moment: int | None) -> bool:
        """A batch host that has lost the run directory cannot even write the job's log."""
        log = self._run.logs / "slurm" / f"{self._job}_0_log.out"
        return log.exists() and log.stat().st_mtime >= (moment or 0)

    def _queue_again(self, now: JobState, avoid: str | None) -> str:
        """Gives the job's id, which is a new one if Slurm has forgotten the old."""
        slurm = self._config.slurm
        if now.state == "GONE":
            return Submission(self._config, Intent.RESUME).submit(print)
        if not exclusion.requeue(self._run, slurm, self._job, now.restarts, now.cpus, avoid, even_if_failed=True):
            raise K3Error("Slurm takes it for cancelled")
        self._successor.schedule(FIRST_LOOK_SECONDS)
        return self._job

    def _end(self, ending: type[Ended], reason: str) -> None:
        """Records the end that the job could not."""
        if not _is_current(self._run, self._job):  # Someone has submitted the run meanwhile.
            return
        attempt = latest_attempt(self._run)
        if attempt and attempt.job == self._job:
            record_end(self._run, attempt, ending.kind, reason)
        self._record(ending(step=status(self._run)["checkpoint_step"] or 0, reason=reason))

    def _send_alerts(self, offset: int) -> bool:
        try:
            if self._config.alerts.wanted:
                Alerts(self._run, offset).send(last=True)
        except (Undelivered, InputError) as error:
            print(f"warning: alerts are not getting through: {error}")
            return False
        return True

    def _update_mlflow(self) -> bool:
        """Compute nodes leave the default SQLite file alone."""
        try:
            if self._config.mlflow.enabled and self._config.mlflow.resolved_uri():
                ui.sync(self._run)
        except K3Error as error:
            print(f"warning: {error}")
            return False
        return True
