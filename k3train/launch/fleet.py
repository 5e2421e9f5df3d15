"""The agents of a job, as their supervisor sees them: which are fit, which train, and which wait as spares."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.saving import as_dict
from k3train.launch.channel import AwakeClock, Message
from k3train.launch.children import allow_many_files
from k3train.launch.hosts import Hosts
from k3train.launch.policy import Class, Fault, Job, Seen, classify, root_cause
from k3train.launch.switchboard import Switchboard

_POLL_SECONDS = 0.1
_SILENCE_SECONDS = (10.0, 60.0)  # The bounds of how long an agent may say nothing.
# Once enough nodes are ready for the first start, the others get this long, so that ranks follow the nodes' order.
_STRAGGLER_SECONDS = 30.0
_STARTS = 4  # Of an agent that keeps dying before it is ready.


class _State(Enum):
    STARTING = auto()
    READY = auto()
    WORKING = auto()
    HALTING = auto()
    UNFIT = auto()


@dataclass
class _Node:
    name: str
    heard: float
    state: _State = _State.STARTING
    connected: bool = False
    starts: int = 1
    ending: Seen = Seen.UNFIT  # What it is if it cannot be started: dead, once it has been ready.
    store: tuple[str, int] = ("", 0)  # Where it would serve rank 0's store.
    status: int | None = None


class Fleet:
    """`on_news` gets the events of ranks and the signals of agents, and an empty message at every poll."""

    def __init__(self, config: Config, hosts: Hosts, logs: Path, on_news: Callable[[Message], None]) -> None:
        allow_many_files()
        self._settings, self._hosts, self._logs, self._on_news = config.resilience, hosts, logs, on_news
        self._board, self._clock = Switchboard(private=hosts.private), AwakeClock()
        self.invitation = self._board.invitation
        requeues = hosts.job() is not None
        self._setup = {"config": as_dict(config), "ranks": hosts.ranks, "private": hosts.private, "requeues": requeues}
        self._nodes = {name: _Node(name, self._clock()) for name in hosts.names}
        self._slots: list[_Node] = []
        self._faults: list[Fault] = []
        self._interrupted = False
        self._signal: int | None = None
        self.stacks: list[tuple[int, str]] = []
        self._shun()
        hosts.start([node.name for node in self._in(_State.STARTING)], self.invitation, logs)

    def _in(self, *states: _State) -> list[_Node]:
        return [node for node in self._nodes.values() if node.state in states]

    @property
    def spares(self) -> int:
        return len(self._in(_State.READY)) - self._hosts.needed

    def gather(self, give_up: Callable[[], bool]) -> list[Fault]:
        """Waits until enough nodes are ready, or no more will be. Gives all faults since the last call."""
        enough_since = None
        while not give_up():
            if self.spares >= 0 and enough_since is None:
                enough_since = self._clock()
            patient = not self._slots and self._clock() - (enough_since or self._clock()) < _STRAGGLER_SECONDS
            awaited = self._in(_State.STARTING) and (patient or self.spares < 0)
            if not (self._in(_State.HALTING) or awaited):
                break
            self.poll()
        return self.take_faults()

    def take_faults(self) -> list[Fault]:
        faults, self._faults = self._faults, []
        return faults

    def take_idle_losses(self) -> list[Fault]:
        """The spares that have been found dead or unfit while the others train in peace."""
        at_peace = self._in(_State.WORKING) and not self._interrupted
        return self.take_faults() if at_peace and self._faults and self._hosts.job() == Job.RUNNING else []

    def missing(self) -> list[Fault]:
        """For each node that was lost and has not come back."""
        lost = [node for node in self._in(_State.STARTING) if node.ending == Seen.DEAD and not node.connected]
        return [Fault(Seen.DEAD, "was lost", node.name, time=time.time()) for node in lost]

    def run(
        self, attempt: int, logs: Path, give_up: Callable[[], bool], evaluate: dict[str, Any] | None = None
    ) -> int | None:
        """Gives the ranks' exit status, or nothing after a fault. A node keeps its ranks, and so its shards."""
        self._logs, self.stacks, self._interrupted = logs, [], False
        ready = self._in(_State.READY)
        free = (node for node in ready if not any(node is member for member in self._slots))
        slots: list[_Node | None] = [*self._slots] or [None] * self._hosts.needed
        self._slots = [node if node and node.state == _State.READY else next(free) for node in slots]
        host, port = self._slots[0].store
        order = {"attempt": attempt, "logs": str(logs), "evaluate": evaluate, "host": host, "port": port}
        for slot, node in enumerate(self._slots):
            node.state, node.status = _State.WORKING, None
            self._board.send(node.name, "start", slot=slot, slots=len(slots), **order)
        while not self._interrupted:
            if all(node.status is not None for node in self._slots):
                return self._slots[0].status
            if give_up():
                return None
            self.poll()
        self._faults = self._faults or [Fault(Seen.LOST, "Slurm has taken the batch host out of the job")]
        kind = classify(root_cause(self._faults))
        for node in self._in(_State.WORKING):
            node.state = _State.HALTING
            check = kind in (Class.GPU, Class.HANG, Class.NETWORK) and evaluate is None
            self._board.send(node.name, "halt", stacks=kind == Class.HANG, check=check)
        return None

    def signal(self, number: int) -> None:
        self._signal = number
        self._board.send_to_all("signal", number=number)

    def retire(self, name: str) -> None:
        if node := self._nodes.get(name):
            node.state = _State.UNFIT
            self._board.send(name, "end", status=1)

    def poll(self) -> None:
        for name, message in self._board.poll(_POLL_SECONDS):
            if name in self._nodes:
                self._hear(self._nodes[name], message)
        now, silence = (
            self._clock(),
            min(max(self._settings.hang_timeout_seconds, _SILENCE_SECONDS[0]), _SILENCE_SECONDS[1]),
        )
        for node in self._in(_State.READY, _State.WORKING, _State.HALTING):
            if now - node.heard > silence:
                self._lose(node, f"has not been heard from for {silence:g} s", silent=True)
        for node in self._in(_State.STARTING):
            status = None if node.connected else self._hosts.exit_status(node.name)
            if now - node.heard > self._settings.start_timeout_seconds:
                self._lose(node, f"has not started in {self._settings.start_timeout_seconds:g} s", silent=True)
            elif status is not None and status > 0 and node.starts > 1:
                self._condemn(node, Fault(node.ending, "cannot be started"))
            elif status is not None:
                self._lose(node, "cannot be started")
        self._shun()
        self._on_news({})

    def _shun(self) -> None:
        for name, reason in self._hosts.shunned().items():
            if name in self._nodes:
                self._condemn(self._nodes[name], Fault(Seen.DEAD, reason))
        self._interrupted = self._interrupted or not self._hosts.is_viable()

    def _hear(self, node: _Node, message: Message) -> None:
        node.heard, kind = self._clock(), message["type"]
        if node.state == _State.UNFIT:
            self._board.send(node.name, "end", status=1)
        elif kind == "hello":
            node.connected = True
            self._board.send(node.name, "setup", **self._setup)
            if self._signal:
                self._board.send(node.name, "signal", number=self._signal)
        elif kind == "ready":
            node.state, node.store, node.starts = _State.READY, (message["host"], message["port"]), 0
            node.ending = Seen.DEAD
        elif kind == "done":
            node.status = message["status"]
        elif kind == "stacks":
            self.stacks += map(tuple, message["stacks"])
        elif kind == "gone":
            self._lose(node, "has lost its agent")
        elif kind == "fault" and message["fault"]["seen"] == Seen.UNFIT:
            self._condemn(node, Fault(**message["fault"]))
        elif kind == "fault":
            self._faults.append(Fault(**message["fault"]))
            self._interrupted = True
        elif kind != "beat":
            self._on_news(message)

    def _note(self, node: _Node, message: str) -> None:
        """Only a node at work interrupts the others."""
        if node.state in (_State.WORKING, _State.HALTING) and node.status is None:
            self._faults.append(Fault(Seen.LOST, message, node.name, time=time.time()))
            self._interrupted = True

    def _condemn(self, node: _Node, fault: Fault) -> None:
        if node.state != _State.UNFIT:
            if node.state == _State.WORKING:
                self._note(node, fault.message)
            self._faults.append(replace(fault, node=node.name, time=time.time()))
            self.retire(node.name)

    def _lose(self, node: _Node, message: str, *, silent: bool = False) -> None:
        self._note(node, message)
        self._board.hang_up(node.name)
        node.state, node.connected, node.heard = _State.STARTING, False, self._clock()
        if self._hosts.may_start_again(node.name, silent=silent) and node.starts < _STARTS:
            node.starts = max(node.starts, 1) + 1
            self._hosts.start([node.name], self.invitation, self._logs)
        else:
            self._condemn(node, Fault(node.ending, message))

    def close(self, status: int) -> None:
        self._board.send_to_all("end", status=status)
        self._hosts.close(wait=not self._in(_State.STARTING))
        self._board.close()
