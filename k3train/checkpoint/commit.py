"""Commits a save on rank 0, in a background thread: collects the ranks' receipts, writes the manifest, and prunes.

A *receipt* is a rank's report that it has written its shard file, or why it could not. A folder counts as a checkpoint
only once it has its manifest, which is written last. The ``local`` tier is on the nodes' own memory or disks, and the
``shared`` tier is in the run directory.
"""

from __future__ import annotations

import bisect
import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from k3train.checkpoint.coordination import Receipt, StoreGather, summarize_receipts
from k3train.checkpoint.shards import shard_name
from k3train.checkpoint.store import retention
from k3train.checkpoint.store.holds import hold_if_due_for_benchmarks, release_unneeded_holds
from k3train.checkpoint.store.tiers import INDEX, LOCAL, SHARED, STATE, Checkpoint, Tier, file_entry
from k3train.checkpoint.tier_state import TierSaveState
from k3train.config import Config
from k3train.errors import InputError, K3Error
from k3train.rundir.anomalies import Anomaly, AnomalyLog, open_anomalies
from k3train.rundir.events import NodeCannotSave, PruneFailed, Saved, SaveFailed, SaveUnmirrored
from k3train.rundir.lease import confirm_lease
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import awaited_steps
from k3train.storage.timeouts import in_background


class Committer:
    """Turns the shard files that the ranks write into committed checkpoints, in the local and shared tiers.

    `index` is the content of ``index.json``. `on_shared_commit` is called after each commit in the shared tier.
    """

    def __init__(
        self, reporter: RankReporter, config: Config, index: bytes, on_shared_commit: Callable[[], None]
    ) -> None:
        self._reporter = reporter
        self._settings = config.checkpoint
        self._index = index
        self._on_shared_commit = on_shared_commit
        self._config = config
        self.anomalies = AnomalyLog(reporter.run)
        self._timeout = config.resilience.save_timeout_seconds
        self._tiers = {LOCAL: Tier.local(reporter.run), SHARED: Tier.shared(reporter.run)}
        self.tier_states = {LOCAL: TierSaveState(), SHARED: TierSaveState()}
        self.rollback_target: int | None = None  # Pruning keeps the newest checkpoint at or before this step.
        self.snapshot_is_free = threading.Event()  # Set while no rank needs the host copy of its tensors.
        self.snapshot_is_free.set()
        self._warning: str | None = None  # The last local save's warning about missing copies.
        self._pruning_locks = {name: threading.Lock() for name in self._tiers}
        self._pruning_failures: dict[str, list[str]] = {name: [] for name in self._tiers}  # Of each tier's last.
        self._prunings: set[Future[None]] = set()
        # For each node whose shared writes fail while others' succeed, when that began.
        self._failing_since: dict[str, float] = {}

    def commit(self, step: int, serial: int, tiers: list[str], state: dict[str, Any], stall_seconds: float) -> None:
        """Waits for the ranks' receipts for save number `serial`, and commits it in each of `tiers` in turn.

        `state` goes into ``state.json``. `stall_seconds` is how long the step waited for the snapshot.
        """
        snapshot_is_held = True
        for name in tiers:
            receipts = StoreGather(name, serial).collect()
            # A later tier needs the snapshot, unless every rank can copy from its node-local file instead.
            is_needed_later = name != tiers[-1] and not all(each.get("frees_snapshot") for each in receipts.values())
            if snapshot_is_held and not is_needed_later:
                # The event is set only once: by the next tier's turn, a new save may be using the snapshot.
                snapshot_is_held = False
                self.snapshot_is_free.set()
            with self._reporter.deadline(f"its {name} commit of step {step}", self._timeout):
                self._commit_tier(self._tiers[name].at(step), receipts, state, stall_seconds)

    def _commit_tier(
        self, checkpoint: Checkpoint, receipts: dict[int, Receipt], state: dict[str, Any], stall_seconds: float
    ) -> None:
        """Commits the checkpoint if every rank has written its shard, and discards it if not. Records the outcome."""
        name = checkpoint.tier
        step = checkpoint.step
        tier_state = self.tier_states[checkpoint.tier]
        if name == SHARED:
            receipts = _with_unseen_shards(checkpoint, receipts)
            self._report_failing_nodes(receipts)
        error = summarize_receipts(receipts, "error") or self._write_metadata(checkpoint, receipts, state)
        if error:
            with suppress(OSError):
                retention.discard(checkpoint)
            self._reporter.record(SaveFailed(tier=name, step=step, reason=error))
            self.prune_in_background(name)
            tier_state.fail(error)
            return
        size = sum(receipt["entry"]["size"] for receipt in receipts.values())
        seconds = time.monotonic() - tier_state.began
        self._reporter.record(Saved(tier=name, step=step, bytes=size, seconds=seconds, stall_seconds=stall_seconds))
        if name == SHARED:
            self._on_shared_commit()
        else:
            self._warn_once(step, summarize_receipts(receipts, "warning"))
        self.prune_in_background(name)
        tier_state.succeed(step)

    def _report_failing_nodes(self, receipts: dict[int, Receipt]) -> None:
        """Reports each node whose writes have looked like a lost mount for longer than ``lost_mount_seconds``.

        No node is reported while most nodes fail in that way.
        """
        errors = {receipt["node"]: receipt["error"] for receipt in receipts.values() if receipt.get("lost_mount")}
        nodes = {receipt["node"] for receipt in receipts.values()}
        if 2 * len(errors) > len(nodes):  # The file system is at fault, and not these nodes.
            errors = {}
        now = time.monotonic()
        self._failing_since = {node: self._failing_since.get(node, now) for node in errors}
        for node, since in self._failing_since.items():
            if now - since > self._config.resilience.lost_mount_seconds:
                self._reporter.record(NodeCannotSave(node=node, reason=errors[node]))

    def _write_metadata(
        self, checkpoint: Checkpoint, receipts: Mapping[int, Receipt], state: dict[str, Any]
    ) -> str | None:
        """Writes the index, the state and lastly the manifest, which commits. Returns the reason if it fails."""
        files = {shard_name(rank): receipt["entry"] for rank, receipt in receipts.items()}
        try:
            self._reporter.run.check_mounted()
            confirm_lease(self._reporter.run, self._reporter.attempt)  # Do not overwrite a later attempt's anomalies.
            self.anomalies.sync()  # Otherwise this checkpoint could displace a rollback target.
            state = state | {"anomalies": [asdict(anomaly) for anomaly in self._open_anomalies()]}
            for name, data in ((INDEX, self._index), (STATE, json.dumps(state, indent=1).encode())):
                (checkpoint.folder / name).write_bytes(data)
                files[name] = file_entry(len(data), data)
            # Steps before a checkpoint are never re-run, so their metrics records must not be lost.
            self._reporter.run.metrics.sync()
            confirm_lease(self._reporter.run, self._reporter.attempt)
            if checkpoint.tier == SHARED:
                hold_if_due_for_benchmarks(self._config, checkpoint)
            checkpoint.commit(files, self._reporter.attempt)
        except OSError as error:
            return f"rank 0 cannot commit {checkpoint.folder}: {error.strerror or error}"
        return None

    def _open_anomalies(self) -> list[Anomaly]:
        try:
            return open_anomalies(self._reporter.run)
        except InputError:  # The rollback history is damaged. That stops pruning, but must not stop a save.
            return self.anomalies.found()

    def _warn_once(self, step: int, warning: str | None) -> None:
        """Records a warning about missing local copies, unless the last local save had one too."""
        if warning and not self._warning:
            self._reporter.record(SaveUnmirrored(step=step, reason=warning))
        self._warning = warning

    def prune_in_background(self, tier_name: str) -> None:
        """Starts to prune a tier. Any thread may call it."""
        pruning = in_background(lambda: self._prune(self._tiers[tier_name]))
        self._prunings.add(pruning)
        pruning.add_done_callback(self._prunings.discard)

    def is_pruning(self) -> bool:
        return bool(self._prunings)

    def _prune(self, tier: Tier) -> None:
        """Applies retention to the shared tier, or keeps only the newest of the local one. Reports each new failure."""
        with self._pruning_locks[tier.name]:
            try:
                if tier.name == SHARED:
                    spared = self._steps_for_rollbacks(tier)
                    failures = retention.prune(
                        tier, self._settings, open_anomalies(self._reporter.run), spared
                    ).failures
                    if self._config.model.pretrained:
                        release_unneeded_holds(self._config)
                else:
                    failures = retention.delete(tier, tier.committed()[:-1]).failures
            except (OSError, K3Error) as error:
                failures = [f"{tier.root} is not pruned: {error}"]
            with suppress(OSError):
                for reason in failures:
                    if reason not in self._pruning_failures[tier.name]:
                        self._reporter.record(PruneFailed(tier=tier.name, reason=reason))
            self._pruning_failures[tier.name] = failures

    def _steps_for_rollbacks(self, tier: Tier) -> list[int]:
        """Returns the steps to spare: a requested rollback's target, and those from the `rollback_target` onward."""
        target = self.rollback_target
        steps = awaited_steps(self._reporter.run)
        if target is not None:
            saved = [checkpoint.step for checkpoint in tier.committed()]
            newest_at_or_before = max(0, bisect.bisect_right(saved, target) - 1)
            steps += saved[newest_at_or_before:]
        return steps


def _with_unseen_shards(checkpoint: Checkpoint, receipts: dict[int, Receipt]) -> dict[int, Receipt]:
    """Returns the receipts, with an error for each shard file that rank 0 cannot see.

    A node that has lost the mount may write to the bare mount point without an error.
    """
    unseen: dict[int, Receipt] = {}
    with suppress(OSError):
        listed = set(checkpoint.folder.names())
        for rank, receipt in receipts.items():
            file = checkpoint.folder / shard_name(rank)
            if "error" not in receipt and file.name not in listed and not file.is_file():
                unseen[rank] = receipt | {"error": f"wrote {file}, which rank 0 does not see", "lost_mount": True}
    return receipts | unseen
