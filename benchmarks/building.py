"""how long one rank of the full model takes to shard its weights and plan Muon, as the job grows"""

from __future__ import annotations

import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measure import report
from k3train import load_config
from k3train.optim.optimizer import Optimizer
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel


def seconds(ranks: int, pp: int) -> float:
    """Returns the CPU time to build one rank, on the fake process group and with weights that have no storage."""
    layout = [f"parallel.dp={ranks // pp}", f"parallel.pp={pp}", "parallel.ep=64", "parallel.sharding=zero3"]
    config = load_config("tiny", ["model.preset=k3", "train.dtype=bfloat16", *layout])
    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2 + 5, world_size=ranks)
    began = time.process_time()
    mesh = Mesh(config.parallel, torch.device("cpu"))
    mesh.device = torch.device("meta")
    Optimizer(ParallelModel(config, mesh))
    spent = time.process_time() - began
    dist.destroy_process_group()
    return spent


def main(folder: Path) -> None:
    seconds(512, 8)  # The first also loads code.
    for pp in (8, 1):
        times = {ranks: seconds(ranks, pp) for ranks in (1024, 4096, 16384)}
        each = ", ".join(f"{spent:.1f} CPU s at {ranks:,} ranks" for ranks, spent in times.items())
        report(f"building a rank under pp={pp}", f"{each}: {times[16384] / times[1024]:.1f} times", "under 16 times")
