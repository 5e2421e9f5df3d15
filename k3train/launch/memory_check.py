"""Refuses a job whose estimated memory does not fit its GPUs or nodes, before it waits a day in the queue."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import replace

from k3train.config import Config
from k3train.config.engine_layout import started_replicas
from k3train.config.flops import MEDIA_SHARE
from k3train.config.parallel_checks import world_size
from k3train.errors import InputError
from k3train.launch.slurm.client import node_kinds
from k3train.launch.slurm.environment import partition_of
from k3train.launch.slurm.resources import NodeRequest
from k3train.orchestrator.pretrained_source import read_held_pretrained
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.engines import Replica
from k3train.planner.fit import PROCESS_BYTES, peak_memories
from k3train.planner.hardware import GIB, KINDS, hardware_of, kinds_named

# For a job on CPUs:
_CPU_PROCESS_BYTES = GIB  # A rank's Python and torch.
_LAUNCHER_BYTES = 2 * GIB  # The agent, the supervisor and its sidecars.
_CPU_PEAK_RATIO = 2  # The size of the heap, which never shrinks, as a multiple of the tensors' peak memory.
# What the error message adds if memory peaks in one of these phases.
_PHASES = {
    "sampling": " while it samples (the cache grows with rl.prompts, rl.answers and data.seq_len)",
    "teacher": " while a teacher's shards are beside the student's",
}


def kinds_asked_for(config: Config) -> set[str]:
    """Returns the kinds of GPU that the config's gres, constraint or partition names."""
    options = config.slurm.options
    asked = kinds_named(options.get("gres", "")) or kinds_named(options.get("constraint", ""))
    return asked or kinds_named(config.slurm.partition or "")


def conditions_of(config: Config, media_share: float = MEDIA_SHARE) -> Conditions:
    """Returns what the memory planner assumes besides the config, with the sizes of the teachers that exist already.

    `media_share` is the share of the tokens that are taken to come from images.
    """
    sources = []
    for teacher in config.distill.teachers:
        with suppress(InputError, OSError):
            sources.append(read_held_pretrained(config, teacher.path))
    return replace(
        Conditions.of(config, media_share),
        teachers=tuple(source.model for source in sources),
        teacher_adapters=tuple(source.lora for source in sources),
    )


def node_bytes(config: Config, ranks_per_node: int) -> float:
    """Returns the host memory that a node's processes need. A job without GPUs has its tensors there too."""
    rank_loads = list(peak_memories(config, conditions_of(config)))
    if config.train.device != "cpu":
        return max(sum(load.host().values()) for load in rank_loads) * ranks_per_node
    rank = max(sum(load.host().values()) - PROCESS_BYTES + _CPU_PEAK_RATIO * load.usage.peak for load in rank_loads)
    return (rank + _CPU_PROCESS_BYTES) * ranks_per_node + _LAUNCHER_BYTES


def node_request(config: Config, gpus: int, ranks_per_node: int) -> NodeRequest:
    """Asks Slurm for the partition's kinds of node, and returns what the job asks of each node."""
    kinds = node_kinds(partition_of(config.slurm))
    needed = functools.cache(functools.partial(node_bytes, config, ranks_per_node))
    return NodeRequest(config.slurm.resolved(), gpus, ranks_per_node, kinds, needed)


def _kinds_offered(request: NodeRequest) -> set[str]:
    """Returns the kinds of GPU in the partition, or none unless every node with GPUs names its kind."""
    offered = [kinds_named(kind.description) for kind in request.kinds if "gpu" in kind.description]
    return set.union(*offered) if offered and all(offered) else set()


def check_fit(config: Config, ranks_per_node: int, gpu: str | None = None) -> list[str]:
    """Raises `InputError` if the job cannot fit in memory, and returns warnings if it barely does.

    `gpu` names the kind of GPU. Where the job might get one of several kinds, it is judged by the largest.
    """
    if gpu:
        hardware_of(gpu)
    if config.train.device == "cpu":
        return []
    if config.draft.tune:
        return ["the memory of draft.tune=true is not checked here. k3 plan CONFIG --rehearse measures it"]
    gpus = config.slurm.gres_gpus or config.slurm.gpus_per_node or ranks_per_node
    request = node_request(config, gpus, ranks_per_node)
    kinds = {gpu.lower()} if gpu else kinds_asked_for(config) or _kinds_offered(request)
    kind = max(kinds or KINDS, key=lambda name: KINDS[name].memory_gib)
    hardware = KINDS[kind]
    if started_replicas(config):
        try:
            Replica.of(config, replace(hardware, gpus_per_node=gpus))
        except InputError as error:
            raise InputError(f"{error} To submit it anyway, add --force.") from None
    rank_loads = list(peak_memories(config, conditions_of(config)))
    fullest = max(rank_loads, key=lambda load: load.usage.peak)
    host = max(sum(load.host().values()) for load in rank_loads) * ranks_per_node

    where = f" on pipeline stage {fullest.rank.number}" if config.parallel.pp > 1 else ""
    phase = next(name for name, usage in fullest.phases.items() if usage is fullest.usage)
    where += _PHASES.get(phase, "")
    needs = f"the job's tensors need {fullest.usage.peak / GIB:,.1f} GiB of a GPU{where}"
    has = f"{'each' if kinds else 'even a'} {hardware.name} has {hardware.memory_gib:g} GiB"
    search = f"k3 plan CONFIG --gpus {world_size(config)} --gpu {kind if kinds else 'KIND'} lists the layouts that fit"
    insist = "To submit it anyway, add --force."
    if fullest.usage.peak > hardware.memory_gib * GIB:
        raise InputError(f"{needs}, but {has}. {search}. {insist}")
    allowed = request.memory()
    if GIB < allowed < host:  # A site that does not schedule memory declares 1 MiB.
        short = f"the job needs {host / GIB:,.0f} GiB of a node's memory, but has {allowed / GIB:,.0f} GiB"
        raise InputError(f"{short}. If a node has more, ask for it with slurm.options.mem; or {search}. {insist}")
    if fullest.usage.peak > hardware.usable_bytes:
        return [f"{needs}, and {has}. That leaves little for CUDA, NCCL and fragmentation. {search}"]
    least = min((KINDS[name] for name in kinds or KINDS), key=lambda other: other.memory_gib)
    if fullest.usage.peak > least.usable_bytes:
        return [
            f"{needs}, which is too much for {least.name}s. Say which kind it will get with --gpu, to have that checked"
        ]
    return []
