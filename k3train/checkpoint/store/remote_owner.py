"""``owner.json``: the one run that may read from, write to and delete in a remote folder."""

from __future__ import annotations

import shlex
import socket
from dataclasses import asdict, dataclass

from k3train.errors import InputError
from k3train.rundir import identity
from k3train.rundir.lease import attempt_started, latest_attempt
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath
from k3train.storage.records import RecordFormat

FILE = "owner.json"
_FORMAT = RecordFormat(version=1, name="k3train-remote", if_damaged="Restore it, or use another folder.")


@dataclass(frozen=True)
class Owner:
    """The run that owns a remote folder, and its newest attempt (one start of its ranks) when it last wrote there.

    The attempt exposes a run directory that was restored from a backup: it has the same id, but lacks that attempt.
    """

    id: str  # The run's id, from its ``run.json``.
    dir: str  # Its run directory, as `host` sees it.
    host: str
    attempt: int = 0
    attempt_started: float | None = None

    @classmethod
    def of(cls, run: RunDir) -> Owner:
        """Returns the record that `run` would write as the owner."""
        attempt = latest_attempt(run)
        number = attempt.number if attempt else 0
        return cls(run.identity().id, str(run), socket.gethostname(), number, attempt_started(run, number))

    @classmethod
    def read(cls, folder: StoragePath) -> Owner | None:
        file = folder / FILE
        if not file.is_file():
            return None
        return _FORMAT.read_as(file, cls)

    def write(self, folder: StoragePath) -> None:
        _FORMAT.write(folder / FILE, asdict(self))

    def is_run(self, run: RunDir) -> bool:
        """Returns whether `run` is this owner: it has the same id, and the recorded attempt."""
        if not run.exists() or run.identity().id != self.id:
            return False
        return self.attempt_started is None or self.attempt_started == attempt_started(run, self.attempt)

    def has_left(self, run: RunDir) -> bool:
        """Returns whether the owner's directory is known to be gone, or to hold `run` now."""
        if self.dir == str(run):
            return True
        return self.host == socket.gethostname() and not RunDir(self.dir).exists()


def holds_work(folder: StoragePath) -> bool:
    """Returns whether a folder has any file that a run's uploads or its retention could touch."""
    names = folder.names()
    if {identity.FILE, "rollbacks.json"} & set(names):
        return True
    trees = (folder / name for name in names if name.startswith(("checkpoints", "model-files")))
    return any(next(tree.walk(), None) for tree in trees)


def check_not_original_remote(run: RunDir, folder: StoragePath) -> None:
    """Raises `InputError` if `run` is a copy and `folder` is its original's. The folder is not contacted."""
    original = run.identity().copied_from if run.exists() else None
    if original and original.remote == str(folder):
        raise InputError(
            f"{run} is a copy of {original.dir}, and checkpoint.remote={folder} is that run's. Give the copy its own: "
            f"k3 resume {shlex.quote(str(run))} checkpoint.remote=NEW. If it takes the original's place, as after a "
            f"move to another file system: {_adoption_command(folder, str(run))}"
        )


def check_owner(run: RunDir, folder: StoragePath) -> Owner | None:
    """Raises `InputError` if the folder is another run's, or has work of no known owner.

    Returns the owner's record if that is `run`, and None if the folder is free.
    """
    check_not_original_remote(run, folder)
    owner = Owner.read(folder)
    if owner and owner.is_run(run):
        return owner
    ways = f"Give this run a folder of its own, or take that work over: {_adoption_command(folder, 'NEW')}"
    if holds_work(folder):
        whose = f"another run, {owner.dir} on {owner.host}" if owner else "an unknown run"
        raise InputError(f"checkpoint.remote={folder} holds the checkpoints of {whose}. {ways}")
    if owner and not owner.has_left(run):
        raise InputError(
            f"checkpoint.remote={folder} belongs to another run, {owner.dir} on {owner.host}, which has uploaded "
            f"nothing yet. Give this run a folder of its own, or delete {folder / FILE} if that run is given up."
        )
    return None


def _adoption_command(folder: StoragePath, run_dir: str) -> str:
    return shlex.join(["k3", "resume", str(folder), f"run.dir={run_dir}"])
