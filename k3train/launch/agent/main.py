"""An agent's first moments: it takes signals, reports to its supervisor, and loads all that a rank will need."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import socket
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from k3train.launch.common.compile_caches import use_local_caches
from k3train.launch.common.rpc import Connection, Message, invitation
from k3train.launch.common.subprocesses import STOP_SIGNALS, allow_many_files, handle_stop_signals
from k3train.launch.supervisor.topology import Route, route_in
from k3train.network.addresses import LOOPBACK, interface_of
from k3train.network.handshake import new_token

if TYPE_CHECKING:
    from k3train.config import Config

# What libraries import only once a model is built or stepped.
_LATE = [
    "numpy.ma",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed.pipelining",
]
_NOT_INITIALISED = 3  # The driver's answer until something has started it.


@dataclass
class NodeContext:
    """This agent and its place in the job."""

    supervisor: Connection
    node: str
    ranks: int
    first_local_rank: int
    private: bool  # Whether the whole job is on this machine, and listens on loopback only.
    requeues: bool
    signals: list[int] = field(default_factory=list)
    compile_caches: list[Path] = field(default_factory=list)  # Those that the user has not placed.
    address: str = LOOPBACK  # Where the other nodes reach this one, and all that it listens on.
    token: str = field(default_factory=new_token, repr=False)  # The job's.
    invitation: Message = field(default_factory=dict, repr=False)

    @property
    def route(self) -> Route:
        """Under torchrun or srun an agent has one rank, and those of one machine belong side by side."""
        return route_in(os.environ) if self.requeues else (self.node,)


def main() -> int:
    signals: list[int] = []
    handle_stop_signals(signals.append)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    allow_many_files()
    invited = invitation()
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    supervisor = Connection.to_supervisor(invited.get("name", node), invited)
    messages = supervisor.await_messages()
    if not messages or messages[0]["type"] != "setup":
        return 1
    setup = messages[0]
    seat = NodeContext(
        supervisor,
        node,
        setup["ranks"],
        invited.get("local_rank", 0),
        setup["private"],
        setup["requeues"],
        signals,
        address=supervisor.own_address,
        token=invited["token"],
        invitation=invited,
    )
    _set_environment(seat)
    seat.compile_caches = use_local_caches()

    from k3train.config.loader import from_dict

    config = from_dict(setup["config"])
    _set_threads(config, seat, invited.get("ranks_on_node", seat.ranks))
    gc.disable()  # Imports leave little garbage, and searching for it is a sixth of their time.
    _preload(config)
    gc.freeze()  # The collector would otherwise make each rank copy all of these pages.
    gc.enable()

    from k3train.launch.agent.agent import Agent

    return Agent(config, seat, messages[1:]).serve()


def _set_threads(config: Config, seat: NodeContext, ranks_on_node: int) -> None:
    from k3train.launch.common.threads import default_to_fitting_threads

    cpus = os.environ.get("SLURM_CPUS_PER_TASK") if "SLURM_STEP_ID" in os.environ else None
    default_to_fitting_threads(config.model, ranks_on_node, int(cpus) // seat.ranks if cpus else None)


def _set_environment(seat: NodeContext) -> None:
    # By NVML, asking whether there is a GPU does not start CUDA.
    defaults = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # Its older name.
        defaults["TORCH_FR_BUFFER_SIZE"] = "2000"  # Not every torch has the flight recorder on by itself.
    os.environ.update(defaults | _network_defaults(seat) | dict(os.environ))


def _network_defaults(seat: NodeContext) -> dict[str, str]:
    """Limits the sockets of gloo and NCCL, which ask for no token. Among several nodes, NCCL picks its interface."""
    defaults = {
        "NCCL_RAS_ENABLE": "0",  # It would tell the job's state to any user of the node.
        # Each rank would ask the store every second whether to dump its flight recorder, which the witness does.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }
    if interface := interface_of(seat.address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
        if seat.private:
            defaults["NCCL_SOCKET_IFNAME"] = interface
    return defaults


def _preload(config: Config) -> None:
    """CUDA does not survive a fork, and some libraries start it as they are imported. A child tries them first."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        for name in _LATE:
            importlib.import_module(name)
    if config.train.device != "cpu" and torch.cuda.is_available():
        if (child := os.fork()) == 0:
            try:
                _import_trainer(config)
                os._exit(int(_cuda_has_started()))
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            print("a library starts CUDA as it is imported, so each restart has to import it again", file=sys.stderr)
            return
    _import_trainer(config)


def _import_trainer(config: Config) -> None:
    from k3train.orchestrator import distributed  # noqa: F401
    from k3train.parallel.context.ulysses import import_deepspeed
    from k3train.posttrain import registry  # noqa: F401

    if config.parallel.cp > 1 and config.parallel.context_attention != "latent":
        import_deepspeed()
    if "s3://" in repr(config):
        importlib.import_module("boto3.s3.transfer")


def _cuda_has_started() -> bool:
    import ctypes

    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALISED
