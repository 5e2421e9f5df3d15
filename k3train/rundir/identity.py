"""``run.json``: the id of a run. A run directory that is moved keeps its id, and a copy gets a new one.

A rename keeps a folder's inode, and no way of copying does. That holds on NFS and Lustre from every client, so the
inode tells a move from a copy whatever has become of the original. A move to another file system is a copy.
"""

from __future__ import annotations

import os
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from k3train.config.yaml_reader import parse_file
from k3train.errors import InputError
from k3train.storage import locate
from k3train.storage.records import RecordFormat, as_record

FILE = "run.json"
_FORMAT = RecordFormat(version=1, name="k3train-run")


@dataclass(frozen=True)
class Original:
    """The run that a directory was copied from, and which records in the copy still belong to that run."""

    dir: str
    remote: str | None  # Its checkpoint.remote, unless the copy has adopted that since.
    attempts: int  # The records in ``attempts/`` up to this number are the original's.
    jobs: int  # Likewise for those in ``jobs/``.


@dataclass(frozen=True)
class Identity:
    """The content of ``run.json``."""

    id: str
    time: float  # When the run was created.
    dir: str
    inode: int  # Of the folder.
    copied_from: Original | None = None


def read_identity(folder: Path) -> Identity:
    """Returns the identity of a run directory. A copy that has not been started yet gets a provisional id."""
    stored = _read(folder)
    if _is_copy(folder, stored):
        # The id is derived from the path, so that every reader gets the same one without writing anything.
        return _identity_of_copy(
            folder, stored, uuid.uuid5(uuid.NAMESPACE_URL, f"{stored['id']}:{folder.resolve()}").hex
        )
    original = Original(**stored["copied_from"]) if stored.get("copied_from") else None
    return Identity(stored["id"], stored["time"], str(folder), folder.stat().st_ino, original)


def establish_identity(folder: Path) -> None:
    """Writes ``run.json`` for a new run, a moved one or a copy."""
    if not (folder / FILE).is_file():
        _write(folder, Identity(uuid.uuid4().hex, time.time(), str(folder), folder.stat().st_ino))
        return
    stored = _read(folder)
    if _is_copy(folder, stored):
        _write(folder, _identity_of_copy(folder, stored, uuid.uuid4().hex))
    elif stored.get("dir") != str(folder) or "inode" not in stored:
        _write(folder, read_identity(folder))


def forget_original_remote(folder: Path) -> None:
    """Records that a copy has adopted its original's remote folder, and so may use it."""
    identity = read_identity(folder)
    if identity.copied_from:
        _write(folder, replace(identity, copied_from=replace(identity.copied_from, remote=None)))


def _write(folder: Path, identity: Identity) -> None:
    _FORMAT.write(locate(folder / FILE), asdict(identity))


def _read(folder: Path) -> dict[str, Any]:
    """Returns the validated content of ``run.json``."""
    file = locate(folder / FILE)
    stored = _FORMAT.read(file)
    as_record({"inode": 0} | stored, Identity, file)  # The first release wrote no inode.
    return stored


def _is_copy(folder: Path, stored: dict[str, Any]) -> bool:
    """Returns whether `folder` is a copy of the directory for which `stored` was written."""
    if "inode" in stored and stored["inode"] != folder.stat().st_ino:
        return True
    if stored["dir"] == str(folder):
        return False
    if "inode" not in stored:
        return _was_written_after_last_attempt(folder)
    # A snapshot or clone of a file system has the same inodes. It is a copy if the original is still in its place.
    with suppress(OSError, InputError):
        original_dir = Path(stored["dir"])
        original_remains = original_dir.stat().st_ino == stored["inode"] and _read(original_dir)["id"] == stored["id"]
        return original_remains and not original_dir.samefile(folder)
    return False


def _was_written_after_last_attempt(folder: Path) -> bool:
    """Returns whether a ``run.json`` with no inode is newer than the run's last heartbeat, as only a copy's can be.

    A move of the folder leaves the file's ctime alone, and a copy cannot keep it.
    """
    heartbeats = [0.0]
    for lease in sorted(folder.glob("attempts/*/lease.json"))[-1:]:
        with suppress(InputError, KeyError):
            heartbeats.append(as_record(locate(lease).read_json()["heartbeat"], float, lease))
    return os.stat(folder / FILE).st_ctime > max(heartbeats)


def _identity_of_copy(folder: Path, stored: dict[str, Any], new_id: str) -> Identity:
    original = Original(
        stored["dir"], _saved_remote(folder), _highest_number(folder / "attempts"), _highest_number(folder / "jobs")
    )
    return Identity(new_id, stored["time"], str(folder), folder.stat().st_ino, original)


def _saved_remote(folder: Path) -> str | None:
    """Returns ``checkpoint.remote`` from the folder's ``config.yaml``, without validating the rest."""
    file = folder / "config.yaml"
    settings = parse_file(file.read_bytes(), str(file)) if file.is_file() else []
    return next((setting.value for setting in settings if setting.key == "checkpoint.remote"), None)


def _highest_number(folder: Path) -> int:
    stems = (name.removesuffix(".json") for name in locate(folder).names())
    return max((int(stem) for stem in stems if stem.isdigit()), default=0)
