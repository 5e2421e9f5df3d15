"""the real supervisor on loopback, with 64 to 2,048 simulated node agents that start no ranks"""

from __future__ import annotations

import ctypes
import io
import multiprocessing
import os
import selectors
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection as PipeEnd
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import report
from k3train import load_config
from k3train.launch.common.faults import Fault, Symptom
from k3train.launch.common.messages import (
    CheckLink,
    CheckStorage,
    FaultReport,
    HaltRanks,
    Heartbeat,
    MissingPaths,
    NodeReady,
    RanksDone,
    RpcMessage,
    Setup,
    StartRanks,
)
from k3train.launch.common.rpc import Connection, SupervisorAddress
from k3train.launch.common.subprocesses import allow_many_files
from k3train.launch.job_environment import JobEnvironment
from k3train.launch.slurm.client import SlurmJobStatus
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.supervisor import Supervisor

_SIZES = (64, 128, 256, 512, 2048)
_JOBS = 4
_DEATHS = 3
_SPARES = 4
_RANKS = 8
_NODES_A_SWITCH = 20
_SILENCE_SECONDS = 10
_GATHER = "to gather"
_NOTICE = "to notice a dead one and halt all"
_AGREE = "to agree on a restart, with a spare"
_SILENT = f"to notice a silent one, which is allowed {_SILENCE_SECONDS} s"


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float  # The supervisor's.


class SimulatedLauncher(LocalLauncher):
    """A submitted job whose agents are started by `on_start`, and whose lost nodes stay lost."""

    def __init__(self, nodes: int, spares: int, on_start: Callable[[Sequence[str], SupervisorAddress], None]) -> None:
        super().__init__(JobEnvironment.local(nodes * _RANKS))
        self.ranks = _RANKS
        self.needed = nodes
        self._on_start = on_start
        self.names = [f"node{number}" for number in range(nodes + spares)]

    def job_status(self) -> SlurmJobStatus:
        return SlurmJobStatus.RUNNING

    def start(self, names: Sequence[str], address: SupervisorAddress, logs: Path) -> None:
        self._on_start(names, address)

    def may_start_again(self, name: str, *, silent: bool) -> bool:
        return False


class SimulatedAgents:
    """Agents that say what real ones do, on real connections."""

    def __init__(self, names: Sequence[str], address: SupervisorAddress) -> None:
        self._selector = selectors.DefaultSelector()
        self._beat_at = time.monotonic()
        self.connections = {name: Connection.to_supervisor(name, address) for name in names}
        self.working: list[str] = []
        for name, connection in self.connections.items():
            self._selector.register(connection, selectors.EVENT_READ, name)

    def ready(self, name: str) -> None:
        """Reports the node as ready, having passed whatever check it was given."""
        switch = int(name.removeprefix("node")) // _NODES_A_SWITCH
        route = [f"spine{switch // 8}", f"leaf{switch}"]
        self.connections[name].send(NodeReady("127.0.0.1", 1, route, passed_check=True))

    def wait_for(self, kind: type[RpcMessage], count: int) -> None:
        """Answers the supervisor until `count` agents have had a message of this kind. Those become `working`."""
        names = []
        while len(names) < count:
            for key, _ in self._selector.select(0.05):
                for message in self.connections[key.data].receive():
                    if isinstance(message, kind):
                        names.append(key.data)
                    if isinstance(message, CheckStorage):
                        self.connections[key.data].send(MissingPaths([]))
                    if isinstance(message, Setup | CheckStorage | CheckLink):
                        self.ready(key.data)
                assert not self.connections[key.data].closed, "the supervisor has hung up"
            if time.monotonic() - self._beat_at > 0.05:
                self._beat_at = time.monotonic()
                for connection in self.connections.values():
                    connection.heartbeat()
        self.working = names

    def mute(self) -> Connection:
        """Stops serving one working agent, and returns its connection."""
        connection = self.connections.pop(self.working.pop(len(self.working) // 2))
        self._selector.unregister(connection)
        return connection

    def recover(self) -> None:
        """Has every working node report that its ranks have lost a peer, and then that it is ready."""
        for name in self.working:
            fault = Fault(
                Symptom.RAISED, "raised DistBackendError: NCCL error: remote process exited", name, 0, time.time()
            )
            self.connections[name].send(FaultReport(fault))
            self.ready(name)


def _play(pipe: PipeEnd, nodes: int, with_silence: bool) -> None:
    allow_many_files()
    names, address = pipe.recv()
    timings_by_name = defaultdict[str, list[Timing]](list)
    supervisor = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(os.getppid(), ctypes.byref(supervisor))

    @contextmanager
    def timing(name: str) -> Iterator[None]:
        began = time.perf_counter()
        used = time.clock_gettime(supervisor.value)
        yield
        timings_by_name[name].append(Timing(time.perf_counter() - began, time.clock_gettime(supervisor.value) - used))

    with timing(_GATHER):
        agents = SimulatedAgents(names, address)
        agents.wait_for(StartRanks, nodes)
    for death in range(_DEATHS + 1 if with_silence else _DEATHS):
        connection = agents.mute()
        with timing(_NOTICE if death < _DEATHS else _SILENT):
            if death < _DEATHS:
                connection.close()
            else:
                connection.send(Heartbeat())
            agents.wait_for(HaltRanks, nodes - 1)
        with timing(_AGREE):
            agents.recover()
            agents.wait_for(StartRanks, nodes)
    for name in agents.working:
        agents.connections[name].send(RanksDone(0))
    pipe.send(dict(timings_by_name))
    pipe.recv()


def job(folder: Path, nodes: int, *, with_silence: bool) -> dict[str, list[Timing]]:
    """Supervises a simulated job in which nodes die, and returns the timings that the agents' process has taken."""
    ranks = nodes * _RANKS
    layout = [f"parallel.dp={ranks}", f"train.global_batch={ranks}", "parallel.ep=64", "model.num_experts=64"]
    limits = [f"resilience.hang_timeout_seconds={_SILENCE_SECONDS}", "resilience.max_restarts_without_progress=9"]
    config = load_config("tiny", [*layout, *limits, f"run.dir={folder}", "mlflow.enabled=false"])
    ours, theirs = multiprocessing.Pipe()
    agents = multiprocessing.get_context("fork").Process(target=_play, args=(theirs, nodes, with_silence), daemon=True)
    agents.start()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            ending = Supervisor(config, SimulatedLauncher(nodes, _SPARES, lambda *order: ours.send(order))).run()
        assert ending == "finished"
        return ours.recv()
    finally:
        agents.kill()
        agents.join()


def main(folder: Path) -> None:
    timings_by_name: dict[str, dict[int, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for number in range(_JOBS):
        for nodes in _SIZES:
            for name, values in job(folder / f"{nodes}-{number}", nodes, with_silence=number == 0).items():
                timings_by_name[name][nodes] += values
    report("agents", "".join(f"{nodes:>8}" for nodes in _SIZES))
    report("the best of each in ms, and 512 over 64", "", "8, which is linear")
    for name in (_GATHER, _NOTICE, _AGREE):
        for column, title in enumerate((name, "    the supervisor's CPU in that")):
            best = {
                nodes: min(timing[column] for timing in timings) for nodes, timings in timings_by_name[name].items()
            }
            row = "".join(f"{1000 * seconds:8.1f}" for seconds in best.values())
            report(title, f"{row}{best[512] / best[64]:8.1f}")
    silent = [timings[0] for timings in timings_by_name[_SILENT].values()]
    report(f"seconds {_SILENT}", "".join(f"{timing.seconds:8.2f}" for timing in silent))
    report(
        "    the supervisor's share of a core",
        "".join(f"{timing.cpu_seconds / timing.seconds:8.1%}" for timing in silent),
    )
