"""The agents of a job, as their supervisor sees them: which are fit, which train, and which wait as spares."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.serialize import as_message
from k3train.launch.common.rpc import SENTINEL, Message, SuspendAwareClock
from k3train.launch.common.subprocesses import require_connections
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.restart_policy import FailureKind, Fault, SlurmJobStatus, Symptom, classify, root_cause
from k3train.launch.supervisor.rpc_server import RpcServer
from k3train.launch.supervisor.topology import Route, seat, team_size

_POLL_SECONDS = 0.1
_SILENCE_SECONDS = (10.0, 60.0)  # The bounds of how long an agent may say nothing.
# Once enough nodes are ready for the first start, the others get this long, so that ranks follow the nodes' order.
_STRAGGLER_SECONDS = 30.0
_STARTS = 4  # Of an agent that keeps dying before it is ready.
# Agents that are started again get a step each, which tells whose start failed. Beyond this many, they share.
_MOST_STEPS = 32


class _State(Enum):
    STARTING = auto()
    READY = auto()
    WORKING = auto()
    HALTING = auto()
    CHECKING = auto()
    UNFIT = auto()


@dataclass
class _Node:
    name: str
    heard: float
    state: _State = _State.STARTING
    connected: bool = False
    starts: int = 1
    ending: Symptom = Symptom.UNFIT  # What it is if it cannot be started: dead, once it has been ready.
    store: tuple[str, int] = ("", 0)  # Where it would serve rank 0's store.
    route: Route = ()
    alone: bool = False  # Whether it was started again in a step of its own.
    silence: str | None = None  # While it is cut off and may come back, what is said of it if it does not.


class NodePool:
    """`on_news` gets the events and stacks of ranks and the signals of agents, and an empty message at every poll.

    Polls come as often as messages, so only the sweep, which goes by the clock, may look at every node.
    A node that is cut off has `link_timeout` seconds to come back.
    """

    def __init__(
        self,
        config: Config,
        hosts: LocalLauncher,
        logs: Path,
        on_news: Callable[[Message], None],
        link_timeout: float = 0.0,
    ) -> None:
        require_connections(len(hosts.names), "the supervisor", "agents")
        self._settings = config.resilience
        self._hosts = hosts
        self._logs = logs
        self._on_news = on_news
        self._board = RpcServer(private=hosts.private, hosts=hosts.known_hosts())
        self._clock = SuspendAwareClock()
        self.invitation = self._board.invitation
        self.link_timeout = link_timeout
        self.is_submitted = requeues = hosts.job() is not None
        self._setup = {
            "config": as_message(config),
            "ranks": hosts.ranks,
            "private": hosts.private,
            "requeues": requeues,
        }
        self._nodes = {name: _Node(name, self._clock()) for name in hosts.names}
        self._count = Counter({_State.STARTING: len(self._nodes)})
        self._team = team_size(config.parallel, hosts.ranks) if requeues else 1
        self._slots: list[_Node] = []
        self._statuses: dict[str, int] = {}  # Of the nodes whose ranks have all left by themselves.
        self._answers: dict[str, Message] = {}  # To the check under way.
        self._to_start: list[_Node] = []
        self._swept_at = self._clock()
        self._faults: list[Fault] = []
        self._interrupted = self._job_is_ending = False
        self._signal: int | None = None
        self.on_hang: Callable[[Sequence[Fault]], list[Fault]] = lambda _: []  # While the ranks still hang.
        self._shun()
        hosts.start([node.name for node in self._in(_State.STARTING)], self.invitation, logs)

    def _in(self, *states: _State) -> list[_Node]:
        return [node for node in self._nodes.values() if node.state in states]

    def _put(self, node: _Node, state: _State) -> None:
        self._count[node.state] -= 1
        self._count[state] += 1
        node.state = state

    @property
    def spares(self) -> int:
        return self._count[_State.READY] - self._hosts.needed

    @property
    def is_training(self) -> bool:
        return self._count[_State.WORKING] > 0 and not self._interrupted

    @property
    def idle(self) -> int:
        """The spares that are ready, also while the others train."""
        return self.spares + self._count[_State.WORKING] + self._count[_State.HALTING]

    def has(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].state != _State.UNFIT

    def is_working(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].state == _State.WORKING

    def gather(self, give_up: Callable[[], bool]) -> list[Fault]:
        """Waits until enough nodes are ready, or no more will be. Gives all faults since the last call."""
        enough_since = None
        while not give_up():
            if self.spares >= 0 and enough_since is None:
                enough_since = self._clock()
            patient = not self._slots and self._clock() - (enough_since or self._clock()) < _STRAGGLER_SECONDS
            awaited = self._count[_State.STARTING] and (patient or self.spares < 0)
            if not (self._count[_State.HALTING] or awaited):
                break
            self.poll()
        return self.take_faults()

    def ready(self) -> list[str]:
        return [node.name for node in self._in(_State.READY)]

    def store_of(self, name: str) -> tuple[str, int]:
        return self._nodes[name].store

    def check(self, orders: Mapping[str, Message], give_up: Callable[[], bool]) -> dict[str, Message]:
        """Has each of these ready nodes run a check. Gives the answers of those that are ready again."""
        self._answers = {name: {} for name in orders}
        for name, order in orders.items():
            self._put(self._nodes[name], _State.CHECKING)
            self._board.send(name, "check", **order)
        while self._count[_State.CHECKING] and not give_up():
            self.poll()
        return {name: answer for name, answer in self._answers.items() if "passed" in answer}

    def take_faults(self) -> list[Fault]:
        faults = self._faults
        self._faults = []
        return faults

    def take_idle_losses(self) -> list[Fault]:
        """The spares that have been found dead or unfit while the others train in peace."""
        if not (self._faults and self._count[_State.WORKING]) or self._interrupted or self._job_is_ending:
            return []
        self._job_is_ending = (
            self._hosts.job() != SlurmJobStatus.RUNNING
        )  # That is for good, so Slurm is not asked again.
        return [] if self._job_is_ending else self.take_faults()

    def missing(self) -> list[Fault]:
        """For each node that was lost and has not come back."""
        lost = [node for node in self._in(_State.STARTING) if node.ending == Symptom.DEAD and not node.connected]
        return [Fault(Symptom.DEAD, "was lost", node.name, time=time.time()) for node in lost]

    def seat(self) -> dict[str, Route]:
        """Chooses the nodes for the next `run`, and gives them in the order of their ranks."""
        ready = {node.name: node.route for node in self._in(_State.READY)}
        before: list[str | None] = [node.name for node in self._slots] or [None] * self._hosts.needed
        self._slots = [self._nodes[name] for name in seat(ready, before, self._team)]
        return {node.name: node.route for node in self._slots}

    def run(
        self, attempt: int, logs: Path, give_up: Callable[[], bool], evaluate: dict[str, Any] | None = None
    ) -> int | None:
        """Gives the ranks' exit status, or nothing after a fault."""
        self._logs = logs
        self._statuses = {}
        self._interrupted = False
        self.seat()
        host, port = self._slots[0].store
        order = {"attempt": attempt, "logs": str(logs), "evaluate": evaluate, "host": host, "port": port}
        for slot, node in enumerate(self._slots):
            self._put(node, _State.WORKING)
            self._board.send(node.name, "start", slot=slot, slots=len(self._slots), **order)
        while not self._interrupted:
            if len(self._statuses) == len(self._slots):
                return self._statuses[self._slots[0].name]
            if give_up():
                return None
            self.poll()
        self._faults = self._faults or [Fault(Symptom.LOST, "Slurm has taken the batch host out of the job")]
        if (kind := classify(root_cause(self._faults))) == FailureKind.HANG:
            self._faults.extend(self.on_hang(list(self._faults)))
        self.halt(check=kind in (FailureKind.GPU, FailureKind.HANG, FailureKind.NETWORK) and evaluate is None)
        return None

    def halt(self, *, check: bool) -> None:
        for name in self.tell_workers("halt", check=check):
            self._put(self._nodes[name], _State.HALTING)

    def tell_workers(self, type: str, **fields: object) -> list[str]:
        for name in (names := [node.name for node in self._in(_State.WORKING)]):
            self._board.send(name, type, **fields)
        return names

    def signal(self, number: int) -> None:
        self._signal = number
        self._board.send_to_all("signal", number=number)

    def retire(self, name: str) -> None:
        if node := self._nodes.get(name):
            self._put(node, _State.UNFIT)
            self._board.send(name, "end", status=1)

    def expel(self, name: str, message: str) -> None:
        self._condemn(self._nodes[name], Fault(Symptom.DEAD, message))

    def reject(self, name: str, message: str) -> None:
        """For a node that has failed a check."""
        self._condemn(self._nodes[name], Fault(Symptom.UNFIT, message))

    def tell_sentinels(self, type: str) -> None:
        for name in self._board.callers():
            if name.startswith(f"{SENTINEL} "):
                self._board.send(name, type)

    def readmit(self, name: str) -> None:
        node = self._nodes[name]
        node.starts = 1
        node.connected = False
        node.heard = self._clock()
        node.silence = None
        self._board.hang_up(name)
        self._put(node, _State.STARTING)
        self._to_start.append(node)

    def poll(self) -> None:
        for name, message in self._board.poll(_POLL_SECONDS):
            if name in self._nodes:
                self._hear(self._nodes[name], message)
        if (now := self._clock()) - self._swept_at >= _POLL_SECONDS:
            self._swept_at = now
            self._start_again()
            self._sweep(now)
        self._on_news({})

    def _start_again(self) -> None:
        nodes = [node for node in self._to_start if node.state == _State.STARTING]
        self._to_start = []
        size = max(1, -(-len(nodes) // _MOST_STEPS))
        for step in (nodes[at : at + size] for at in range(0, len(nodes), size)):
            step[0].alone = len(step) == 1
            self._hosts.start([node.name for node in step], self.invitation, self._logs)

    def _sweep(self, now: float) -> None:
        silence = min(max(self._settings.hang_timeout_seconds, _SILENCE_SECONDS[0]), _SILENCE_SECONDS[1])
        starting = self._in(_State.STARTING)
        for node in self._in(_State.READY, _State.WORKING, _State.HALTING, _State.CHECKING):
            if now - node.heard > silence:
                self._lose(node, f"has not been heard from for {silence:g} s", silent=True)
        for node in starting:
            status = None if node.connected else self._hosts.exit_status(node.name)
            if node.silence and status is None:
                if now - node.heard > self.link_timeout:
                    self._condemn(node, Fault(Symptom.DEAD, node.silence))
            elif now - node.heard > self._settings.start_timeout_seconds:
                self._lose(node, f"has not started in {self._settings.start_timeout_seconds:g} s", silent=True)
            elif status is not None and status > 0 and node.alone:
                self._condemn(node, Fault(node.ending, "cannot be started"))
            elif status is not None:
                self._lose(node, "cannot be started")
        self._shun()

    def _shun(self) -> None:
        for name, reason in self._hosts.shunned().items():
            if name in self._nodes:
                self._condemn(self._nodes[name], Fault(Symptom.DEAD, reason))
        self._interrupted = self._interrupted or not self._hosts.is_viable()

    def _hear(self, node: _Node, message: Message) -> None:
        node.heard = self._clock()
        kind = message["type"]
        if node.state == _State.UNFIT:
            self._board.send(node.name, "end", status=1)
        elif kind == "hello":
            node.connected = True
            node.silence = None
            self._board.send(node.name, "setup", **self._setup)
            if self._signal:
                self._board.send(node.name, "signal", number=self._signal)
        elif kind == "unseen" and node.state == _State.CHECKING:
            self._answers[node.name]["unseen"] = message["paths"]
        elif kind == "ready":
            if node.state == _State.CHECKING:
                self._answers[node.name]["passed"] = message["passed"]
            self._put(node, _State.READY)
            node.store = (message["host"], message["port"])
            node.route = tuple(message["route"])
            node.starts = 0
            node.ending = Symptom.DEAD
        elif kind == "done":
            self._statuses[node.name] = message["status"]
        elif kind == "gone":
            is_cut = message["is_cut"]
            self._lose(node, "has been cut off" if is_cut else "has lost its agent", silent=is_cut)
        elif kind == "fault" and message["fault"]["seen"] == Symptom.UNFIT:
            self._condemn(node, Fault(**message["fault"]))
        elif kind == "fault":
            self._faults.append(Fault(**message["fault"]))
            self._interrupted = True
        elif kind != "beat":
            self._on_news(message | {"name": node.name})

    def _note(self, node: _Node, message: str) -> None:
        """Only a node at work interrupts the others."""
        if node.state in (_State.WORKING, _State.HALTING) and node.name not in self._statuses:
            self._faults.append(Fault(Symptom.LOST, message, node.name, time=time.time()))
            self._interrupted = True

    def _condemn(self, node: _Node, fault: Fault) -> None:
        if node.state != _State.UNFIT:
            if node.state == _State.WORKING:
                self._note(node, fault.message)
            self._faults.append(replace(fault, node=node.name, time=time.time()))
            self.retire(node.name)

    def _lose(self, node: _Node, message: str, *, silent: bool = False) -> None:
        is_late = node.state == _State.STARTING and self._clock() - node.heard > self._settings.start_timeout_seconds
        may_come_back = silent and not is_late and self.link_timeout > 0
        node.silence = None
        self._note(node, message)
        self._board.hang_up(node.name)
        self._put(node, _State.STARTING)
        node.connected = False
        node.alone = False
        node.heard = self._clock()
        if self._hosts.may_start_again(node.name, silent=silent) and node.starts < _STARTS:
            node.starts = max(node.starts, 1) + 1
            self._to_start.append(node)
        elif may_come_back:
            node.silence = message
            self._on_news({"type": "awaited", "name": node.name, "reason": message})
        else:
            self._condemn(node, Fault(node.ending, message))

    def close(self, status: int, drop: str | None = None) -> None:
        """`drop` names the folder in ``checkpoint.local_dir`` that the nodes are to delete."""
        self._board.send_to_all("end", status=status, drop=drop)
        self._hosts.close(wait=not self._count[_State.STARTING])
        self._board.close()
