"""Decides when to save, upload and stop. Only rank 0 reads clocks and requests, so the ranks cannot disagree.

A *request* is a file that a command such as ``k3 save`` or ``k3 stop`` leaves in the run directory. A save goes to the
``local`` tier (the nodes' memory or disks), the ``shared`` tier (the run directory), or both. An upload copies a shared
checkpoint to the ``remote`` tier.
"""

from __future__ import annotations

import math
import time
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from k3train.checkpoint.commit import Committer
from k3train.checkpoint.store.tiers import LOCAL, REMOTE, SHARED, Tier
from k3train.checkpoint.upload import Uploader
from k3train.config import Config
from k3train.rundir import changes, profiles, rollbacks
from k3train.rundir.events import ChangeDue, SavePutOff, UploadAbandoned
from k3train.rundir.reporter import RankReporter

# A save that is due blocks training until the previous save is this many seconds old, at most. If that one is still
# running then, the new save is postponed.
WAIT_SECONDS = 10.0
# At the end of a run: how long a failing remote tier is retried, and how long pruning is waited for.
_FINAL_RETRY_SECONDS = 30.0
_FINAL_PRUNING_SECONDS = 10.0
# At the end of a run: how often the background work and the run's requests are polled.
_POLL_SECONDS = 0.01
_REQUEST_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class SaveDecision:
    """What all ranks do after a step.

    Each rank makes one, and `all_reduce` takes the maximum of each field. Every default is 0 or False, so a field that
    only rank 0 sets reaches all ranks unchanged, and a flag that any rank sets is set on all.
    """

    # Set by rank 0.
    save_local: bool = False  # Save this step to the node-local tier.
    save_shared: bool = False  # Save this step to the shared file system.
    upload_step: int = 0  # Upload the shared checkpoint of this step. 0 means none.
    local_step: int = 0  # The newest committed node-local step. The nodes may delete older ones.
    roll_back: bool = False  # A rollback is requested, so the ranks must exit.
    profile: bool = False  # A profiler trace is requested.
    outage: bool = False  # Shared saves have failed for too long, so the run must fail.
    done: bool = False  # At the end of a run: nothing is left to wait for.
    # Set by any rank.
    stop: bool = False  # A stop was requested, or a rank got a signal.
    corrupted: bool = False  # A rank found its weights corrupted in this step.
    pruning: bool = False  # A node is still deleting old node-local shards.

    @property
    def tiers(self) -> list[str]:
        """The tiers to save to, in the order in which they are written."""
        return [tier for tier, is_due in ((LOCAL, self.save_local), (SHARED, self.save_shared)) if is_due]

    def all_reduce(self, device: torch.device) -> SaveDecision:
        """Returns the decision that all ranks share. It is one small collective, which every rank must call."""
        values = torch.tensor(astuple(self), dtype=torch.int64, device=device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        reduced: dict[str, Any] = {}
        for field, value in zip(fields(self), values.tolist(), strict=True):
            reduced[field.name] = bool(value) if isinstance(field.default, bool) else value
        return SaveDecision(**reduced)


class SavePolicy:
    """Makes rank 0's `SaveDecision`s, from the config's intervals, the run's requests and the state of each tier.

    `index` is the content of every checkpoint's ``index.json``.
    """

    def __init__(self, reporter: RankReporter, config: Config, index: bytes) -> None:
        settings = config.checkpoint
        self._reporter = reporter
        self._settings = settings
        self._intervals = [every for every in (settings.every_steps, settings.keep_every_steps) if every]
        self.committer = Committer(reporter, config, index, self._on_shared_commit)
        self._local = self.committer.tier_states[LOCAL]
        self._shared = self.committer.tier_states[SHARED]
        self._uploader = None
        if settings.remote:
            self._uploader = Uploader(reporter, settings, partial(self.committer.prune_in_background, SHARED))
        self.outage: str | None = None  # The error to end the run with, once a tier has failed for too long.
        self._saved_at = time.time()  # When the last shared save began.
        self._announced_local_step = 0  # The last `SaveDecision.local_step` that went out.
        self._save_is_requested = False  # A ``k3 save`` waits for a save to begin.
        self._requested_save_has_begun = False  # Its request is cleared at the next shared commit.
        self._is_postponed = False  # So that a postponed save is reported once.
        self._last_step = config.train.steps
        self._waiting_changes: list[str] = []  # The requests of ``k3 change``, when they were last read.
        self._change_step = math.inf  # The step at which one of them wants a save.
        self._leaves_for_change = False
        # The rest is for the end of the run.
        self._final_wait_began: dict[str, float] = {}
        self._requests_polled_at = 0.0
        self._stop_is_requested = False
        self._upload_is_abandoned = False

    def at_start(self, step: int) -> SaveDecision:
        """Decides before the first step. After a resume from another tier, a missed shared save is made up for."""
        self.committer.anomalies.begin(step)
        shared_tier = Tier.shared(self._reporter.run)
        self._shared.step = shared_tier.newest_step()
        self._local.step = Tier.local(self._reporter.run).newest_step()
        shared_step = self._shared.step or 0
        if step > shared_step:
            saved_at = shared_tier.at(shared_step).summary()["time"] if shared_step else None
            self._saved_at = saved_at or 0.0
            # A multiple of some interval lies after the last shared checkpoint, and at or before `step`.
            missed_an_interval = any(step // every > shared_step // every for every in self._intervals)
            self._shared.wanted = missed_an_interval or self._is_due_by_time()
        if self._uploader:
            self._uploader.wake()
        return self._with_background_work(self._begin_due_saves(step))

    def after_step(self, step: int, steady: bool) -> SaveDecision:
        """Decides after a training step.

        A run that is not `steady` may be diverging. It saves only on request, since its checkpoints would displace the
        good ones.
        """
        settings = self._settings
        requests = self._reporter.run.requests()
        if rollbacks.REQUEST in requests:
            return SaveDecision(roll_back=True)
        if "save" in requests and not self._requested_save_has_begun:
            self._save_is_requested = True
        is_due_by_step = any(step % every == 0 for every in self._intervals)
        if is_due_by_step or self._is_due_by_time() or self._save_is_requested:
            self._shared.wanted = True
        if not self._reporter.run.is_mounted():  # A save shows whether only this node has lost the mount.
            self._shared.wanted = True
        if settings.local_dir and step % settings.local_every_steps == 0:
            self._local.wanted = True
        decision = self._begin_due_saves(step) if steady or self._save_is_requested else SaveDecision()
        if self._uploader and self._uploader.state.has_failed_for(settings.remote_outage_minutes):
            self.outage = self._describe_outage("remote_outage_minutes", self._uploader.state.error)
        stop = "stop" in requests or self.outage is not None
        if not stop and self._change_is_due(step, requests, saves=decision.save_shared):
            self._reporter.record(ChangeDue(step=step))
            self._leaves_for_change = stop = True
        return self._with_background_work(replace(decision, stop=stop, profile=profiles.REQUEST in requests))

    def _change_is_due(self, step: int, requests: list[str], *, saves: bool) -> bool:
        """Returns whether the ranks exit after this step for ``k3 change``. After the last step they do so anyway."""
        waiting = changes.waiting_names(requests)
        if waiting != self._waiting_changes:
            self._waiting_changes = waiting
            steps = (change.latest_step for change in changes.pending(self._reporter.run) if not change.on_trial)
            self._change_step = min((latest for latest in steps if latest is not None), default=math.inf)
        return bool(waiting) and step < self._last_step and (saves or step >= self._change_step)

    def at_end(self, step: int, *, skip_uploads: bool, nodes_are_pruning: bool) -> SaveDecision:
        """Decides after the last step. It is called in a loop until its decision is `done`.

        That is when `step` is on the shared file system, and uploads and pruning are over or have been given up.
        """
        shared = self._shared
        self._local.wanted = False
        if not (shared.idle.wait(_POLL_SECONDS) and self._local.idle.wait(_POLL_SECONDS)):
            return self._with_background_work(SaveDecision())
        if shared.step != step:
            shared.wanted = True
            if not shared.is_due():
                time.sleep(_POLL_SECONDS)
            return self._with_background_work(self._begin_due_saves(step))

        # Uploads are checked before pruning, since the end of an upload starts another pruning.
        skip_uploads |= self._leaves_for_change  # The next attempt goes on with them.
        uploads_are_over = skip_uploads or self.outage is not None or self._uploads_are_over(step)
        nodes_are_pruned = not nodes_are_pruning and self._announced_local_step == (self._local.step or 0)
        is_pruned = nodes_are_pruned and not self.committer.is_pruning()
        done = uploads_are_over and (is_pruned or self._seconds_waited_for("pruning") > _FINAL_PRUNING_SECONDS)
        if done or time.monotonic() - self._requests_polled_at > _REQUEST_POLL_SECONDS:
            self._poll_final_requests()
        if done:
            return SaveDecision(done=True)
        time.sleep(_POLL_SECONDS)
        return self._with_background_work(SaveDecision())

    def _is_due_by_time(self) -> bool:
        minutes = self._settings.every_minutes
        return bool(minutes and time.time() - self._saved_at >= 60 * minutes)

    def _begin_due_saves(self, step: int) -> SaveDecision:
        """Marks the saves that are due and possible as begun, and returns the decision to make them.

        Each rank has one snapshot buffer in host memory. So a save first waits for the previous one, up to
        `WAIT_SECONDS` from that one's start.
        """
        local = self._local
        shared = self._shared
        snapshot_is_free = self.committer.snapshot_is_free
        if not (local.is_due() or shared.is_due()):
            return SaveDecision()
        deadline = max(local.began, shared.began) + WAIT_SECONDS
        for event in (snapshot_is_free, local.idle):
            event.wait(max(0, deadline - time.monotonic()))
        if shared.is_due():
            shared.idle.wait(max(0, shared.began + WAIT_SECONDS - time.monotonic()))

        can_snapshot = snapshot_is_free.is_set() and local.idle.is_set()
        save_shared = can_snapshot and shared.is_due() and shared.idle.is_set()
        # A shared save also goes to a working local tier, from whose file it is then copied.
        local_works = bool(self._settings.local_dir) and local.error is None
        wants_local = local.is_due() or (save_shared and local_works)
        save_local = can_snapshot and local.step != step and wants_local

        if shared.is_due() and not save_shared and not self._is_postponed:
            self._is_postponed = True
            self._reporter.record(SavePutOff(step=step))
        if save_local or save_shared:
            snapshot_is_free.clear()
        if save_local:
            local.begin()
        if save_shared:
            shared.begin()
            self._saved_at = time.time()
            if self._save_is_requested:
                self._requested_save_has_begun = True
            self._save_is_requested = False
            self._is_postponed = False
        return SaveDecision(save_local=save_local, save_shared=save_shared)

    def _with_background_work(self, decision: SaveDecision) -> SaveDecision:
        """Adds what rank 0's background threads have to tell the ranks: an upload, a local commit, or an outage."""
        has_outage = self._shared.has_failed_for(self._settings.outage_minutes)
        if has_outage:
            self.outage = self._describe_outage("outage_minutes", self._shared.error)
        upload_step = self._uploader.take_step_to_upload() if self._uploader else 0
        self._announced_local_step = self._local.step or 0
        return replace(decision, upload_step=upload_step, local_step=self._announced_local_step, outage=has_outage)

    def _describe_outage(self, key: str, error: str | None) -> str:
        return (
            f"checkpoints have failed for longer than checkpoint.{key}={getattr(self._settings, key):g}: {error}. "
            "Mend the storage, then resume."
        )

    def _on_shared_commit(self) -> None:
        """Clears a ``k3 save`` request that is now met, and wakes the uploader. Runs in the committer's thread."""
        if self._requested_save_has_begun:
            self._reporter.run.clear_request("save")
            self._requested_save_has_begun = False
        if self._uploader:
            self._uploader.wake()

    def _poll_final_requests(self) -> None:
        """Heeds ``k3 stop`` and ``k3 save`` during the last upload, which can take an hour."""
        self._requests_polled_at = time.monotonic()
        requests = self._reporter.run.requests()
        self._stop_is_requested = "stop" in requests
        if "save" in requests:  # The last step is saved already.
            self._reporter.run.clear_request("save")

    def _seconds_waited_for(self, what: str) -> float:
        """Returns the seconds since the first call with this argument."""
        return time.monotonic() - self._final_wait_began.setdefault(what, time.monotonic())

    def _uploads_are_over(self, step: int) -> bool:
        """Returns whether the remote tier has caught up, or is no longer worth waiting for."""
        uploader = self._uploader
        if uploader is None or uploader.is_caught_up() or self._upload_is_abandoned:
            return True
        if reason := self._reason_to_abandon(uploader):
            self._reporter.record(UploadAbandoned(tier=REMOTE, step=step, reason=reason))
            self._upload_is_abandoned = True
        return self._upload_is_abandoned

    def _reason_to_abandon(self, uploader: Uploader) -> str | None:
        """Returns why the run should end without its uploads, or None. A person's stop waits less than a normal end."""
        waited = self._seconds_waited_for("uploads")
        state = uploader.state
        timeout = min(_FINAL_RETRY_SECONDS, self._settings.remote_timeout_seconds)
        if waited > timeout and state.idle.is_set() and state.has_failed_for(minutes=timeout / 60):
            return state.error
        is_stopping = self._stop_is_requested or (self._reporter.signalled() and not self._reporter.requeues)
        return uploader.reason_to_abandon(waited) if is_stopping else None
