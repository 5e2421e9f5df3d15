"""Rank 0's end of a save: it hears from all ranks, commits, and prunes. None of it is in the main thread."""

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

from k3train.checkpoint.coordination import Receipt, StoreGather, first_of
from k3train.checkpoint.shards import shard_name
from k3train.checkpoint.store import retention
from k3train.checkpoint.store.holds import let_go_of_unneeded
from k3train.checkpoint.store.tiers import INDEX, LOCAL, SHARED, STATE, Checkpoint, Tier, file_entry
from k3train.checkpoint.tier_state import TierSaveState
from k3train.config import Config
from k3train.errors import InputError, K3Error
from k3train.rundir.anomalies import Anomaly, AnomalyLog, open_anomalies
from k3train.rundir.events import NodeCannotSave, Saved, SaveFailed, SaveUnmirrored
from k3train.rundir.lease import confirm_lease
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import awaited_steps
from k3train.storage.timeouts import in_background


class Committer:
    """`on_shared` is called after each commit on the shared file system."""

    def __init__(self, link: RankReporter, config: Config, index: bytes, on_shared: Callable[[], None]) -> None:
        self._link = link
        self._settings = config.checkpoint
        self._index = index
        self._on_shared = on_shared
        self._config = config
        self.anomalies = AnomalyLog(link.run)
        self._allowance = config.resilience.save_timeout_seconds
        self._tiers = {LOCAL: Tier.local(link.run), SHARED: Tier.shared(link.run)}
        self.lanes = {LOCAL: TierSaveState(), SHARED: TierSaveState()}
        self.way_back: int | None = None  # A rollback may yet need the newest checkpoint at or before this step.
        self.snapshot_is_free = threading.Event()
        self.snapshot_is_free.set()
        self._warning: str | None = None
        self._tidying = {name: threading.Lock() for name in self._tiers}
        self._chores: set[Future[None]] = set()
        self._failing_since: dict[str, float] = {}  # By node, of those whose shared writes fail while others' do not.

    def see_through(self, step: int, serial: int, tiers: list[str], state: dict[str, Any], stall: float) -> None:
        held = True
        for name in tiers:
            receipts = StoreGather(name, serial).collect()
            if held and (name == tiers[-1] or all(receipt.get("frees_snapshot") for receipt in receipts.values())):
                held = False
                self.snapshot_is_free.set()
            with self._link.deadline(f"its {name} commit of step {step}", self._allowance):
                self._conclude(self._tiers[name].at(step), receipts, state, stall)

    def _conclude(
        self, checkpoint: Checkpoint, receipts: dict[int, Receipt], state: dict[str, Any], stall: float
    ) -> None:
        name = checkpoint.tier
        step = checkpoint.step
        lane = self.lanes[checkpoint.tier]
        if name == SHARED:
            receipts = _with_unseen_shards(checkpoint, receipts)
            self._report_failing_nodes(receipts)
        if error := first_of(receipts, "error") or self._commit(checkpoint, receipts, state):
            with suppress(OSError):
                retention.discard(checkpoint)
            self._link.record(SaveFailed(tier=name, step=step, reason=error))
            self.tidy(name)
            lane.fail(error)
            return
        size = sum(r["entry"]["size"] for r in receipts.values())
        seconds = time.monotonic() - lane.began
        self._link.record(Saved(tier=name, step=step, bytes=size, seconds=seconds, stall_seconds=stall))
        if name == SHARED:
            self._on_shared()
        else:
            self._warn_once(step, first_of(receipts, "warning"))
        self.tidy(name)
        lane.succeed(step)

    def _report_failing_nodes(self, receipts: dict[int, Receipt]) -> None:
        """A node that keeps failing as if it had no mount, while most others write, is at fault."""
        errors = {r["node"]: r["error"] for r in receipts.values() if r.get("lost_mount")}
        if 2 * len(errors) > len({receipt["node"] for receipt in receipts.values()}):
            errors = {}
        now = time.monotonic()
        self._failing_since = {node: self._failing_since.get(node, now) for node in errors}
        for node, since in self._failing_since.items():
            if now - since > self._config.resilience.lost_mount_seconds:
                self._link.record(NodeCannotSave(node=node, reason=errors[node]))

    def _commit(self, checkpoint: Checkpoint, receipts: Mapping[int, Receipt], state: dict[str, Any]) -> str | None:
        """Gives the reason if it fails."""
        files = {shard_name(rank): receipt["entry"] for rank, receipt in receipts.items()}
        try:
            self._link.run.check_mounted()
            confirm_lease(self._link.run, self._link.attempt)  # The next holder's anomalies are not overwritten.
            self.anomalies.sync()  # Or this checkpoint could displace the way back.
            state = state | {"anomalies": [asdict(anomaly) for anomaly in self._open_anomalies()]}
            for name, data in ((INDEX, self._index), (STATE, json.dumps(state, indent=1).encode())):
                (checkpoint.folder / name).write_bytes(data)
                files[name] = file_entry(len(data), data)
            self._link.run.metrics.sync()  # No step before a checkpoint is ever replayed, so its line must not be lost.
            confirm_lease(self._link.run, self._link.attempt)
            checkpoint.commit(files, self._link.attempt)
        except OSError as error:
            return f"rank 0 cannot commit {checkpoint.folder}: {error.strerror or error}"
        return None

    def _open_anomalies(self) -> list[Anomaly]:
        try:
            return open_anomalies(self._link.run)
        except InputError:  # The list of rollbacks is damaged. That stops all pruning, and must stop no save.
            return self.anomalies.found()

    def _warn_once(self, step: int, warning: str | None) -> None:
        if warning and not self._warning:
            self._link.record(SaveUnmirrored(step=step, reason=warning))
        self._warning = warning

    def tidy(self, name: str) -> None:
        """Prunes a tier in the background. Any thread may call it."""

        def tidy() -> None:
            tier = self._tiers[name]
            with self._tidying[name], suppress(OSError, K3Error):
                if name == SHARED:
                    spared = self._for_rollbacks(tier)
                    retention.prune(tier, self._settings, open_anomalies(self._link.run), spared)
                    if self._config.model.pretrained:
                        let_go_of_unneeded(self._config)
                    return
                for checkpoint in tier.committed()[:-1]:
                    retention.discard(checkpoint)
                retention.empty_trash(tier)

        chore = in_background(tidy)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

    def _for_rollbacks(self, tier: Tier) -> list[int]:
        way_back = self.way_back
        steps = awaited_steps(self._link.run)
        if way_back is not None:
            held = [checkpoint.step for checkpoint in tier.committed()]
            steps += held[max(0, bisect.bisect_right(held, way_back) - 1) :]
        return steps

    def is_tidy(self) -> bool:
        return not self._chores


def _with_unseen_shards(checkpoint: Checkpoint, receipts: dict[int, Receipt]) -> dict[int, Receipt]:
    """The receipts, with an error for each rank whose shard has gone to a folder that only its node sees."""
    unseen: dict[int, Receipt] = {}
    with suppress(OSError):
        listed = set(checkpoint.folder.names())
        for rank, receipt in receipts.items():
            file = checkpoint.folder / shard_name(rank)
            if "error" not in receipt and file.name not in listed and not file.is_file():
                unseen[rank] = receipt | {"error": f"wrote {file}, which rank 0 does not see", "lost_mount": True}
    return receipts | unseen
