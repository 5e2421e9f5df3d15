"""Finds stragglers: hosts whose ranks compute more slowly than the others, and so hold up every step.

A step takes equally long on all ranks, since the fast ones wait for the slow. So each rank subtracts the time that it
has waited for communication and for data, and rank 0 compares the compute times that remain.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack

import torch
from torch import Tensor

from k3train.model.moe import Experts
from k3train.monitoring.straggler_detector import RankTimes, StragglerDetector
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.orchestrator.callbacks.profiler import ProfilerCallback
from k3train.parallel.comm_timer import waits
from k3train.rundir.events import SlowHostFound
from k3train.rundir.timing import write_timing
from k3train.storage.timeouts import in_background

_SECONDS_BETWEEN_WRITES = 5.0
_FLUSH_TIMEOUT_SECONDS = 1.0


class StragglerCallback(Callback):
    """Times every rank's compute, waiting and data loading in some steps, and reports a slow host from rank 0.

    On rank 0, `nodes` has the node of each rank. Steps that warm up or that `profiler` traces are not timed.
    """

    def __init__(self, trainer: TrainerView, nodes: Sequence[str], profiler: ProfilerCallback) -> None:
        self._reporter = trainer.reporter
        self._settings = trainer.config.resilience
        self._profiler = profiler
        self._experts = [module for _, module in trainer.model.modules(Experts)]
        self._detector = StragglerDetector(
            nodes, trainer.mesh.pp.size, self._settings.slow_host_ratio, sample=bool(trainer.config.rl.tasks)
        )
        self._measuring: ExitStack | None = None  # The hooks and the timer of the step that is being timed.
        self._expert_rows = 0  # The rows that this rank's experts have computed in that step.
        self._reported_nodes: set[str] = set()
        self._unwritten_step: int | None = None
        self._write: Future[None] | None = None
        self._written_at = -math.inf

    def pre_step(self, trainer: TrainerView) -> None:
        if trainer.is_warmup_step:
            # The steps from here on may have another size, so earlier times cannot be compared with theirs.
            self._flush()
            self._detector.forget()
            return
        every = self._settings.timing_every_steps
        if self._profiler.is_tracing or not every or trainer.step % every:
            return
        self._expert_rows = 0
        self._measuring = ExitStack()
        for experts in self._experts:
            self._measuring.enter_context(experts.register_forward_pre_hook(self._count_expert_rows))
        self._measuring.enter_context(waits.measured(trainer.device))

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        if self._measuring is None:
            return
        self._stop_measuring()
        module = trainer.module
        compute_seconds = max(metrics["seconds"] - waits.seconds - module.data_seconds, 0.0)
        own = RankTimes(compute_seconds, waits.seconds, module.data_seconds, self._expert_rows, module.own_megaflops)
        table = torch.zeros(len(own), trainer.world_size, device=trainer.device)
        table[:, trainer.rank] = torch.tensor(own)
        trainer.mesh.world.all_reduce(table)
        if trainer.rank == 0:
            metrics.update(self._detector.add(RankTimes(*table.cpu().double().numpy())))
            self._report(trainer.step)

    def close(self) -> None:
        self._stop_measuring()
        self._flush()

    def _count_expert_rows(self, experts: Experts, arguments: tuple[Sequence[Tensor], ...]) -> None:
        if experts.training and not experts.activations.is_recomputing():
            self._expert_rows += sum(map(len, arguments[0]))

    def _stop_measuring(self) -> None:
        if self._measuring is not None:
            self._measuring.close()
            self._measuring = None

    def _report(self, step: int) -> None:
        """Records a newly found slow host, and writes ``timing.json`` if that is due."""
        self._unwritten_step = step
        host = next((host for host in self._detector.slow_hosts() if host.node not in self._reported_nodes), None)
        if host:
            self._reported_nodes.add(host.node)
            swap = self._settings.replace_slow_hosts
            self._reporter.record(
                SlowHostFound(step=step, node=host.node, ranks=host.ranks, ratio=host.ratio, swap=swap)
            )
        if host or time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self._start_write()

    def _start_write(self) -> None:
        """Writes ``timing.json`` in the background, so that a slow or full file system delays no step."""
        is_writing = self._write is not None and not self._write.done()
        if self._unwritten_step is None or is_writing:
            return
        header = {"step": self._unwritten_step, "attempt": self._reporter.attempt, "time": time.time()}
        timing = header | self._detector.diagnosis()
        self._write = in_background(functools.partial(write_timing, self._reporter.run, timing))
        self._written_at = time.monotonic()
        self._unwritten_step = None

    def _flush(self) -> None:
        """Writes the newest times. The first round may only wait for an older write to end."""
        for _ in range(2):
            self._start_write()
            if self._write is not None:
                wait([self._write], _FLUSH_TIMEOUT_SECONDS)
