"""Records a job's attempts in the run directory, and reads its earlier failures back after a requeue.

An attempt is one start of the ranks. It has its own number, logs and copy of the config. The latest attempt holds the
run's *lease*, which keeps a second trainer out of the run directory. *Sidecars* are the processes that feed MLflow, the
metric sinks and the alert webhook.
"""

from __future__ import annotations

import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from k3train.checkpoint.store.tiers import newest_step
from k3train.config import Config
from k3train.config.serialize import as_dict, changes_since
from k3train.errors import InputError
from k3train.launch.common.faults import FailureKind, Fault, Symptom
from k3train.launch.common.stacks import format_ranks
from k3train.launch.job_environment import JobEnvironment, Route
from k3train.launch.prepare_run import create_run
from k3train.launch.slurm.client import job_is_over
from k3train.launch.supervisor.local_launcher import log_file
from k3train.launch.supervisor.restart_policy import PastFailure
from k3train.launch.supervisor.sidecars import Sidecars, check_mlflow_and_webhook
from k3train.monitoring.console import Console
from k3train.monitoring.event_text import event_line
from k3train.monitoring.format import printable
from k3train.monitoring.provenance import code_change
from k3train.rundir import RunDir
from k3train.rundir.changes import Change
from k3train.rundir.events import (
    ENDINGS,
    ChangeFailed,
    ConfigChanged,
    Event,
    Faulted,
    PreemptedWithGrace,
    Signalled,
    Start,
    TimedOut,
)
from k3train.rundir.lease import Lease, attempt_folder, latest_attempt
from k3train.storage import locate


class Attempts:
    """One supervisor's attempts. It writes the event log, and runs the console and the sidecars.

    It holds the run's lease from its construction until `end`.
    """

    def __init__(self, config: Config, job_env: JobEnvironment) -> None:
        self._config = config
        self._first_config = config
        self._job_env = job_env
        self._run = RunDir(config.run.dir)
        if job_env.job is None:  # A job that has waited in the queue trains even if MLflow or the webhook cannot work.
            check_mlflow_and_webhook(config)
        create_run(config)
        self._lease = Lease(self._run, job_is_over, job_env.job, job_env.restarts)
        self._first = self._lease.number
        self.is_end_reported = False  # Whether MLflow and the webhook have been told of the end.
        self._console: Console | None = None
        self._changes: list[Change] | None = None  # Set from `reconfigure` until they are recorded.
        self._sidecars = Sidecars(config, submitted=job_env.job is not None)
        self._earlier_config = self._run.config_file.read_bytes() if self._run.config_file.exists() else None

    @property
    def number(self) -> int:
        """The current attempt's number."""
        return self._lease.number

    def begin(self) -> None:
        """Records the start of the first attempt, and any change of code or config since the run's last."""
        run = self._run
        run.events.drop_torn_line()
        self._console = Console(run, self._config.train.steps, log_file(run.attempt_logs(self.number)))
        self._record_start()
        if change := code_change(run, self.number):
            self.record(change)
        self._record_config_change()

    def _record_config_change(self) -> None:
        """Records how this attempt's config differs from the last one's, or in a new run from what was submitted."""
        run = self._run
        earlier = (locate(attempt_folder(run, number) / "config.json") for number in range(self.number - 1, 0, -1))
        last_config = next((file for file in earlier if file.is_file()), None)
        before = last_config.read_json() if last_config else as_dict(self._first_config)
        asked = self._changes
        self._changes = None
        if changes := changes_since(before, as_dict(self._config)):
            event = ConfigChanged(changes={key: (old, new) for key, (old, new) in changes.items()})
            if asked:
                users = list(dict.fromkeys(change.user for change in asked))
                event = replace(event, step=newest_step(run) or 0, users=users, ids=[change.id for change in asked])
            self.record(event)

    def reconfigure(self, config: Config, changes: list[Change]) -> None:
        """Takes the config that has these `changes` of ``k3 change``, for the `begin` or `renew` that follows.

        The sidecars are ended, since they have read the old one. They go on from where they were at their next start.
        """
        if self._console:
            self._sidecars.end(self.number, "requeued", lambda _: None)
        self._config = config
        self._changes = changes
        self._sidecars = Sidecars(config, submitted=self._job_env.job is not None)

    def renew(self, reason: str) -> None:
        """Ends the current attempt for `reason`, and begins the next.

        Raises `OSError` while the disk is full, and may then be called again.
        """
        self._lease.renew(reason)
        log = log_file(self._run.attempt_logs(self.number))
        is_reconfigured = self._changes is not None
        if self._console and is_reconfigured:  # It shows the number of steps.
            self._console.close()
            self._console = Console(self._run, self._config.train.steps, log)
        elif self._console:
            self._console.switch_log_file(log)
        self._record_start()
        if is_reconfigured:
            with suppress(OSError, InputError):
                self._record_config_change()

    def _record_start(self) -> None:
        self._run.metrics.drop_torn_line()
        with suppress(OSError):
            locate(self._lease.folder / "config.json").write_json(as_dict(self._config))
        self._sidecars.record_origin(self.number)
        job_env = self._job_env
        host = socket.gethostname()
        self.record(Start(host=host, job=job_env.job, ranks=job_env.world_size, answers=True, takes_changes=True))

    def record_nodes(self, routes: Mapping[str, Route], ranks: int) -> None:
        """Writes ``nodes.txt``, in which a person who has a rank's number from NCCL finds its node and switch."""
        lines = (
            f"{name}\t{format_ranks(range(slot * ranks, (slot + 1) * ranks))}\t{'.'.join(route)}\n"
            for slot, (name, route) in enumerate(routes.items())
        )
        if len(routes) > 1:
            with suppress(OSError):
                locate(self._lease.folder / "nodes.txt").write_bytes("".join(lines).encode())

    def record(self, event: Event) -> None:
        """Appends an event of the current attempt to the event log."""
        self.append(replace(event, attempt=self.number))

    def append(self, event: Event) -> None:
        """Appends an event as it is. If the disk is full, it is also printed, since the log cannot tell that."""
        if self._run.events.append(event):
            return
        if text := event_line(event):
            with suppress(OSError):
                print(printable(text), file=sys.stderr, flush=True)

    def catch_up(self) -> None:
        """Writes the events that are waiting in memory because the disk was full."""
        self._run.events.catch_up()

    def restore_config(self) -> None:
        """Restores the run's earlier config if this one made no step, so that the next resume inherits no mistake."""
        if self._earlier_config and next(self._run.metrics.backward(), {}).get("attempt", 0) < self._first:
            locate(self._run.config_file).write_bytes(self._earlier_config)

    def start_sidecars(self) -> None:
        """Starts the processes that feed MLflow and send alerts, unless they are running."""
        self._sidecars.start(self.number)

    def end(self, state: str, reason: str | None) -> None:
        """Records how the job ended, releases the lease, and waits for the sidecars to report it.

        It may be called again if the end turns out otherwise, as when Slurm refuses a requeue.
        """
        step = 0
        with suppress(OSError, InputError):
            step = newest_step(self._run) or 0
        self.record(ENDINGS[state](step=step, reason=reason))
        with suppress(OSError):
            self._lease.release(state, reason)
        self.is_end_reported = self._sidecars.end(self.number, state, self.record)
        if self._console:
            self._console.close()


def past_failures(run: RunDir, job: str | None) -> list[PastFailure]:
    """Returns the failures of the job's earlier starts that count against its limit of restarts.

    They are read back so that a requeue does not reset that limit. A rollback after a loss spike clears them, since the
    repeated steps would not count as progress. So does the undoing of a change that caused them.
    """
    failures: list[PastFailure] = []
    for fault in (event for event in _events_of_job(run, job) if isinstance(event, Faulted | ChangeFailed)):
        if isinstance(fault, ChangeFailed) or fault.fault_class == FailureKind.SPIKE:
            failures = []
        elif fault.counts:
            failures.append(
                PastFailure(fault.fault_class, fault.message, fault.node, fault.step, fault.checkpoint_step)
            )
    return failures


def was_preempted_with_grace(run: RunDir, job: str | None) -> bool:
    """Whether the job has ever requeued itself during a preemption's grace time."""
    return any(isinstance(event, PreemptedWithGrace) for event in _events_of_job(run, job))


def unexplained_end(run: RunDir, job: str | None) -> list[Fault]:
    """Returns a fault if the job's last attempt was killed before it could record its end.

    One that had been signalled first was preempted, which is not the run's fault.
    """
    last = latest_attempt(run)
    if last is None or last.job != job or last.state != "running":
        return []
    kinds = {type(event) for event in _events_of_job(run, job) if event.attempt == last.number}
    if TimedOut in kinds:
        return [Fault(Symptom.TIMED_OUT, f"attempt {last.number} was killed at its time limit")]
    if Signalled in kinds:
        return []
    return [Fault(Symptom.LOST, f"attempt {last.number} was killed, or lost its batch host {last.host}")]


def _events_of_job(run: RunDir, job: str | None) -> list[Event]:
    """Returns the events of the run's latest attempts, as far back as they were this job's. The oldest comes first."""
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
