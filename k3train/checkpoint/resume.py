"""Finds the newest checkpoint that is whole on every rank, in any tier."""

from __future__ import annotations

import errno
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from k3train.checkpoint.coordination import from_first_rank, to_first_rank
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

# How long S3 may take to say what it has: if there is something else to resume from, and if there is not.
_GLANCE_SECONDS = 3.0
_ANSWER_SECONDS = 15.0
_TRIES_TO_READ = 3
_ORDER = (LOCAL, SHARED, REMOTE)
Holdings = list[tuple[str, dict[str, list[str]]]]


@dataclass(frozen=True)
class _Candidate:
    checkpoint: Checkpoint
    holders: dict[str, list[str]] = field(default_factory=dict)  # In the local tier, the nodes with each shard.


@dataclass(frozen=True)
class _Flaw:
    reason: str
    is_damage: bool = True  # As opposed to a save that never finished, or storage that does not answer.


class Resume:
    """All ranks call `run` together. Rank 0 chooses what to try, and tidies up."""

    def __init__(self, link: RankReporter, settings: CheckpointConfig, nodes: LocalTier | None) -> None:
        self._link = link
        self._nodes = nodes
        self._remote = Remote(link.run, settings.remote) if settings.remote else None
        self._flaws: dict[Checkpoint, _Flaw] = {}

    def run(self, load: Callable[[CheckpointReader], None]) -> Checkpoint | None:
        """Calls `load` on each checkpoint, newest first, until one succeeds on every rank."""
        holdings = to_first_rank([self._link.node, self._nodes.holdings()]) if self._nodes else []
        resumed = None
        candidates = self._candidates(holdings)  # It runs on rank 0 alone.
        while candidate := from_first_rank(lambda: next(candidates, None)):
            if (flaw := self._try(candidate, load)) is None:
                resumed = candidate.checkpoint
                break
            self._flaws[candidate.checkpoint] = flaw
        if error := from_first_rank(lambda: self._conclude(resumed)):
            raise K3Error(error)
        if self._nodes:  # The vote before the first save keeps any rank from writing to a peer that is still at this.
            self._nodes.drop(kept=resumed.step if resumed else None)
        return resumed

    def _candidates(self, holdings: Holdings) -> Iterator[_Candidate]:
        """Best first. S3 gets only a glance until something else has failed."""
        run = self._link.run
        found = []
        run.check_mounted()  # Or it would seem to have no checkpoint.
        for checkpoint in (*Tier.local(run).folders(), *Tier.shared(run).folders()):
            if not checkpoint.is_committed():
                self._flaws[checkpoint] = _Flaw("it has no manifest, so its save never finished", is_damage=False)
            elif checkpoint.tier == SHARED:
                found.append(_Candidate(checkpoint))
            elif candidate := self._on_nodes(checkpoint, holdings):
                found.append(candidate)
        unheard = self._remote
        for seconds in itertools.chain([_GLANCE_SECONDS] * bool(found), itertools.repeat(_ANSWER_SECONDS)):
            if unheard and (folders := self._ask(unheard, seconds, last=not found)) is not None:
                found = found + list(map(_Candidate, folders))
                unheard = None
            if not found:
                return
            found.sort(key=lambda c: (-c.checkpoint.step, _ORDER.index(c.checkpoint.tier)))
            yield found.pop(0)

    def _on_nodes(self, checkpoint: Checkpoint, holdings: Holdings) -> _Candidate | None:
        holders = defaultdict(list)
        for node, steps in holdings:
            for name in steps.get(checkpoint.folder.name, ()):
                holders[name].append(node)
        try:
            if not (missing := [name for name in checkpoint.shard_names() if name not in holders]):
                return _Candidate(checkpoint, dict(holders))
            self._flaws[checkpoint] = _Flaw(f"no node of this attempt has {some(missing, 3)}")
        except DamagedCheckpoint as error:
            self._flaws[checkpoint] = _Flaw(str(error))
        return None

    def _ask(self, remote: Remote, seconds: float, *, last: bool) -> list[Checkpoint] | None:
        """The remote tier's folders, or None if it does not answer. A run that has had some never starts over."""

        def ask() -> list[Checkpoint]:
            remote.check_owner()
            return remote.tier.folders()

        try:
            return within(seconds, remote, ask)
        except (OSError, InputError) as error:
            if last and self._has_had_remote_checkpoints():
                if isinstance(error, InputError):
                    raise
                raise OSError(f"the run's only checkpoints are out of reach: {error}") from None
            self._link.record(RemoteUnread(reason=str(error)))
            return None if isinstance(error, OSError) else []

    def _has_had_remote_checkpoints(self) -> bool:
        run = self._link.run
        return run.requested(ADOPTED) or any(
            isinstance(event, Synced) or (isinstance(event, Saved | Resumed) and event.tier == REMOTE)
            for event in run.events.backward()
        )

    def _try(self, candidate: _Candidate, load: Callable[[CheckpointReader], None]) -> _Flaw | None:
        checkpoint = candidate.checkpoint
        flaw = None
        mended = None
        if isinstance(records := from_first_rank(lambda: self._open(checkpoint)), _Flaw):
            return records
        try:
            copies = (
                self._nodes.copies(checkpoint.step, candidate.holders) if self._nodes and candidate.holders else None
            )
            load(reader := CheckpointReader(checkpoint, copies, records))
            mended = next(iter(reader.bad_copies.values()), None)
        except (DamagedCheckpoint, UnreadableCheckpoint) as error:
            if checkpoint.tier == SHARED and not checkpoint.is_committed():  # Rank 0 has just read its manifest.
                manifest = str(checkpoint.folder / MANIFEST)
                raise FileNotFoundError(errno.ENOENT, "this node does not see the checkpoint", manifest) from None
            flaw = [str(error), isinstance(error, DamagedCheckpoint)]
        reports = to_first_rank([flaw, mended])
        if mended := next((mended for _, mended in reports if mended), None):
            self._link.record(CopySkipped(step=checkpoint.step, reason=mended))
        return from_first_rank(lambda: self._judge(checkpoint, [_Flaw(*flaw) for flaw, _ in reports if flaw]))

    def _open(self, checkpoint: Checkpoint) -> CheckpointMetadata | _Flaw:
        if checkpoint.tier == REMOTE and not checkpoint.is_committed():
            return _Flaw("", is_damage=False)
        try:
            return CheckpointMetadata.read(checkpoint)
        except (DamagedCheckpoint, UnreadableCheckpoint) as error:
            flaw = _Flaw(str(error), isinstance(error, DamagedCheckpoint))
        return self._judge(checkpoint, [flaw]) or flaw

    def _judge(self, checkpoint: Checkpoint, flaws: list[_Flaw]) -> _Flaw | None:
        """Failing storage gets a few restarts to come back before a checkpoint on it is given up."""
        if not flaws or flaws[0].is_damage:
            return next(iter(flaws), None)
        unread = [(event.tier, event.step) for event in self._link.run.events_of(CheckpointUnread)]
        if unread.count((checkpoint.tier, checkpoint.step)) >= _TRIES_TO_READ:
            return _Flaw(flaws[0].reason, is_damage=checkpoint.tier != REMOTE)
        self._link.record(CheckpointUnread(tier=checkpoint.tier, step=checkpoint.step, reason=flaws[0].reason))
        raise OSError(flaws[0].reason)

    def _conclude(self, resumed: Checkpoint | None) -> str | None:
        """Gives the reason if the run cannot go on. What was only on the nodes is not worth stopping for."""
        link = self._link
        flaws = {c: flaw for c, flaw in self._flaws.items() if flaw.reason and (not resumed or c.step >= resumed.step)}
        lost = [flaw for c, flaw in flaws.items() if c.tier == REMOTE or (c.tier == SHARED and flaw.is_damage)]
        if lost and not resumed:
            if not all(flaw.is_damage for flaw in lost):
                raise OSError(f"the run's only checkpoints are out of reach: {lost[-1].reason}")
            places = [str(link.run.checkpoints), *([str(self._remote)] if self._remote else [])]
            return (
                f"every checkpoint of {link.run} is damaged: {'; '.join(flaw.reason for flaw in lost)}. "
                f"Restore one, or move {' and '.join(places)} away to start from step 1."
            )
        link.run.check_mounted()
        confirm_lease(link.run, link.attempt)
        for checkpoint, flaw in sorted(flaws.items(), key=lambda item: -item[0].step):
            link.record(CheckpointSkipped(tier=checkpoint.tier, step=checkpoint.step, reason=flaw.reason))
            if flaw.is_damage and checkpoint.tier != LOCAL:
                retention.set_aside(checkpoint, link.attempt)
            elif checkpoint.tier != REMOTE:
                retention.discard(checkpoint)
        for checkpoint in Tier.local(link.run).folders():
            if not resumed or checkpoint.step != resumed.step:
                retention.discard(checkpoint)
        if resumed:
            link.run.withdraw(ADOPTED)
        # Half a checkpoint can be what fills the disk.
        in_background(lambda: retention.empty_trash(Tier.shared(link.run)))
        return None
