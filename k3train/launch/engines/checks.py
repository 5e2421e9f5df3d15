"""Finds the mistakes in the settings of ``rl.engine.replicas`` before a job queues or starts."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Mapping

from k3train.config import Config
from k3train.config.engine_layout import replica_layout, started_replicas
from k3train.errors import InputError
from k3train.launch.engines.command import LORA_RANKS
from k3train.orchestrator.devices import shares_gpu

_HIDES_EXPERTS = re.compile(r"--no.enable.prefix.caching|--(decode|prefill).context.parallel.size|-[dp]cp\b")


def check_servers(config: Config, node_gpus: int) -> None:
    """Raises `InputError` unless vLLM can run the job's replicas on nodes of `node_gpus` GPUs."""
    if not started_replicas(config):
        return
    replica_layout(config, node_gpus)
    settings = config.rl.engine
    if settings.replay_experts and (option := next(filter(_HIDES_EXPERTS.match, settings.options), None)):
        raise InputError(f"vLLM returns no chosen experts with {option}. Drop it, or rl.engine.replay_experts.")
    if config.lora and (config.lora.rank or 0) > max(LORA_RANKS):
        raise InputError(f"train.lora.rank={config.lora.rank} is more than the {max(LORA_RANKS)} that vLLM serves")


def missing_command(config: Config) -> str | None:
    """Returns the message for an engine's program that this machine does not have."""
    program = config.rl.engine.command[0]
    if not started_replicas(config) or shutil.which(program):
        return None
    return (
        f"the engines' program {program} {'cannot be run' if '/' in program else 'is not on the PATH'}. Install vLLM "
        "in an environment of its own, and set rl.engine.command=/its/bin/vllm; or name running servers in "
        "rl.engine.urls, with rl.engine.replicas=0"
    )


def check_on_this_machine(config: Config, ranks: int) -> None:
    """Raises `InputError` unless the replicas can run on this machine, beside `ranks` ranks."""
    settings = config.rl.engine
    if started_replicas(config) and settings.nodes > 1:
        raise InputError(f"rl.engine.nodes={settings.nodes} needs k3 submit. For this machine, set it to 1.")
    check_servers(config, 0)
    if message := missing_command(config):
        raise InputError(f"{message}.")
    local_devices(config, ranks)


def local_devices(config: Config, ranks: int, environment: Mapping[str, str] = os.environ) -> list[str]:
    """Returns each replica's CUDA_VISIBLE_DEVICES on this machine: the GPUs after those of the `ranks` ranks.

    They are empty where there is no GPU. Raises `InputError` if there are too few.
    """
    replicas = started_replicas(config)
    present = map(str, range(len(glob.glob("/dev/nvidia[0-9]*"))))
    gpus = [name for name in environment.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",") if name]
    if not (gpus and replicas):
        return [""] * replicas
    size = replica_layout(config, 0).gpus
    first = 0 if config.train.device == "cpu" else ranks
    if first + replicas * size > len(gpus) and first and not shares_gpu(environment):
        raise InputError(
            f"{ranks} ranks and rl.engine.replicas={replicas} of {size} GPUs each need {first + replicas * size} GPUs, "
            f"and this machine has {len(gpus)}. Use fewer, or k3 submit."
        )
    starts = range(first, first + replicas * size, size)
    return [",".join(gpus[(start + index) % len(gpus)] for index in range(size)) for start in starts]
