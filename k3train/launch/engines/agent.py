"""The engine agent: runs vLLM on one node of a replica, for one start, and tells the supervisor how it does.

It has no torch. It kills the server and exits when the supervisor says so or is gone.
"""

from __future__ import annotations

import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

from k3train.config import Config
from k3train.config.engine_layout import replica_layout
from k3train.config.loader import from_dict
from k3train.errors import K3Error
from k3train.launch.common.messages import EngineFault, EnginePorts, EngineUp, Setup, Shutdown, StartEngine
from k3train.launch.common.rpc import Connection, SupervisorAddress, SuspendAwareClock, engine_agent_name
from k3train.launch.engines.command import server_command, server_environment
from k3train.launch.engines.health import HealthWatch, Unhealthy
from k3train.launch.engines.process import ServerProcess
from k3train.posttrain.engines.addresses import key_of_job
from k3train.posttrain.engines.client import EngineClient
from k3train.posttrain.engines.weight_folders import WeightFolders
from k3train.rundir import RunDir
from k3train.signals import STOP_SIGNALS
from k3train.storage.timeouts import in_background

_POLL_SECONDS = 0.2
_FOLDER_POLL_SECONDS = 1.0


class _Dismissed(Exception):
    """The supervisor has ended this start, or is gone."""


class EngineAgent:
    """Follows the supervisor's orders for one start of a server that has this `key`."""

    def __init__(self, supervisor: Connection, key: str) -> None:
        self._supervisor = supervisor
        self._key = key
        self._clock = SuspendAwareClock()
        self._config: Config | None = None
        self._order: StartEngine | None = None

    def serve(self) -> None:
        """Runs the server until it fails or the supervisor dismisses this agent."""
        with ExitStack() as stack:
            try:
                self._run(stack)
            except (Unhealthy, K3Error, OSError) as error:
                reason = str(error) if isinstance(error, Unhealthy) else f"cannot be started: {error}"
                self._supervisor.send(EngineFault(reason.replace(self._key, "[key]")))
            except _Dismissed:
                return

    def _run(self, stack: ExitStack) -> None:
        address = self._supervisor.own_address
        self._supervisor.send(EnginePorts(address, *_free_ports(address, 3)))
        while self._config is None or self._order is None:
            self._poll()
        order = self._order
        layout = replica_layout(self._config, order.node_gpus)
        command = server_command(self._config, self._await_folder(self._config), layout, order.head, order.node_rank)
        environment = server_environment(self._config, layout, address, self._key)
        if order.devices:
            environment["CUDA_VISIBLE_DEVICES"] = order.devices
        server = ServerProcess(command, environment, Path(order.log))
        stack.callback(server.kill)

        settings = self._config.rl.engine
        watch = None
        if order.node_rank == 0:
            clients = (EngineClient(key, settings.timeout_seconds) for key in (self._key, ""))
            watch = HealthWatch(settings, order.head.url, next(clients), next(clients), self._clock)
        while not (ending := server.ending()):
            if watch:
                watch.settings = self._config.rl.engine
                self._check(watch, server)
            self._poll()
        raise Unhealthy(ending)

    def _check(self, watch: HealthWatch, server: ServerProcess) -> None:
        was_up = watch.is_up
        try:
            watch.check()
        except Unhealthy as error:
            raise Unhealthy(f"{error}{server.logged_error() if error.is_in_log else ''}") from None
        if watch.is_up and not was_up:
            self._supervisor.send(EngineUp())

    def _await_folder(self, config: Config) -> Path:
        """Waits until there is a folder to start from. A slow file system does not hold up the heartbeats."""
        folders = WeightFolders(config, RunDir(config.run.dir).path)
        while True:
            asked_at = self._clock()
            answer = in_background(folders.start_folder)
            while not answer.done():
                self._poll()
            if folder := answer.result():
                return folder
            while self._clock() - asked_at < _FOLDER_POLL_SECONDS:
                self._poll()

    def _poll(self) -> None:
        for message in self._supervisor.receive(_POLL_SECONDS):
            match message:
                case Setup():
                    self._config = from_dict(message.config)
                case StartEngine():
                    self._order = message
                case Shutdown():
                    raise _Dismissed
        if self._supervisor.closed:
            raise _Dismissed
        self._supervisor.heartbeat()


def _free_ports(address: str, count: int) -> list[int]:
    """Returns ports that are free now. If one is taken before vLLM opens it, that start fails and another follows."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(family)) for _ in range(count)]
        for each in sockets:
            each.bind((address, 0))
        return [each.getsockname()[1] for each in sockets]


def main(start: str, node: str = "") -> int:
    """Runs the engine agent of the supervisor's start number `start`. On Slurm, `node` is the task's own."""
    # Slurm signals every process of a job, and the ranks need their engines to end the step that they then save. The
    # server inherits both settings: vLLM installs handlers of its own, and a shell may clear the mask.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    address = SupervisorAddress.pop_from_environment()
    name = engine_agent_name(int(start), node or os.environ["SLURMD_NODENAME"])
    EngineAgent(Connection.to_supervisor(name, address), key_of_job(address.token)).serve()
    return 0
