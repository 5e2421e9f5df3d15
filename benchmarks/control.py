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
from dataclasses import asdict
from multiprocessing.connection import Connection as PipeEnd
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import report
from k3train import load_config
from k3train.launch.common.rpc import Connection, Message
from k3train.launch.common.subprocesses import allow_many_files
from k3train.launch.job_environment import JobEnvironment
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.restart_policy import Fault, SlurmJobStatus, Symptom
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


class Lap(NamedTuple):
    seconds: float
    cpu_seconds: float  # The supervisor's.


class SimulatedHosts(LocalLauncher):
    """A submitted job whose agents are started by `on_start`, and whose lost nodes stay lost."""

    def __init__(self, nodes: int, spares: int, on_start: Callable[[Sequence[str], Message], None]) -> None:
        super().__init__(JobEnvironment.local(nodes * _RANKS))
        self.ranks = _RANKS
        self.needed = nodes
        self._on_start = on_start
        self.names = [f"node{number}" for number in range(nodes + spares)]

    def job(self) -> SlurmJobStatus:
        return SlurmJobStatus.RUNNING

    def start(self, names: Sequence[str], invitation: Message, logs: Path) -> None:
        self._on_start(names, invitation)

    def may_start_again(self, name: str, *, silent: bool) -> bool:
        return False


class Swarm:
    """Agents that say what real ones do, on real connections."""

    def __init__(self, names: Sequence[str], invitation: Message) -> None:
        self._selector = selectors.DefaultSelector()
        self._beat_at = time.monotonic()
        self.channels = {name: Connection.to_supervisor(name, invitation) for name in names}
        self.working: list[str] = []
        for name, channel in self.channels.items():
            self._selector.register(channel, selectors.EVENT_READ, name)

    def ready(self, name: str) -> None:
        """It has passed whatever check it was given."""
        switch = int(name.removeprefix("node")) // _NODES_A_SWITCH
        route = [f"spine{switch // 8}", f"leaf{switch}"]
        self.channels[name].send("ready", host="127.0.0.1", port=1, route=route, passed=True)

    def wait_for(self, kind: str, count: int) -> None:
        """Until that many have had a message of this kind."""
        names = []
        while len(names) < count:
            for key, _ in self._selector.select(0.05):
                for message in self.channels[key.data].receive():
                    names += [key.data] if message["type"] == kind else []
                    if "paths" in message:
                        self.channels[key.data].send("unseen", paths=[])
                    if message["type"] in ("setup", "check"):
                        self.ready(key.data)
                assert not self.channels[key.data].closed, "the supervisor has hung up"
            if time.monotonic() - self._beat_at > 0.05:
                self._beat_at = time.monotonic()
                for channel in self.channels.values():
                    channel.beat()
        self.working = names

    def mute(self) -> Connection:
        channel = self.channels.pop(self.working.pop(len(self.working) // 2))
        self._selector.unregister(channel)
        return channel

    def recover(self) -> None:
        """Every node's ranks have seen their peer go."""
        for name in self.working:
            fault = Fault(
                Symptom.RAISED, "raised DistBackendError: NCCL error: remote process exited", name, 0, time.time()
            )
            self.channels[name].send("fault", fault=asdict(fault))
            self.ready(name)


def _play(pipe: PipeEnd, nodes: int, with_silence: bool) -> None:
    allow_many_files()
    names, invitation = pipe.recv()
    figures = defaultdict[str, list[Lap]](list)
    supervisor = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(os.getppid(), ctypes.byref(supervisor))

    @contextmanager
    def lap(name: str) -> Iterator[None]:
        began = time.perf_counter()
        used = time.clock_gettime(supervisor.value)
        yield
        figures[name].append(Lap(time.perf_counter() - began, time.clock_gettime(supervisor.value) - used))

    with lap(_GATHER):
        swarm = Swarm(names, invitation)
        swarm.wait_for("start", nodes)
    for death in range(_DEATHS + with_silence):
        channel = swarm.mute()
        with lap(_NOTICE if death < _DEATHS else _SILENT):
            channel.close() if death < _DEATHS else channel.send("beat")
            swarm.wait_for("halt", nodes - 1)
        with lap(_AGREE):
            swarm.recover()
            swarm.wait_for("start", nodes)
    for name in swarm.working:
        swarm.channels[name].send("done", status=0)
    pipe.send(dict(figures))
    pipe.recv()


def job(folder: Path, nodes: int, *, with_silence: bool) -> dict[str, list[Lap]]:
    """The agents are in a process of their own, which takes the times."""
    ranks = nodes * _RANKS
    layout = [f"parallel.dp={ranks}", f"train.global_batch={ranks}", "parallel.ep=64", "model.num_experts=64"]
    limits = [f"resilience.hang_timeout_seconds={_SILENCE_SECONDS}", "resilience.max_restarts_without_progress=9"]
    config = load_config("tiny", [*layout, *limits, f"run.dir={folder}", "mlflow.enabled=false"])
    ours, theirs = multiprocessing.Pipe()
    agents = multiprocessing.get_context("fork").Process(target=_play, args=(theirs, nodes, with_silence), daemon=True)
    agents.start()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            ending = Supervisor(config, SimulatedHosts(nodes, _SPARES, lambda *order: ours.send(order))).run()
        assert ending == "finished"
        return ours.recv()
    finally:
        agents.kill()
        agents.join()


def main(folder: Path) -> None:
    figures: dict[str, dict[int, list[Lap]]] = defaultdict(lambda: defaultdict(list))
    for number in range(_JOBS):
        for nodes in _SIZES:
            for name, values in job(folder / f"{nodes}-{number}", nodes, with_silence=number == 0).items():
                figures[name][nodes] += values
    report("agents", "".join(f"{nodes:>8}" for nodes in _SIZES))
    report("the best of each in ms, and 512 over 64", "", "8, which is linear")
    for name in (_GATHER, _NOTICE, _AGREE):
        for column, title in enumerate((name, "    the supervisor's CPU in that")):
            best = {nodes: min(lap[column] for lap in laps) for nodes, laps in figures[name].items()}
            row = "".join(f"{1000 * seconds:8.1f}" for seconds in best.values())
            report(title, f"{row}{best[512] / best[64]:8.1f}")
    silent = [laps[0] for laps in figures[_SILENT].values()]
    report(f"seconds {_SILENT}", "".join(f"{lap.seconds:8.2f}" for lap in silent))
    report("    the supervisor's share of a core", "".join(f"{lap.cpu_seconds / lap.seconds:8.1%}" for lap in silent))
