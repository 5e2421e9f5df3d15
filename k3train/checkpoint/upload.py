"""Uploads checkpoints from the run directory (the shared tier) to ``checkpoint.remote`` (the remote tier).

A thread on rank 0 directs the work. Each time it is woken it does a *catch-up*: it uploads one checkpoint after another
until the remote tier has all that it should. For each one, it divides the missing shard files among the ranks, which
take turns to send them, and then it writes the remote manifest. A remote folder has one owning run, which is checked
throughout, since another run may take the folder over (*adopt* it).
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch.distributed as dist

from k3train.checkpoint.async_writer import UploadAssignment, upload_assignments, upload_turns
from k3train.checkpoint.coordination import Receipt, StoreGather, summarize_receipts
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
    PruneFailed,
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

_ANSWER_SECONDS = 20.0  # The timeout for a check of the remote folder's owner.
_PRUNE_SECONDS = 3600.0  # The timeout for pruning the remote tier.
# While the ranks send: how often rank 0 polls their progress, checks the folder's owner, and reports.
_PROGRESS_POLL_SECONDS = 1.0
_OWNER_CHECK_SECONDS = 60.0
_REPORT_SECONDS = 400.0
# After a person has asked for a stop, the remote folder must answer a probe within `_PROBE_SECONDS`. The uploads may
# then take `_STOP_UPLOADS` times as long as the last one did, or `_STOP_SECONDS` if that is longer.
_PROBE_SECONDS = 5.0
_STOP_UPLOADS = 3
_STOP_SECONDS = 15.0


def _seconds_failing(run: RunDir) -> float:
    """Returns for how long uploads have been failing, according to the event log.

    An outage carries over restarts and requeues. It does not carry over the end of a run, since a person then chose to
    resume.
    """
    now = time.time()
    since = now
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
    """Runs rank 0's upload thread, which sleeps until `wake` and retries failures with backoff.

    The thread cannot tell the ranks to send by itself, since only the main thread may run collectives. It leaves the
    step for `take_step_to_upload`, and the next `SaveDecision` carries it to all ranks.

    `on_uploaded` is called once a shared checkpoint no longer has to be kept for its upload.
    """

    def __init__(self, reporter: RankReporter, settings: CheckpointConfig, on_uploaded: Callable[[], None]) -> None:
        assert settings.remote is not None
        self._reporter = reporter
        self._settings = settings
        self._on_uploaded = on_uploaded
        self._remote = Remote(reporter.run, settings.remote)
        self.state = TierSaveState(_seconds_failing(reporter.run))
        self._step_to_upload = 0  # For the main thread to take. 0 means none.
        self._step_was_taken = threading.Event()
        self._serial = 0  # Counts the rounds of sending, as `CheckpointManager` does on every rank.
        self._woken = threading.Event()
        self._wakes = 0  # Counts the calls of `wake`.
        self._wakes_served = 0  # The value of `_wakes` when the last successful catch-up began.
        self._pruning_failures: list[str] = []  # Of the last pruning, so that each is reported once.
        self._damaged_steps: set[int] = set()  # These are never tried again.
        self._step: int | None = None  # The last step chosen in this catch-up.
        self._unfinished_step: int | None = None  # The step of the upload in progress. Retries keep it.
        self._first_tried_at = 0.0  # When that upload was first tried.
        self._failed_ranks: set[int] = set()  # Ranks that failed in this upload. Others send in their place.
        self._probe: Future[None] | None = None  # During a stop, tests whether the remote folder answers.
        self._probed_at = 0.0
        self._last_upload_seconds = _last_upload_seconds(reporter.run)
        threading.Thread(target=self._run, name="k3-uploads", daemon=True).start()

    def wake(self) -> None:
        """Tells the thread that there may be something new to upload."""
        self._wakes += 1
        self._woken.set()

    def is_caught_up(self) -> bool:
        """Returns whether all that was committed before the last `wake` has been uploaded."""
        return self._wakes_served == self._wakes

    def reason_to_abandon(self, waited: float) -> str | None:
        """Returns why a stopping run should give up on its uploads after `waited` seconds, or None if they go well."""
        if self._probe is None or (self._probe.done() and time.monotonic() - self._probed_at > _PROBE_SECONDS):
            self._probe = in_background(self._remote.check_owner)
            self._probed_at = time.monotonic()
        if not self._probe.done():
            if time.monotonic() - self._probed_at > _PROBE_SECONDS:
                return f"{self._remote} has not answered in {_PROBE_SECONDS:g} s"
        elif error := self._probe.exception():
            return str(error)
        if self.state.error and waited > _PROBE_SECONDS:
            return self.state.error
        if waited > _STOP_SECONDS and waited > _STOP_UPLOADS * self._last_upload_seconds:
            return f"the upload had not ended {waited:.0f} s after the save for a stop"
        return None

    def take_step_to_upload(self) -> int:
        """Returns the step whose shards all ranks are to send now, or 0. The main thread calls it."""
        step = self._step_to_upload
        if step:
            self._step_to_upload = 0
            self._step_was_taken.set()
        return step

    def _run(self) -> None:
        state = self.state
        while True:
            self._woken.wait(max(0, state.retry_at - time.monotonic()) if state.error else None)
            self._woken.clear()
            wakes = self._wakes
            self._step = None
            state.begin()
            try:
                self._catch_up()
                if state.error:
                    self._reporter.record(UploadsRecovered())
                state.succeed(self._step)
                self._wakes_served = wakes
            except Exception as error:  # If this thread died, no failure would be reported and the run would hang.
                self._reporter.record(SaveFailed(tier=REMOTE, step=self._step, reason=str(error)))
                state.fail(str(error))

    def _catch_up(self) -> None:
        """Uploads one checkpoint a round until none is missing. After each, it prunes the remote tier."""
        remote = self._remote
        seconds = self._settings.remote_timeout_seconds
        for round_number in itertools.count():
            within(min(_ANSWER_SECONDS, seconds), remote, remote.claim)
            wanted, permanent = remote.wanted(self._settings)
            if round_number > 0:
                within(seconds, remote, partial(remote.update_markers, wanted, permanent))
                within(_PRUNE_SECONDS, remote, partial(self._prune, wanted))
            checkpoint = within(seconds, remote, partial(self._choose, wanted, permanent, round_number))
            if checkpoint is None:
                return
            self._upload(checkpoint)
            self._on_uploaded()

    def _choose(self, wanted: list[Checkpoint], permanent: set[int], round_number: int) -> Checkpoint | None:
        """Returns the checkpoint to upload next, or None if none is missing.

        An unfinished upload comes first. After that, the newest checkpoint alternates with those of the `permanent`
        steps (milestones, pins and rollback targets), so that neither kind starves when uploads are slower than saves.
        """
        unfinished = self._remote.unfinished_upload()
        if unfinished and unfinished.step not in self._damaged_steps:
            return unfinished
        backlog = [c for c in wanted if c.step not in self._damaged_steps and self._remote.lacks(c)]
        if round_number % 2 == 1:
            backlog = [c for c in backlog if c.step in permanent] or backlog
        return backlog[0] if backlog else None

    def _prune(self, wanted: list[Checkpoint]) -> None:
        run = self._reporter.run
        spared = [*(checkpoint.step for checkpoint in wanted), *awaited_steps(run)]
        failures = retention.prune(self._remote.tier, self._settings, open_anomalies(run), spared).failures
        for reason in failures:
            if reason not in self._pruning_failures:
                self._reporter.record(PruneFailed(tier=REMOTE, reason=reason))
        self._pruning_failures = failures

    def _upload(self, checkpoint: Checkpoint) -> None:
        """Has the ranks send a checkpoint's shards, and then commits it in the remote tier."""
        remote = self._remote
        seconds = self._settings.remote_timeout_seconds
        self._step = checkpoint.step
        if self._unfinished_step != checkpoint.step:
            self._unfinished_step = checkpoint.step
            self._first_tried_at = time.monotonic()
        try:
            within(seconds, remote, partial(remote.begin_upload, checkpoint))
            self._send_missing_shards(checkpoint)
        except DamagedCheckpoint as error:
            self._skip_damaged(checkpoint, str(error))
            return
        self._reporter.run.check_mounted()
        confirm_lease(self._reporter.run, self._reporter.attempt)
        within(seconds, remote, partial(remote.publish, checkpoint))
        self._failed_ranks.clear()
        self._note_progress()
        size = checkpoint.summary()["bytes"] or 0
        self._last_upload_seconds = time.monotonic() - self._first_tried_at
        self._unfinished_step = None
        self._reporter.record(Saved(tier=REMOTE, step=checkpoint.step, bytes=size, seconds=self._last_upload_seconds))

    def _skip_damaged(self, checkpoint: Checkpoint, damage: str) -> None:
        """Gives up on a checkpoint that is damaged or gone."""
        self._reporter.run.check_mounted()
        self._damaged_steps.add(checkpoint.step)
        end_upload(checkpoint)
        if checkpoint.is_committed():  # Otherwise it was pruned before the upload began.
            self._reporter.record(CheckpointDamaged(step=checkpoint.step, reason=damage))

    def _note_progress(self) -> None:
        """Resets the outage clock. A slow link or a long backlog is not an outage."""
        self.state.forget_failures()
        self.state.begin()

    def _missing_shards(self, checkpoint: Checkpoint) -> list[str]:
        ask = partial(self._remote.missing_shards, checkpoint)
        return within(self._settings.remote_timeout_seconds, self._remote, ask)

    def _send_missing_shards(self, checkpoint: Checkpoint) -> None:
        """Has the ranks send the shards that the remote tier lacks. Raises unless all are there afterwards."""
        names = self._missing_shards(checkpoint)
        if not names:
            return
        receipts = self._have_ranks_send(checkpoint, names)
        if damage := summarize_receipts(receipts, "damage"):
            raise DamagedCheckpoint(damage)
        failure = summarize_receipts(receipts, "error")
        self._failed_ranks |= {rank for rank, receipt in receipts.items() if "error" in receipt}
        try:
            missing = set(self._missing_shards(checkpoint))
        except OSError as error:
            raise OSError(failure or str(error)) from None
        if len(missing) < len(names):
            self._note_progress()
        if missing:
            for rank, receipt in receipts.items():
                if missing.intersection(receipt.get("sent", ())):  # It sent the file to a place that is not shared.
                    self._failed_ranks.add(rank)
            raise OSError(failure or f"{self._remote} still lacks {some(sorted(missing))}")

    def _have_ranks_send(self, checkpoint: Checkpoint, names: list[str]) -> dict[int, Receipt]:
        """Divides the shard files `names` among the ranks, and returns their receipts.

        The wait needs no timeout, since a rank that makes no progress gives up by itself.
        """
        ranks = range(dist.get_world_size())
        if len(self._failed_ranks) == len(ranks):
            self._failed_ranks.clear()
        senders = _spread_order([rank for rank in ranks if rank not in self._failed_ranks], self._settings.remote_ranks)
        entries = checkpoint.manifest()["files"]
        folder = str(self._remote.tier.at(checkpoint.step).folder)
        assignments = {rank: UploadAssignment(folder, place=0, entries={}) for rank in ranks}
        for place, rank in enumerate(senders):
            own_names = names[place :: len(senders)]
            assignments[rank] = UploadAssignment(folder, place, {name: entries[name] for name in own_names})

        self._serial += 1
        upload_assignments(self._serial).fill(assignments)
        self._step_was_taken.clear()
        self._step_to_upload = checkpoint.step
        self._step_was_taken.wait()
        shards = len(checkpoint.shard_names())
        return self._await_receipts(checkpoint.step, shards, len(names), min(len(names), len(senders)))

    def _await_receipts(self, step: int, shards: int, missing: int, senders: int) -> dict[int, Receipt]:
        """Waits for every rank's receipt, while `senders` ranks send `missing` of the checkpoint's `shards` files.

        Meanwhile it reports progress, and cancels the remaining turns if another run has adopted the remote folder.
        """
        turns = upload_turns(self._serial, self._settings)
        finished = 0  # Turns that are over.
        reported = 0  # Turns that were over at the last report.
        poll_at = time.monotonic() + _PROGRESS_POLL_SECONDS
        check_at = time.monotonic() + _OWNER_CHECK_SECONDS
        report_at = time.monotonic() + min(1.5 * self._settings.remote_timeout_seconds, _REPORT_SECONDS)

        def poll() -> None:
            nonlocal finished, reported, poll_at, check_at, report_at
            now = time.monotonic()
            if now < poll_at:
                return
            poll_at = now + _PROGRESS_POLL_SECONDS
            count = turns.finished_turns()
            if count > finished:
                finished = count
                self._note_progress()
            if now > report_at:
                # An estimate, which assumes that each finished turn sent an equal share of the files.
                sent = shards - missing + finished * missing // senders
                self._reporter.record(
                    UploadUnderWay(step=step, sent=sent, shards=shards, has_advanced=finished > reported)
                )
                reported = finished
                report_at = now + _REPORT_SECONDS
            if now > check_at:
                check_at = now + _OWNER_CHECK_SECONDS
                if self._has_lost_the_folder():
                    turns.end(failed=True)

        receipts = StoreGather(REMOTE, self._serial).collect(poll)
        turns.delete()
        return receipts

    def _has_lost_the_folder(self) -> bool:
        """Returns whether the remote folder is known to belong to another run now."""
        try:
            within(_ANSWER_SECONDS, self._remote, self._remote.check_owner)
        except InputError:
            return self._reporter.run.is_mounted()  # Without its mount, the run cannot recognize itself as the owner.
        except OSError:
            return False
        return False


def _spread_order(ranks: list[int], at_once: int) -> list[int]:
    """Orders the ranks so that each group of `at_once` that send together is spread evenly over the nodes.

    For example, 8 ranks with 2 at once go in the order 0, 4, 1, 5, 2, 6, 3, 7.
    """
    stride = math.ceil(len(ranks) / at_once)
    return [rank for first in range(stride) for rank in ranks[first::stride]]
