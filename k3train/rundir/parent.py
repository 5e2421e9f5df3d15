"""``parent.json``: the run and the step that a branch began from. A *branch* is a run that ``k3 branch`` has made.

While the branch's first checkpoint is being linked or copied, ``branching.json`` names the process that does it. No
other process may start the run until that file is gone, or it would begin at step 1.
"""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import Field

from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import Count, RecordFormat

_FILE = "parent.json"
_FORMAT = RecordFormat(version=1, name="k3train-parent")
UNFINISHED = "branching.json"
_UNFINISHED_FORMAT = RecordFormat(version=1, name="k3train-branching")
_SILENT_SECONDS = 120  # A process that copies a checkpoint touches the file far more often than this.


@dataclass(frozen=True)
class Parent:
    """The run that a branch began from, as it was then."""

    # From its ``run.json``. A checkpoint of the first release, without its run, does not have it.
    id: Annotated[str, Field(pattern=r"^[\w-]+$")] | None
    dir: str
    name: str
    step: Count  # Of the checkpoint. The branch's own steps begin with the next.
    rollbacks: Count  # How many it had made when it made that step.
    experiment: str  # Its ``mlflow.experiment``.
    changes: str  # The settings that the branch changed, as one line of text.


def read_parent(run: RunDir) -> Parent | None:
    """Returns the run's parent, or None if it is not a branch. Training never needs it, so damage gives None too."""
    return _FORMAT.read_informational(locate(run.path / _FILE), Parent)


def write_parent(run: RunDir, parent: Parent) -> None:
    _FORMAT.write(locate(run.path / _FILE), asdict(parent))


@dataclass(frozen=True)
class _Maker:
    """The content of ``branching.json``."""

    host: str
    pid: int | None  # None once the process has given up.


def is_unfinished(run: RunDir) -> bool:
    """Returns whether the folder holds a branch that does not have all of its first checkpoint yet."""
    return UNFINISHED in locate(run.path).names()


def check_finished(run: RunDir) -> None:
    """Refuses to start an unfinished branch. Only the ``k3 branch`` that is making it may check its config."""
    if not is_unfinished(run):
        return
    maker = _read_maker(run)
    # The run's own copy of k3train checks the config in a child process.
    if not (maker and maker.host == socket.gethostname() and maker.pid in (os.getpid(), os.getppid())):
        raise InputError(
            f"{run} does not have all of its parent's checkpoint yet. If its k3 branch has ended, give that command "
            "again: it goes on where it stopped."
        )


def begin_making(run: RunDir) -> None:
    """Marks the folder as a branch that this process is making. Raises `InputError` if another process is."""
    try:
        (run.path / UNFINISHED).touch(exist_ok=False)
    except FileExistsError:
        if _is_being_made(run):
            raise InputError(f"another k3 branch is making run.dir={run}. Wait for it, or choose another.") from None
    _write_maker(run, os.getpid())


def keep_making(run: RunDir) -> None:
    """Shows other machines that this process is still making the branch."""
    with suppress(OSError):
        os.utime(run.path / UNFINISHED)


def stop_making(run: RunDir) -> None:
    """Leaves the branch unfinished, for a later ``k3 branch`` to go on with."""
    with suppress(OSError):
        _write_maker(run, None)


def finish_making(run: RunDir) -> None:
    locate(run.path / UNFINISHED).remove()


def _is_being_made(run: RunDir) -> bool:
    if time.time() - (run.path / UNFINISHED).stat().st_mtime > _SILENT_SECONDS:
        return False
    maker = _read_maker(run)
    if maker is None:  # Its process has only just created the file.
        return True
    if maker.pid is None:
        return False
    import psutil

    return maker.host != socket.gethostname() or psutil.pid_exists(maker.pid)


def _read_maker(run: RunDir) -> _Maker | None:
    return _UNFINISHED_FORMAT.read_informational(locate(run.path / UNFINISHED), _Maker)


def _write_maker(run: RunDir, pid: int | None) -> None:
    _UNFINISHED_FORMAT.write(locate(run.path / UNFINISHED), asdict(_Maker(socket.gethostname(), pid)))
