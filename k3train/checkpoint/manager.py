"""`CheckpointManager`: the training loop's interface for saving and resuming.

After each step, rank 0's `SavePolicy` decides what is due, and one small all-reduce tells every rank. For a save, each
rank copies its tensors into a *snapshot* in host memory. Background threads then write that to the ``local`` tier (the
nodes' memory or disks) or the ``shared`` tier (the run directory), and upload it to the ``remote`` tier.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from k3train.checkpoint.async_writer import AsyncShardWriter
from k3train.checkpoint.coordination import broadcast_from_rank0
from k3train.checkpoint.dcp import SnapshotWriter
from k3train.checkpoint.index import gather_index
from k3train.checkpoint.local_tier import LocalTier
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.resume import Resume
from k3train.checkpoint.save_policy import SaveDecision, SavePolicy
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.errors import RollingBack, StorageOutage
from k3train.model.shard import TensorShard
from k3train.rundir.anomalies import AnomalyLog
from k3train.rundir.reporter import RankReporter
from k3train.storage.timeouts import in_background


class CheckpointManager:
    """Saves checkpoints in the background, and resumes from them. A step waits only for a copy into host memory.

    All ranks must call every method together. The order is `resume`, `begin`, `after_step` for each step, and `finish`.

    `shards` are this rank's live tensor shards. `state_dict` is called before each save: it brings them up to date, and
    returns the rest of the state, for ``state.json``.
    """

    def __init__(
        self,
        config: Config,
        reporter: RankReporter,
        device: torch.device,
        shards: Mapping[str, TensorShard],
        state_dict: Callable[[], dict[str, Any]],
    ) -> None:
        self._config = config
        self._reporter = reporter
        self._device = device
        self._state_dict = state_dict
        settings = config.checkpoint
        self._snapshot_writer = SnapshotWriter(shards)
        index = gather_index(self._snapshot_writer.written)
        self._local_tier = LocalTier(reporter, settings.local_dir) if settings.local_dir else None
        self._shard_writer = AsyncShardWriter(config, reporter, self._snapshot_writer.snapshot, self._local_tier)
        self._policy = SavePolicy(reporter, config, index) if index else None  # Only rank 0 has one.
        # These counts are the same on all ranks. They name the store keys of each save and upload.
        self._saves = 0
        self._uploads = 0
        self._local_step = 0  # The newest committed node-local step that this rank knows of.
        self._background: list[Future[None]] = []
        self._local_pruning: Future[None] | None = None
        # Called on all ranks, with the step, when any rank reports corrupted weights.
        self.on_corruption: Callable[[int], None] = lambda step: None
        # Whether ``k3 profile`` waits for a trace. It travels in the `SaveDecision`, to spare a collective.
        self.profile_is_requested = False

    @property
    def anomalies(self) -> AnomalyLog | None:
        """The run's anomaly log on rank 0, and None on other ranks."""
        return self._policy.committer.anomalies if self._policy else None

    def resume(self, load: Callable[[CheckpointReader], None]) -> Checkpoint | None:
        """Calls `load` on checkpoints, newest first, until one loads on every rank. Returns that one, if any."""
        return Resume(self._reporter, self._config.checkpoint, self._local_tier).run(load)

    def keep_rollback_target(self, step: int | None) -> None:
        """Protects a rollback target from pruning: the newest checkpoint at or before `step`, and all later ones."""
        if self._policy:
            self._policy.committer.rollback_target = step

    def begin(self, step: int) -> None:
        """Starts any save or upload that was missed earlier. Call it once the state of `step` is loaded or made."""
        self._carry_out(step, self._policy.at_start(step) if self._policy else SaveDecision())

    def after_step(self, step: int, *, steady: bool, corrupted: bool = False) -> bool:
        """Starts any save or upload that is due, and returns whether the run should stop.

        While the run is not `steady` it may be diverging, and only requested saves are made. A signal to any one rank
        stops all. If any rank passes `corrupted`, for weights that it found damaged, all call `on_corruption`. Raises
        `RollingBack` if a rollback is requested.
        """
        decision = self._policy.after_step(step, steady) if self._policy else SaveDecision()
        stop = decision.stop or self._reporter.signalled()
        decision = self._carry_out(step, replace(decision, stop=stop, corrupted=corrupted))
        if decision.roll_back:
            raise RollingBack(f"the ranks leave step {step} for a rollback")
        self.profile_is_requested = decision.profile
        return decision.stop

    def finish(self, step: int) -> None:
        """Saves `step` to the shared file system unless it is there, and waits for the uploads.

        A job that is about to be requeued leaves the uploads to its next start. Raises `StorageOutage` if a tier has
        failed for too long.
        """
        reporter = self._reporter
        decision = SaveDecision(pruning=True)  # Until the first all-reduce, assume that some node is pruning.
        while not decision.done:
            reporter.set_deadline("main", "its last save", self._config.resilience.hang_timeout_seconds)
            will_requeue = reporter.requeues and reporter.signalled() and step < self._config.train.steps
            proposed = SaveDecision()
            if self._policy:
                proposed = self._policy.at_end(step, skip_uploads=will_requeue, nodes_are_pruning=decision.pruning)
            decision = self._carry_out(step, proposed)
        self._raise_if_outage()

    def _raise_if_outage(self) -> None:
        if outage := broadcast_from_rank0(lambda: self._policy.outage if self._policy else None):
            raise StorageOutage(outage)

    def _carry_out(self, step: int, proposed: SaveDecision) -> SaveDecision:
        """Combines this rank's `proposed` decision with the others', starts what that asks for, and returns it."""
        self._raise_background_errors()
        is_pruning = self._local_pruning is not None and not self._local_pruning.done()
        decision = replace(proposed, pruning=is_pruning).all_reduce(self._device)
        if decision.corrupted:
            self.on_corruption(step)  # Before this step's save, which could displace the rollback target.
        if decision.outage:
            self._raise_if_outage()
        if self._local_tier and (decision.save_local or decision.local_step > self._local_step):
            # Delete what a newer commit has displaced. Before a save, also delete what failed saves have left.
            self._local_step = decision.local_step
            before = step if decision.save_local else decision.local_step
            self._local_pruning = in_background(functools.partial(self._local_tier.prune, decision.local_step, before))
            decision = replace(decision, pruning=True)
        if decision.tiers:
            self._save(step, decision.tiers)
        if decision.upload_step:
            self._uploads += 1
            self._run_in_background(self._shard_writer.upload, decision.upload_step, self._uploads)
        return decision

    def _raise_background_errors(self) -> None:
        """Forgets the background tasks that have ended, and raises the error of any that failed."""
        for ended in [future for future in self._background if future.done()]:
            self._background.remove(ended)
            ended.result()

    def _save(self, step: int, tiers: list[str]) -> None:
        """Takes the snapshot, and starts the threads that write and commit it."""
        began = time.perf_counter()
        self._reporter.set_deadline(
            "main", f"its snapshot of step {step}", self._config.resilience.save_timeout_seconds
        )
        state = self._state_dict()
        self._snapshot_writer.take_snapshot()
        self._saves += 1
        if self._policy:
            stall_seconds = time.perf_counter() - began
            self._run_in_background(self._policy.committer.commit, step, self._saves, tiers, state, stall_seconds)
        self._run_in_background(self._shard_writer.save, step, self._saves, tiers)

    def _run_in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        self._background.append(in_background(functools.partial(work, *arguments)))
