"""``bad-nodes/``: a file for each node that the run's jobs exclude. Deleting the file lets the node back in."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.records import Moment, read_record

REQUEST = "exclude"  # The request that tells a live supervisor to read the folder again.


@dataclass(frozen=True)
class _Record:
    """The content of a node's file. A file that a person has made with ``touch`` has the defaults."""

    time: Moment | None = None
    reason: str | None = None
    by_hand: bool = False  # A person excluded it, and not the supervisor.
    now: bool = False  # A live job leaves the node at once, without waiting for a checkpoint or a spare node.


def _folder(run: RunDir) -> StoragePath:
    return locate(run.path / "bad-nodes")


def record_bad_node(run: RunDir, node: str, reason: str) -> bool:
    """Excludes a node that has failed, and returns whether it was not excluded already."""
    file = _folder(run) / node
    is_new = not file.is_file()
    if is_new:
        file.write_json({"time": time.time(), "reason": reason})
    return is_new


def record_by_hand(run: RunDir, node: str, reason: str, *, now: bool) -> None:
    """Excludes a node at a person's request. The supervisor never readmits such a node.

    With `now`, a live job leaves the node at once, without waiting for a checkpoint or a spare node.
    """
    (_folder(run) / node).write_json({"time": time.time(), "reason": reason, "by_hand": True, "now": now})


def forget_bad_node(run: RunDir, node: str) -> None:
    (_folder(run) / node).remove()


def has_had_bad_nodes(run: RunDir) -> bool:
    return (run.path / "bad-nodes").is_dir()


def bad_nodes(run: RunDir) -> list[str]:
    """Returns the names of the excluded nodes, oldest first."""
    times = {}
    for name in _folder(run).names():
        with suppress(FileNotFoundError):  # It was let back in just now.
            times[name] = (run.path / "bad-nodes" / name).stat().st_mtime
    return sorted((name for name in times if not name.startswith(".")), key=times.__getitem__)


def bad_node_records(run: RunDir) -> dict[str, dict[str, Any]]:
    """Returns each excluded node's record, oldest first. An empty or unreadable file gives the defaults."""
    records: dict[str, dict[str, Any]] = {}
    for name in bad_nodes(run):
        records[name] = asdict(_Record())
        with suppress(FileNotFoundError, IsADirectoryError, PermissionError, InputError):
            records[name] = asdict(read_record(_folder(run) / name, _Record))
    return records


def excluded_by_hand(run: RunDir) -> dict[str, dict[str, Any]]:
    """Returns the records of the nodes that a person has excluded."""
    return {name: record for name, record in bad_node_records(run).items() if record["by_hand"]}
