"""The lines of ``metrics.jsonl``, as their readers may take them."""

from __future__ import annotations

from k3train.rundir.journal import Entry


def step_line_of(entry: Entry) -> Entry | None:
    """The line, unless it is too damaged to stand for a step."""
    return entry if isinstance(entry.get("step"), int) else None
