"""validation loss of demo, tuned from one checkpoint: as it is, quantized after training, and trained quantized"""

from __future__ import annotations

import os
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.measure import report
from k3train import load_config
from k3train.config import Config
from k3train.orchestrator.distributed import join
from tests.support.ranks import new_module

_SHARED_STEPS = 80
_TUNING_STEPS = 40


def losses(config: Config) -> list[float]:
    """Returns the three validation losses. Both branches see the same batches at the same learning rates."""
    module = new_module(config)
    module.start()
    for _ in range(_SHARED_STEPS):
        module.train_step()
    fork = {name: shard.data.clone() for name, shard in module.checkpoint_shards.items()}
    found = []
    plain = config
    quantized = config.replace(train={"qat": True})
    for trained, validated in ((plain, (plain, quantized)), (quantized, (quantized,))):
        branch = new_module(trained)
        branch.start()
        branch.step = _SHARED_STEPS
        for name, shard in branch.checkpoint_shards.items():
            shard.data.copy_(fork[name])
        for _ in range(_TUNING_STEPS):
            branch.train_step()
        for validation_config in validated:
            branch.config = validation_config
            found.append(branch.validate())
        branch.close()
    module.close()
    return found


def main(_: Path) -> None:
    config = load_config("demo", [f"train.steps={_SHARED_STEPS + _TUNING_STEPS}", "train.eval_sequences=256"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    join(config, torch.device("cpu"), dist.HashStore(), 0, 1)
    plain, afterwards, aware = losses(config)
    dist.destroy_process_group()
    report("no quantization", f"{plain:.4f}")
    report("quantized after training", f"{afterwards:.4f} ({afterwards - plain:+.4f})")
    report(f"trained quantized for the last {_TUNING_STEPS} steps", f"{aware:.4f} ({aware - plain:+.4f})")
