"""The body of a run's watchdog job, a small Slurm job that acts when no process of the run's own job is left.

It releases a job that Slurm has held, queues again one that was killed, records an end that the job could not, and
sends the alerts and MLflow updates for all that. `launch.slurm.watchdog_job` queues it.
"""

from __future__ import annotations

from contextlib import suppress

from k3train.errors import InputError, K3Error
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.client import JobState
from k3train.launch.slurm.submit import Submission
from k3train.launch.slurm.watchdog_job import FIRST_LOOK_SECONDS, WatchdogJob
from k3train.monitoring.alerts import Alerts
from k3train.monitoring.webhook import Undelivered
from k3train.oncall import ui
from k3train.oncall.polling import poll
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.changes import planned_config
from k3train.rundir.events import Ended, Event, Failed, JobEnding, JobHeld, JobRevived, Stopped
from k3train.rundir.experiment import Intent
from k3train.rundir.jobs import current_job
from k3train.rundir.lease import Attempt, latest_attempt, record_end

_MAX_DELAY_SECONDS = 1800
# Slurm holds a job whose prolog or launch has failed on a node, and drains that node.
_NODE_FAILURE_HOLD = "failed requeued held"


def main(path: str, job: str, waited: str, last_waiting: str) -> None:
    """Checks on a job, unless the run has a newer one. The arguments come from the watchdog's command line."""
    run = RunDir(path)
    if _is_current(run, job):
        Watchdog(run, job, int(waited), float(last_waiting)).check()


def _is_current(run: RunDir, job: str) -> bool:
    current = current_job(run)
    return current is not None and current.id == job


class Watchdog:
    """One check on a run's Slurm job. If the job still needs watching afterwards, the next watchdog is queued.

    `waited` is the delay, in seconds, with which this watchdog was queued. `last_waiting` is when the job was last
    known to be in the queue.
    """

    def __init__(self, run: RunDir, job: str, waited: int, last_waiting: float) -> None:
        self._last_waiting = last_waiting
        self._run = run
        self._job = job
        self._config = run.config()
        self._waited = waited
        self._next_delay = min(max(2 * waited, FIRST_LOOK_SECONDS), _MAX_DELAY_SECONDS)
        self._successor = WatchdogJob(run, self._config.slurm, job)

    def check(self) -> None:
        """Acts on the job's state, and reports what it did through the run's alerts and MLflow."""
        offset = self._run.events.size()
        answers = (client.job_state(self._job) for _ in poll(timeout=None))
        now = next(answer for answer in answers if answer)  # Slurm may be restarting, so ask until it answers.
        if now.is_running or now.is_ending:
            self._successor.schedule(None if now.is_running else FIRST_LOOK_SECONDS)
            return
        if now.is_waiting:
            self._successor.schedule(self._next_delay)
            self._handle_hold(now)
        else:
            self._handle_end(now)
        delivered = [self._send_alerts(offset), self._update_mlflow()]
        # A server that does not answer gets a few more tries, over an hour.
        if not all(delivered) and now.is_over and self._waited < _MAX_DELAY_SECONDS:
            self._successor.schedule(self._next_delay)

    def _record(self, event: Event) -> None:
        attempt = latest_attempt(self._run)
        self._run.events.drop_torn_line()
        self._run.record(attempt.number if attempt else 0, event)

    def _may_try_again(self) -> bool:
        """Returns whether watchdogs have restarted the run fewer times since its last step than its limit allows."""
        last_step_time = next(self._run.metrics.backward(), {}).get("time", 0.0)
        tries = 0
        for event in self._run.events.backward():
            if event.time <= last_step_time or isinstance(event, Failed):
                break
            if isinstance(event, JobRevived) or (isinstance(event, JobHeld) and event.released):
                tries += 1
        return tries < self._config.resilience.max_restarts_without_progress

    def _handle_hold(self, now: JobState) -> None:
        """Records, once, that the queued job is held; and releases it if the hold is for a node's failure."""
        # A job that the user submitted with sbatch's --hold is held on purpose.
        was_asked_for = not now.restarts and "hold" in self._config.slurm.resolved().sbatch_flags
        last_hold = next(self._run.events_of(JobHeld), None)
        is_recorded = last_hold is not None and (last_hold.job, last_hold.restarts) == (self._job, now.restarts)
        if not now.is_held or was_asked_for or is_recorded:
            return
        released = False
        if _NODE_FAILURE_HOLD in (now.reason or "") and self._may_try_again():
            with suppress(K3Error):
                client.release(self._job)
                released = True
        self._record(JobHeld(job=self._job, restarts=now.restarts, reason=now.reason or "held", released=released))

    def _handle_end(self, now: JobState) -> None:
        """Queues again a job that ended without recording why; or, if it should not run again, records its end."""
        run = self._run
        attempt = latest_attempt(run)
        job_attempt = attempt if attempt and attempt.job == self._job else None
        job = current_job(run)
        if job_attempt and job_attempt.state in ("finished", "stopped", "failed"):
            return
        failure = next(run.events_of(Failed), None)
        if job and failure and failure.time > job.time:  # The job recorded a failure before it began an attempt.
            return
        end = now if now.state != "GONE" else self._recorded_end(job_attempt)  # GONE: Slurm has forgotten the job.
        if run.requested("stop") or end.state == "CANCELLED":
            # An attempt that is still marked as running was killed in its last save. That counts as a stop.
            if job_attempt and job_attempt.state == "running":
                self._record_end(Stopped, "k3 stop" if run.requested("stop") else "scancel")
            return
        # The job is worth queuing again if the trainer had started, if the batch host wrote no log at all, or if the
        # job was killed. Otherwise it exited by itself before the trainer started, and would do so again.
        has_started = job_attempt is not None and (now.state == "GONE" or job_attempt.restarts == now.restarts)
        wrote_no_log = not has_started and not self._has_logged_since(now.start)
        if not (has_started or wrote_no_log or end.was_killed):
            self._record_end(Failed, f"job {self._job} ended before the trainer started; see k3 logs")
            return
        how = ", ".join(filter(None, [end.state, end.reason]))
        reason = f"job {self._job} ended without saying why ({how})"
        if not self._may_try_again():
            self._record_end(Failed, f"{reason}, and has used the restarts of resilience.max_restarts_without_progress")
            return
        try:
            job_id = self._queue_again(now, avoid=now.batch_host if wrote_no_log else None)
            self._record(JobRevived(job=job_id, reason=reason))
        except (K3Error, OSError) as error:
            self._record_end(Failed, f"{reason}, and cannot be queued again: {error}")

    def _recorded_end(self, attempt: Attempt | None) -> JobState:
        """Returns, from Slurm's accounting, the end of a job that is no longer in the queue's records.

        Without accounting it counts as cancelled. The exception is a job that ran after it was last seen in the queue,
        and then vanished with no notice of its end: that counts as killed.
        """
        name = self._config.slurm.options.get("job-name") or self._config.run.name
        if recorded := client.recorded_end(self._job, name):
            return recorded
        if attempt is None or attempt.state != "running" or attempt.heartbeat < self._last_waiting:
            return JobState("CANCELLED")
        ending = next(self._run.events_of(JobEnding), None)
        return JobState("CANCELLED" if ending and ending.attempt == attempt.number else "GONE")

    def _has_logged_since(self, moment: int | None) -> bool:
        """Returns whether Slurm's log of the job has grown since `moment`.

        A batch host that has lost the run directory's mount cannot write even that.
        """
        log = self._run.logs / "slurm" / f"{self._job}_0_log.out"
        return log.exists() and log.stat().st_mtime >= (moment or 0)

    def _queue_again(self, now: JobState, avoid: str | None) -> str:
        """Requeues the job, off the node `avoid`. Returns its id, which is a new one if Slurm has forgotten the old."""
        slurm = exclusion.whole_job(self._config)
        if now.state == "GONE":
            return Submission(planned_config(self._run), Intent.RESUME).submit(print)
        if not exclusion.requeue(self._run, slurm, self._job, now.restarts, now.cpus, avoid, even_if_failed=True):
            raise K3Error("Slurm takes it for cancelled")
        self._successor.schedule(FIRST_LOOK_SECONDS)
        return self._job

    def _record_end(self, ending: type[Ended], reason: str) -> None:
        """Records the end that the job could not."""
        if not _is_current(self._run, self._job):  # Someone has submitted the run meanwhile.
            return
        attempt = latest_attempt(self._run)
        if attempt and attempt.job == self._job:
            record_end(self._run, attempt, ending.kind, reason)
        self._record(ending(step=status(self._run)["checkpoint_step"] or 0, reason=reason))

    def _send_alerts(self, offset: int) -> bool:
        """Sends the alerts for the events after the byte `offset`. Returns False if they did not get through."""
        try:
            if self._config.alerts.wanted:
                Alerts(self._run, offset).send(last=True)
        except (Undelivered, InputError) as error:
            print(f"warning: alerts are not getting through: {error}")
            return False
        return True

    def _update_mlflow(self) -> bool:
        """Syncs the run to MLflow, and returns False if that failed.

        The default SQLite file is left alone, since SQLite is not safe from a compute node on a shared file system.
        """
        try:
            if self._config.mlflow.enabled and self._config.mlflow.resolved_uri():
                ui.sync(self._run)
        except K3Error as error:
            print(f"warning: {error}")
            return False
        return True
