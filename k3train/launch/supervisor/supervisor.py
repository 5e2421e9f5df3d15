"""The supervisor's main loop: starts the ranks, waits for their end or a fault, and does what the policy decides.

A job has one supervisor: the ``k3 train`` process, or the batch script's. It holds the run's *lease*, which keeps a
second trainer out of the run directory, and never loads torch.

An *attempt* is one start of the ranks. A job is *submitted* if k3train queued it on Slurm. Only such a job can be
requeued, have spare nodes, and have a *watchdog*: a small second job that outlives it. In a *swap*, the ranks save and
exit so that a spare can take a working node's place.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from k3train.checkpoint.store import retention
from k3train.checkpoint.store.holds import release_hold
from k3train.checkpoint.store.tiers import Tier, newest_step, node_folder_name
from k3train.config import Config
from k3train.config.engine_layout import started_replicas
from k3train.errors import EXIT_FAILED, EXIT_STOPPED, InputError, K3Error, RequeueRefused
from k3train.launch.activity import refuse_if_queued
from k3train.launch.benchmarks.job_config import check_side_job
from k3train.launch.common import stack_dump
from k3train.launch.common.faults import FailureKind, Fault, Symptom
from k3train.launch.common.messages import (
    CheckCluster,
    EventReport,
    NodeCutOff,
    NodeStacks,
    RpcMessage,
    RunDirMissing,
    StopSignal,
    Train,
)
from k3train.launch.common.subprocesses import on_stop_signal
from k3train.launch.engines.checks import check_on_this_machine
from k3train.launch.engines.pool import EnginePool
from k3train.launch.job_environment import AddressFile
from k3train.launch.prepare_run import preparing_start
from k3train.launch.supervisor.attempts import Attempts, past_failures, unexplained_end, was_preempted_with_grace
from k3train.launch.supervisor.hang_detector import HangDetector
from k3train.launch.supervisor.live_changes import LiveChanges
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_checks import NodeChecks, needed_paths
from k3train.launch.supervisor.node_pool import NodePool
from k3train.launch.supervisor.node_replacer import NodeReplacer
from k3train.launch.supervisor.restart_policy import Decision, JobSnapshot, PastFailure, RestartAction, decide
from k3train.launch.supervisor.run_dir_poller import RunDirPoller
from k3train.launch.supervisor.stop_signals import StopSignals
from k3train.launch.validate import check_resolved, check_run
from k3train.monitoring.format import printable
from k3train.posttrain.engines.weight_folders import WeightFolders
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import bad_node_records, forget_bad_node, record_bad_node
from k3train.rundir.cluster_check import is_cluster_check
from k3train.rundir.events import (
    ChangeDue,
    Faulted,
    NodeAwaited,
    NodeExcluded,
    NodeReadmitted,
    PreemptedWithGrace,
    PruneFailed,
)
from k3train.rundir.experiment import Intent
from k3train.rundir.jobs import cancel_request
from k3train.rundir.rollbacks import current_metrics_record
from k3train.storage import is_visible
from k3train.storage.sharing import restoring_umask

_FULL_DISK_RETRY_SECONDS = 2.0
_REQUEST_SECONDS = 0.5  # Between two reads of the run directory.
_EXIT_STATUSES = {"finished": 0, "stopped": EXIT_STOPPED, "requeued": EXIT_STOPPED, "failed": EXIT_FAILED}


class _Ending(NamedTuple):
    """How the job ends."""

    state: str  # finished, stopped, requeued or failed
    reason: str | None


class Supervisor:
    """Runs a job's attempts until the run finishes, stops, fails or goes back into the queue.

    `signals` are the stop signals that the caller has caught so far. `intent` says how the user started a run that was
    not submitted, and so is validated here.
    """

    # These exist once `run` has taken the lease.
    _attempts: Attempts
    _pool: NodePool
    _engines: EnginePool
    _poller: RunDirPoller
    _hang_detector: HangDetector
    _replacer: NodeReplacer
    _checks: NodeChecks
    _changes: LiveChanges

    def __init__(
        self, config: Config, launcher: LocalLauncher, signals: Sequence[int] = (), intent: Intent = Intent.TRAIN
    ) -> None:
        self._intent = intent
        self._config = config
        self._launcher = launcher
        self._run = RunDir(config.run.dir)
        self._submitted = launcher.job_status() is not None
        self._early_signals = signals
        self._signals = StopSignals(launcher)
        self._past_failures: list[PastFailure] = []
        self._step = 0  # With `_checkpoint_step`, the run's progress when it could last be read.
        self._checkpoint_step = 0
        self._ending = _Ending("failed", "the supervisor was interrupted")
        self._is_validated = True  # False while the run could not be validated, perhaps for a lost mount.
        self._has_started_ranks = False
        self._run_dir_polled_at = time.monotonic()

    @restoring_umask()
    def run(self) -> str:
        """Runs the job, and returns how it ended: "finished", "stopped" or "requeued". Raises if it failed."""
        job = self._launcher.job_env.job
        if self._submitted and {"stop", cancel_request(str(job))} & set(self._run.requests()):
            self._launcher.leave(is_end_reported=False, was_preempted=False)
            return "stopped"
        if not self._submitted:
            for line in check_run(self._config, self._intent).lines():
                print(printable(line), file=sys.stderr, flush=True)
            check_side_job(self._config, on_slurm=False)
            check_on_this_machine(self._config, self._launcher.job_env.ranks_on_node)
            refuse_if_queued(self._run)
        self._launcher.arm_watchdog()
        inherited = unexplained_end(self._run, job) if self._submitted else []
        self._attempts = self._first_attempt()
        self._past_failures = past_failures(self._run, job) if self._submitted else []
        self._changes = LiveChanges(self._run, self._attempts.record)
        with on_stop_signal(self._signals.catch):
            for number in self._early_signals:
                self._signals.catch(number)
            try:
                self._run_attempts(inherited)
                if self._ending.state == "requeued":
                    self._requeue()
            finally:
                if self._submitted and self._ending.state != "requeued":
                    was_preempted = was_preempted_with_grace(self._run, job)
                    self._launcher.leave(is_end_reported=self._attempts.is_end_reported, was_preempted=was_preempted)
        return self._ending.state

    def _run_attempts(self, inherited: list[Fault]) -> None:
        """Sets up the nodes, supervises until `_ending` is known, and records that.

        `inherited` has a fault if this job's previous start was killed before it could record its end.
        """
        run = self._run
        attempts = self._attempts
        with ExitStack() as stack:
            stack.callback(lambda: attempts.end(*self._ending))
            try:
                if self._submitted:
                    with suppress(OSError):  # On a full disk, the job trains with the config that is saved.
                        self._config = self._changes.next_config(self._config, attempts.number)
                    attempts.reconfigure(self._config, self._changes.on_trial)
                else:
                    with preparing_start(self._config, self._intent) as warnings:
                        for warning in warnings:
                            print(printable(f"warning: {warning}"), file=sys.stderr, flush=True)
                attempts.begin()
                if self._submitted:
                    self._validate_again()
                config = self._config
                logs = run.attempt_logs(attempts.number)
                stack.callback(self._remove_engine_weights)
                self._pool = NodePool(config, self._launcher, logs, self._on_message, self._on_poll, self._link_timeout)
                stack.callback(lambda: self._pool.close(_EXIT_STATUSES[self._ending.state], self._drop_local_tier()))
                self._engines = EnginePool(config, self._launcher, self._pool, run.logs / "engines", attempts.record)
                stack.callback(self._engines.close)
                self._poller = RunDirPoller(run, config.resilience.link_timeout_seconds, submitted=self._submitted)
                self._replacer = NodeReplacer(run, self._pool, attempts, submitted=self._submitted)
                self._set_up_checks()
                address_file = AddressFile(self._launcher.job_env, run.path)
                stack.callback(address_file.remove)
                address_file.write(self._pool.address)
                attempts.start_sidecars()
                self._ending = self._supervise(inherited)
            except (K3Error, OSError) as error:
                self._ending = _Ending("failed", str(error))
                if isinstance(error, InputError):
                    attempts.restore_config()
                raise

    def _remove_engine_weights(self) -> None:
        """Removes what the ranks wrote for the job's engines. After a requeue, those can start on it at once."""
        if started_replicas(self._config) and self._ending.state != "requeued":
            WeightFolders(self._config, self._run.path).remove_all()

    def _set_up_checks(self) -> None:
        """Makes the detector of hangs and the checks of nodes, for the current config."""
        pool = self._pool
        self._hang_detector = HangDetector(self._config, pool, self._attempts)
        pool.on_hang = self._hang_detector.examine_hang
        self._checks = NodeChecks(self._config, self._launcher, pool, self._attempts.record, self._gives_up_waiting)

    @property
    def _link_timeout(self) -> float:
        """How long a node that is cut off is waited for.

        Without Slurm no other node can be had, so it gets at least as long as for its start.
        """
        timeouts = self._config.resilience
        return max(timeouts.link_timeout_seconds, 0 if self._submitted else timeouts.start_timeout_seconds)

    def _validate_again(self) -> None:
        """Validates a submitted run once more, since much can change while a job waits.

        If that fails while this host lacks a path, the result is put off until the nodes have compared their storage.
        """
        try:
            check_run(self._config, Intent.RESUME, in_job=True)
        except (InputError, OSError):
            if len(self._launcher.names) == 1 or all(map(is_visible, needed_paths(self._config))):
                raise
            self._is_validated = False

    def _requeue(self) -> None:
        """Requeues the job. A refusal fails the run. If Slurm does not answer, the job's watchdog takes over."""
        state = self._launcher.job_state()
        if state and state.in_grace_time:
            self._attempts.record(PreemptedWithGrace())
        try:
            self._launcher.requeue()
        except RequeueRefused as error:
            self._ending = _Ending("failed", f"{error}. Go on with k3 resume")
            self._attempts.end(*self._ending)
            raise

    def _drop_local_tier(self) -> str | None:
        """Discards the node-local checkpoints if one in shared storage is at least as new, unless the run has failed.

        Returns the name of their folder, for the agents to delete.
        """
        if not self._config.checkpoint.local_dir or self._ending.state == "failed":
            return None
        with suppress(OSError, InputError):
            local = Tier.local(self._run)
            if (local.newest_step() or 0) <= (Tier.shared(self._run).newest_step() or -1):
                for checkpoint in local.folders():
                    retention.discard(checkpoint)
                for reason in retention.empty_trash(local).values():
                    self._attempts.record(PruneFailed(tier=local.name, reason=reason))
                return node_folder_name(self._run)
        return None

    def _first_attempt(self) -> Attempts:
        """Takes the lease. A submitted job waits out a full disk, whereas a person at a terminal is told at once."""
        deadline = time.monotonic() + 60 * self._config.checkpoint.outage_minutes
        while True:
            try:
                return Attempts(self._config, self._launcher.job_env)
            except OSError as error:
                if not self._submitted or self._early_signals or time.monotonic() > deadline:
                    raise K3Error(f"{self._run} cannot be written: {error}") from None
            time.sleep(_FULL_DISK_RETRY_SECONDS)

    def _supervise(self, faults: list[Fault]) -> _Ending:
        """The main loop: gathers the nodes, decides about the last attempt's faults, and runs the next attempt."""
        pool = self._pool
        planned = None  # The decision to restart, if the last attempt ended for a swap of nodes or a change.
        while True:
            faults += pool.gather(self._gives_up_waiting)
            self._await_run_directory()
            faults = self._run_node_checks(faults)
            if self._signals.is_abandoned:
                return _Ending("stopped", "a second Ctrl-C, without saving")

            decision = self._decide(faults) if faults or pool.spares < 0 else planned
            if decision:
                if decision.action != RestartAction.RESTART:
                    return self._ending_for(decision)
                if self._has_started_ranks or self._changes.is_undoing:
                    self._wait(decision.backoff)
                    self._renew(decision.reason)
                    if self._must_stop():
                        return self._ending_for(self._decide([]))
                faults = pool.take_faults()
                if faults or pool.spares < 0:  # A node was lost meanwhile.
                    continue

            planned = None
            status = self._run_ranks()
            if status is None:  # After a fault, which the next `gather` returns.
                continue
            self._changes.end_trial()
            reason = self._reason_to_go_on(has_finished=status == 0)
            if reason is None:
                return self._finish() if status == 0 else self._ending_for(self._decide([]))
            planned = Decision(FailureKind.NODE, RestartAction.RESTART, reason)
            pool.halt(rerun_preflight=False)

    def _reason_to_go_on(self, *, has_finished: bool) -> str | None:
        """Returns why ranks that have saved and exited start again, if they do. A change may extend a finished run."""
        if self._must_stop():
            return None
        if self._changes.are_waiting() if has_finished else self._changes.is_due:
            return "k3 change"
        return None if has_finished else self._replacer.swap_reason

    def _run_ranks(self) -> int | None:
        """Runs one attempt. Returns the ranks' exit status, or None after a fault or a second Ctrl-C."""
        attempt = self._attempts.number
        self._has_started_ranks = True
        self._replacer.retire_unwanted()
        self._attempts.record_nodes(self._pool.assign_slots(), self._launcher.ranks)
        task = CheckCluster() if is_cluster_check(self._config) else Train()
        return self._pool.run(task, attempt, self._run.attempt_logs(attempt), lambda: self._signals.is_abandoned)

    def _gives_up_waiting(self) -> bool:
        """Whether to stop waiting for the nodes. Before the first start, only a second Ctrl-C does that."""
        is_asked_to_stop = self._signals.first is not None or self._poller.stop_is_requested
        return self._signals.is_abandoned or (self._has_started_ranks and is_asked_to_stop)

    def _await_run_directory(self) -> None:
        """Waits until the run directory is mounted, since no decision can be recorded without it.

        If only this host has lost it, the supervisor's monitor requeues the job.
        """
        deadline = time.monotonic() + 60 * self._config.checkpoint.outage_minutes
        while not (self._run.is_mounted() or self._signals.first or time.monotonic() > deadline):
            self._wait(_REQUEST_SECONDS)

    def _run_node_checks(self, faults: list[Fault]) -> list[Fault]:
        """Runs the checks that are due, and returns the faults as those explain them and add to them."""
        if self._gives_up_waiting():
            return faults
        if self._has_started_ranks:
            return self._checks.after(faults)
        faults = faults + self._checks.before_first_start()
        if not self._is_validated and not any(fault.seen == Symptom.UNFIT for fault in faults):
            check_run(self._config, Intent.RESUME, in_job=True)
        self._is_validated = True
        return faults

    def _finish(self) -> _Ending:
        """Ends a run that has made its last step, and lets retention delete the teachers' checkpoints it has held."""
        check_resolved(self._run)
        for teacher in self._config.distill.teachers:
            release_hold(self._config, teacher.path)
        return _Ending("finished", None)

    def _must_stop(self) -> bool:
        return self._signals.first is not None or self._stop_is_requested()

    def _stop_is_requested(self) -> bool:
        return self._run.requested("stop")

    def _on_message(self, node: str, message: RpcMessage) -> None:
        """Handles a message that the node pool passes on."""
        match message:
            case EventReport():
                if event := message.event():
                    self._attempts.append(event)
                    self._replacer.handle_event(event)
                    self._changes.is_due |= isinstance(event, ChangeDue)
            case NodeStacks():
                self._hang_detector.add_answer(node, message)
            case StopSignal(number):
                self._signals.pass_on(number, self._attempts, self._pool)
            case NodeCutOff(reason):
                self._attempts.record(NodeAwaited(node=node, reason=reason, seconds=self._link_timeout))

    def _on_poll(self) -> None:
        """Does the work that must go on during any wait for the nodes. It runs after each poll of the pool."""
        self._signals.handle_caught(self._attempts, self._pool, self._exclude)
        self._exclude(self._pool.take_faults_of_spares())
        self._engines.poll()
        self._hang_detector.poll()
        if time.monotonic() - self._run_dir_polled_at > _REQUEST_SECONDS:
            self._run_dir_polled_at = time.monotonic()
            self._poll_run_directory()
            self._replacer.begin_swap()
        self._attempts.catch_up()

    def _poll_run_directory(self) -> None:
        if state := self._poller.poll():
            if state.stacks_requested:
                self._hang_detector.request_dump(stack_dump.ASKED)
            self._hang_detector.check_for_stall(state.metrics_size)
            self._engines.progress = state.metrics_size
            self._changes.end_trial_after_step()
            if state.exclusions is not None:
                self._replacer.apply_exclusions(state.exclusions)
        if self._poller.is_unreachable:
            self._pool.send_to_monitors(RunDirMissing())

    def _snapshot(self, faults: Sequence[Fault]) -> JobSnapshot:
        """Collects what the restart policy needs to know.

        A signal that came before the first start is left out. The ranks act on it after their first step, so that even
        the shortest job moves forward.
        """
        job = self._launcher.job_status()
        with suppress(OSError, InputError):  # The fault may be this very file system's.
            step = current_metrics_record(self._run).get("step", 0)
            self._checkpoint_step = newest_step(self._run) or 0
            self._step = step
        has_dead_node = any(fault.seen == Symptom.DEAD for fault in faults)
        return JobSnapshot(
            limit=self._config.resilience.max_restarts_without_progress,
            step=self._step,
            checkpoint_step=self._checkpoint_step,
            nodes=len(self._launcher.names),
            spares=self._pool.spares,
            job=job,
            signal=self._signals.first if self._has_started_ranks else None,
            stop_requested=self._stop_is_requested(),
            down=self._launcher.out_of_service() if has_dead_node else frozenset(),
            viable=self._launcher.is_viable() and not self._engines.needs_other_nodes,
        )

    def _decide(self, faults: Sequence[Fault]) -> Decision:
        """Asks the restart policy, records its decision, and excludes or readmits nodes as it says."""
        now = self._snapshot(faults)
        decision = self._changes.overrule(decide(faults, self._past_failures, now), now)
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
            # After a rollback, the re-run steps would not count as progress. An undone change takes its failures along.
            if decision.kind == FailureKind.SPIKE or self._changes.is_undoing:
                self._past_failures = []
            elif decision.counts:
                self._past_failures.append(decision.as_past_failure(now))
        self._exclude(decision.exclude)
        self._readmit(decision.cleared)
        return decision

    def _readmit(self, cleared: Sequence[PastFailure]) -> None:
        """Takes those nodes off the run's list of bad nodes that were excluded only for one of these failures."""
        with suppress(OSError):
            records = bad_node_records(self._run) if cleared else {}
            for node, record in records.items():
                own = tuple(failure.message for failure in cleared if failure.node == node)
                if not record["by_hand"] and (record["reason"] or "").endswith(own):
                    forget_bad_node(self._run, node)
                    self._attempts.record(NodeReadmitted(node=node))

    def _exclude(self, faults: Sequence[Fault]) -> None:
        """Retires the faults' nodes, and records them as the run's bad nodes."""
        for fault in faults:
            assert fault.node is not None
            self._pool.retire(fault.node)
            with suppress(OSError):
                if record_bad_node(self._run, fault.node, str(fault)):
                    self._attempts.record(NodeExcluded(node=fault.node, reason=str(fault)))
        if faults:
            self._launcher.arm_watchdog()

    def _ending_for(self, decision: Decision) -> _Ending:
        """Returns the ending for a decision not to restart. Raises if the decision is to fail."""
        if decision.action != RestartAction.FAIL:
            return _Ending("requeued" if decision.action == RestartAction.REQUEUE else "stopped", decision.reason)
        types = decision.cause.types if decision.cause else ()
        hint = "" if "K3Error" in types else f" The logs are in {self._run.attempt_logs(self._attempts.number)}"
        error_class = InputError if "InputError" in types else K3Error
        raise error_class(decision.reason + hint)

    def _wait(self, seconds: float) -> None:
        """Waits while it polls the nodes. A stop signal or ``k3 stop`` ends the wait."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._must_stop():
            # A poll ends with any node's heartbeat, which is too often to look into the run directory.
            look_at = min(deadline, time.monotonic() + _REQUEST_SECONDS)
            while time.monotonic() < look_at:
                self._pool.poll()

    def _apply_changes(self) -> None:
        """Gives the next attempt the settings that ``k3 change`` has asked for, or those from before a bad change."""
        config = self._changes.next_config(self._config, self._attempts.number + 1)
        if config != self._config:
            self._config = config
            self._attempts.reconfigure(config, self._changes.on_trial)
            self._pool.reconfigure(config, self._link_timeout)
            self._engines.reconfigure(config)
            self._set_up_checks()

    def _renew(self, reason: str) -> None:
        """Begins the next attempt, waiting out a full disk for up to ``checkpoint.outage_minutes``."""
        deadline = time.monotonic() + 60 * self._config.checkpoint.outage_minutes
        while not self._must_stop():
            try:
                self._apply_changes()
                self._attempts.renew(reason)
                self._attempts.start_sidecars()
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    raise K3Error(f"{self._run} cannot be written, so the run cannot restart: {error}") from None
            self._wait(_FULL_DISK_RETRY_SECONDS)
