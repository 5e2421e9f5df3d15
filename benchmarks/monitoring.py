"""all callbacks and logging, as a share of a step of small on two ranks"""

from __future__ import annotations

import functools
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.measure import report, seconds
from k3train import load_config
from k3train.config import Config
from k3train.data.sources import prepared
from k3train.monitoring.straggler_detector import SAMPLES, RankTimes, StragglerDetector
from k3train.orchestrator.callbacks import model_stats
from k3train.orchestrator.distributed import join
from k3train.orchestrator.trainer import Trainer
from k3train.parallel.comm_timer import CommTimer, waits
from k3train.parallel.mesh import Mesh
from k3train.rundir import RunDir
from k3train.rundir.lease import Lease
from k3train.rundir.reporter import RankReporter

_RANKS = 2
_STEPS = 3


def _rank(rank: int, config: Config, attempt: int, folder: Path) -> None:
    """Runs one rank, and adds up the CPU time that a step spends outside the training itself.

    The difference between steps with and without monitoring would be smaller than their noise.
    """
    torch.set_num_threads(1)
    device = torch.device("cpu")
    spent = Counter[tuple[int, str]]()
    join(config, device, dist.FileStore(str(folder / "store"), _RANKS), rank, _RANKS)
    trainer: Any = Trainer(config, Mesh(config.parallel, device), RankReporter(RunDir(config.run.dir), attempt))
    module = trainer.module
    step = 0

    def count(owner: Any, name: str, category: str) -> None:
        real: Callable[..., Any] = getattr(owner, name)

        @functools.wraps(real)
        def counted(*args: Any, **kwargs: Any) -> Any:
            began = time.thread_time()
            try:
                return real(*args, **kwargs)
            finally:
                spent[step, category] += time.thread_time() - began

        setattr(owner, name, counted)

    count(trainer, "_train_step", "all")
    count(trainer, "_checkpoint_if_due", "all")
    count(module, "forward_backward", "training")
    count(module.optimizer, "step", "training")
    # Monitoring that runs inside the calls that count as training.
    for name in ("_after_router", "_before_attention", "_before_mlp", "_before_output"):
        count(model_stats._StatsCollector, name, "within")
    for name in ("__enter__", "__exit__"):
        count(CommTimer, name, "within")
    trainer._set_up()
    for step in range(1, _STEPS + 1):  # noqa: B007
        trainer._train_step()
        trainer._checkpoint_if_due()
    assert waits.seconds > 0
    if rank == 0:
        for number, what in (
            (2, "an ordinary step: metrics log, spike check, weight checksums"),
            (3, "with timing, model statistics and hashes"),
        ):
            training = spent[number, "training"] - spent[number, "within"]
            monitoring = spent[number, "all"] - training
            report(what, f"{monitoring / training:.2%} ({1000 * monitoring:.0f} ms of {training:.1f} s)", "under 1%")
    module.close()
    dist.barrier()


def _detection_seconds(ranks: int) -> float:
    """Returns the seconds that rank 0 needs to look for stragglers among so many ranks."""
    detector = StragglerDetector([f"node{rank // 8}" for rank in range(ranks)], 8, 1.25)
    sample = RankTimes(*np.random.default_rng(0).uniform(1, 1.1, (len(RankTimes._fields), ranks)))
    times = [
        seconds(lambda: (detector.add(sample), detector.slow_hosts(), detector.diagnosis())) for _ in range(2 * SAMPLES)
    ]
    return min(times[SAMPLES:])


def main(folder: Path) -> None:
    settings = ["train.device=cpu", "train.eval_sequences=0", f"parallel.dp={_RANKS}", f"parallel.ep={_RANKS}"]
    last = [f"train.steps={_STEPS}", f"resilience.timing_every_steps={_STEPS}"]  # The last step has every check.
    config = load_config("small", [*settings, *last, f"run.dir={folder / 'monitored'}"])
    prepared(config.data.sources[0].path)
    run = RunDir(config.run.dir)
    run.create()
    lease = Lease(run, lambda _: True, None, 0)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, (config, lease.number, folder), _RANKS)
    lease.release("finished", None)
    report("rank 0 judges the times of 4,096 ranks", f"{1000 * _detection_seconds(4096):.1f} ms")
