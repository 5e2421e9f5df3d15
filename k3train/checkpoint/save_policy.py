"""Rank 0 decides what is saved when. It alone reads clocks and requests, and its orders go to all ranks."""

from __future__ import annotations

import time
from functools import partial
from typing import NamedTuple

from k3train.checkpoint.commit import Committer
from k3train.checkpoint.store.tiers import LOCAL, REMOTE, SHARED, Tier
from k3train.checkpoint.upload import Uploader
from k3train.config import Config
from k3train.rundir import profiles, rollbacks
from k3train.rundir.events import SavePutOff, UploadAbandoned
from k3train.rundir.reporter import RankReporter

# A save that is due waits for the last one only until that has taken this long. After that, it is put off.
WAIT_SECONDS = 10.0
# At the end: how long a failing remote tier is tried, and how long deletes may take.
_LAST_TRIES_SECONDS = 30.0
_TIDYING_SECONDS = 10.0
_POLL_SECONDS = 0.01
_REQUEST_SECONDS = 1.0


class SaveDecision(NamedTuple):
    """Whole numbers that are 0 on all other ranks, so that a maximum over the ranks delivers them.

    Any rank may raise `stop`, `untidy` and `corrupted`.
    """

    stop: int = 0
    local: int = 0
    shared: int = 0
    upload: int = 0  # A step.
    local_step: int = 0  # The nodes need nothing older.
    done: int = 0
    give_up: int = 0
    untidy: int = 0  # A node is still deleting.
    roll_back: int = 0
    trace: int = 0
    corrupted: int = 0  # A rank has found its weights changed in this step.

    @property
    def tiers(self) -> list[str]:
        return [name for name, ordered in ((LOCAL, self.local), (SHARED, self.shared)) if ordered]


class SavePolicy:
    def __init__(self, link: RankReporter, config: Config, index: bytes) -> None:
        self._link = link
        self._settings = (settings := config.checkpoint)
        self.commits = Committer(link, config, index, self._committed)
        self._local = self.commits.lanes[LOCAL]
        self._shared = self.commits.lanes[SHARED]
        self._uploads = Uploader(link, settings, partial(self.commits.tidy, SHARED)) if settings.remote else None
        self._saved_at = time.time()
        self._intervals = [every for every in (settings.every_steps, settings.keep_every_steps) if every]
        self._asked = self._answering = self._put_off = self._upload_abandoned = False
        self._closing: dict[str, float] = {}
        self._looked_at = 0.0
        self._stop_is_requested = False
        self._told_step = 0  # The last `local_step` that went out.
        self.outage: str | None = None

    def resumed(self, step: int) -> SaveDecision:
        """A resume from another tier does not wipe out what the shared file system was owed."""
        self.commits.anomalies.begin(step)
        tier = Tier.shared(self._link.run)
        last = self._shared.step = tier.newest_step()
        self._local.step = Tier.local(self._link.run).newest_step()
        if step > (last or 0):
            self._saved_at = (tier.at(last).summary()["time"] if last else None) or 0.0
            missed = any(step // every > (last or 0) // every for every in self._intervals)
            self._shared.wanted = missed or self._is_time()
        if self._uploads:
            self._uploads.wake()
        return self._completed(self._begin(step))

    def _is_time(self) -> bool:
        minutes = self._settings.every_minutes
        return bool(minutes and time.time() - self._saved_at >= 60 * minutes)

    def after_step(self, step: int, steady: bool) -> SaveDecision:
        """Unless it is `steady`, a run may be diverging, and its checkpoints would push out the good ones."""
        settings = self._settings
        requests = self._link.run.requests()
        if rollbacks.REQUEST in requests:
            return SaveDecision(roll_back=1)
        self._asked = self._asked or (not self._answering and "save" in requests)
        if any(step % every == 0 for every in self._intervals) or self._is_time() or self._asked:
            self._shared.wanted = True
        if not self._link.run.is_mounted():  # A save shows whether only this node has lost it.
            self._shared.wanted = True
        if settings.local_dir and step % settings.local_every_steps == 0:
            self._local.wanted = True
        orders = self._begin(step) if steady or self._asked else SaveDecision()
        if self._uploads and self._uploads.lane.has_failed_for(settings.remote_outage_minutes):
            self.outage = self._describe_outage("remote_outage_minutes", self._uploads.lane.error)
        stop = "stop" in requests or self.outage is not None
        return self._completed(orders._replace(stop=int(stop), trace=int(profiles.REQUEST in requests)))

    def _begin(self, step: int) -> SaveDecision:
        local = self._local
        shared = self._shared
        free = self.commits.snapshot_is_free
        if not (local.is_due() or shared.is_due()):
            return SaveDecision()
        deadline = max(local.began, shared.began) + WAIT_SECONDS
        for event in (free, local.idle):
            event.wait(max(0, deadline - time.monotonic()))
        if shared.is_due():
            shared.idle.wait(max(0, shared.began + WAIT_SECONDS - time.monotonic()))
        possible = free.is_set() and local.idle.is_set()
        to_shared = possible and shared.is_due() and shared.idle.is_set()
        healthy = bool(self._settings.local_dir) and local.error is None
        to_local = possible and local.step != step and (local.is_due() or (to_shared and healthy))
        if shared.is_due() and not to_shared and not self._put_off:
            self._put_off = True
            self._link.record(SavePutOff(step=step))
        if to_local or to_shared:
            free.clear()
        if to_local:
            local.begin()
        if to_shared:
            shared.begin()
            self._saved_at, self._answering = time.time(), self._asked or self._answering
            self._asked = self._put_off = False
        return SaveDecision(local=int(to_local), shared=int(to_shared))

    def _completed(self, orders: SaveDecision) -> SaveDecision:
        if failed := self._shared.has_failed_for(self._settings.outage_minutes):
            self.outage = self._describe_outage("outage_minutes", self._shared.error)
        upload = self._uploads.take_order() if self._uploads else 0
        self._told_step = self._local.step or 0
        return orders._replace(upload=upload, local_step=self._told_step, give_up=int(failed))

    def _describe_outage(self, key: str, error: str | None) -> str:
        return (
            f"checkpoints have failed for longer than checkpoint.{key}={getattr(self._settings, key):g}: {error}. "
            "Mend the storage, then resume."
        )

    def _committed(self) -> None:
        if self._answering:
            self._link.run.withdraw("save")
            self._answering = False
        if self._uploads:
            self._uploads.wake()

    def at_end(self, step: int, *, hurry: bool, untidy: bool) -> SaveDecision:
        """Called again and again, until `step` is on the shared file system and, unless in a `hurry`, in S3."""
        shared = self._shared
        self._local.wanted = False
        if not (shared.idle.wait(_POLL_SECONDS) and self._local.idle.wait(_POLL_SECONDS)):
            return self._completed(SaveDecision())
        if shared.step != step:
            shared.wanted = True
            if not shared.is_due():
                time.sleep(_POLL_SECONDS)
            return self._completed(self._begin(step))
        has_settled = hurry or self.outage or self._remote_has_settled(step)  # First: an upload's end can prune.
        tidy = self.commits.is_tidy() and not untidy and self._told_step == (self._local.step or 0)
        done = has_settled and (tidy or self._since("tidying") > _TIDYING_SECONDS)
        if done or time.monotonic() - self._looked_at > _REQUEST_SECONDS:  # An upload can take an hour.
            self._looked_at = time.monotonic()
            requests = self._link.run.requests()
            self._stop_is_requested = "stop" in requests
            if "save" in requests:
                self._link.run.withdraw("save")
        if not done:
            time.sleep(_POLL_SECONDS)
        return SaveDecision(done=1) if done else self._completed(SaveDecision())

    def _since(self, name: str) -> float:
        """Seconds since the first call with this name."""
        return time.monotonic() - self._closing.setdefault(name, time.monotonic())

    def _remote_has_settled(self, step: int) -> bool:
        uploads = self._uploads
        if uploads is None or uploads.is_level() or self._upload_abandoned:
            return True
        if reason := self._why_not_wait(uploads):
            self._link.record(UploadAbandoned(tier=REMOTE, step=step, reason=reason))
            self._upload_abandoned = True
        return self._upload_abandoned

    def _why_not_wait(self, uploads: Uploader) -> str | None:
        waited = self._since("uploading")
        lane = uploads.lane
        patience = min(_LAST_TRIES_SECONDS, self._settings.remote_timeout_seconds)
        if waited > patience and lane.idle.is_set() and lane.has_failed_for(patience / 60):
            return lane.error
        is_stopping = self._stop_is_requested or (self._link.signalled() and not self._link.requeues)
        return uploads.why_not_wait(waited) if is_stopping else None
