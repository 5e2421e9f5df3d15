"""a save of over 1 GB beside a plain copy in memory, and beside a plain write to the same disk"""

from __future__ import annotations

import os
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import k3train
from benchmarks.measure import report, seconds
from k3train.checkpoint.manager import CheckpointManager
from k3train.orchestrator.distributed import join
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.mesh import Mesh
from k3train.rundir import RunDir
from k3train.rundir.events import Saved
from k3train.rundir.lease import Lease
from k3train.rundir.reporter import RankReporter

_SIZES = ["model.hidden_size=1024", "model.num_experts=96", "checkpoint.every_steps=1", "checkpoint.keep=99"]
_ROUNDS = 5


def plain_write(file: Path, data: memoryview) -> None:
    with open(file, "wb") as stream:
        stream.write(data)
        os.fsync(stream.fileno())


def main(folder: Path) -> None:
    config = k3train.load_config("small", [*_SIZES, f"run.dir={folder}/run"])
    device = torch.device("cpu")
    run = RunDir(config.run.dir)
    run.create()
    lease = Lease(run, lambda _: True, None, 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    join(config, device, dist.HashStore(), 0, 1)
    module = LMTrainModule(config, Mesh(config.parallel, device))
    module.start()
    for piece in module.optimizer.state().values():
        piece.data.copy_(torch.rand(piece.data.shape))  # Untouched zeros are all one page, and copy faster.
    store = CheckpointManager(
        config, RankReporter(run, lease.number), device, module.checkpoint_shards, module.state_dict
    )
    size = sum(piece.data.nbytes for piece in module.checkpoint_shards.values())
    source = torch.randint(256, (size,), dtype=torch.uint8)
    target = torch.zeros(size, dtype=torch.uint8)

    rounds = []
    for module.step in range(1, _ROUNDS + 1):
        copy = seconds(partial(target.copy_, source))
        write = seconds(partial(plain_write, folder / f"plain-{module.step}", source.numpy().data))
        stall = seconds(partial(store.after_step, module.step, steady=True))
        while len(saves := [event for event in run.events.entries() if isinstance(event, Saved)]) < module.step:
            time.sleep(0.05)
        rounds.append((copy, stall, write, saves[-1].seconds - stall))
    copy, stall, write, background = map(statistics.median, zip(*rounds, strict=True))
    report(f"state, in {len(module.checkpoint_shards)} tensors", f"{size / 1e9:.2f} GB")
    report(f"the step's stall ({stall:.3f} s) over a plain copy", f"{stall / copy:.2f}", "at most 1.5")
    speed = f"background write, to its commit ({size / background / 1e9:.2f} GB/s)"
    report(f"{speed}, over a plain one", f"{write / background:.0%}", "80%")
    module.close()
    lease.release("stopped", None)
    dist.destroy_process_group()
