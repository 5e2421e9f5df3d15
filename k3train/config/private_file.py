"""``private-UID.json``: the values behind a run's markers. Each user who starts the run has one, with mode 600.

A marker is the random placeholder that a run's readable files have in place of a value that may be secret; see
`private.py`.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from k3train.config.private import new_marker
from k3train.errors import InputError
from k3train.storage import locate
from k3train.storage.local import sync_folder

FORMAT = "k3train-private"
VERSION = 1


def read_private(folder: str | os.PathLike[str]) -> dict[str, str]:
    """Returns the value of each marker, from those of the folder's files that this user can read.

    Other files are skipped. Code that needs a missing value refuses later, and names the setting.
    """
    values: dict[str, str] = {}
    with suppress(PermissionError):
        for file in sorted(Path(folder).glob("private-*.json")):
            with suppress(PermissionError, FileNotFoundError, InputError):
                values |= _values_in(file)
    return values


def markers_in(folder: str | os.PathLike[str], values: Iterable[str]) -> dict[str, str]:
    """Returns the marker of each value: the one that it already has in the folder, or else a new one."""
    wanted = set(values)
    if not wanted:
        return {}
    stored = {value: marker for marker, value in read_private(folder).items()}
    return {value: stored.get(value) or new_marker(value) for value in wanted}


def write_private(folder: Path, markers: Mapping[str, str]) -> None:
    """Adds values with their `markers` to this user's file. Earlier values stay, as checkpoints refer to them."""
    file = folder / f"private-{os.getuid()}.json"
    earlier = _values_in(file) if file.exists() else {}
    values = earlier | {marker: value for value, marker in markers.items()}
    if values == earlier:
        return
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=folder, prefix=".private.", suffix=".tmp")
    try:
        with open(descriptor, "w", encoding="utf-8") as stream:
            json.dump({"format": FORMAT, "version": VERSION, "values": values}, stream, indent=1)
            stream.flush()
            os.fsync(descriptor)
        os.replace(temporary, file)
    finally:
        Path(temporary).unlink(missing_ok=True)
    sync_folder(str(folder))


def user_folder() -> Path:
    """Returns the user's own k3train folder, for private values that belong to no run directory."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "k3train"


def _values_in(file: Path) -> dict[str, str]:
    record = locate(file).read_json()
    if (record.get("format"), record.get("version")) != (FORMAT, VERSION) or not isinstance(record.get("values"), dict):
        raise InputError(f"{file} is not a file of private values of version {VERSION}. Upgrade k3train, or remove it.")
    return record["values"]
