"""Refuses a job that its GPUs cannot hold, before it waits a day in the queue to find out."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from k3train.config import Config
from k3train.errors import InputError
from k3train.launch.slurm.resources import memory_asked_for
from k3train.launch.slurm.scheduler import node_descriptions
from k3train.orchestrator.origin import read_held_origin
from k3train.planner.counts import MEDIA_SHARE
from k3train.planner.fit import loads
from k3train.planner.hardware import GIB, KINDS, hardware_of, kinds_named
from k3train.planner.layout import world_size
from k3train.planner.trace.sizes import Conditions

_PHASES = {
    "sampling": " while it samples (the cache grows with rl.prompts, rl.answers and data.seq_len)",
    "teacher": " while a teacher's shards are beside the student's",
}


def kinds_asked_for(config: Config) -> set[str]:
    options = config.slurm.options
    asked = kinds_named(options.get("gres", "")) or kinds_named(options.get("constraint", ""))
    return asked or kinds_named(config.slurm.partition or "")


def conditions_of(config: Config, media_share: float = MEDIA_SHARE) -> Conditions:
    """A config can be planned before its teachers are there."""
    sizes = []
    for teacher in config.distill.teachers:
        with suppress(InputError, OSError):
            sizes.append(read_held_origin(config, teacher.path).model)
    return replace(Conditions.of(config, media_share), teachers=tuple(sizes))


def check_fit(config: Config, ranks_per_node: int, gpu: str | None = None) -> list[str]:
    """Gives warnings. Where the job might get one of several kinds of GPU, it is judged by the largest."""
    if gpu:
        hardware_of(gpu)
    if config.train.device == "cpu":
        return []
    if config.draft.tune:
        return ["the memory of draft.tune=true is not checked here. k3 plan CONFIG --rehearse measures it"]
    nodes = node_descriptions(config.slurm.partition)
    offered = [kinds_named(text) for text, _ in nodes if "gpu" in text]
    kinds = (
        {gpu.lower()}
        if gpu
        else kinds_asked_for(config) or (set.union(*offered) if offered and all(offered) else set())
    )
    kind = max(kinds or KINDS, key=lambda name: KINDS[name].memory_gib)
    hardware = KINDS[kind]
    every = list(loads(config, conditions_of(config)))
    fullest = max(every, key=lambda load: load.usage.peak)
    host = max(sum(load.host().values()) for load in every) * ranks_per_node

    stage = f" on pipeline stage {fullest.rank.number}" * (config.parallel.pp > 1)
    phase = next(name for name, usage in fullest.phases.items() if usage is fullest.usage)
    stage += _PHASES.get(phase, "")
    needs = f"the job's tensors need {fullest.usage.peak / GIB:,.1f} GiB of a GPU{stage}"
    has = f"{'each' if kinds else 'even a'} {hardware.name} has {hardware.memory_gib:g} GiB"
    search = f"k3 plan CONFIG --gpus {world_size(config)} --gpu {kind if kinds else 'KIND'} lists the layouts that fit"
    insist = "To submit it anyway, add --force."
    if fullest.usage.peak > hardware.memory_gib * GIB:
        raise InputError(f"{needs}, but {has}. {search}. {insist}")
    gpus = config.slurm.gres_gpus or config.slurm.gpus_per_node or ranks_per_node
    allowed = memory_asked_for(config.slurm, gpus, ranks_per_node, nodes)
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
