"""The node agent's loop: check the node, report as ready, run the ranks, and repeat until the job is over.

The supervisor decides for the whole job which nodes train and when they restart. The agent only carries that out. It
has one thread, so that it can fork, and it keeps torch loaded, so that a restart imports nothing.

The *preflight* is the node's test of its own storage and devices. A node that fails it is *unfit*. An *attempt* is one
start of the ranks, and a *spare* is a node that stays ready while the others train.
"""

from __future__ import annotations

import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.errors import EXIT_FAILED
from k3train.launch.agent import node_checks, node_storage, preflight, tasks
from k3train.launch.agent.context import NodeContext
from k3train.launch.agent.worker import RankFunction
from k3train.launch.agent.workers import LocalWorkers
from k3train.launch.common.faults import FailureKind, Fault, Symptom, blame_order, classify, root_cause
from k3train.launch.common.messages import (
    CheckLink,
    CheckStorage,
    DumpStacks,
    EngineAddresses,
    FaultReport,
    HaltRanks,
    NodeReady,
    NodeStacks,
    RanksDone,
    RpcMessage,
    SaveAndExit,
    Setup,
    Shutdown,
    StartRanks,
    StopSignal,
)
from k3train.launch.common.rpc import HEARTBEAT_SECONDS, SupervisorAddress, readable, try_reconnect
from k3train.network.addresses import LOOPBACK, listen
from k3train.posttrain.engines.addresses import JOB_ENGINES

_POLL_SECONDS = 0.2
_PREFLIGHT_TRIES = 3


class Agent:
    """Runs one node's ranks and checks, as the supervisor commands.

    `name` and `supervisor_address` are for reconnecting. `early` are the messages that came together with `Setup`.
    """

    def __init__(
        self,
        config: Config,
        context: NodeContext,
        name: str,
        supervisor_address: SupervisorAddress,
        early: Sequence[RpcMessage],
    ) -> None:
        self._config = config
        self._context = context
        self._name = name
        self._supervisor_address = supervisor_address
        self._command: StartRanks | CheckStorage | CheckLink | None = None  # What to do next, once ready.
        self._requests: list[DumpStacks | SaveAndExit] = []  # For the ranks that are running.
        self._must_halt = False
        self._shutdown: Shutdown | None = None  # Set once the job is over.
        self._is_preflight_due = config.resilience.preflight
        self._has_been_ready = False
        self._has_reported_signal = False
        self._reported_kinds: set[tuple[str, tuple[int, ...]]] = set()  # Of this attempt's faults.
        node_storage.follow_group(config)
        for message in early:
            self._handle(message)

    def serve(self) -> int:
        """Works until the job is over, and returns the exit status that the supervisor gave."""
        passed_check = False
        unfit = None
        while self._shutdown is None:
            if self._context.supervisor.closed:
                self._reconnect()
                continue
            if self._is_preflight_due:
                self._is_preflight_due = False
                unfit = self._run_preflight()
            if unfit:  # It is sent again after a reconnect, since it may have been lost.
                self._context.supervisor.send(FaultReport(unfit))
            # The store's port is opened here and inherited by rank 0, so that no other job can take it in between.
            with listen(self._context.address) as listener:
                command = self._await_command(listener, passed_check)
                passed_check = False
                if isinstance(command, StartRanks):
                    unfit = None
                    self._run_ranks(command, listener)
                elif command is not None:
                    passed_check = self._run_node_check(command, listener)
        if self._shutdown.local_folder:
            node_storage.delete_local_shards(self._config, self._shutdown.local_folder)
        return self._shutdown.status

    @property
    def _is_in_job(self) -> bool:
        return self._shutdown is None and not self._context.supervisor.closed

    def _handle(self, message: RpcMessage) -> None:
        """Notes a message of the supervisor's, for the loop to act on."""
        match message:
            case Setup():
                self._config = from_dict(message.config)
                node_storage.follow_group(self._config)
            case StartRanks():
                self._command = message
                self._must_halt = False
                self._requests = []
            case CheckStorage() | CheckLink():
                self._command = message
            case HaltRanks():
                self._must_halt = True
                if message.rerun_preflight and self._config.resilience.preflight:
                    self._is_preflight_due = True
            case DumpStacks() | SaveAndExit():
                self._requests.append(message)
            case EngineAddresses():
                JOB_ENGINES.urls = message.urls  # For ranks that are forked later.
            case StopSignal():
                self._context.signals.append(message.number)
            case Shutdown():
                self._shutdown = message

    def _poll(self, workers: LocalWorkers | None = None) -> None:
        """Waits briefly for the supervisor or `workers`, handles messages, passes on a signal and sends a heartbeat."""
        supervisor = self._context.supervisor
        readable([supervisor, *(workers.sources() if workers else ())], _POLL_SECONDS)
        for message in supervisor.receive():
            self._handle(message)
            if workers and isinstance(message, EngineAddresses):
                workers.send(message)
        if self._context.signals and not self._has_reported_signal:
            self._has_reported_signal = True
            supervisor.send(StopSignal(self._context.signals[0]))
            if workers:
                workers.signal(signal.SIGTERM)
        supervisor.heartbeat()

    def _reconnect(self) -> None:
        """Tries to reconnect until the network is back. Shuts down if the supervisor is gone, or the time runs out."""
        timeouts = self._config.resilience
        deadline = time.monotonic() + max(timeouts.link_timeout_seconds, timeouts.start_timeout_seconds)
        with suppress(ConnectionRefusedError):
            while time.monotonic() < deadline and not self._context.signals:
                connection = try_reconnect(self._name, self._supervisor_address)
                if connection is None:
                    continue
                if messages := connection.await_messages():
                    self._context.supervisor = connection
                    for message in messages:
                        self._handle(message)
                    return
                time.sleep(HEARTBEAT_SECONDS)  # The supervisor has not yet given up the old connection.
        self._shutdown = Shutdown(EXIT_FAILED)

    def _await_command(
        self, listener: socket.socket, passed_check: bool
    ) -> StartRanks | CheckStorage | CheckLink | None:
        """Reports as ready and waits, as a spare does for as long as it is not needed.

        Returns None if the job ends or the connection closes first.
        """
        context = self._context
        self._command = None
        self._has_been_ready = True
        context.supervisor.send(
            NodeReady(context.address, listener.getsockname()[1], list(context.route), passed_check)
        )
        while self._command is None and self._is_in_job:
            self._poll()
        return self._command if self._is_in_job else None

    def _run_ranks(self, start: StartRanks, listener: socket.socket) -> None:
        """Forks the ranks of one attempt and watches them, until the supervisor halts them or is gone."""
        ranks = self._context.ranks
        rendezvous = tasks.Rendezvous(start.host, start.port, start.slots * ranks, listener)
        function = partial(tasks.run_task, self._config, rendezvous, start.task)
        with listener:
            workers = LocalWorkers(self._config, self._context, function, start.slot * ranks, start.attempt, start.logs)
        self._reported_kinds = set()
        has_reported_status = False
        try:
            while not self._must_halt and self._is_in_job:
                self._poll(workers)
                self._report(workers.poll())
                while self._requests:
                    self._serve_request(self._requests.pop(0), workers)
                status = workers.status()
                if status is not None and not has_reported_status:
                    has_reported_status = True
                    self._context.supervisor.send(RanksDone(status))
        finally:
            self._report(workers.poll())
            self._report(workers.stop())

    def _serve_request(self, request: DumpStacks | SaveAndExit, workers: LocalWorkers) -> None:
        if isinstance(request, SaveAndExit):
            workers.signal(signal.SIGTERM)  # Only the ranks get it, so this agent stays in the job.
            return
        stacks, progress, faults = workers.dump_stacks(request.serial, request.folder)
        self._report(faults)
        self._context.supervisor.send(NodeStacks(request.serial, stacks, progress))

    def _report(self, faults: Sequence[Fault]) -> None:
        """Sends the supervisor the first fault of each kind. A later one of that kind cannot be the root cause."""
        for fault in sorted(faults, key=lambda fault: fault.time):
            kind = fault.seen, blame_order(fault)
            if kind not in self._reported_kinds:
                self._reported_kinds.add(kind)
                self._context.supervisor.send(FaultReport(fault))

    def _run_check(self, function: RankFunction, listener: socket.socket, first_rank: int = 0) -> Fault | None:
        """Runs `function` in a throwaway process for each rank. Returns the root cause if any fails."""
        with listener:
            workers = LocalWorkers(self._config, self._context, function, first_rank, attempt=0, logs=None)
        faults: list[Fault] = []
        while not faults and workers.status() is None and self._shutdown is None:
            self._poll(workers)
            faults = workers.poll()
        faults += workers.poll() + workers.stop()
        return root_cause(faults) if faults else None

    def _run_node_check(self, check: CheckStorage | CheckLink, listener: socket.socket) -> bool:
        """Runs this node's part of a check that compares nodes, and returns whether it passed."""
        if isinstance(check, CheckStorage):
            return self._run_check(partial(node_checks.report_missing_paths, check.paths), listener) is None
        ranks = self._context.ranks
        rendezvous = tasks.Rendezvous(check.host, check.port, 2 * ranks, listener)
        function = partial(node_checks.exchange_with_peer, self._config, rendezvous)
        return self._run_check(function, listener, check.slot * ranks) is None

    def _run_preflight(self) -> Fault | None:
        """Runs the preflight, and repeats an inconclusive one. Returns the fault that makes this node unfit, if any."""
        for _ in range(_PREFLIGHT_TRIES):
            listener = listen(LOOPBACK)
            rendezvous = tasks.Rendezvous(LOOPBACK, listener.getsockname()[1], self._context.ranks, listener)
            function = partial(preflight.run, self._config, rendezvous, check_storage=not self._has_been_ready)
            cause = self._run_check(function, listener)
            if cause is None or not _is_inconclusive(cause):
                break
        if cause is None:
            return None
        message = cause.message if "K3Error" in cause.types else f"failed its preflight: a rank {cause.message}"
        return replace(cause, seen=Symptom.UNFIT, message=message, rank=None)


def _is_inconclusive(fault: Fault) -> bool:
    """Whether a failed preflight proves nothing: it was killed, hung, or may have met a damaged compiler cache."""
    kind = classify(fault)
    may_be_the_cache = fault.in_compiler and kind != FailureKind.GPU
    return may_be_the_cache or kind in (FailureKind.KILLED, FailureKind.HANG, FailureKind.NETWORK)
