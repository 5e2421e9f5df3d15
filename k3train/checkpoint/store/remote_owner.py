"""``owner.json``: the one run that may read from, write to and delete in a remote folder."""

from __future__ import annotations

import shlex
import socket
from dataclasses import asdict, dataclass

from k3train.errors import InputError
from k3train.rundir import identity
from k3train.rundir.lease import attempt_started, latest_attempt
from k3train.rundir.records import RecordFormat
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath

FILE = "owner.json"
_FORMAT = RecordFormat(version=1, name="k3train-remote", if_damaged="Restore it, or use another folder.")


@dataclass(frozen=True)
class Owner:
    """A run, and its newest attempt when it last wrote to the folder.

    A restored backup of the run directory has the id, and lacks that attempt.
    """

    id: str
    dir: str
    host: str
    attempt: int = 0
    attempt_started: float | None = None

    @classmethod
    def of(cls, run: RunDir) -> Owner:
        number = attempt.number if (attempt := latest_attempt(run)) else 0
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
        if not run.exists() or run.identity().id != self.id:
            return False
        return self.attempt_started is None or self.attempt_started == attempt_started(run, self.attempt)

    def has_left(self, run: RunDir) -> bool:
        """Whether the owner's directory is known to be gone, or to be `run` now."""
        if self.dir == str(run):
            return True
        return self.host == socket.gethostname() and not RunDir(self.dir).exists()


def holds_work(folder: StoragePath) -> bool:
    """Whether a folder has any file that a run's uploads or its retention could touch."""
    names = folder.names()
    if {identity.FILE, "rollbacks.json"} & set(names):
        return True
    trees = (folder / name for name in names if name.startswith(("checkpoints", "model-files")))
    return any(next(tree.walk(), None) for tree in trees)


def check_not_original_remote(run: RunDir, folder: StoragePath) -> None:
    """Refuses a copy the remote folder of its original. That needs no answer from the folder."""
    original = run.identity().copied_from if run.exists() else None
    if original and original.remote == str(folder):
        raise InputError(
            f"{run} is a copy of {original.dir}, and checkpoint.remote={folder} is that run's. Give the copy its own: "
            f"k3 resume {shlex.quote(str(run))} checkpoint.remote=NEW. If it takes the original's place, as after a "
            f"move to another file system: {_adoption(folder, str(run))}"
        )


def check_owner(run: RunDir, folder: StoragePath) -> Owner | None:
    """Refuses a folder that is another run's, or has work of no known owner. Gives the owner if that is `run`."""
    check_not_original_remote(run, folder)
    owner = Owner.read(folder)
    if owner and owner.is_run(run):
        return owner
    ways = f"Give this run a folder of its own, or take that work over: {_adoption(folder, 'NEW')}"
    if holds_work(folder):
        whose = f"another run, {owner.dir} on {owner.host}" if owner else "an unknown run"
        raise InputError(f"checkpoint.remote={folder} holds the checkpoints of {whose}. {ways}")
    if owner and not owner.has_left(run):
        raise InputError(
            f"checkpoint.remote={folder} belongs to another run, {owner.dir} on {owner.host}, which has uploaded "
            f"nothing yet. Give this run a folder of its own, or delete {folder / FILE} if that run is given up."
        )
    return None


def _adoption(folder: StoragePath, run_dir: str) -> str:
    return shlex.join(["k3", "resume", str(folder), f"run.dir={run_dir}"])
