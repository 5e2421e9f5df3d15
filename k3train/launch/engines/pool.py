"""The supervisor's view of the engines that a job starts: where each replica runs, and what follows its failure.

A replica lives through the attempts of the ranks. Each of its *starts* has a number, and an engine agent on each of its
nodes. In a submitted job those are nodes that neither train nor are needed to.
"""

from __future__ import annotations

import itertools
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from k3train.backoff import Backoff
from k3train.config import Config
from k3train.config.engine_layout import replica_layout, started_replicas
from k3train.launch.common.faults import BROKEN_GPU, NO_ENGINE, Fault, Symptom
from k3train.launch.common.messages import (
    Disconnected,
    EngineFault,
    EnginePorts,
    EngineUp,
    Hello,
    RpcMessage,
    Shutdown,
    StartEngine,
)
from k3train.launch.common.rpc import SuspendAwareClock, engine_agent_name
from k3train.launch.engines.checks import local_devices
from k3train.launch.engines.command import replica_options
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_pool import NodePool
from k3train.posttrain.engines.weight_folders import served_format
from k3train.rundir.events import EngineFailed, EngineStarted, Event

_POLL_SECONDS = 0.1
_STOP_SECONDS = 30.0  # For engine agents to kill their servers and exit.
_BACKOFF = Backoff(1.0, 60.0)


class _State(Enum):
    WAITING = auto()  # For its backoff, or for nodes.
    RUNNING = auto()  # From the start of its engine agents.
    STOPPING = auto()
    GIVEN_UP = auto()


@dataclass
class _Start:
    """One start of a replica."""

    number: int
    nodes: list[str]
    process: subprocess.Popen[bytes]  # The engine agent, or the srun of all of them.
    began_at: float
    heard_at: dict[str, float] = field(default_factory=dict)  # By node, once its agent has called.
    ports: dict[str, EnginePorts] = field(default_factory=dict)
    url: str | None = None  # Set while it serves.
    progress_when_up: int | None = None


@dataclass
class _Replica:
    """One of ``rl.engine.replicas``."""

    number: int
    state: _State = _State.WAITING
    start: _Start | None = None
    due_at: float = 0.0  # When it may start if it waits, and when it has to be gone if it stops.
    failures: int = 0  # Since the run last made a step while it was up.
    last_failure: str = ""
    lacks_nodes: bool = False


class EnginePool:
    """Starts the replicas, starts those again that fail, and tells the ranks where they are.

    Without ``rl.engine.replicas`` it does nothing. The servers write to the folder `logs`. `record` writes an event.
    """

    def __init__(
        self, config: Config, launcher: LocalLauncher, nodes: NodePool, logs: Path, record: Callable[[Event], None]
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._nodes = nodes
        self._logs = logs
        self._record = record
        self._clock = SuspendAwareClock()
        self._polled_at = 0.0
        self._replicas = [_Replica(number) for number in range(started_replicas(config))]
        self._numbers = itertools.count(1)
        self._agents: dict[str, tuple[_Replica, str]] = {}  # Each current engine agent's replica and node, by its name.
        self._failures_by_node = Counter[str]()
        self.progress = 0  # Any number that changes with each step of the run.
        nodes.on_engine_message = self._handle
        nodes.share_engines([None] * len(self._replicas))

    @property
    def needs_other_nodes(self) -> bool:
        """Whether the job has too few nodes left for any replica."""
        is_wanted = any(replica.state != _State.GIVEN_UP for replica in self._replicas)
        has_too_few = self._nodes.surplus < self._config.rl.engine.nodes
        return is_wanted and self._nodes.is_submitted and has_too_few

    def poll(self) -> None:
        """Starts, watches and stops the replicas. If none can serve again, it ends the ranks' attempt with a fault."""
        now = self._clock()
        if not self._replicas or now - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = now
        for replica in self._replicas:
            if replica.state == _State.RUNNING:
                self._watch(replica, now)
            elif replica.state == _State.STOPPING:
                self._finish_stop(replica, now)
            elif replica.state == _State.WAITING and now >= replica.due_at:
                self._start(replica)
        if self._nodes.is_training and (fault := self._outage()):
            self._nodes.interrupt(fault)

    def reconfigure(self, config: Config) -> None:
        """Takes the config of ``k3 change``. The replicas start again only if they would start differently."""
        is_changed = bool(self._replicas) and self._fixed_at_start(config) != self._fixed_at_start(self._config)
        self._config = config
        for replica in self._replicas:
            if is_changed:
                replica.failures = 0
                if replica.state == _State.RUNNING:
                    self._stop(replica)
                elif replica.state == _State.GIVEN_UP:
                    replica.state = _State.WAITING
        for name in self._agents:
            self._nodes.send(name, self._nodes.setup)

    def close(self) -> None:
        """Ends all replicas, and waits until they are gone."""
        for replica in self._replicas:
            if replica.state == _State.RUNNING:
                self._stop(replica)
        deadline = time.monotonic() + _STOP_SECONDS
        for start in (replica.start for replica in self._replicas if replica.start):
            with suppress(subprocess.TimeoutExpired):
                start.process.wait(max(0, deadline - time.monotonic()))
            self._launcher.kill_engine_agents(start.process)

    def _fixed_at_start(self, config: Config) -> list[object]:
        options = replica_options(config, replica_layout(config, self._launcher.engine_gpus))
        return [config.rl.engine.command, options, served_format(config), config.rl.engine.weights_dir]

    def _outage(self) -> Fault | None:
        if all(replica.state == _State.GIVEN_UP for replica in self._replicas):
            message = f"no engine is left: {self._replicas[0].last_failure.rstrip('.')}. Their logs are in {self._logs}"
            return Fault(Symptom.RAISED, message, time=time.time(), types=(NO_ENGINE, "K3Error"))
        if self.needs_other_nodes:
            return Fault(Symptom.LOST, "the job has too few nodes left for an engine", time=time.time())
        return None

    def _start(self, replica: _Replica) -> None:
        nodes = self._take_nodes(replica) if self._nodes.is_submitted else [socket.gethostname()]
        if not nodes:
            return
        number = next(self._numbers)
        process = self._launcher.start_engine_agents(number, nodes, self._nodes.address)
        replica.start = _Start(number, nodes, process, self._clock())
        replica.state = _State.RUNNING
        replica.lacks_nodes = False
        self._agents |= {engine_agent_name(number, node): (replica, node) for node in nodes}

    def _take_nodes(self, replica: _Replica) -> list[str]:
        """Reserves the replica's nodes, those first on which engines have failed least. Returns none if too few."""
        count = self._config.rl.engine.nodes
        if nodes := self._nodes.reserve(count, self._failures_by_node.__getitem__):
            return nodes
        taken = sum(len(other.start.nodes) for other in self._replicas if other.start and other.state == _State.RUNNING)
        if self._nodes.surplus - taken < count and not replica.lacks_nodes:
            replica.lacks_nodes = True
            self._record(
                EngineFailed(replica=replica.number, node=None, reason="has no spare to move to", action="wait")
            )
        return []

    def _handle(self, name: str, message: RpcMessage) -> None:
        if name not in self._agents:  # That of an earlier start, which has called late.
            self._nodes.send(name, Shutdown(0))
            return
        replica, node = self._agents[name]
        start = replica.start
        assert start
        start.heard_at[node] = self._clock()
        match message:
            case Hello():
                self._nodes.send(name, self._nodes.setup)
            case EnginePorts():
                start.ports[node] = message
                if len(start.ports) == len(start.nodes):
                    self._start_servers(replica, start)
            case EngineUp():
                start.url = start.ports[node].url
                start.progress_when_up = self.progress
                self._share_addresses()
                self._record(EngineStarted(replica=replica.number, nodes=start.nodes, url=start.url))
            case EngineFault(reason):
                self._fail(replica, node, reason)
            case Disconnected(is_cut):
                self._fail(replica, node, "has been cut off" if is_cut else "has lost its agent")

    def _start_servers(self, replica: _Replica, start: _Start) -> None:
        devices = ""
        if not self._nodes.is_submitted:
            devices = local_devices(self._config, self._launcher.job_env.ranks_on_node)[replica.number]
        head = start.ports[start.nodes[0]]
        for rank, node in enumerate(start.nodes):
            order = StartEngine(head, rank, self._launcher.engine_gpus, devices, str(self._log_of(replica, node)))
            self._nodes.send(engine_agent_name(start.number, node), order)

    def _log_of(self, replica: _Replica, node: str) -> Path:
        return self._logs / f"engine-{replica.number}-{node}.log"

    def _watch(self, replica: _Replica, now: float) -> None:
        start = replica.start
        assert start
        for node in start.nodes:
            if reason := self._loss_of(start, node, now):
                self._fail(replica, node, reason)
                return

    def _loss_of(self, start: _Start, node: str, now: float) -> str | None:
        """Says how a start has lost this node, if it has."""
        nodes = self._nodes
        if nodes.is_submitted and not nodes.is_reserved(node):
            return "has lost its node"
        if node in start.heard_at:
            is_silent = now - start.heard_at[node] > nodes.silence_seconds
            return f"has not been heard from for {nodes.silence_seconds:g} s" if is_silent else None
        if start.process.poll() is not None or now - start.began_at > self._config.resilience.start_timeout_seconds:
            return "has no agent, which could not be started"
        return None

    def _fail(self, replica: _Replica, node: str, reason: str) -> None:
        start = replica.start
        assert start
        if start.progress_when_up not in (None, self.progress):
            replica.failures = 0
        replica.failures += 1
        replica.last_failure = f"engine {replica.number} on {node} {reason}"
        self._failures_by_node[node] += 1
        self._record(
            EngineFailed(
                replica=replica.number,
                node=node,
                reason=reason,
                action="give_up" if self._is_over_limit(replica) else "restart",
                log=str(self._log_of(replica, node)),
            )
        )
        self._stop(replica)
        if self._nodes.is_reserved(node) and BROKEN_GPU.search(reason):
            self._nodes.expel(node, f"ran an engine that {reason}")

    def _is_over_limit(self, replica: _Replica) -> bool:
        return replica.failures > self._config.resilience.max_restarts_without_progress

    def _stop(self, replica: _Replica) -> None:
        start = replica.start
        assert start
        now = self._clock()
        for node in start.nodes:
            name = engine_agent_name(start.number, node)
            del self._agents[name]
            self._nodes.send(name, Shutdown(0))
        start.url = None
        replica.state = _State.STOPPING
        replica.due_at = now + _STOP_SECONDS
        self._share_addresses()
        is_silent = any(now - heard > self._nodes.silence_seconds for heard in start.heard_at.values())
        if is_silent or len(start.heard_at) < len(start.nodes):  # Then some agent would not act on the order.
            self._launcher.kill_engine_agents(start.process)

    def _finish_stop(self, replica: _Replica, now: float) -> None:
        """Gives up a replica's nodes once its servers have left their GPUs."""
        start = replica.start
        assert start
        has_nodes = not self._nodes.is_submitted or any(map(self._nodes.is_reserved, start.nodes))
        if start.process.poll() is None and now < replica.due_at and has_nodes:
            return
        self._launcher.kill_engine_agents(start.process)
        for node in start.nodes:
            self._nodes.release(node)
        replica.start = None
        replica.state = _State.GIVEN_UP if self._is_over_limit(replica) else _State.WAITING
        replica.due_at = now + (_BACKOFF.delay(replica.failures - 1) if replica.failures else 0)

    def _share_addresses(self) -> None:
        self._nodes.share_engines([replica.start.url if replica.start else None for replica in self._replicas])
