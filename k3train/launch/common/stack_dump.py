"""Where all ranks were at one moment, which of them held the others up, and the files that keep this."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from k3train.launch.common.stacks import GpuState, Stack, merged, read_ranks
from k3train.rundir import RunDir
from k3train.rundir.records import UNREADABLE, Moment, as_record, read_versioned
from k3train.storage import locate

FORMAT = "k3train-stacks"
VERSION = 1
REQUEST = "stacks"
# In an attempt's logs.
TEXT = "stacks.txt"
FLIGHT = "flight-recorder"
HANG = "stacks.json"
ASKED = "stacks-asked.json"
STALL = "stacks-stall.json"
_HEADING = re.compile(r"(?m)^rank (\d+) on ([^\s,]+)(.*)\n(?:The same in (.*)\.\n)?")


@dataclass(frozen=True)
class StackDump:
    time: Moment
    attempt: int
    hang: bool  # Whether the ranks were ended for it.
    stacks: list[Stack]
    suspects: list[int] = field(default_factory=list)
    collectives: dict[str, list[int]] = field(default_factory=dict)  # The ranks that wait in each kind.
    unanswered: list[str] = field(default_factory=list)  # Nodes.

    @classmethod
    def of(
        cls,
        time: float,
        attempt: int,
        hang: bool,
        stacks: Iterable[Stack],
        progress: Mapping[int, dict[str, Any]],
        stuck: Collection[int] = (),
    ) -> StackDump:
        """`progress` is of each rank's collectives and GPU. `stuck` ranks are known to be so in their own work."""
        alike = merged(stacks)
        collectives = dict[str, list[int]]()
        for rank, own in sorted(progress.items()):
            if own["open"]:
                collectives.setdefault(own["open"]["name"], []).append(rank)
        return cls(time, attempt, hang, alike, _suspects(alike, progress, stuck), collectives)

    def save(self, logs: Path, name: str = HANG) -> None:
        if self.hang:
            locate(logs / TEXT).write_bytes("\n".join(map(str, self.stacks)).encode(errors="backslashreplace"))
        locate(logs / name).write_json({"format": FORMAT, "version": VERSION} | asdict(self))


def _suspects(stacks: Sequence[Stack], progress: Mapping[int, dict[str, Any]], stuck: Collection[int]) -> list[int]:
    """Not the rare ones, but those that the others wait for. A pipeline has many rare ranks that only wait."""
    everyone = {rank for stack in stacks for rank in stack.ranks}
    if frozen := {rank for stack in stacks if stack.is_frozen for rank in stack.ranks} | (everyone & {*stuck}):
        return sorted(frozen)
    opened = {rank: own["open"] for rank, own in progress.items() if own["open"]}
    awaited: dict[str, int] = {}
    for collective in opened.values():
        awaited[collective["group"]] = max(awaited.get(collective["group"], 0), collective["number"])
    slowest: dict[str, int] = {}
    late = set()
    for rank, own in progress.items():
        for group, number in own["begun"].items():
            slowest[group] = min(slowest.get(group, number), number)
            late |= {rank} if number < awaited.get(group, 0) else set()
    held_up = {rank for rank, own in opened.items() if not own["group"] or slowest[own["group"]] < own["number"]}
    # On a GPU the main thread runs ahead of its collectives, and waits for them wherever it next needs a value.
    busy = {rank for stack in stacks if not stack.waits for rank in stack.ranks}
    free = busy - opened.keys()
    by_gpu: dict[str, set[int]] = {state: set() for state in GpuState}
    for rank, own in progress.items():
        by_gpu[own.get("gpu", GpuState.UNKNOWN)].add(rank)
    # The strongest evidence first. A sound GPU's driver can block too, behind a call that waits for a collective.
    candidates = (
        by_gpu[GpuState.STUCK],
        free & late,
        by_gpu[GpuState.UNRESPONSIVE],
        free,
        late - held_up,
        busy - by_gpu[GpuState.WAITING],
    )
    for candidate in candidates:
        if candidate < everyone and (ranks := candidate - by_gpu[GpuState.BUSY]):
            return sorted(ranks)
    return []


def read_census(file: Path) -> StackDump | None:
    with suppress(*UNREADABLE):
        census = as_record(read_versioned(locate(file), FORMAT, VERSION), StackDump, file)
        return census if all(stack.ranks for stack in census.stacks) else None
    return None


def _read_text(file: Path, attempt: int) -> StackDump | None:
    """All that the first release kept."""
    with suppress(OSError):
        parts = _HEADING.split(file.read_text(errors="replace"))[1:]
        stacks = []
        for rank, node, state, others, text in zip(*(parts[at::5] for at in range(5)), strict=True):
            stack = Stack([int(rank), *read_ranks(others or "")], node, state, text)
            stacks.append(replace(stack, waits="distributed_c10d.py" in stack.threads()[0].partition("\n")[0]))
        return StackDump.of(file.stat().st_mtime, attempt, True, stacks, {}) if stacks else None
    return None


def hang_census(run: RunDir, attempt: int) -> StackDump | None:
    logs = run.attempt_logs(attempt)
    return read_census(logs / HANG) or _read_text(logs / TEXT, attempt)


def newest_census(run: RunDir, attempts: Iterable[int]) -> StackDump | None:
    """Of the first of `attempts` that has one. A hang is the last thing in its attempt."""
    found = (hang_census(run, number) or read_census(run.attempt_logs(number) / ASKED) for number in attempts)
    return next((census for census in found if census and census.stacks), None)
