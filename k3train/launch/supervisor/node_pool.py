"""The supervisor's view of a job's nodes: which are fit, which train or run engines, and which wait as spares.

Each node runs an *agent*, which forks its ranks. A node's *slot* is its position in the order of ranks, and its *route*
is the switches above it. A node is *cut off* if the network to it is down while its agent may still be alive.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from k3train.config import Config
from k3train.config.serialize import as_message
from k3train.errors import EXIT_FAILED
from k3train.launch.common.faults import FailureKind, Fault, Symptom, classify, root_cause
from k3train.launch.common.messages import (
    CheckLink,
    CheckStorage,
    Disconnected,
    EngineAddresses,
    FaultReport,
    HaltRanks,
    Heartbeat,
    Hello,
    MissingPaths,
    NodeCutOff,
    NodeReady,
    RanksDone,
    RpcMessage,
    Setup,
    Shutdown,
    StartRanks,
    StopSignal,
    Task,
)
from k3train.launch.common.rpc import ENGINE_PREFIX, MONITOR_PREFIX, SuspendAwareClock
from k3train.launch.common.subprocesses import require_connections
from k3train.launch.job_environment import Route
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.rpc_server import RpcServer
from k3train.launch.supervisor.topology import assign_slots, nodes_per_group

_POLL_SECONDS = 0.1
# An agent may be silent for the hang timeout, clamped to this range.
_SHORTEST_SILENCE_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 60.0
# Once enough nodes are ready for the first start, the others get this long, so that ranks follow the nodes' order.
_STRAGGLER_SECONDS = 30.0
_MOST_STARTS = 4  # Of an agent that keeps dying before it is ready.
# Each agent that is started again gets a Slurm step of its own, so that a failed step names its node. Beyond this many
# at once, several agents share a step.
_MOST_STEPS = 32
_FAULTS_THAT_RERUN_PREFLIGHT = (FailureKind.GPU, FailureKind.HANG, FailureKind.NETWORK)


class _State(Enum):
    STARTING = auto()  # Its agent is loading, in its first preflight, or lost and expected back.
    READY = auto()  # It runs no ranks. While others train, it is a spare.
    WORKING = auto()
    HALTING = auto()  # It has been told to kill its ranks.
    CHECKING = auto()  # It takes part in a check that compares nodes.
    RESERVED = auto()  # It is left to an engine.
    UNFIT = auto()  # The job no longer uses it.


@dataclass
class _Node:
    name: str
    heard_at: float
    state: _State = _State.STARTING
    connected: bool = False
    starts: int = 1  # How often its agent has been started since the node was last ready.
    # What is reported if its agent cannot be started: UNFIT at first, and DEAD once the node has been ready.
    loss_symptom: Symptom = Symptom.UNFIT
    store: tuple[str, int] = ("", 0)  # Where it would serve the ranks' store.
    route: Route = ()
    has_own_step: bool = False  # Whether its agent was started again in a Slurm step of its own.
    # Set while the node is cut off and may come back. If it does not, this becomes the message of its fault.
    cut_off_reason: str | None = None


@dataclass
class CheckResult:
    """A node's answer to a check."""

    passed: bool
    missing_paths: list[str] | None = None  # For `CheckStorage`. None if the node's check did not get that far.


class NodePool:
    """Starts the nodes' agents, tracks their states, commands them, and collects their faults.

    `on_message` gets a node's name and each message that is not about its state: events, stacks, signals and
    `NodeCutOff`. `on_poll` is called at the end of every poll. A node that is cut off has `link_timeout` seconds to
    come back. A method that waits takes `give_up`, and returns early once that is true.

    `poll` may run once for every message, so it must not loop over all nodes. Only `_check_timeouts` may, since it runs
    at most once in `_POLL_SECONDS`.
    """

    def __init__(
        self,
        config: Config,
        launcher: LocalLauncher,
        logs: Path,
        on_message: Callable[[str, RpcMessage], None],
        on_poll: Callable[[], None] = lambda: None,
        link_timeout: float = 0.0,
    ) -> None:
        require_connections(len(launcher.names), "the supervisor", "agents")
        self._settings = config.resilience
        self._launcher = launcher
        self._logs = logs
        self._on_message = on_message
        self._on_poll = on_poll
        self._server = RpcServer(private=launcher.private, hosts=launcher.known_hosts())
        self._clock = SuspendAwareClock()
        self.address = self._server.address
        self.link_timeout = link_timeout
        self.is_submitted = launcher.job_status() is not None
        self.setup = Setup(as_message(config), launcher.ranks, launcher.private, requeues=self.is_submitted)
        self._nodes = {name: _Node(name, self._clock()) for name in launcher.names}
        self._count = Counter({_State.STARTING: len(self._nodes)})
        self._group_size = nodes_per_group(config.parallel, launcher.ranks) if self.is_submitted else 1
        self._slots: list[_Node] = []  # The nodes of the current or last attempt, in the order of their ranks.
        self._statuses: dict[str, int] = {}  # Of the nodes whose ranks have all exited by themselves.
        self._missing_paths: dict[str, list[str]] = {}  # With `_results`, the answers to the check under way.
        self._results: dict[str, CheckResult] = {}
        self._to_start: list[_Node] = []
        self._timeouts_checked_at = self._clock()
        self._faults: list[Fault] = []
        self._interrupted = False  # Whether a fault has ended the current attempt.
        self._job_is_ending = False
        self._signal: int | None = None
        # Called with the faults of a hang while the ranks still hang. It returns further faults.
        self.on_hang: Callable[[Sequence[Fault]], list[Fault]] = lambda _: []
        self.on_engine_message: Callable[[str, RpcMessage], None] = lambda *_: None  # With an engine agent's name.
        self._engine_addresses = EngineAddresses([])
        self._drop_unusable_nodes()
        launcher.start([node.name for node in self._in_state(_State.STARTING)], self.address, logs)

    def reconfigure(self, config: Config, link_timeout: float) -> None:
        """Has all agents use another config from the next start of their ranks. One that is away gets it on return."""
        self._settings = config.resilience
        self.link_timeout = link_timeout
        self.setup = replace(self.setup, config=as_message(config))
        self._group_size = nodes_per_group(config.parallel, self._launcher.ranks) if self.is_submitted else 1
        for name in self._nodes:
            self._server.send(name, self.setup)

    def _in_state(self, *states: _State) -> list[_Node]:
        return [node for node in self._nodes.values() if node.state in states]

    def _set_state(self, node: _Node, state: _State) -> None:
        self._count[node.state] -= 1
        self._count[state] += 1
        node.state = state

    @property
    def spares(self) -> int:
        """Between attempts, the ready nodes beyond those needed. It is negative if too few are ready."""
        return self._count[_State.READY] - self._launcher.needed

    @property
    def idle(self) -> int:
        """The spares that are ready, also while the others train."""
        return self.spares + self._count[_State.WORKING] + self._count[_State.HALTING]

    @property
    def surplus(self) -> int:
        """The nodes that are still in use or may come back, beyond those that the ranks need."""
        return len(self._nodes) - self._count[_State.UNFIT] - self._launcher.needed

    @property
    def silence_seconds(self) -> float:
        """How long an agent may be silent."""
        return min(max(self._settings.hang_timeout_seconds, _SHORTEST_SILENCE_SECONDS), _LONGEST_SILENCE_SECONDS)

    @property
    def is_training(self) -> bool:
        return self._count[_State.WORKING] > 0 and not self._interrupted

    def has(self, name: str) -> bool:
        """Whether the node is part of the job and still in use."""
        return name in self._nodes and self._nodes[name].state != _State.UNFIT

    def is_working(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].state == _State.WORKING

    def is_reserved(self, name: str) -> bool:
        """Whether the node is left to an engine, and has not been lost since."""
        return name in self._nodes and self._nodes[name].state == _State.RESERVED

    def reserve(self, count: int, penalty: Callable[[str], int]) -> list[str]:
        """Leaves `count` spares to an engine, and returns them. Returns none unless the ranks have theirs first.

        It takes those with the least `penalty`, and of those the ones that span the fewest switches.
        """
        if not self.is_training or self.idle < count:
            return []
        spares = self._in_state(_State.READY)
        highest = sorted(penalty(node.name) for node in spares)[count - 1]
        routes = {node.name: node.route for node in spares if penalty(node.name) <= highest}
        names = assign_slots(routes, [None] * count, count)
        for name in names:
            self._set_state(self._nodes[name], _State.RESERVED)
        return names

    def release(self, name: str) -> None:
        """Makes a node that was left to an engine a spare again."""
        if self.is_reserved(name):
            self._set_state(self._nodes[name], _State.READY)

    def ready(self) -> list[str]:
        """Returns the names of the nodes that are ready."""
        return [node.name for node in self._in_state(_State.READY)]

    def store_of(self, name: str) -> tuple[str, int]:
        """Returns the address at which a ready node would serve the ranks' store."""
        return self._nodes[name].store

    def gather(self, give_up: Callable[[], bool]) -> list[Fault]:
        """Waits until enough nodes are ready, or no more will be. Returns the faults that have not been taken yet."""
        enough_since = None
        while not give_up():
            if self.spares >= 0 and enough_since is None:
                enough_since = self._clock()
            is_first_start = not self._slots
            awaits_stragglers = is_first_start and self._clock() - (enough_since or self._clock()) < _STRAGGLER_SECONDS
            awaits_starts = self._count[_State.STARTING] > 0 and (awaits_stragglers or self.spares < 0)
            if not (self._count[_State.HALTING] or awaits_starts):
                break
            self.poll()
        return self.take_faults()

    def check(
        self, checks: Mapping[str, CheckStorage | CheckLink], give_up: Callable[[], bool]
    ) -> dict[str, CheckResult]:
        """Has each of these ready nodes run its check. Returns the results of those that are ready again."""
        self._missing_paths = {}
        self._results = {}
        for name, check in checks.items():
            self._set_state(self._nodes[name], _State.CHECKING)
            self._server.send(name, check)
        while self._count[_State.CHECKING] and not give_up():
            self.poll()
        return {name: self._results[name] for name in checks if name in self._results}

    def take_faults(self) -> list[Fault]:
        """Returns the faults collected so far, and forgets them."""
        faults = self._faults
        self._faults = []
        return faults

    def take_faults_of_spares(self) -> list[Fault]:
        """Takes the faults of spares that were found dead or unfit while the other nodes train undisturbed."""
        if not (self._faults and self.is_training) or self._job_is_ending:
            return []
        # Spares also vanish when Slurm ends the job. That is final, so Slurm is not asked again.
        self._job_is_ending = self._launcher.job_status() != SlurmJobStatus.RUNNING
        return [] if self._job_is_ending else self.take_faults()

    def missing(self) -> list[Fault]:
        """Returns a fault for each node that was lost and has not come back."""
        starting = self._in_state(_State.STARTING)
        lost = [node for node in starting if node.loss_symptom == Symptom.DEAD and not node.connected]
        return [Fault(Symptom.DEAD, "was lost", node.name, time=time.time()) for node in lost]

    def assign_slots(self) -> dict[str, Route]:
        """Chooses the nodes for the next `run`, and returns them with their routes in the order of their ranks."""
        ready = {node.name: node.route for node in self._in_state(_State.READY)}
        before: list[str | None] = [node.name for node in self._slots] or [None] * self._launcher.needed
        self._slots = [self._nodes[name] for name in assign_slots(ready, before, self._group_size)]
        return {node.name: node.route for node in self._slots}

    def run(
        self, task: Task, attempt: int, logs: Path, give_up: Callable[[], bool], *, recheck: bool = True
    ) -> int | None:
        """Starts the ranks for `task`, and waits for them. Returns their exit status, or None after a fault.

        After a fault the ranks are halted, and `gather` returns the faults. With `recheck`, a fault that may be the
        hardware's has the nodes repeat their preflight.
        """
        self._logs = logs
        self._statuses = {}
        self._interrupted = False
        self.assign_slots()
        host, port = self._slots[0].store
        for slot, node in enumerate(self._slots):
            self._set_state(node, _State.WORKING)
            self._server.send(node.name, StartRanks(task, attempt, str(logs), host, port, slot, len(self._slots)))
        while not self._interrupted:
            if len(self._statuses) == len(self._slots):
                return self._statuses[self._slots[0].name]
            if give_up():
                return None
            self.poll()
        if not self._faults:
            self._faults = [Fault(Symptom.LOST, "Slurm has taken the batch host out of the job")]
        kind = classify(root_cause(self._faults))
        if kind == FailureKind.HANG:
            self._faults.extend(self.on_hang(list(self._faults)))
        self.halt(rerun_preflight=recheck and kind in _FAULTS_THAT_RERUN_PREFLIGHT)
        return None

    def halt(self, *, rerun_preflight: bool) -> None:
        """Has the working nodes kill their ranks, and then report as ready."""
        for name in self.send_to_workers(HaltRanks(rerun_preflight)):
            self._set_state(self._nodes[name], _State.HALTING)

    def interrupt(self, fault: Fault) -> None:
        """Ends the attempt with a fault that no node has reported."""
        self._faults.append(fault)
        self._interrupted = True

    def share_engines(self, urls: list[str | None]) -> None:
        """Tells all agents, and any that connects later, where the job's engines serve."""
        if urls != self._engine_addresses.urls:
            self._engine_addresses = EngineAddresses(urls)
            for name in self._nodes:
                self._server.send(name, self._engine_addresses)

    def send(self, name: str, message: RpcMessage) -> None:
        """Sends a message to one caller, if it is connected."""
        self._server.send(name, message)

    def send_to_workers(self, message: RpcMessage) -> list[str]:
        """Sends a message to the working nodes, and returns their names."""
        names = [node.name for node in self._in_state(_State.WORKING)]
        for name in names:
            self._server.send(name, message)
        return names

    def send_to_monitors(self, message: RpcMessage) -> None:
        """Sends a message to the processes that watch this supervisor (see `slurm.supervisor_monitor`)."""
        for name in self._server.callers():
            if name.startswith(MONITOR_PREFIX):
                self._server.send(name, message)

    def signal(self, number: int) -> None:
        """Passes a stop signal on to all agents, and to any that connects later."""
        self._signal = number
        self._server.send_to_all(StopSignal(number))

    def retire(self, name: str) -> None:
        """Stops using a node and ends its agent, without a fault."""
        if node := self._nodes.get(name):
            self._set_state(node, _State.UNFIT)
            self._server.send(name, Shutdown(EXIT_FAILED))

    def expel(self, name: str, message: str) -> None:
        """Retires a node as if it had died. If it is working, that ends the attempt."""
        self._fail(self._nodes[name], Fault(Symptom.DEAD, message))

    def reject(self, name: str, message: str) -> None:
        """Retires a node that has failed a check."""
        self._fail(self._nodes[name], Fault(Symptom.UNFIT, message))

    def readmit(self, name: str) -> None:
        """Starts a new agent on a retired node."""
        node = self._nodes[name]
        node.starts = 1
        node.connected = False
        node.heard_at = self._clock()
        node.cut_off_reason = None
        self._server.disconnect(name)
        self._set_state(node, _State.STARTING)
        self._to_start.append(node)

    def poll(self) -> None:
        """Waits briefly for messages and handles them. When it is time, also restarts agents and checks timeouts."""
        for name, message in self._server.poll(_POLL_SECONDS):
            if name in self._nodes:
                self._handle(self._nodes[name], message)
            elif name.startswith(ENGINE_PREFIX):
                self.on_engine_message(name, message)
        now = self._clock()
        if now - self._timeouts_checked_at >= _POLL_SECONDS:
            self._timeouts_checked_at = now
            self._restart_agents()
            self._check_timeouts(now)
        self._on_poll()

    def close(self, status: int, local_folder: str | None = None) -> None:
        """Ends all agents with `status`. They delete `local_folder` in ``checkpoint.local_dir``, if it is given."""
        self._server.send_to_all(Shutdown(status, local_folder))
        self._launcher.close(wait=not self._count[_State.STARTING])
        self._server.close()

    def _restart_agents(self) -> None:
        nodes = [node for node in self._to_start if node.state == _State.STARTING]
        self._to_start = []
        nodes_per_step = max(1, math.ceil(len(nodes) / _MOST_STEPS))
        for first in range(0, len(nodes), nodes_per_step):
            step = nodes[first : first + nodes_per_step]
            step[0].has_own_step = len(step) == 1
            self._launcher.start([node.name for node in step], self.address, self._logs)

    def _check_timeouts(self, now: float) -> None:
        """Finds the nodes that have fallen silent, have not started, or have not come back from a cut."""
        silence = self.silence_seconds
        starting = self._in_state(_State.STARTING)
        for node in self._in_state(_State.READY, _State.WORKING, _State.HALTING, _State.CHECKING, _State.RESERVED):
            if now - node.heard_at > silence:
                self._lose(node, f"has not been heard from for {silence:g} s", silent=True)
        for node in starting:
            status = None if node.connected else self._launcher.exit_status(node.name)
            if node.cut_off_reason and status is None:
                if now - node.heard_at > self.link_timeout:
                    self._fail(node, Fault(Symptom.DEAD, node.cut_off_reason))
            elif now - node.heard_at > self._settings.start_timeout_seconds:
                self._lose(node, f"has not started in {self._settings.start_timeout_seconds:g} s", silent=True)
            elif status is not None and status > 0 and node.has_own_step:
                self._fail(node, Fault(node.loss_symptom, "cannot be started"))
            elif status is not None:
                self._lose(node, "cannot be started")
        self._drop_unusable_nodes()

    def _drop_unusable_nodes(self) -> None:
        for name, reason in self._launcher.unusable_nodes().items():
            if name in self._nodes:
                self._fail(self._nodes[name], Fault(Symptom.DEAD, reason))
        self._interrupted = self._interrupted or not self._launcher.is_viable()

    def _handle(self, node: _Node, message: RpcMessage) -> None:
        node.heard_at = self._clock()
        if node.state == _State.UNFIT:
            self._server.send(node.name, Shutdown(EXIT_FAILED))
            return
        match message:
            case Heartbeat():
                pass
            case Hello():
                node.connected = True
                node.cut_off_reason = None
                self._server.send(node.name, self.setup)
                if self._engine_addresses.urls:
                    self._server.send(node.name, self._engine_addresses)
                if self._signal:
                    self._server.send(node.name, StopSignal(self._signal))
            case MissingPaths(paths):
                self._missing_paths[node.name] = paths
            case NodeReady():
                if node.state == _State.CHECKING:
                    self._results[node.name] = CheckResult(message.passed_check, self._missing_paths.get(node.name))
                self._set_state(node, _State.READY)
                node.store = (message.host, message.port)
                node.route = tuple(message.route)
                node.starts = 0
                node.loss_symptom = Symptom.DEAD
            case RanksDone(status):
                self._statuses[node.name] = status
            case Disconnected(is_cut):
                self._lose(node, "has been cut off" if is_cut else "has lost its agent", silent=is_cut)
            case FaultReport(fault) if fault.seen == Symptom.UNFIT:
                self._fail(node, fault)
            case FaultReport(fault):
                self.interrupt(fault)
            case _:
                self._on_message(node.name, message)

    def _interrupt_if_working(self, node: _Node, message: str) -> None:
        """Ends the attempt with a fault if the lost node's ranks were still running."""
        if node.state in (_State.WORKING, _State.HALTING) and node.name not in self._statuses:
            self._faults.append(Fault(Symptom.LOST, message, node.name, time=time.time()))
            self._interrupted = True

    def _fail(self, node: _Node, fault: Fault) -> None:
        """Records the fault as the node's, and retires the node."""
        if node.state != _State.UNFIT:
            if node.state == _State.WORKING:
                self._interrupt_if_working(node, fault.message)
            self._faults.append(replace(fault, node=node.name, time=time.time()))
            self.retire(node.name)

    def _lose(self, node: _Node, message: str, *, silent: bool = False) -> None:
        """Handles the loss of an agent: starts another, waits for a `silent` one to come back, or fails the node."""
        waited = self._clock() - node.heard_at
        never_started = node.state == _State.STARTING and waited > self._settings.start_timeout_seconds
        may_come_back = silent and not never_started and self.link_timeout > 0
        node.cut_off_reason = None
        self._interrupt_if_working(node, message)
        self._server.disconnect(node.name)
        self._set_state(node, _State.STARTING)
        node.connected = False
        node.has_own_step = False
        node.heard_at = self._clock()
        if self._launcher.may_start_again(node.name, silent=silent) and node.starts < _MOST_STARTS:
            node.starts = max(node.starts, 1) + 1
            self._to_start.append(node)
        elif may_come_back:
            node.cut_off_reason = message
            self._on_message(node.name, NodeCutOff(message))
        else:
            self._fail(node, Fault(node.loss_symptom, message))
