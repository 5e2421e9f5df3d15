"""Times each rank's compute, waiting and data in one step of a few, and reports a slow host."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from k3train.model.moe import Experts
from k3train.monitoring.straggler_detector import RankTimes, StragglerDetector
from k3train.orchestrator.train_module import TrainModule
from k3train.parallel.comm_timer import waits
from k3train.rundir.events import SlowHostFound
from k3train.rundir.reporter import RankReporter
from k3train.rundir.timing import write_timing
from k3train.storage.timeouts import in_background

_SECONDS_BETWEEN_WRITES = 5.0
_LAST_WRITE_SECONDS = 1.0


class StragglerCallback:
    """All ranks call it together. `nodes` names each rank's on rank 0."""

    def __init__(self, trainer: TrainModule, link: RankReporter, nodes: Sequence[str]) -> None:
        self._trainer = trainer
        self._link = link
        self._settings = trainer.config.resilience
        self._experts = [module for _, module in trainer.model.modules(Experts)]
        sample = bool(trainer.config.rl.tasks)
        self._slowness = StragglerDetector(nodes, trainer.mesh.pp.size, self._settings.slow_host_ratio, sample=sample)
        self._flagged: set[str] = set()
        self._unwritten: int | None = None  # A step.
        self._writing: Future[None] | None = None
        self._written_at = -math.inf

    def forget(self) -> None:
        """The steps that follow are of another size."""
        self.flush()
        self._slowness.forget()

    def around(self, train_step: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        trainer = self._trainer
        every = self._settings.timing_every_steps
        if not every or (trainer.step + 1) % every:
            return train_step()
        rows = list[int]()
        world = trainer.mesh.world

        def count(experts: Experts, arguments: tuple[Tensor, ...]) -> None:
            rows.append(len(arguments[0]) * experts.training)

        with ExitStack() as stack:
            for experts in self._experts:
                stack.enter_context(experts.register_forward_pre_hook(count))
            stack.enter_context(waits.measured(trainer.mesh.device))
            line = train_step()
        compute = max(line["seconds"] - waits.seconds - trainer.data_seconds, 0.0)
        own = RankTimes(compute, waits.seconds, trainer.data_seconds, sum(rows), trainer.own_megaflops)
        table = torch.zeros(len(own), world.size, device=trainer.mesh.device)
        table[:, world.rank] = torch.tensor(own)
        world.all_reduce(table)
        return line if world.rank else line | self._judge(RankTimes(*table.cpu().double().numpy()))

    def _judge(self, sample: RankTimes) -> dict[str, float]:
        figures = self._slowness.add(sample)
        self._unwritten = self._trainer.step
        if host := next((host for host in self._slowness.slow_hosts() if host.node not in self._flagged), None):
            self._flagged.add(host.node)
            swap = self._settings.replace_slow_hosts
            self._link.record(
                SlowHostFound(step=self._trainer.step, node=host.node, ranks=host.ranks, ratio=host.ratio, swap=swap)
            )
        if host or time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self._write()
        return figures

    def _write(self) -> None:
        """A file system that is slow or full costs the picture, and no step."""
        if self._unwritten is not None and (self._writing is None or self._writing.done()):
            header = {"step": self._unwritten, "attempt": self._link.attempt, "time": time.time()}
            write = functools.partial(write_timing, self._link.run, header | self._slowness.picture())
            self._writing = in_background(write)
            self._written_at = time.monotonic()
            self._unwritten = None

    def flush(self) -> None:
        for _ in range(2):
            self._write()
            wait(filter(None, [self._writing]), _LAST_WRITE_SECONDS)
