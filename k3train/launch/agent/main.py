"""The agent's entry point: connects to the supervisor, sets the environment, and imports all that a rank will need.

The *agent* is the long-lived process on a node that forks the ranks whenever the job's one supervisor tells it to.
Imports are inside functions because signals and variables must be set up before torch loads.
"""

from __future__ import annotations

import gc
import importlib
import os
import signal
import socket
import sys
import warnings
from typing import TYPE_CHECKING

from k3train.launch.agent.context import NodeContext
from k3train.launch.common.compile_caches import use_local_caches
from k3train.launch.common.messages import Setup
from k3train.launch.common.rpc import Connection, SupervisorAddress
from k3train.launch.common.subprocesses import allow_many_files, handle_stop_signals
from k3train.network.addresses import interface_of
from k3train.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from k3train.config import Config

# What libraries import only once a model is built or stepped.
_LAZY_IMPORTS = [
    "numpy.ma",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed.pipelining",
]
_CUDA_ERROR_NOT_INITIALIZED = 3  # The driver's answer until something has started CUDA.


def main(name: str = "", local_rank: str = "0", ranks_on_node: str = "") -> int:
    """Runs the agent, and returns the job's exit status.

    The arguments come from `start_agent`: the `name` by which the supervisor knows this agent, the `local_rank` of its
    first rank, and the number of ranks on the whole machine. That exceeds `context.ranks`, the number that this agent
    runs, under torchrun or srun, where each rank has an agent of its own.

    An agent of a submitted job gets no arguments: it goes by its node's name, and runs all of the node's ranks.
    """
    signals: list[int] = []
    handle_stop_signals(signals.append)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    allow_many_files()
    supervisor_address = SupervisorAddress.pop_from_environment()
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    name = name or node
    supervisor = Connection.to_supervisor(name, supervisor_address)
    messages = supervisor.await_messages()
    setup = messages.pop(0) if messages else None
    if not isinstance(setup, Setup):
        return 1
    context = NodeContext(
        supervisor,
        node,
        setup.ranks,
        first_local_rank=int(local_rank),
        private=setup.private,
        requeues=setup.requeues,
        signals=signals,
        address=supervisor.own_address,
        token=supervisor_address.token,
    )
    _set_environment(context)
    context.compile_caches = use_local_caches()

    from k3train.config.loader import from_dict
    from k3train.posttrain.engines.addresses import JOB_ENGINES, key_of_job

    JOB_ENGINES.key = key_of_job(supervisor_address.token)
    config = from_dict(setup.config)
    _set_threads(config, context, int(ranks_on_node or context.ranks))
    gc.disable()  # Imports leave little garbage, and searching for it is a sixth of their time.
    _preload(config)
    gc.freeze()  # The collector would otherwise make each rank copy all of these pages.
    gc.enable()

    from k3train.launch.agent.agent import Agent

    return Agent(config, context, name, supervisor_address, messages).serve()


def _set_threads(config: Config, context: NodeContext, ranks_on_node: int) -> None:
    from k3train.launch.common.threads import set_default_threads

    cpus = os.environ.get("SLURM_CPUS_PER_TASK") if "SLURM_STEP_ID" in os.environ else None
    set_default_threads(config.model, ranks_on_node, int(cpus) // context.ranks if cpus else None)


def _set_environment(context: NodeContext) -> None:
    """Sets defaults for torch, gloo and NCCL. The user's own values are kept."""
    # This has `torch.cuda.is_available` ask NVML and not start CUDA, which would not survive the fork of the ranks.
    defaults = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    # The flight recorder is torch's log of recent collectives, which shows after a hang who waited for whom. Not every
    # version of torch has it on by default.
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # The older name of the same variable.
        defaults["TORCH_FR_BUFFER_SIZE"] = "2000"  # In entries.
    os.environ.update(defaults | _network_defaults(context) | dict(os.environ))


def _network_defaults(context: NodeContext) -> dict[str, str]:
    """Returns the variables that keep gloo and NCCL from listening more widely than the job needs.

    k3train's own ports admit only callers that have the job's secret token, but those of gloo and NCCL admit anyone.
    Gloo is bound to the interface on which the agent reaches the supervisor. NCCL is bound to it only if the whole job
    is on this machine (`context.private`), where that is loopback. In a job of several nodes, NCCL picks its own.
    """
    defaults = {
        "NCCL_RAS_ENABLE": "0",  # NCCL's diagnostic port would tell the job's state to any user of the node.
        # With this on, each rank would ask the key-value store every second whether to dump its flight recorder. There
        # is no need, since the agent requests that dump itself.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }
    if interface := interface_of(context.address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
        if context.private:
            defaults["NCCL_SOCKET_IFNAME"] = interface
    return defaults


def _preload(config: Config) -> None:
    """Imports the training code, so that forked ranks start at once.

    CUDA does not survive a fork, and some libraries start it as they are imported. So on a GPU node a child process
    tries the imports first, and if they start CUDA, they are left to the ranks.
    """
    import torch

    with warnings.catch_warnings(action="ignore"):
        for name in _LAZY_IMPORTS:
            importlib.import_module(name)
    if config.train.device != "cpu" and torch.cuda.is_available():
        child = os.fork()
        if child == 0:
            try:
                _import_trainer(config)
                os._exit(1 if _cuda_has_started() else 0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            print("a library starts CUDA as it is imported, so each restart has to import it again", file=sys.stderr)
            return
    _import_trainer(config)


def _import_trainer(config: Config) -> None:
    from k3train.orchestrator import distributed, evaluation, trainer  # noqa: F401
    from k3train.parallel.context.ulysses import import_deepspeed
    from k3train.posttrain import registry  # noqa: F401

    if config.parallel.cp > 1 and config.parallel.context_attention != "latent":
        import_deepspeed()
    if "s3://" in repr(config):
        importlib.import_module("boto3.s3.transfer")


def _cuda_has_started() -> bool:
    import ctypes

    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED
