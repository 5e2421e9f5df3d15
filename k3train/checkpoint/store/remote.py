"""``checkpoint.remote``: a copy of a run's checkpoints, with all that another cluster needs to go on from them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from k3train.checkpoint.store import remote_owner
from k3train.checkpoint.store.remote_owner import Owner
from k3train.checkpoint.store.retention import lasting
from k3train.checkpoint.store.tiers import (
    INDEX,
    MANIFEST,
    MILESTONE,
    PIN,
    REMOTE,
    STATE,
    UPLOADING,
    Checkpoint,
    DamagedCheckpoint,
    Tier,
    committed,
    newest_step,
)
from k3train.config.resilience import CheckpointConfig
from k3train.errors import InputError, some
from k3train.rundir import anomalies
from k3train.rundir.identity import forget_original_remote
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.timeouts import while_progressing

# The request by which a run directory that has adopted a remote folder knows that it must not start from step 1.
ADOPTED = "adopt"


@dataclass(frozen=True)
class RemoteTier(Tier):
    """S3 cannot rename, and may be away at a rollback. So each branch has a folder, and nothing ever moves."""

    lineage: RollbackHistory

    @classmethod
    def published(cls, folder: StoragePath) -> RemoteTier:
        """By what the remote folder itself knows of rollbacks."""
        return cls(REMOTE, folder / "checkpoints", RollbackHistory.read(folder))

    def _of_branch(self, branch: int) -> Tier:
        return Tier(REMOTE, self.root.parent / f"{self.root.name}-branch-{branch}" if branch else self.root)

    def at(self, step: int) -> Checkpoint:
        return self._of_branch(self.lineage.branch_of(step)).at(step)

    def folders(self) -> list[Checkpoint]:
        found = [c for branch in range(self.lineage.branch + 1) for c in self._of_branch(branch).folders()]
        return sorted((c for c in found if c == self.at(c.step)), key=lambda checkpoint: checkpoint.step)


class Remote:
    """A remote folder, as one run sees it. Nothing is read from it or written to it without a check of its owner."""

    def __init__(self, run: RunDir, url: str) -> None:
        self._run = run
        self._root = locate(url)
        self._model_files = self._root / run.model_files.name

    def __str__(self) -> str:
        return str(self._root)

    @property
    def tier(self) -> RemoteTier:
        return RemoteTier(REMOTE, self._root / self._run.checkpoints.name, RollbackHistory.of(self._run))

    def check_owner(self) -> None:
        """Raises `InputError` unless the folder is the run's own, or is free."""
        remote_owner.check_owner(self._run, self._root)

    def check_writable(self) -> None:
        self._root.check_writable()

    def claim(self) -> None:
        """Checks the owner, makes a free folder the run's own, and brings its records up to date."""
        if remote_owner.check_owner(self._run, self._root) != (owner := Owner.of(self._run)):
            owner.write(self._root)
        if (lineage := RollbackHistory.of(self._run)).rollbacks and lineage != RollbackHistory.read(self._root):
            lineage.write(self._root)
        _copy_anomalies(locate(self._run.path), self._root)

    def check_adoptable(self) -> RemoteTier:
        """Gives the folder's checkpoints. A run that has its own must have uploaded these, or be a copy."""
        theirs = RemoteTier.published(self._root)
        if (own_step := newest_step(self._run)) is None:
            return theirs
        step = min(own_step, theirs.newest_step() or 0)
        own = Tier.shared(self._run).at(step)
        rollbacks = [rollback.id for rollback in theirs.lineage.rollbacks]
        if not (
            rollbacks == [rollback.id for rollback in RollbackHistory.of(self._run).rollbacks]
            and own.is_committed()
            and theirs.at(step).is_committed()
            and own.manifest() == theirs.at(step).manifest()
        ):
            raise InputError(
                f"run.dir={self._run} has checkpoints of its own, which are not those in {self}. "
                "Go on from that folder in a new run.dir."
            )
        return theirs

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Makes the run the folder's owner, whoever was. An error in the block gives the folder back."""
        lineage = self.check_adoptable().lineage
        folder = locate(self._run.path)
        if lineage.rollbacks and newest_step(self._run) is None:
            # The journal does not come with it.
            RollbackHistory(tuple(replace(rollback, line={}, settled=True) for rollback in lineage.rollbacks)).write(
                folder
            )
        if (newest_step(self._run) or 0) < (self.tier.newest_step() or 0):
            _copy_anomalies(self._root, folder)
        for checkpoint in committed(self._run):  # What the folder has of them may be another run's by now.
            end_upload(checkpoint)
        self._run.request(ADOPTED)
        forget_original_remote(self._run.path)
        before = Owner.read(self._root)
        Owner.of(self._run).write(self._root)
        try:
            yield
        except Exception:
            with suppress(OSError):
                if before:
                    before.write(self._root)
                else:
                    (self._root / remote_owner.FILE).remove()
            raise

    def wanted(self, settings: CheckpointConfig) -> tuple[list[Checkpoint], set[int]]:
        """What the run keeps, newest first; and which of those steps no newer one displaces."""
        ours = committed(self._run)
        for_good = lasting(ours, settings, anomalies.open_anomalies(self._run))
        return [c for c in reversed(ours) if c.step in for_good or c in ours[-settings.keep :]], for_good

    def update_marks(self, wanted: list[Checkpoint], for_good: set[int]) -> None:
        """Passes on the pins and milestones that were made after an upload, as during an outage."""
        for checkpoint in wanted:
            if checkpoint.step in for_good and not self.lacks(checkpoint):
                self._copy_marks(checkpoint)

    def _copy_marks(self, checkpoint: Checkpoint) -> None:
        """Makes the remote copy a milestone, or pinned, if the shared one is."""
        target = self.tier.at(checkpoint.step).folder
        for name in (PIN, MILESTONE):
            if (checkpoint.folder / name).is_file() and not (target / name).is_file():
                (target / name).write_bytes(b"")

    def lacks(self, checkpoint: Checkpoint) -> bool:
        return not self.tier.at(checkpoint.step).is_committed()

    def unfinished_upload(self) -> Checkpoint | None:
        """The checkpoint of which some shards have arrived, perhaps in an earlier attempt."""
        for checkpoint in filter(Checkpoint.is_uploading, committed(self._run)):
            if self.lacks(checkpoint) and self._shard_sizes(checkpoint):
                return checkpoint
            end_upload(checkpoint)
        return None

    def begin_upload(self, checkpoint: Checkpoint) -> None:
        """Marks the shared checkpoint. While the mark is there, each shard in the remote folder is known to be its."""
        if checkpoint.is_uploading():
            return
        for name in self._shard_sizes(checkpoint):  # They may be damaged, or of a step that was made again since.
            (self.tier.at(checkpoint.step).folder / name).remove()
        with suppress(OSError):  # It may be a colleague's run.
            Path(checkpoint.folder.path, UPLOADING).touch()

    def missing_shards(self, checkpoint: Checkpoint) -> list[str]:
        entries = checkpoint.manifest()["files"]
        arrived = self._shard_sizes(checkpoint)
        return [name for name in checkpoint.shard_names() if arrived.get(name) != entries[name]["size"]]

    def _shard_sizes(self, checkpoint: Checkpoint) -> dict[str, int]:
        files = self.tier.at(checkpoint.step).folder.walk()
        return {name: size for name, size in files if name.startswith("rank-")}

    def publish(self, checkpoint: Checkpoint) -> None:
        """Once the shards are there. The manifest goes last, and is the commit."""
        self.check_owner()  # An upload can take an hour, in which another run may have adopted the folder.
        target = self.tier.at(checkpoint.step).folder
        files = locate(self._run.model_files)
        for name in set(files.names()) - set(self._model_files.names()):
            (self._model_files / name).write_bytes((files / name).read_bytes())
        self._copy_marks(checkpoint)
        for name in (INDEX, STATE, MANIFEST):
            (target / name).write_bytes((checkpoint.folder / name).read_bytes())
        end_upload(checkpoint)
        target.drop_partial_writes()

    def catch_up(self, settings: CheckpointConfig) -> list[int]:
        """Uploads the backlog from this one process, and gives its steps."""
        self.claim()
        wanted, for_good = self.wanted(settings)
        self.update_marks(wanted, for_good)
        backlog = list(filter(self.lacks, wanted))
        for checkpoint in backlog:
            if faulty := checkpoint.faulty_files():
                raise DamagedCheckpoint(f"{checkpoint.folder} is not uploaded: {some(faulty)} is missing or cut short")
            target = self.tier.at(checkpoint.step).folder
            self.begin_upload(checkpoint)
            for name in self.missing_shards(checkpoint):
                send = partial((target / name).copy_from, (checkpoint.folder / name).path)
                while_progressing(settings.remote_timeout_seconds, target / name, send)
            self.publish(checkpoint)
        for checkpoint in committed(self._run):  # One that a run left half sent, and no longer keeps.
            end_upload(checkpoint)
        return [checkpoint.step for checkpoint in backlog]


def end_upload(checkpoint: Checkpoint) -> None:
    """Lets retention have the shared checkpoint. Another upload of it would begin afresh."""
    with suppress(OSError):
        (checkpoint.folder / UPLOADING).remove()


def _copy_anomalies(source: StoragePath, target: StoragePath) -> None:
    for name in anomalies.FILES:
        if (source / name).is_file():
            content = (source / name).read_bytes()
            if not ((target / name).is_file() and (target / name).read_bytes() == content):
                (target / name).write_bytes(content)
