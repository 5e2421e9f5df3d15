"""A run's checkpoints as the step loop sees them. A step waits for a copy of the state in memory, and for no more."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from k3train.checkpoint.async_writer import AsyncShardWriter
from k3train.checkpoint.coordination import from_first_rank
from k3train.checkpoint.index import gather_index
from k3train.checkpoint.local_tier import LocalTier
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.resume import Resume
from k3train.checkpoint.save_policy import SaveDecision, SavePolicy
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.checkpoint.writer import SnapshotWriter
from k3train.config import Config
from k3train.errors import RollingBack, StorageOutage
from k3train.model.shard import TensorShard
from k3train.rundir.anomalies import AnomalyLog
from k3train.rundir.reporter import RankReporter
from k3train.storage.timeouts import in_background


class CheckpointManager:
    """All ranks call every method together.

    `pieces` are the live tensors. `capture` brings them up to date, and gives the rest of the state.
    """

    def __init__(
        self,
        config: Config,
        link: RankReporter,
        device: torch.device,
        pieces: Mapping[str, TensorShard],
        capture: Callable[[], dict[str, Any]],
    ) -> None:
        self._config = config
        self._link = link
        self._device = device
        self._capture = capture
        settings = config.checkpoint
        self._saver = SnapshotWriter(pieces)
        index = gather_index(self._saver.written)
        self._nodes = LocalTier(link, settings.local_dir) if settings.local_dir else None
        self._courier = AsyncShardWriter(config, link, self._saver.snapshot, self._nodes)
        self._schedule = SavePolicy(link, config, index) if index else None
        self._saves = self._uploads = self._local_step = 0
        self._background: list[Future[None]] = []
        self._tidying: Future[None] | None = None
        self.on_corruption: Callable[[int], None] = lambda step: None
        self.trace_is_requested = False  # It comes with the orders, so that it needs no collective of its own.

    @property
    def anomalies(self) -> AnomalyLog | None:
        """Only rank 0 has it."""
        return self._schedule.commits.anomalies if self._schedule else None

    def resume(self, load: Callable[[CheckpointReader], None]) -> Checkpoint | None:
        return Resume(self._link, self._config.checkpoint, self._nodes).run(load)

    def keep_way_back(self, step: int | None) -> None:
        """Nothing is pruned from the newest checkpoint at or before `step` onward."""
        if self._schedule:
            self._schedule.commits.way_back = step

    def begin(self, step: int) -> None:
        """Once the state is that of `step`, by a resume or afresh."""
        self._obey(step, self._schedule.resumed(step) if self._schedule else SaveDecision())

    def after_step(self, step: int, *, steady: bool, corrupted: bool = False) -> bool:
        """Begins whatever is due, and gives whether to stop.

        A signal to any one rank counts, and so does any one that has found its weights `corrupted`.
        """
        orders = self._schedule.after_step(step, steady) if self._schedule else SaveDecision()
        stop = orders.stop or int(self._link.signalled())
        orders = self._obey(step, orders._replace(stop=stop, corrupted=int(corrupted)))
        if orders.roll_back:
            raise RollingBack(f"the ranks leave step {step} for a rollback")
        self.trace_is_requested = bool(orders.trace)
        return bool(orders.stop)

    def finish(self, step: int) -> None:
        """Returns once `step` is on the shared file system. If the job will start again, uploads are left for then."""
        link = self._link
        orders = SaveDecision(untidy=1)
        while not orders.done:
            link.expect("main", "its last save", self._config.resilience.hang_timeout_seconds)
            hurry = link.requeues and link.signalled() and step < self._config.train.steps
            own = (
                self._schedule.at_end(step, hurry=hurry, untidy=bool(orders.untidy))
                if self._schedule
                else SaveDecision()
            )
            orders = self._obey(step, own)
        self._raise_outage()

    def _raise_outage(self) -> None:
        if outage := from_first_rank(lambda: self._schedule and self._schedule.outage):
            raise StorageOutage(outage)

    def _obey(self, step: int, own: SaveDecision) -> SaveDecision:
        for ended in [future for future in self._background if future.done()]:
            self._background.remove(ended)
            ended.result()
        own = own._replace(untidy=int(self._tidying is not None and not self._tidying.done()))
        votes = torch.tensor(own, device=self._device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        orders = SaveDecision(*votes.tolist())
        if orders.corrupted:
            self.on_corruption(step)  # Before this step's save, which could displace the way back.
        if orders.give_up:
            self._raise_outage()
        if self._nodes and (orders.local or orders.local_step > self._local_step):
            # What a newer commit has displaced, and before a save also what failed ones have left.
            self._local_step = orders.local_step
            before = step if orders.local else orders.local_step
            self._tidying = in_background(functools.partial(self._nodes.drop, orders.local_step, before))
            orders = orders._replace(untidy=1)
        if orders.tiers:
            self._save(step, orders.tiers)
        if orders.upload:
            self._uploads += 1
            self._start(self._courier.upload, orders.upload, self._uploads)
        return orders

    def _save(self, step: int, tiers: list[str]) -> None:
        began = time.perf_counter()
        self._link.expect("main", f"its snapshot of step {step}", self._config.resilience.save_timeout_seconds)
        state = self._capture()
        self._saver.take_snapshot()
        self._saves += 1
        if self._schedule:
            self._start(
                self._schedule.commits.see_through, step, self._saves, tiers, state, time.perf_counter() - began
            )
        self._start(self._courier.save, step, self._saves, tiers)

    def _start(self, work: Callable[..., None], *arguments: Any) -> None:
        self._background.append(in_background(functools.partial(work, *arguments)))
