"""The remote tier, ``checkpoint.remote``: a copy of a run's checkpoints, from which another cluster can resume.

The copies are made from the *shared* checkpoints, those in the run directory. One run owns a remote folder. Another run
directory may *adopt* it, as ``k3 resume URL`` does, and then becomes the owner.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from k3train.checkpoint.store import remote_owner
from k3train.checkpoint.store.remote_owner import Owner
from k3train.checkpoint.store.retention import permanent_steps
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
from k3train.rundir import anomalies, rollbacks
from k3train.rundir.identity import forget_original_remote
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.timeouts import while_progressing

# The name of a file in ``requests/``. It marks a run directory that has adopted a remote folder, and so must not start
# from step 1.
ADOPTED = "adopt"


@dataclass(frozen=True)
class RemoteTier(Tier):
    """The checkpoints in a remote folder that no rollback in `history` has undone.

    Each rollback begins a new *course* of the run. S3 cannot rename, and may be unreachable during a rollback. So
    course N uploads to a folder of its own, ``checkpoints-branch-N``, and nothing is ever moved.
    """

    history: RollbackHistory

    @classmethod
    def published(cls, folder: StoragePath) -> RemoteTier:
        """Returns the tier according to the remote folder's own copy of the rollback history, with no run directory."""
        return cls(REMOTE, folder / "checkpoints", RollbackHistory.read(folder))

    def _of_course(self, course: int) -> Tier:
        return Tier(REMOTE, self.root.parent / f"{self.root.name}-branch-{course}" if course else self.root)

    def at(self, step: int) -> Checkpoint:
        return self._of_course(self.history.course_of(step)).at(step)

    def folders(self) -> list[Checkpoint]:
        found = [c for course in range(self.history.course + 1) for c in self._of_course(course).folders()]
        # A folder counts only if it is in the course that its step now belongs to.
        return sorted((c for c in found if c == self.at(c.step)), key=lambda checkpoint: checkpoint.step)


class Remote:
    """A remote folder, as one run sees it. Callers check its owner before they read from it or write to it."""

    def __init__(self, run: RunDir, url: str) -> None:
        self._run = run
        self._root = locate(url)
        self._model_files = self._root / run.model_files.name

    def __str__(self) -> str:
        return str(self._root)

    @property
    def tier(self) -> RemoteTier:
        """The folder's checkpoints, by the run directory's rollback history."""
        return RemoteTier(REMOTE, self._root / self._run.checkpoints.name, RollbackHistory.of(self._run))

    def check_owner(self) -> None:
        """Raises `InputError` unless the folder is the run's own, or is free."""
        remote_owner.check_owner(self._run, self._root)

    def check_writable(self) -> None:
        self._root.check_writable()

    def claim(self) -> None:
        """Checks the owner, makes a free folder the run's own, and brings its records up to date."""
        recorded_owner = remote_owner.check_owner(self._run, self._root)
        owner = Owner.of(self._run)
        if recorded_owner != owner:
            owner.write(self._root)
        history = RollbackHistory.of(self._run)
        if not history.is_empty and history != RollbackHistory.read(self._root):
            history.write(self._root)
        _copy_anomalies(locate(self._run.path), self._root)

    def give_up(self) -> None:
        """Undoes `claim`, for a run that is removed before it has uploaded anything."""
        owner = Owner.read(self._root)
        if owner and owner.is_run(self._run):
            for name in (rollbacks.FILE, *anomalies.FILES, remote_owner.FILE):
                (self._root / name).remove()

    def check_adoptable(self) -> RemoteTier:
        """Returns the folder's checkpoints if the run may take it over, and raises `InputError` if not.

        It may if it has no checkpoints of its own, or has the same ones: it uploaded them, or is a copy of the run that
        did.
        """
        theirs = RemoteTier.published(self._root)
        own_step = newest_step(self._run)
        if own_step is None:
            return theirs
        step = min(own_step, theirs.newest_step() or 0)
        own = Tier.shared(self._run).at(step)
        uploaded = theirs.at(step)
        their_rollbacks = [rollback.id for rollback in theirs.history.rollbacks]
        own_rollbacks = [rollback.id for rollback in RollbackHistory.of(self._run).rollbacks]
        is_comparable = their_rollbacks == own_rollbacks and own.is_committed() and uploaded.is_committed()
        if not (is_comparable and own.manifest() == uploaded.manifest()):
            raise InputError(
                f"run.dir={self._run} has checkpoints of its own, which are not those in {self}. "
                "Go on from that folder in a new run.dir."
            )
        return theirs

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Makes the run the folder's owner, whoever was before. An error in the block restores the earlier owner."""
        history = self.check_adoptable().history
        folder = locate(self._run.path)
        if not history.is_empty and newest_step(self._run) is None:
            # The metrics log and the abandoned checkpoints do not come with the folder. So each rollback is left with
            # no metrics record (`line`), and with nothing to move away (`settled`).
            settled = tuple(replace(rollback, line={}, settled=True) for rollback in history.rollbacks)
            replace(history, rollbacks=settled).write(folder)
        if (newest_step(self._run) or 0) < (self.tier.newest_step() or 0):
            _copy_anomalies(self._root, folder)
        for checkpoint in committed(self._run):  # Shards of an unfinished upload may be another run's by now.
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
        """Returns the shared checkpoints that the remote tier should have, newest first, and the permanent steps.

        Those are the steps that no newer checkpoint displaces: milestones, pins and rollback targets. The newest
        ``checkpoint.keep`` checkpoints are wanted as well.
        """
        ours = committed(self._run)
        permanent = permanent_steps(ours, settings, anomalies.open_anomalies(self._run))
        return [c for c in reversed(ours) if c.step in permanent or c in ours[-settings.keep :]], permanent

    def update_markers(self, wanted: list[Checkpoint], permanent: set[int]) -> None:
        """Copies the pins and milestone markers that were made after an upload, for instance during an outage."""
        for checkpoint in wanted:
            if checkpoint.step in permanent and not self.lacks(checkpoint):
                self._copy_markers(checkpoint)

    def _copy_markers(self, checkpoint: Checkpoint) -> None:
        """Makes the remote copy a milestone, or pinned, if the shared one is."""
        target = self.tier.at(checkpoint.step).folder
        for name in (PIN, MILESTONE):
            if (checkpoint.folder / name).is_file() and not (target / name).is_file():
                (target / name).write_bytes(b"")

    def lacks(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the remote tier has no committed copy of a shared checkpoint."""
        return not self.tier.at(checkpoint.step).is_committed()

    def unfinished_upload(self) -> Checkpoint | None:
        """Returns the checkpoint of which only some shards have arrived, perhaps in an earlier attempt.

        It clears the upload marker of any other that it comes across.
        """
        for checkpoint in filter(Checkpoint.is_uploading, committed(self._run)):
            if self.lacks(checkpoint) and self._shard_sizes(checkpoint):
                return checkpoint
            end_upload(checkpoint)
        return None

    def begin_upload(self, checkpoint: Checkpoint) -> None:
        """Clears stale remote shards, and marks the shared checkpoint as uploading.

        While that marker exists, any shard in the remote folder is known to be this checkpoint's, and is not sent
        again.
        """
        if checkpoint.is_uploading():
            return
        for name in self._shard_sizes(checkpoint):  # They may be damaged, or of a step that was made again since.
            (self.tier.at(checkpoint.step).folder / name).remove()
        with suppress(OSError):  # The run may be a colleague's, and read-only.
            Path(checkpoint.folder.path, UPLOADING).touch()

    def missing_shards(self, checkpoint: Checkpoint) -> list[str]:
        """Returns the shard files that are not in the remote folder at their full size."""
        entries = checkpoint.manifest()["files"]
        arrived = self._shard_sizes(checkpoint)
        return [name for name in checkpoint.shard_names() if arrived.get(name) != entries[name]["size"]]

    def _shard_sizes(self, checkpoint: Checkpoint) -> dict[str, int]:
        files = self.tier.at(checkpoint.step).folder.walk()
        return {name: size for name, size in files if name.startswith("rank-")}

    def publish(self, checkpoint: Checkpoint) -> None:
        """Uploads the small files once the shards are there. The manifest goes last, and commits the remote copy."""
        self.check_owner()  # An upload can take an hour, in which another run may have adopted the folder.
        target = self.tier.at(checkpoint.step).folder
        files = locate(self._run.model_files)
        for name in set(files.names()) - set(self._model_files.names()):
            (self._model_files / name).write_bytes((files / name).read_bytes())
        self._copy_markers(checkpoint)
        for name in (INDEX, STATE, MANIFEST):
            (target / name).write_bytes((checkpoint.folder / name).read_bytes())
        end_upload(checkpoint)
        target.drop_partial_writes()

    def catch_up(self, settings: CheckpointConfig) -> list[int]:
        """Uploads all missing checkpoints from this one process, as ``k3 sync`` does, and returns their steps."""
        self.claim()
        wanted, permanent = self.wanted(settings)
        self.update_markers(wanted, permanent)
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
        for checkpoint in committed(self._run):  # One that is no longer wanted may still be marked as uploading.
            end_upload(checkpoint)
        return [checkpoint.step for checkpoint in backlog]


def end_upload(checkpoint: Checkpoint) -> None:
    """Clears a shared checkpoint's upload marker. It may then be pruned, and another upload would begin afresh."""
    with suppress(OSError):
        (checkpoint.folder / UPLOADING).remove()


def _copy_anomalies(source: StoragePath, target: StoragePath) -> None:
    """Copies the files about anomalies from one folder to another, where they differ."""
    for name in anomalies.FILES:
        if (source / name).is_file():
            content = (source / name).read_bytes()
            if not ((target / name).is_file() and (target / name).read_bytes() == content):
                (target / name).write_bytes(content)
