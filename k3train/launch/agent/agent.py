"""The node agent: `torch.distributed.elastic`'s cycle of rendezvous, start, watch and restart, under a supervisor.

Elastic's own agents each count their own restarts, start workers cold, and choose members by who comes first. Here the
supervisor decides all of that for the whole job, so every restart looks to elastic like a change of membership.

The one place that overrides elastic's underscored methods. This process has one thread, so that it can fork.
"""

from __future__ import annotations

import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.distributed import HashStore
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event, EventSource
from torch.distributed.elastic.rendezvous import (
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from k3train.config import Config
from k3train.errors import EXIT_FAILED
from k3train.launch.agent import node_checks, preflight, tasks
from k3train.launch.agent.main import NodeContext
from k3train.launch.agent.worker import Task
from k3train.launch.agent.workers import LocalWorkers
from k3train.launch.common.rpc import HEARTBEAT_SECONDS, Message, dial, readable
from k3train.launch.supervisor.restart_policy import FailureKind, Fault, Symptom, classify, gravity, root_cause
from k3train.network.addresses import LOOPBACK, listen

_POLL_SECONDS = 0.2
_PREFLIGHT_TRIES = 3


def _is_inconclusive(fault: Fault) -> bool:
    """Whether a preflight has found nothing yet: it was only killed, or hung, or may have met a damaged cache."""
    kind = classify(fault)
    return kind in (FailureKind.KILLED, FailureKind.HANG, FailureKind.NETWORK) or (
        fault.in_compiler and kind != FailureKind.GPU
    )


class SupervisorClient(RendezvousHandler):
    """The supervisor's word on who trains. A spare waits in `next_rendezvous` for as long as it is not needed."""

    def __init__(self, config: Config, seat: NodeContext, early: Sequence[Message]) -> None:
        self._config = config
        self._seat = seat
        self.order: Message | None = None  # To start,
        self.halt: Message | None = None  # and to stop.
        self._check: Message | None = None  # To take part in a check that compares nodes.
        self.errands: list[Message] = []  # For the ranks that are running.
        self.status: int | None = None  # Set once the job is over.
        self.folder_to_drop: str | None = None  # The run's, in checkpoint.local_dir.
        self.listener: socket.socket | None = None
        self._check_due = config.resilience.preflight
        self._told = False
        for message in early:
            self._take(message)

    def _take(self, message: Message) -> None:
        if message["type"] == "start":
            self.order = message
            self.halt = None
            self.errands = []
        elif message["type"] == "halt":
            self.halt = message
            self._check_due = self._check_due or (message["check"] and self._config.resilience.preflight)
        elif message["type"] == "check":
            self._check = message
        elif message["type"] in ("stacks", "leave"):
            self.errands.append(message)
        elif message["type"] == "signal":
            self._seat.signals.append(message["number"])
        elif message["type"] == "end":
            self.status = message["status"]
            self.folder_to_drop = message.get("drop")

    def attend(self, crew: LocalWorkers | None = None) -> None:
        """Waits a moment for news from the supervisor or from `crew`."""
        seat = self._seat
        readable([seat.supervisor, *(crew.sources() if crew else ())], _POLL_SECONDS)
        for message in seat.supervisor.receive():
            self._take(message)
        if seat.signals and not self._told:
            self._told = True
            seat.supervisor.send("signal", number=seat.signals[0])
            if crew:
                crew.signal(signal.SIGTERM)
        seat.supervisor.beat()

    def _rejoin(self) -> None:
        """Calls the supervisor until a cut has healed. The job is over if that is gone, or the time has run out."""
        seat = self._seat
        allowed = self._config.resilience
        deadline = time.monotonic() + max(allowed.link_timeout_seconds, allowed.start_timeout_seconds)
        with suppress(ConnectionRefusedError):
            while time.monotonic() < deadline and not seat.signals:
                if (channel := dial(seat.invitation.get("name", seat.node), seat.invitation)) is None:
                    continue
                if messages := channel.await_messages():
                    seat.supervisor = channel
                    for message in messages:
                        self._take(message)
                    return
                time.sleep(HEARTBEAT_SECONDS)  # The supervisor has not yet given up the old connection.
        self.status = EXIT_FAILED

    def _listen(self, host: str) -> tuple[socket.socket, int]:
        """For rank 0's store. It is handed over open, so that no other job can take the port in between."""
        listener = listen(host)
        return listener, listener.getsockname()[1]

    def _run_check(self, task: Task, listener: socket.socket, first_rank: int = 0) -> Fault | None:
        with listener:
            crew = LocalWorkers(self._config, self._seat, task, first_rank, attempt=0, logs=None)
        faults: list[Fault] = []
        while not faults and crew.status() is None and self.status is None:
            self.attend(crew)
            faults = crew.poll()
        faults += crew.poll() + crew.stop()
        return root_cause(faults) if faults else None

    def _try_preflight(self) -> Fault | None:
        listener, port = self._listen(LOOPBACK)
        return self._run_check(partial(preflight.run, self._config, listener, port, self.listener is None), listener)

    def _passes(self, check: Message, listener: socket.socket) -> bool:
        if "paths" in check:
            return self._run_check(partial(node_checks.look_at_storage, check["paths"]), listener) is None
        ranks = self._seat.ranks
        host, port = check["store"]
        task = partial(node_checks.exchange_with_peer, self._config, tasks.Rendezvous(host, port, 2 * ranks, listener))
        return self._run_check(task, listener, check["slot"] * ranks) is None

    def _run_preflight(self) -> Fault | None:
        cause = self._try_preflight()
        tries = 1
        while cause and _is_inconclusive(cause) and tries < _PREFLIGHT_TRIES:
            cause = self._try_preflight()
            tries = tries + 1
        if cause is None:
            return None
        message = cause.message if "K3Error" in cause.types else f"failed its preflight: a rank {cause.message}"
        return replace(cause, seen=Symptom.UNFIT, message=message, rank=None)

    def next_rendezvous(self) -> RendezvousInfo:
        seat = self._seat
        passed = False
        unfit = None
        while self.status is None:
            if seat.supervisor.closed:
                self._rejoin()
                continue
            if self._check_due:
                self._check_due = False
                unfit = self._run_preflight()
            if unfit:  # After a cut too, in which it may have been lost.
                seat.supervisor.send("fault", fault=asdict(unfit))
            self.listener, port = self._listen(seat.address)
            order, check = self._await_order(port, passed)
            if order and self.status is None and not seat.supervisor.closed:
                store = RendezvousStoreInfo(order["host"], order["port"])
                return RendezvousInfo(HashStore(), order["slot"], order["slots"], store)
            passed = check is not None and self._passes(check, self.listener)
            self.listener.close()
        raise RendezvousGracefulExitError("the job is over")

    def _await_order(self, port: int, passed: bool) -> tuple[Message | None, Message | None]:
        """Reports as ready, with whether its last check has `passed`. Gives the order to start, or to check."""
        seat = self._seat
        self.order = self._check = None
        seat.supervisor.send("ready", host=seat.address, port=port, route=seat.route, passed=passed)
        while not (self.order or self._check or seat.supervisor.closed) and self.status is None:
            self.attend()
        return self.order, self._check

    def num_nodes_waiting(self) -> int:
        return int(self.halt is not None or self.status is not None or self._seat.supervisor.closed)

    def get_backend(self) -> str:
        return "k3train"

    def get_run_id(self) -> str:
        return self._config.run.name

    def is_closed(self) -> bool:
        return self.status is not None

    def set_closed(self) -> None:
        self.status = EXIT_FAILED if self.status is None else self.status

    def shutdown(self) -> bool:
        self.set_closed()
        return True


class Agent(SimpleElasticAgent):
    def __init__(self, config: Config, seat: NodeContext, early: Sequence[Message]) -> None:
        self._config = config
        self._seat = seat
        self._membership = SupervisorClient(config, seat, early)
        self._crew: LocalWorkers | None = None
        self._reported = False
        self._kinds: set[tuple[str, tuple[int, ...]]] = set()  # Of the faults that the supervisor has been told.
        super().__init__(WorkerSpec("rank", seat.ranks, self._membership, entrypoint="k3train", monitor_interval=1e-4))

    def serve(self) -> int:
        """Gives the exit status that the supervisor ends the job with."""
        self.run()
        if name := self._membership.folder_to_drop:
            self._drop_local_shards(name)
        return EXIT_FAILED if self._membership.status is None else self._membership.status

    def _drop_local_shards(self, name: str) -> None:
        """In /dev/shm they would take the node's memory from its next job. The run directory may be gone by now."""
        folder = Path(os.path.expandvars(self._config.checkpoint.local_dir or ""), name)
        shutil.rmtree(folder, ignore_errors=True)

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        size = spec.local_world_size
        return [Worker(n, group_rank * size + n, world_size=group_world_size * size) for n in range(size)]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        order = self._membership.order
        listener = self._membership.listener
        first = worker_group.workers[0]
        assert order is not None and listener is not None
        meeting = tasks.Rendezvous(order["host"], order["port"], first.world_size, listener)
        task: Callable[..., int] = partial(tasks.run, self._config, meeting, order["evaluate"])
        with listener:
            self._crew = LocalWorkers(
                self._config, self._seat, task, first.global_rank, order["attempt"], order["logs"]
            )
        self._reported = False
        self._kinds = set()
        return dict(enumerate(self._crew.pids()))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        assert self._crew is not None
        self._membership.attend(self._crew)
        self._report(self._crew.poll())
        while self._membership.errands:
            self._do(self._membership.errands.pop(0), self._crew)
        if (status := self._crew.status()) is not None and not self._reported:
            self._reported = True
            self._seat.supervisor.send("done", status=status)
        return RunResult(WorkerState.HEALTHY)

    def _do(self, errand: Message, crew: LocalWorkers) -> None:
        if errand["type"] == "leave":  # The ranks save, as for any signal. This agent has had none.
            return crew.signal(signal.SIGTERM)
        stacks, progress, faults = crew.stacks(errand["serial"], errand["folder"])
        self._report(faults)
        self._seat.supervisor.send("stacks", serial=errand["serial"], stacks=[*map(asdict, stacks)], progress=progress)

    def _report(self, faults: Sequence[Fault]) -> None:
        """Of each kind only the first can be the root cause."""
        for fault in sorted(faults, key=lambda fault: fault.time):
            if (kind := (fault.seen, gravity(fault))) not in self._kinds:
                self._kinds.add(kind)
                self._seat.supervisor.send("fault", fault=asdict(fault))

    def _stop_workers(self, worker_group: WorkerGroup, *_: Any, **__: Any) -> None:
        crew = self._crew
        self._crew = None
        if crew:
            self._report(crew.poll())
            self._report(crew.stop())

    def _shutdown(self, *_: Any, **__: Any) -> None:
        self._stop_workers(self._worker_group)

    def _construct_event(self, state: str, source: EventSource, *_: Any, **__: Any) -> Event:
        """Elastic's own events go nowhere, and each costs a look-up in the DNS."""
        return Event(state, source)
