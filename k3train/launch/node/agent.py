"""The node agent: `torch.distributed.elastic`'s cycle of rendezvous, start, watch and restart, under a supervisor.

Elastic's own agents each count their own restarts, start workers cold, and choose members by who comes first. Here the
supervisor decides all of that for the whole job, so every restart looks to elastic like a change of membership.

The one place that overrides elastic's underscored methods. This process has one thread, so that it can fork.
"""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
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
from k3train.launch.channel import Message, readable
from k3train.launch.node import preflight, work
from k3train.launch.node.crew import Crew
from k3train.launch.node.start import Seat
from k3train.launch.policy import Class, Fault, Seen, classify, gravity, root_cause
from k3train.network.addresses import LOOPBACK, listen

_POLL_SECONDS = 0.2
_PREFLIGHT_TRIES = 3


def _is_inconclusive(fault: Fault) -> bool:
    """Whether a preflight has found nothing yet: it was only killed, or hung, or may have met a damaged cache."""
    kind = classify(fault)
    return kind in (Class.KILLED, Class.HANG, Class.NETWORK) or (fault.in_compiler and kind != Class.GPU)


class Membership(RendezvousHandler):
    """The supervisor's word on who trains. A spare waits in `next_rendezvous` for as long as it is not needed."""

    def __init__(self, config: Config, seat: Seat, early: Sequence[Message]) -> None:
        self._config, self._seat = config, seat
        self.order: Message | None = None  # To start,
        self.halt: Message | None = None  # and to stop.
        self.errands: list[Message] = []  # For the ranks that are running.
        self.status: int | None = None  # Set once the job is over.
        self.listener: socket.socket | None = None
        self._check_due, self._told = config.resilience.preflight, False
        for message in early:
            self._take(message)

    def _take(self, message: Message) -> None:
        if message["type"] == "start":
            self.order, self.halt, self.errands = message, None, []
        elif message["type"] == "halt":
            self.halt = message
            self._check_due = self._check_due or (message["check"] and self._config.resilience.preflight)
        elif message["type"] in ("stacks", "leave"):
            self.errands.append(message)
        elif message["type"] == "signal":
            self._seat.signals.append(message["number"])
        elif message["type"] == "end":
            self.status = message["status"]

    def attend(self, crew: Crew | None = None) -> None:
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
        if seat.supervisor.closed and self.status is None:
            self.status = EXIT_FAILED

    def _listen(self, host: str) -> tuple[socket.socket, int]:
        """For rank 0's store. It is handed over open, so that no other job can take the port in between."""
        listener = listen(host)
        return listener, listener.getsockname()[1]

    def _try_preflight(self) -> Fault | None:
        listener, port = self._listen(LOOPBACK)
        task = partial(preflight.run, self._config, listener, port, self.listener is None)
        with listener:
            crew = Crew(self._config, self._seat, task, first_rank=0, attempt=0, logs=None)
        faults: list[Fault] = []
        while not faults and crew.status() is None and self.status is None:
            self.attend(crew)
            faults = crew.poll()
        faults += crew.poll() + crew.stop()
        return root_cause(faults) if faults else None

    def _run_preflight(self) -> Fault | None:
        cause, tries = self._try_preflight(), 1
        while cause and _is_inconclusive(cause) and tries < _PREFLIGHT_TRIES:
            cause, tries = self._try_preflight(), tries + 1
        if cause is None:
            return None
        message = cause.message if "K3Error" in cause.types else f"failed its preflight: a rank {cause.message}"
        return replace(cause, seen=Seen.UNFIT, message=message, rank=None)

    def next_rendezvous(self) -> RendezvousInfo:
        supervisor = self._seat.supervisor
        if self._check_due and self.status is None:
            self._check_due = False
            if fault := self._run_preflight():
                supervisor.send("fault", fault=asdict(fault))
        self.listener, port = self._listen(self._seat.address)
        self.order = None
        supervisor.send("ready", host=self._seat.address, port=port, route=self._seat.route)
        while self.order is None and self.status is None:
            self.attend()
        if self.order is None or self.status is not None:
            raise RendezvousGracefulExitError("the job is over")
        store = RendezvousStoreInfo(self.order["host"], self.order["port"])
        return RendezvousInfo(HashStore(), self.order["slot"], self.order["slots"], store)

    def num_nodes_waiting(self) -> int:
        return int(self.halt is not None or self.status is not None)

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
    def __init__(self, config: Config, seat: Seat, early: Sequence[Message]) -> None:
        self._config, self._seat, self._membership = config, seat, Membership(config, seat, early)
        self._crew: Crew | None = None
        self._reported = False
        self._kinds: set[tuple[str, tuple[int, ...]]] = set()  # Of the faults that the supervisor has been told.
        super().__init__(WorkerSpec("rank", seat.ranks, self._membership, entrypoint="k3train", monitor_interval=1e-4))

    def serve(self) -> int:
        """Gives the exit status that the supervisor ends the job with."""
        self.run()
        return EXIT_FAILED if self._membership.status is None else self._membership.status

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        size = spec.local_world_size
        return [Worker(n, group_rank * size + n, world_size=group_world_size * size) for n in range(size)]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        order, listener, first = self._membership.order, self._membership.listener, worker_group.workers[0]
        assert order is not None and listener is not None
        meeting = work.Meeting(order["host"], order["port"], first.world_size, listener)
        task: Callable[..., int] = partial(work.run, self._config, meeting, order["evaluate"])
        with listener:
            self._crew = Crew(self._config, self._seat, task, first.global_rank, order["attempt"], order["logs"])
        self._reported, self._kinds = False, set()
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

    def _do(self, errand: Message, crew: Crew) -> None:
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
        crew, self._crew = self._crew, None
        if crew:
            self._report(crew.poll())
            self._report(crew.stop())

    def _shutdown(self, *_: Any, **__: Any) -> None:
        self._stop_workers(self._worker_group)

    def _construct_event(self, state: str, source: EventSource, *_: Any, **__: Any) -> Event:
        """Elastic's own events go nowhere, and each costs a look-up in the DNS."""
        return Event(state, source)
