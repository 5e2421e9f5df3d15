"""the rehearsal of full-size recipes, beside the plan. RECIPES names others, or all"""

from __future__ import annotations

import itertools
import os
import resource
from pathlib import Path

import torch

from benchmarks.measure import report
from k3train import load_config
from k3train.config import Config, recipes
from k3train.config.parallel_checks import fit_to_ranks
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.dry_run.measuring import measure_step
from k3train.planner.dry_run.rehearse import rehearse
from k3train.planner.fit import peak_memories
from k3train.planner.hardware import GIB, hardware_of
from tests.support.ranks import new_module, on_ranks


def allocator_peak(config: Config) -> int:
    """By the allocator's own record, with no meter in the way. It has the kernels' workspaces too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        module = new_module(config)
        module.start()
        for _ in range(2):
            module.train_step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def full_size(name: str) -> None:
    config = load_config(name, ["data.sources=[unused]"])
    config = fit_to_ranks(config, config.slurm.nodes * config.slurm.gpus_per_node, name)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    found = rehearse(config)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    took = f"{found['seconds']:.0f} s ({busy:.0f} s of CPU), at most {after.ru_maxrss / 1e6:.1f} GB a process"
    report(f"{name}: the rehearsal takes", took, "300 s, 16 GB")
    peak = max(stage["peak_bytes"] for stage in found["stages"])
    report(f"{name}: peak", f"{peak / GIB:.1f} GiB", f"under {hardware_of('h100').usable_bytes / GIB:.1f} GiB")
    planned = max(load.usage.peak for load in peak_memories(config, Conditions.of(config)))
    report(f"{name}: the plan's peak over the rehearsal's", f"{planned / peak:.3f}", "0.9 to 1.1")


def main(_: Path) -> None:
    names = os.environ.get("RECIPES", "k3-pretrain").split()
    for name in [name for name in recipes() if name.startswith("k3-")] if names == ["all"] else names:
        full_size(name)
    config = load_config("tiny", ["data.seq_len=512", "train.global_batch=3"])
    (metered,) = on_ranks(1, measure_step, config)
    (allocated,) = on_ranks(1, allocator_peak, config)
    report("tiny: the meter's peak over the allocator's", f"{metered['peak_bytes'] / allocated:.3f}")
