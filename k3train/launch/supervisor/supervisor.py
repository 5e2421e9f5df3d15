"""Sees a run through its failures. It holds the lease, hears from every node, and does what the policy says.

It never loads torch. There is one for a job: the ``k3 train`` process, or the batch script's.
"""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from k3train.checkpoint.store import retention
from k3train.checkpoint.store.holds import let_go
from k3train.checkpoint.store.tiers import Tier, newest_step, node_folder_name
from k3train.config import Config
from k3train.errors import EXIT_FAILED, EXIT_STOPPED, InputError, K3Error, RequeueRefused
from k3train.launch.activity import refuse_if_queued
from k3train.launch.common.rpc import Message, event_in
from k3train.launch.common.subprocesses import on_stop_signal
from k3train.launch.job_environment import AddressFile
from k3train.launch.prepare_run import preparing_start
from k3train.launch.supervisor.attempts import Attempts
from k3train.launch.supervisor.failure_history import strikes, unexplained_end, was_preempted_with_grace
from k3train.launch.supervisor.hang_detector import Desk
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_checks import NodeChecks, needed_paths
from k3train.launch.supervisor.node_pool import NodePool
from k3train.launch.supervisor.restart_policy import (
    Decision,
    FailureKind,
    Fault,
    JobSnapshot,
    PastFailure,
    RestartAction,
    SlurmJobStatus,
    Symptom,
    decide,
)
from k3train.launch.validate import check_resolved, check_run
from k3train.monitoring.format import printable
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import bad_node_records, forget_bad_node, record_bad_node
from k3train.rundir.events import (
    Faulted,
    JobEnding,
    JobHeld,
    NodeAwaited,
    NodeExcluded,
    NodeReadmitted,
    PreemptedWithGrace,
    RequeueFailed,
    Signalled,
    TimedOut,
)
from k3train.rundir.experiment import Intent
from k3train.rundir.rollbacks import last_line
from k3train.storage import is_there

_DOUBLE_PRESS_SECONDS = 1.0
_FULL_DISK_PAUSE_SECONDS = 2.0
_REQUEST_SECONDS = 0.5
_STATUSES = {"finished": 0, "stopped": EXIT_STOPPED, "requeued": EXIT_STOPPED, "failed": EXIT_FAILED}


class Supervisor:
    """`signals` are those that the caller has caught so far. Only a run that was not submitted has an `intent`."""

    _attempts: Attempts
    _fleet: NodePool
    _desk: Desk

    def __init__(
        self, config: Config, hosts: LocalLauncher, signals: Sequence[int] = (), intent: Intent = Intent.TRAIN
    ) -> None:
        self._intent = intent
        self._config = config
        self._hosts = hosts
        self._run = RunDir(config.run.dir)
        self._submitted = hosts.job() is not None
        self._early = signals
        self._caught = list[tuple[int, float]]()
        self._signal: tuple[str, float] | None = None
        self._progress = 0, 0
        self._ending: tuple[str, str | None] = "failed", "the supervisor was interrupted"
        self._is_checked = True  # False while the run could not be checked, perhaps for a lost mount.
        self._abandoned = self._terminated = self._has_run = False

    def run(self) -> str:
        """How it ended: finished, stopped or requeued. A failure is raised."""
        if self._submitted and self._run.requested("stop"):
            self._hosts.leave(is_all_told=False, was_preempted=False)
            return "stopped"
        if not self._submitted:
            for line in check_run(self._config, self._intent).lines():
                print(printable(line), file=sys.stderr, flush=True)
            refuse_if_queued(self._run)
        self._hosts.arm_watchdog()
        job = self._hosts.placement.job
        inherited = unexplained_end(self._run, job) if self._submitted else []
        self._attempts = self._first_attempt()
        self._past = strikes(self._run, job) if self._submitted else []
        with on_stop_signal(lambda number: self._caught.append((number, time.monotonic()))):
            self._caught += [(number, time.monotonic()) for number in self._early]
            try:
                self._run_attempts(inherited)
                if self._ending[0] == "requeued":
                    self._requeue()
            finally:
                if self._submitted and self._ending[0] != "requeued":
                    was_preempted = was_preempted_with_grace(self._run, job)
                    self._hosts.leave(is_all_told=self._attempts.is_all_told, was_preempted=was_preempted)
        return self._ending[0]

    def _run_attempts(self, inherited: list[Fault]) -> None:
        """Runs the ranks until `_ending` is known, and records that."""
        config = self._config
        run = self._run
        attempts = self._attempts
        with ExitStack() as stack:
            stack.callback(lambda: attempts.end(*self._ending))
            try:
                if not self._submitted:
                    with preparing_start(config, self._intent) as warnings:
                        for warning in warnings:
                            print(printable(f"warning: {warning}"), file=sys.stderr, flush=True)
                attempts.begin()
                if self._submitted:
                    self._check_run_again()
                logs = run.attempt_logs(attempts.number)
                self._fleet = NodePool(config, self._hosts, logs, self._on_news, self._link_timeout)
                stack.callback(lambda: self._fleet.close(_STATUSES[self._ending[0]], self._drop_local_tier()))
                self._desk = Desk(config, self._fleet, attempts, submitted=self._submitted)
                self._fleet.on_hang = self._desk.examine_hang
                board = AddressFile(self._hosts.placement, run.path)
                stack.callback(board.remove)
                board.post(self._fleet.invitation)
                attempts.feed_mlflow()
                self._ending = self._supervise(inherited)
            except (K3Error, OSError) as error:
                self._ending = "failed", str(error)
                if isinstance(error, InputError):
                    attempts.take_back_config()
                raise

    @property
    def _link_timeout(self) -> float:
        """Without Slurm no other node can be had, so one that is cut off gets as long as for its start."""
        allowed = self._config.resilience
        return max(allowed.link_timeout_seconds, 0 if self._submitted else allowed.start_timeout_seconds)

    def _check_run_again(self) -> None:
        """Much can change while a job waits. If this host lacks a path, the other nodes are asked for it first."""
        try:
            check_run(self._config, Intent.RESUME, in_job=True)
        except (InputError, OSError):
            if len(self._hosts.names) == 1 or all(map(is_there, needed_paths(self._config))):
                raise
            self._is_checked = False

    def _requeue(self) -> None:
        """A refusal fails the run. If Slurm does not answer, the job's watchdog takes over."""
        if (now := self._hosts.state()) and now.in_grace_time:
            self._attempts.record(PreemptedWithGrace())
        try:
            self._hosts.requeue()
        except RequeueRefused as error:
            self._ending = "failed", f"{error}. Go on with k3 resume"
            self._attempts.end(*self._ending)
            raise

    def _drop_local_tier(self) -> str | None:
        """Forgets the checkpoints on the nodes if the shared tier has all that they have. Gives their folder's name."""
        if not self._config.checkpoint.local_dir or self._ending[0] == "failed":
            return None
        with suppress(OSError, InputError):
            local = Tier.local(self._run)
            if (local.newest_step() or 0) <= (Tier.shared(self._run).newest_step() or -1):
                for checkpoint in local.folders():
                    retention.discard(checkpoint)
                retention.empty_trash(local)
                return node_folder_name(self._run)
        return None

    def _first_attempt(self) -> Attempts:
        """A job that has waited in the queue also waits for a full disk. A person at a terminal is told."""
        deadline = time.monotonic() + 60 * self._config.checkpoint.outage_minutes
        while True:
            try:
                return Attempts(self._config, self._hosts.placement)
            except OSError as error:
                if not self._submitted or self._early or time.monotonic() > deadline:
                    raise K3Error(f"{self._run} cannot be written: {error}") from None
            time.sleep(_FULL_DISK_PAUSE_SECONDS)

    def _supervise(self, faults: list[Fault]) -> tuple[str, str | None]:
        fleet = self._fleet
        attempts = self._attempts
        swap = None
        checks = NodeChecks(self._config, self._hosts, fleet, attempts.record, self._gives_up_waiting)
        while True:
            faults += fleet.gather(self._gives_up_waiting)
            self._await_run_directory()
            faults = self._explained(faults, checks)
            if self._abandoned:
                return "stopped", "a second Ctrl-C, without saving"
            if faults or fleet.spares < 0 or swap:
                decision = self._decide(faults) if faults or fleet.spares < 0 else swap
                assert decision is not None
                if decision.action != RestartAction.RESTART:
                    return self._end(decision)
                if self._has_run:
                    self._pause(decision.pause)
                    self._renew(decision.reason)
                    if self._is_unwanted():
                        return self._end(self._decide([]))
                if (faults := fleet.take_faults()) or fleet.spares < 0:  # A node was lost meanwhile.
                    continue
            self._has_run = True
            swap = None
            self._desk.make_way()
            attempts.record_nodes(fleet.seat(), self._hosts.ranks)
            status = fleet.run(attempts.number, self._run.attempt_logs(attempts.number), lambda: self._abandoned)
            if status and self._desk.swap and not self._is_unwanted():
                swap = Decision(FailureKind.NODE, RestartAction.RESTART, self._desk.swap)
                fleet.halt(check=False)
            elif status is not None:
                return self._end(self._decide([])) if status else self._finish()

    def _gives_up_waiting(self) -> bool:
        """Whether to stop waiting for the nodes. Before the first start, only a second Ctrl-C does that."""
        return self._abandoned or (self._has_run and (self._signal is not None or self._desk.stop_is_requested))

    def _await_run_directory(self) -> None:
        """No decision can be recorded without it. If only this host has lost it, the sentinel requeues the job."""
        deadline = time.monotonic() + 60 * self._config.checkpoint.outage_minutes
        while not (self._run.is_mounted() or self._signal or time.monotonic() > deadline):
            self._pause(_REQUEST_SECONDS)

    def _explained(self, faults: list[Fault], checks: NodeChecks) -> list[Fault]:
        """The faults, as the nodes' checks explain them and add to them."""
        if self._gives_up_waiting():
            return faults
        if self._has_run:
            return checks.after(faults)
        faults = faults + checks.before_first_start()
        if not self._is_checked and not any(fault.seen == Symptom.UNFIT for fault in faults):
            check_run(self._config, Intent.RESUME, in_job=True)
        self._is_checked = True
        return faults

    def _finish(self) -> tuple[str, None]:
        check_resolved(self._run)
        for teacher in self._config.distill.teachers:
            let_go(self._config, teacher.path)
        return "finished", None

    def _is_unwanted(self) -> bool:
        return self._signal is not None or self._stop_is_requested()

    def _stop_is_requested(self) -> bool:
        return self._run.requested("stop")

    def _on_news(self, message: Message) -> None:
        if event := event_in(message):
            self._attempts.append(event)
        elif message.get("type") == "signal":
            self._take_signal(message["number"], None)
        elif message.get("type") == "awaited":
            self._attempts.record(
                NodeAwaited(node=message["name"], reason=message["reason"], seconds=self._link_timeout)
            )
        while self._caught:
            self._take_signal(*self._caught.pop(0))
        self._exclude(self._fleet.take_idle_losses())
        self._desk.attend(message)
        self._attempts.catch_up()

    def _take_signal(self, number: int, when: float | None) -> None:
        """`when` is given for a signal to this very process."""
        if self._signal is None:
            self._signal = signal.Signals(number).name, time.monotonic()
            self._attempts.record(Signalled(signal=self._signal[0]))
            self._fleet.signal(number)
        elif number == signal.SIGINT and when and when - self._signal[1] > _DOUBLE_PRESS_SECONDS:
            self._abandoned = True
        if number == signal.SIGTERM and when and not self._terminated:
            self._terminated = True
            if missing := self._fleet.missing():  # Slurm may be ending the job for that very reason.
                down = self._hosts.out_of_service()
                self._exclude([fault for fault in missing if fault.node in down])
            job = self._record_termination()
            try:
                self._hosts.on_termination(job)
            except K3Error as error:  # The save matters more.
                self._attempts.record(RequeueFailed(reason=str(error)))

    def _record_termination(self) -> SlurmJobStatus | None:
        """Records what Slurm is doing with the job, since SIGKILL may come before the end does. Gives that."""
        placement = self._hosts.placement
        now = self._hosts.state()
        job = now.fate(placement.restarts) if now else self._hosts.job()
        if job == SlurmJobStatus.TIMED_OUT:
            self._attempts.record(TimedOut())
        if job not in (None, SlurmJobStatus.RUNNING):
            self._attempts.record(JobEnding(cancelled=job == SlurmJobStatus.CANCELLED))
        if now and now.is_held and placement.job:
            reason = now.reason or "held"
            self._attempts.record(JobHeld(job=placement.job, restarts=now.restarts, reason=reason, released=False))
        return job

    def _decide(self, faults: Sequence[Fault]) -> Decision:
        """A signal that comes before the first start waits for a step, so that even the shortest job moves forward."""
        run = self._run
        fleet = self._fleet
        job = self._hosts.job()
        with suppress(OSError, InputError):  # The fault may be this very file system's.
            self._progress = last_line(run).get("step", 0), newest_step(run) or 0
        now = JobSnapshot(
            self._config.resilience.max_restarts_without_progress,
            *self._progress,
            len(self._hosts.names),
            fleet.spares,
            job,
            self._signal[0] if self._signal and self._has_run else None,
            self._stop_is_requested(),
            self._hosts.out_of_service() if any(fault.seen == Symptom.DEAD for fault in faults) else frozenset(),
            self._hosts.is_viable(),
        )
        decision = decide(faults, self._past, now)
        if cause := decision.cause:
            self._attempts.record(
                Faulted(
                    fault_class=decision.kind,
                    action=decision.action,
                    reason=decision.reason,
                    node=cause.node,
                    rank=cause.rank,
                    message=cause.message,
                    counts=decision.counts,
                    step=now.step,
                    checkpoint_step=now.checkpoint_step,
                )
            )
            self._past += [decision.strike(now)] if decision.counts else []
            self._past = [] if decision.kind == FailureKind.SPIKE else self._past
        self._exclude(decision.exclude)
        self._readmit(decision.cleared)
        return decision

    def _readmit(self, cleared: Sequence[PastFailure]) -> None:
        """Lets the nodes back in that were excluded for one of these strikes, and for nothing else."""
        with suppress(OSError):
            records = bad_node_records(self._run) if cleared else {}
            for node, record in records.items():
                own = tuple(strike.message for strike in cleared if strike.node == node)
                if not record["by_hand"] and (record["reason"] or "").endswith(own):
                    forget_bad_node(self._run, node)
                    self._attempts.record(NodeReadmitted(node=node))

    def _exclude(self, faults: Sequence[Fault]) -> None:
        for fault in faults:
            assert fault.node is not None
            self._fleet.retire(fault.node)
            with suppress(OSError):
                if record_bad_node(self._run, fault.node, str(fault)):
                    self._attempts.record(NodeExcluded(node=fault.node, reason=str(fault)))
        if faults:
            self._hosts.arm_watchdog()

    def _end(self, decision: Decision) -> tuple[str, str]:
        if decision.action != RestartAction.FAIL:
            return "requeued" if decision.action == RestartAction.REQUEUE else "stopped", decision.reason
        types = decision.cause.types if decision.cause else ()
        hint = "" if "K3Error" in types else f" The logs are in {self._run.attempt_logs(self._attempts.number)}"
        raise (InputError if "InputError" in types else K3Error)(decision.reason + hint)

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._is_unwanted():
            # A poll ends with any node's heartbeat, which is too often to look into the run directory.
            look_at = min(deadline, time.monotonic() + _REQUEST_SECONDS)
            while time.monotonic() < look_at:
                self._fleet.poll()

    def _renew(self, reason: str) -> None:
        deadline = time.monotonic() + 60 * self._config.checkpoint.outage_minutes
        while not self._is_unwanted():
            try:
                self._attempts.renew(reason)
                self._attempts.feed_mlflow()
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    raise K3Error(f"{self._run} cannot be written, so the run cannot restart: {error}") from None
            self._pause(_FULL_DISK_PAUSE_SECONDS)
