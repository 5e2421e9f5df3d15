"""Finds and loads the newest checkpoint that is intact for every rank, in any tier.

The tiers are ``local`` (the nodes' memory or disks), ``shared`` (the run directory) and ``remote`` (usually S3). Rank 0
proposes one checkpoint at a time, and all ranks try to load it. *Damage* means missing or wrong bytes, and moves the
search on to the next checkpoint. An I/O error may pass, so it first restarts the ranks a few times. An *attempt* is one
such start of the ranks.
"""

from __future__ import annotations

import errno
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from k3train.checkpoint.coordination import broadcast_from_rank0, gather_to_rank0
from k3train.checkpoint.local_tier import LocalTier
from k3train.checkpoint.reader import CheckpointMetadata, CheckpointReader, UnreadableCheckpoint
from k3train.checkpoint.store import retention
from k3train.checkpoint.store.remote import ADOPTED, Remote
from k3train.checkpoint.store.tiers import LOCAL, MANIFEST, REMOTE, SHARED, Checkpoint, DamagedCheckpoint, Tier
from k3train.config.resilience import CheckpointConfig
from k3train.errors import InputError, K3Error, some
from k3train.rundir.events import CheckpointSkipped, CheckpointUnread, CopySkipped, RemoteUnread, Resumed, Saved, Synced
from k3train.rundir.lease import confirm_lease
from k3train.rundir.reporter import RankReporter
from k3train.storage.timeouts import in_background, within

# Seconds for the remote tier to list its checkpoints. The short timeout applies at first, if another tier has a
# checkpoint to try.
_SHORT_REMOTE_TIMEOUT = 3.0
_LONG_REMOTE_TIMEOUT = 15.0
_TRIES_TO_READ = 3  # Restarts after an I/O error, before a checkpoint is skipped.
_TIER_ORDER = (LOCAL, SHARED, REMOTE)


class _Holdings(NamedTuple):
    """The node-local shard files on one node."""

    node: str
    files: dict[str, list[str]]  # By the name of their checkpoint's folder.


class _LoadReport(NamedTuple):
    """What a rank tells rank 0 after trying to load a checkpoint."""

    error: str | None = None  # Why it failed.
    is_damage: bool = False  # Whether that was damage, and not an I/O error.
    bad_copy: str | None = None  # If it succeeded from a shard's second copy, what was wrong with the first.


@dataclass(frozen=True)
class _Candidate:
    """A checkpoint that is worth trying to load."""

    checkpoint: Checkpoint
    holders: dict[str, list[str]] = field(default_factory=dict)  # In the local tier, the nodes with each shard.


@dataclass(frozen=True)
class _Flaw:
    """Why a checkpoint cannot be loaded. One with an empty `reason` is skipped without a report."""

    reason: str
    is_damage: bool = True  # As opposed to a save that never finished, or storage that does not answer.


class Resume:
    """One attempt's search for a checkpoint.

    All ranks call `run` together. Rank 0 chooses what to try, and afterwards cleans up what was skipped.
    """

    def __init__(self, reporter: RankReporter, settings: CheckpointConfig, local_tier: LocalTier | None) -> None:
        self._reporter = reporter
        self._local_tier = local_tier
        self._remote = Remote(reporter.run, settings.remote) if settings.remote else None
        self._flaws: dict[Checkpoint, _Flaw] = {}

    def run(self, load: Callable[[CheckpointReader], None]) -> Checkpoint | None:
        """Calls `load` on each checkpoint, newest first, until one succeeds on every rank. Returns that one, if any."""
        holdings = []
        if self._local_tier:
            own = _Holdings(self._reporter.node, self._local_tier.holdings())
            holdings = [_Holdings(*values) for values in gather_to_rank0(own)]
        resumed = None
        candidates = self._candidates(holdings)  # A generator, which only rank 0 advances.
        while candidate := broadcast_from_rank0(lambda: next(candidates, None)):
            flaw = self._try_to_load(candidate, load)
            if flaw is None:
                resumed = candidate.checkpoint
                break
            self._flaws[candidate.checkpoint] = flaw
        if error := broadcast_from_rank0(lambda: self._conclude(resumed)):
            raise K3Error(error)
        if self._local_tier:
            # The all-reduce before the first save keeps any rank from writing to a peer that is still pruning.
            self._local_tier.prune(kept=resumed.step if resumed else None)
        return resumed

    def _candidates(self, holdings: list[_Holdings]) -> Iterator[_Candidate]:
        """Yields the checkpoints to try: newest first, and for one step the nearest tier first.

        A slow remote tier must not delay a resume from another, so it first gets a short timeout. If that passes, it is
        asked again with a long one after each candidate that fails.
        """
        run = self._reporter.run
        found = []
        run.check_mounted()  # Without its mount, the run would seem to have no checkpoint.
        for checkpoint in (*Tier.local(run).folders(), *Tier.shared(run).folders()):
            if not checkpoint.is_committed():
                self._flaws[checkpoint] = _Flaw("it has no manifest, so its save never finished", is_damage=False)
            elif checkpoint.tier == SHARED:
                found.append(_Candidate(checkpoint))
            elif candidate := self._local_candidate(checkpoint, holdings):
                found.append(candidate)
        unlisted_remote = self._remote
        timeout = _SHORT_REMOTE_TIMEOUT if found else _LONG_REMOTE_TIMEOUT
        while True:
            if unlisted_remote:
                folders = self._list_remote(unlisted_remote, timeout, is_last_resort=not found)
                if folders is not None:
                    found += [_Candidate(folder) for folder in folders]
                    unlisted_remote = None
            if not found:
                return
            found.sort(key=lambda each: (-each.checkpoint.step, _TIER_ORDER.index(each.checkpoint.tier)))
            yield found.pop(0)
            timeout = _LONG_REMOTE_TIMEOUT

    def _local_candidate(self, checkpoint: Checkpoint, holdings: list[_Holdings]) -> _Candidate | None:
        """Returns a node-local checkpoint as a candidate, or notes its flaw if the current nodes lack any shard."""
        holders = defaultdict(list)
        for node, files in holdings:
            for name in files.get(checkpoint.folder.name, ()):
                holders[name].append(node)
        try:
            missing = [name for name in checkpoint.shard_names() if name not in holders]
            if not missing:
                return _Candidate(checkpoint, dict(holders))
            self._flaws[checkpoint] = _Flaw(f"no node of this attempt has {some(missing, 3)}")
        except DamagedCheckpoint as error:
            self._flaws[checkpoint] = _Flaw(str(error))
        return None

    def _list_remote(self, remote: Remote, seconds: float, *, is_last_resort: bool) -> list[Checkpoint] | None:
        """Returns the remote tier's checkpoint folders: None if it does not answer, and [] if it is another run's.

        `is_last_resort` says that no other tier has a checkpoint left to try. If the run has had remote checkpoints,
        both failures then raise instead, since such a run must not start over from step 1.
        """

        def list_folders() -> list[Checkpoint]:
            remote.check_owner()
            return remote.tier.folders()

        try:
            return within(seconds, remote, list_folders)
        except (OSError, InputError) as error:
            if is_last_resort and self._has_had_remote_checkpoints():
                if isinstance(error, InputError):
                    raise
                raise OSError(f"the run's only checkpoints are out of reach: {error}") from None
            self._reporter.record(RemoteUnread(reason=str(error)))
            return None if isinstance(error, OSError) else []

    def _has_had_remote_checkpoints(self) -> bool:
        run = self._reporter.run
        # Either this run directory has taken over an existing remote folder, or its event log shows a remote copy.
        return run.requested(ADOPTED) or any(
            isinstance(event, Synced) or (isinstance(event, Saved | Resumed) and event.tier == REMOTE)
            for event in run.events.backward()
        )

    def _try_to_load(self, candidate: _Candidate, load: Callable[[CheckpointReader], None]) -> _Flaw | None:
        """Has every rank load a candidate. Returns None if all succeed, and otherwise the same flaw on all."""
        checkpoint = candidate.checkpoint
        metadata = broadcast_from_rank0(lambda: self._read_metadata(checkpoint))
        if isinstance(metadata, _Flaw):
            return metadata
        own_report = self._load_on_this_rank(candidate, metadata, load)
        reports = [_LoadReport(*values) for values in gather_to_rank0(own_report)]
        bad_copies = [report.bad_copy for report in reports if report.bad_copy]
        if bad_copies:
            self._reporter.record(CopySkipped(step=checkpoint.step, reason=bad_copies[0]))
        flaws = [_Flaw(report.error, report.is_damage) for report in reports if report.error is not None]
        return broadcast_from_rank0(lambda: self._verdict(checkpoint, flaws[0]) if flaws else None)

    def _load_on_this_rank(
        self, candidate: _Candidate, metadata: CheckpointMetadata, load: Callable[[CheckpointReader], None]
    ) -> _LoadReport:
        checkpoint = candidate.checkpoint
        copies = None
        if self._local_tier and candidate.holders:
            copies = self._local_tier.copies(checkpoint.step, candidate.holders)
        reader = CheckpointReader(checkpoint, copies, metadata)
        try:
            load(reader)
        except (DamagedCheckpoint, UnreadableCheckpoint) as error:
            # Rank 0 has just read the manifest. If this rank does not see it, its node has lost the mount.
            if checkpoint.tier == SHARED and not checkpoint.is_committed():
                manifest = str(checkpoint.folder / MANIFEST)
                raise FileNotFoundError(errno.ENOENT, "this node does not see the checkpoint", manifest) from None
            return _LoadReport(error=str(error), is_damage=isinstance(error, DamagedCheckpoint))
        return _LoadReport(bad_copy=next(iter(reader.bad_copies.values()), None))

    def _read_metadata(self, checkpoint: Checkpoint) -> CheckpointMetadata | _Flaw:
        if checkpoint.tier == REMOTE and not checkpoint.is_committed():
            return _Flaw("", is_damage=False)  # An unfinished upload, which the uploader may yet complete.
        try:
            return CheckpointMetadata.read(checkpoint)
        except (DamagedCheckpoint, UnreadableCheckpoint) as error:
            flaw = _Flaw(str(error), isinstance(error, DamagedCheckpoint))
        return self._verdict(checkpoint, flaw)

    def _verdict(self, checkpoint: Checkpoint, flaw: _Flaw) -> _Flaw:
        """Returns the flaw for which the checkpoint is skipped, or raises `OSError` to restart the attempt.

        Damage is final. After an I/O error, the storage gets a few restarts to come back. Once those are used up, the
        error counts as damage, except in the remote tier.
        """
        if flaw.is_damage:
            return flaw
        unread = [(event.tier, event.step) for event in self._reporter.run.events_of(CheckpointUnread)]
        if unread.count((checkpoint.tier, checkpoint.step)) >= _TRIES_TO_READ:
            return _Flaw(flaw.reason, is_damage=checkpoint.tier != REMOTE)
        self._reporter.record(CheckpointUnread(tier=checkpoint.tier, step=checkpoint.step, reason=flaw.reason))
        raise OSError(flaw.reason)

    def _conclude(self, resumed: Checkpoint | None) -> str | None:
        """Reports and removes the skipped checkpoints, on rank 0. Returns an error message if the run cannot go on.

        A run does not start over if it has lost shared or remote checkpoints. It does if it has lost only node-local
        ones.
        """
        reporter = self._reporter
        flaws = {
            checkpoint: flaw
            for checkpoint, flaw in self._flaws.items()
            if flaw.reason and (resumed is None or checkpoint.step >= resumed.step)
        }
        lost = [
            flaw
            for checkpoint, flaw in flaws.items()
            if checkpoint.tier == REMOTE or (checkpoint.tier == SHARED and flaw.is_damage)
        ]
        if lost and not resumed:
            if not all(flaw.is_damage for flaw in lost):
                raise OSError(f"the run's only checkpoints are out of reach: {lost[-1].reason}")
            places = [str(reporter.run.checkpoints), *([str(self._remote)] if self._remote else [])]
            return (
                f"every checkpoint of {reporter.run} is damaged: {'; '.join(flaw.reason for flaw in lost)}. "
                f"Restore one, or move {' and '.join(places)} away to start from step 1."
            )
        reporter.run.check_mounted()
        confirm_lease(reporter.run, reporter.attempt)
        for checkpoint, flaw in sorted(flaws.items(), key=lambda item: -item[0].step):
            reporter.record(CheckpointSkipped(tier=checkpoint.tier, step=checkpoint.step, reason=flaw.reason))
            if flaw.is_damage and checkpoint.tier != LOCAL:
                retention.set_aside(checkpoint, reporter.attempt)
            elif checkpoint.tier != REMOTE:
                retention.discard(checkpoint)
        for checkpoint in Tier.local(reporter.run).folders():
            if not resumed or checkpoint.step != resumed.step:
                retention.discard(checkpoint)
        if resumed:
            reporter.run.clear_request(ADOPTED)
        # An unfinished checkpoint may be what has filled the disk, so its space is freed now.
        in_background(lambda: retention.empty_trash(Tier.shared(reporter.run)))
        return None
