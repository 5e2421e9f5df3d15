"""Rank 0's thread that keeps ``checkpoint.remote`` like the shared file system. All ranks do the sending."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future

import torch.distributed as dist

from k3train.checkpoint.agreement import Receipts, first_of
from k3train.checkpoint.courier import upload_shares
from k3train.checkpoint.lane import Lane
from k3train.checkpoint.shards import shard_name
from k3train.config.resilience import CheckpointConfig
from k3train.errors import K3Error
from k3train.rundir import RunDir, retention
from k3train.rundir.anomalies import open_anomalies
from k3train.rundir.branches import awaited_steps
from k3train.rundir.checkpoints import REMOTE, Checkpoint, DamagedCheckpoint
from k3train.rundir.events import CheckpointDamaged, Failed, Finished, Saved, SaveFailed, Stopped
from k3train.rundir.lease import confirm_lease
from k3train.rundir.link import Link
from k3train.rundir.remote import Remote
from k3train.storage.deadline import in_background, within

_ANSWER_SECONDS = 20.0
# Once a person has asked for a stop: how long the remote folder may take over a small question, and how many of the
# run's last uploads, or seconds if that is longer, the rest may take.
_PROBE_SECONDS = 5.0
_STOP_UPLOADS = 3
_STOP_SECONDS = 15.0


def _seconds_failing(run: RunDir) -> float:
    """An outage outlasts restarts and requeues, but not a person's decision to go on."""
    now = since = time.time()
    for event in run.events.backward():
        if isinstance(event, Stopped | Failed | Finished) or (isinstance(event, Saved) and event.tier == REMOTE):
            break
        if isinstance(event, SaveFailed) and event.tier == REMOTE:
            since = event.time
    return now - since


def _last_upload_seconds(run: RunDir) -> float:
    return next((save.seconds for save in run.events_of(Saved) if save.tier == REMOTE), 0.0)


class Uploads:
    """The step of an upload under way is put in `spared`."""

    def __init__(self, link: Link, settings: CheckpointConfig, spared: set[int]) -> None:
        assert settings.remote is not None
        self._link, self._settings, self._spared = link, settings, spared
        self._remote, self.lane = Remote(link.run, settings.remote), Lane(_seconds_failing(link.run))
        self._order, self._serial = 0, 0
        self._ordered, self._woken = threading.Event(), threading.Event()
        self._hopeless: set[int] = set()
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
            asked, self._step = self._asked, None
            lane.begin()
            try:
                self._level()
                lane.succeed(self._step)
                self._answered = asked
            except (OSError, K3Error) as error:
                self._link.record(SaveFailed(tier=REMOTE, step=self._step, reason=str(error)))
                lane.fail(str(error))
            finally:
                self._spared.clear()

    def _level(self) -> None:
        """The newest and those that are kept for good take turns, so that a slow link starves neither."""
        remote, settings, turn = self._remote, self._settings, 0
        while True:
            within(min(_ANSWER_SECONDS, settings.remote_timeout_seconds), remote, remote.claim)
            wanted, for_good = remote.wanted(settings)
            if turn:
                remote.update_marks(wanted, for_good)
                self._prune(wanted)
            if not (backlog := [c for c in wanted if c.step not in self._hopeless and remote.lacks(c)]):
                return
            self._upload(next((c for c in backlog if turn % 2 and c.step in for_good), backlog[0]))
            turn += 1

    def _prune(self, wanted: list[Checkpoint]) -> None:
        run = self._link.run
        spared = [*(checkpoint.step for checkpoint in wanted), *awaited_steps(run)]
        retention.prune(self._remote.tier, self._settings, open_anomalies(run), spared)

    def _give_up(self, checkpoint: Checkpoint, damage: str) -> None:
        self._hopeless.add(checkpoint.step)
        if checkpoint.is_committed():  # Otherwise it was pruned before the upload began.
            self._link.record(CheckpointDamaged(step=checkpoint.step, reason=damage))

    def _upload(self, checkpoint: Checkpoint) -> None:
        step = self._step = checkpoint.step
        self._spared.add(step)
        try:
            entries, names, ranks = checkpoint.manifest()["files"], checkpoint.shard_names(), dist.get_world_size()
        except DamagedCheckpoint as error:
            return self._give_up(checkpoint, f"rank 0 on {self._link.node} found that {error}")
        self._serial += 1
        folder = self._remote.tier.at(step).folder
        shares = {r: [str(folder), {name: entries[name] for name in names[r::ranks]}] for r in range(ranks)}
        upload_shares(self._serial).fill(shares)
        self._ordered.clear()
        self._order = step
        self._ordered.wait()
        began, seconds = time.monotonic(), self._settings.remote_timeout_seconds
        receipts = Receipts(REMOTE, self._serial).collect(seconds)
        if damage := first_of(receipts, "damage"):
            return self._give_up(checkpoint, damage)
        if late := [rank for rank in range(ranks) if rank not in receipts]:
            target = folder / shard_name(late[0])
            raise TimeoutError(f"rank {late[0]} has not uploaded {target} after {seconds:g} s")
        if failure := first_of(receipts, "error"):
            raise OSError(failure)
        confirm_lease(self._link.run, self._link.attempt)
        within(seconds, self._remote, lambda: self._remote.publish(checkpoint))
        self._spared.discard(step)
        self.lane.forget_failures()  # A long backlog is no outage.
        size = checkpoint.summary()["bytes"] or 0
        self._last_upload_seconds = time.monotonic() - began
        self._link.record(Saved(tier=REMOTE, step=step, bytes=size, seconds=self._last_upload_seconds))
