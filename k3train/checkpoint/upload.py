"""Rank 0's thread that keeps ``checkpoint.remote`` like the shared file system. All ranks do the sending."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch.distributed as dist

from k3train.checkpoint.async_writer import upload_shares, upload_turns
from k3train.checkpoint.coordination import Receipt, StoreGather, first_of
from k3train.checkpoint.store import retention
from k3train.checkpoint.store.remote import Remote, end_upload
from k3train.checkpoint.store.tiers import REMOTE, Checkpoint, DamagedCheckpoint
from k3train.checkpoint.tier_state import TierSaveState
from k3train.config.resilience import CheckpointConfig
from k3train.errors import InputError, some
from k3train.rundir import RunDir
from k3train.rundir.anomalies import open_anomalies
from k3train.rundir.events import (
    CheckpointDamaged,
    Failed,
    Finished,
    Saved,
    SaveFailed,
    Stopped,
    UploadsRecovered,
    UploadUnderWay,
)
from k3train.rundir.lease import confirm_lease
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import awaited_steps
from k3train.storage.timeouts import in_background, within

_ANSWER_SECONDS = 20.0
_PRUNE_SECONDS = 3600.0
# While the ranks send: how often rank 0 looks at their progress, checks the folder's owner, and reports.
_LOOK_SECONDS = 1.0
_OWNER_SECONDS = 60.0
_REPORT_SECONDS = 400.0
# Once a person has asked for a stop: how long the remote folder may take over a small question, and how many of the
# run's last uploads, or seconds if that is longer, the rest may take.
_PROBE_SECONDS = 5.0
_STOP_UPLOADS = 3
_STOP_SECONDS = 15.0


def _seconds_failing(run: RunDir) -> float:
    """An outage outlasts restarts and requeues, but not a person's decision to go on."""
    now = since = time.time()
    for event in run.events.backward():
        if isinstance(event, Stopped | Failed | Finished | UploadsRecovered):
            break
        if isinstance(event, UploadUnderWay) and event.has_advanced:
            break
        if isinstance(event, Saved) and event.tier == REMOTE:
            break
        if isinstance(event, SaveFailed) and event.tier == REMOTE:
            since = event.time
    return now - since


def _last_upload_seconds(run: RunDir) -> float:
    return next((save.seconds for save in run.events_of(Saved) if save.tier == REMOTE), 0.0)


class Uploader:
    """`on_uploaded` is called once a shared checkpoint is no longer kept for its upload."""

    def __init__(self, link: RankReporter, settings: CheckpointConfig, on_uploaded: Callable[[], None]) -> None:
        assert settings.remote is not None
        self._link = link
        self._settings = settings
        self._on_uploaded = on_uploaded
        self._remote = Remote(link.run, settings.remote)
        self.lane = TierSaveState(_seconds_failing(link.run))
        self._order = 0
        self._serial = 0
        self._ordered = threading.Event()
        self._woken = threading.Event()
        self._hopeless: set[int] = set()
        self._begun: tuple[int, float] | None = None  # The step of the upload under way, and the time of its first try.
        self._failed_ranks: set[int] = set()  # In the upload under way. The others send their shards.
        self._asked = self._answered = 0
        self._step: int | None = None
        self._probe: Future[None] | None = None
        self._probed_at = 0.0
        self._last_upload_seconds = _last_upload_seconds(link.run)
        threading.Thread(target=self._work, name="k3-uploads", daemon=True).start()

    def wake(self) -> None:
        self._asked += 1
        self._woken.set()

    def is_level(self) -> bool:
        """Whether all that was committed before the last `wake` is there."""
        return self._answered == self._asked

    def why_not_wait(self, waited: float) -> str | None:
        """Why a stop that has `waited` for the uploads should wait no longer. There is no reason while they go well."""
        if self._probe is None or (self._probe.done() and time.monotonic() - self._probed_at > _PROBE_SECONDS):
            self._probe = in_background(self._remote.check_owner)
            self._probed_at = time.monotonic()
        if not self._probe.done():
            if time.monotonic() - self._probed_at > _PROBE_SECONDS:
                return f"{self._remote} has not answered in {_PROBE_SECONDS:g} s"
        elif error := self._probe.exception():
            return str(error)
        if self.lane.error and waited > _PROBE_SECONDS:
            return self.lane.error
        if waited > _STOP_SECONDS and waited > _STOP_UPLOADS * self._last_upload_seconds:
            return f"the upload had not ended {waited:.0f} s after the save for a stop"
        return None

    def take_order(self) -> int:
        """For the main thread: the step that all ranks are to upload now, or 0."""
        step = self._order
        if step:
            self._order = 0
            self._ordered.set()
        return step

    def _work(self) -> None:
        lane = self.lane
        while True:
            self._woken.wait(max(0, lane.retry_at - time.monotonic()) if lane.error else None)
            self._woken.clear()
            asked = self._asked
            self._step = None
            lane.begin()
            try:
                self._level()
                if lane.error:
                    self._link.record(UploadsRecovered())
                lane.succeed(self._step)
                self._answered = asked
            except Exception as error:  # Without this thread, no failure would be reported and no end would come.
                self._link.record(SaveFailed(tier=REMOTE, step=self._step, reason=str(error)))
                lane.fail(str(error))

    def _level(self) -> None:
        remote = self._remote
        seconds = self._settings.remote_timeout_seconds
        for turn in itertools.count():
            within(min(_ANSWER_SECONDS, seconds), remote, remote.claim)
            wanted, for_good = remote.wanted(self._settings)
            if turn:
                within(seconds, remote, partial(remote.update_marks, wanted, for_good))
                within(_PRUNE_SECONDS, remote, partial(self._prune, wanted))
            checkpoint = within(seconds, remote, partial(self._choose, wanted, for_good, turn))
            if checkpoint is None:
                return
            self._upload(checkpoint)
            self._on_uploaded()

    def _choose(self, wanted: list[Checkpoint], for_good: set[int], turn: int) -> Checkpoint | None:
        """What was begun is finished. Then the newest and those kept for good take turns, so that neither starves."""
        unfinished = self._remote.unfinished_upload()
        if unfinished and unfinished.step not in self._hopeless:
            return unfinished
        backlog = [c for c in wanted if c.step not in self._hopeless and self._remote.lacks(c)]
        return next((c for c in backlog if turn % 2 and c.step in for_good), next(iter(backlog), None))

    def _prune(self, wanted: list[Checkpoint]) -> None:
        run = self._link.run
        spared = [*(checkpoint.step for checkpoint in wanted), *awaited_steps(run)]
        retention.prune(self._remote.tier, self._settings, open_anomalies(run), spared)

    def _upload(self, checkpoint: Checkpoint) -> None:
        remote = self._remote
        seconds = self._settings.remote_timeout_seconds
        self._step = checkpoint.step
        if self._begun is None or self._begun[0] != checkpoint.step:
            self._begun = checkpoint.step, time.monotonic()
        try:
            within(seconds, remote, partial(remote.begin_upload, checkpoint))
            self._send_missing_shards(checkpoint)
        except DamagedCheckpoint as error:
            self._give_up(checkpoint, str(error))
            return
        self._link.run.check_mounted()
        confirm_lease(self._link.run, self._link.attempt)
        within(seconds, remote, partial(remote.publish, checkpoint))
        self._failed_ranks.clear()
        self._note_progress()
        size = checkpoint.summary()["bytes"] or 0
        self._last_upload_seconds = time.monotonic() - self._begun[1]
        self._begun = None
        self._link.record(Saved(tier=REMOTE, step=checkpoint.step, bytes=size, seconds=self._last_upload_seconds))

    def _give_up(self, checkpoint: Checkpoint, damage: str) -> None:
        self._link.run.check_mounted()
        self._hopeless.add(checkpoint.step)
        end_upload(checkpoint)
        if checkpoint.is_committed():  # Otherwise it was pruned before the upload began.
            self._link.record(CheckpointDamaged(step=checkpoint.step, reason=damage))

    def _note_progress(self) -> None:
        """A slow link or a long backlog is no outage."""
        self.lane.forget_failures()
        self.lane.begin()

    def _missing_shards(self, checkpoint: Checkpoint) -> list[str]:
        ask = partial(self._remote.missing_shards, checkpoint)
        return within(self._settings.remote_timeout_seconds, self._remote, ask)

    def _send_missing_shards(self, checkpoint: Checkpoint) -> None:
        """Raises unless all shards are there afterwards. Those that have arrived are not sent again."""
        if not (names := self._missing_shards(checkpoint)):
            return
        receipts = self._have_ranks_send(checkpoint, names)
        if damage := first_of(receipts, "damage"):
            raise DamagedCheckpoint(damage)
        failure = first_of(receipts, "error")
        self._failed_ranks |= {rank for rank, receipt in receipts.items() if "error" in receipt}
        try:
            missing = set(self._missing_shards(checkpoint))
        except OSError as error:
            raise OSError(failure or str(error)) from None
        if len(missing) < len(names):
            self._note_progress()
        if missing:
            self._failed_ranks |= {rank for rank, receipt in receipts.items() if missing & {*receipt.get("sent", ())}}
            raise OSError(failure or f"{self._remote} still lacks {some(sorted(missing))}")

    def _have_ranks_send(self, checkpoint: Checkpoint, names: list[str]) -> dict[int, Receipt]:
        """Each rank gives its receipt in time, since it gives up by itself when it makes no progress."""
        ranks = range(dist.get_world_size())
        if len(self._failed_ranks) == len(ranks):
            self._failed_ranks.clear()
        senders = _in_turn([rank for rank in ranks if rank not in self._failed_ranks], self._settings.remote_ranks)
        entries = checkpoint.manifest()["files"]
        folder = str(self._remote.tier.at(checkpoint.step).folder)
        shares: dict[int, tuple[str, int, dict[str, Any]]] = {rank: (folder, 0, {}) for rank in ranks}
        for place, rank in enumerate(senders):
            shares[rank] = folder, place, {name: entries[name] for name in names[place :: len(senders)]}

        self._serial += 1
        upload_shares(self._serial).fill(shares)
        self._ordered.clear()
        self._order = checkpoint.step
        self._ordered.wait()
        shards = len(checkpoint.shard_names())
        return self._await_receipts(checkpoint.step, shards, len(names), min(len(names), len(senders)))

    def _await_receipts(self, step: int, shards: int, missing: int, senders: int) -> dict[int, Receipt]:
        """Meanwhile it reports the progress, and calls the rest off if another run has adopted the folder."""
        turns = upload_turns(self._serial, self._settings)
        ended = reported = 0
        look_at = time.monotonic() + _LOOK_SECONDS
        check_at = time.monotonic() + _OWNER_SECONDS
        report_at = time.monotonic() + min(1.5 * self._settings.remote_timeout_seconds, _REPORT_SECONDS)

        def look() -> None:
            nonlocal ended, reported, look_at, check_at, report_at
            if (now := time.monotonic()) < look_at:
                return
            look_at = now + _LOOK_SECONDS
            if (count := turns.ended()) > ended:
                ended = count
                self._note_progress()
            if now > report_at:
                sent = shards - missing + ended * missing // senders
                self._link.record(UploadUnderWay(step=step, sent=sent, shards=shards, has_advanced=ended > reported))
                reported = ended
                report_at = now + _REPORT_SECONDS
            if now > check_at:
                check_at = now + _OWNER_SECONDS
                if self._has_lost_the_folder():
                    turns.end(failed=True)

        receipts = StoreGather(REMOTE, self._serial).collect(look)
        turns.forget()
        return receipts

    def _has_lost_the_folder(self) -> bool:
        try:
            within(_ANSWER_SECONDS, self._remote, self._remote.check_owner)
        except InputError:
            return self._link.run.is_mounted()
        except OSError:
            return False
        return False


def _in_turn(ranks: list[int], at_once: int) -> list[int]:
    """An order in which those that send together are spread evenly over the job, and so over its nodes."""
    stride = -(-len(ranks) // at_once)
    return [rank for first in range(stride) for rank in ranks[first::stride]]
