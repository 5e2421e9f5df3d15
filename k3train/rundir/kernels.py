"""``kernels.json``: the back end of each operator, and the trials that chose it. Checkpoints carry the choice too."""

from __future__ import annotations

from typing import Any

from k3train.errors import InputError
from k3train.rundir.layout import RunDir
from k3train.storage import locate

FORMAT = "k3train-kernels"
VERSION = 1
_FIELDS = {"device": str, "setting": str, "choice": dict, "checked_with": dict}


def read_kernels(run: RunDir) -> dict[str, Any] | None:
    file = locate(run.path / "kernels.json")
    if not file.is_file():
        return None
    record = file.read_json()
    if record.get("format") == FORMAT and record.get("version") != VERSION:
        raise InputError(
            f"{file} has format version {record.get('version')}, and this k3train reads {VERSION}. Upgrade it."
        )
    if record.get("format") != FORMAT or not all(isinstance(record.get(k), kind) for k, kind in _FIELDS.items()):
        raise InputError(f"{file} is not a record of kernels. Delete it, and they are tried again.")
    return record


def write_kernels(run: RunDir, record: dict[str, Any]) -> None:
    locate(run.path / "kernels.json").write_json({"format": FORMAT, "version": VERSION, **record})
