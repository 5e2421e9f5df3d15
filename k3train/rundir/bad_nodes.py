"""``bad-nodes/``: a file for each node that the run's jobs stay off. Deleting the file lets the node back in."""

from __future__ import annotations

import time

from k3train.rundir.layout import RunDir
from k3train.storage import locate


def record_bad_node(run: RunDir, node: str, reason: str) -> bool:
    """Gives whether it is news."""
    file = locate(run.path / "bad-nodes" / node)
    if is_new := not file.is_file():
        file.write_json({"time": time.time(), "reason": reason})
    return is_new


def bad_nodes(run: RunDir) -> list[str]:
    """Oldest first."""
    files = [file for file in (run.path / "bad-nodes").glob("*") if not file.name.startswith(".")]
    return [file.name for file in sorted(files, key=lambda file: (file.stat().st_mtime, file.name))]
