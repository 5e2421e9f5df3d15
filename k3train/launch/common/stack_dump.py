"""The stacks of all ranks at one moment, the ranks that probably hold the others up, and the files that keep this."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from k3train.launch.common.stacks import GpuState, Stack, merged
from k3train.rundir import RunDir
from k3train.storage import locate
from k3train.storage.records import Moment, RecordFormat

_FORMAT = RecordFormat(version=1, name="k3train-stacks")
REQUEST = "stacks"  # The name of the request that ``k3 stacks`` makes in the run directory.
# Files in an attempt's log folder.
TEXT = "stacks.txt"  # After a hang, for a person to read.
FLIGHT = "flight-recorder"  # After a hang, a folder with each rank's recent collectives.
HANG = "stacks.json"  # After a hang.
ASKED = "stacks-asked.json"  # The answer to the last request.
STALL = "stacks-stall.json"  # Taken unasked when a step took unusually long.


@dataclass(frozen=True)
class StackDump:
    """The stacks of an attempt's ranks at one moment. Its fields are the keys of the stored file."""

    time: Moment
    attempt: int
    hang: bool  # Whether the ranks were killed for it.
    stacks: list[Stack]
    suspects: list[int] = field(default_factory=list)  # The ranks that the others probably wait for.
    collectives: dict[str, list[int]] = field(default_factory=dict)  # The ranks that wait, by the collective's name.
    unanswered: list[str] = field(default_factory=list)  # The nodes that sent no stacks in time.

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
        """Merges the stacks and finds the suspects.

        `progress` has, by rank, the state of its collectives and GPU (see `messages.NodeStacks`). `stuck` are ranks
        that are known to be stuck in their own work.
        """
        alike = merged(stacks)
        collectives = dict[str, list[int]]()
        for rank, entry in sorted(progress.items()):
            if entry["open"]:
                collectives.setdefault(entry["open"]["name"], []).append(rank)
        return cls(time, attempt, hang, alike, _suspects(alike, progress, stuck), collectives)

    def save(self, logs: Path, name: str = HANG) -> None:
        """Writes the dump as `name` in an attempt's log folder, and after a hang also as text."""
        if self.hang:
            locate(logs / TEXT).write_bytes("\n".join(map(str, self.stacks)).encode(errors="backslashreplace"))
        _FORMAT.write(locate(logs / name), asdict(self))


def _suspects(stacks: Sequence[Stack], progress: Mapping[int, dict[str, Any]], stuck: Collection[int]) -> list[int]:
    """Returns the ranks that probably caused the hang: those that other ranks are blocked on.

    A rare stack is no evidence, since a pipeline has many ranks with rare stacks that only wait.
    """
    everyone = {rank for stack in stacks for rank in stack.ranks}
    frozen = {rank for stack in stacks if stack.is_frozen for rank in stack.ranks} | (everyone & set(stuck))
    if frozen:
        return sorted(frozen)

    # Collectives are numbered within their process group. An *open* one has begun on a rank and not ended there.
    open_collectives = {rank: entry["open"] for rank, entry in progress.items() if entry["open"]}
    awaited: dict[str, int] = {}  # By group, the highest number that a rank waits in.
    for collective in open_collectives.values():
        awaited[collective["group"]] = max(awaited.get(collective["group"], 0), collective["number"])
    slowest: dict[str, int] = {}  # By group, the highest number that all ranks have begun.
    late = set()  # The ranks that have not begun a collective that others wait in.
    for rank, entry in progress.items():
        for group, number in entry["begun"].items():
            slowest[group] = min(slowest.get(group, number), number)
            if number < awaited.get(group, 0):
                late.add(rank)
    # The ranks that wait for a late one themselves, or in a send or receive.
    held_up = {
        rank
        for rank, collective in open_collectives.items()
        if not collective["group"] or slowest[collective["group"]] < collective["number"]
    }
    # On a GPU the main thread runs ahead of its collectives, and waits for them wherever it next needs a value. So a
    # rank that seems busy is at its own work only if it has no open collective.
    busy = {rank for stack in stacks if not stack.waits for rank in stack.ranks}
    at_own_work = busy - open_collectives.keys()
    by_gpu: dict[str, set[int]] = {state: set() for state in GpuState}
    for rank, entry in progress.items():
        by_gpu[entry.get("gpu", GpuState.UNKNOWN)].add(rank)

    # The strongest evidence first. An unresponsive driver is not the strongest, because a healthy GPU's driver can
    # block too, behind a call that waits for a collective.
    candidates = (
        by_gpu[GpuState.STUCK],
        at_own_work & late,
        by_gpu[GpuState.UNRESPONSIVE],
        at_own_work,
        late - held_up,
        busy - by_gpu[GpuState.WAITING],
    )
    for candidate in candidates:
        suspects = candidate - by_gpu[GpuState.BUSY]
        if suspects and candidate < everyone:  # What is true of all ranks singles out none.
            return sorted(suspects)
    return []


def read_stack_dump(file: Path) -> StackDump | None:
    """Reads a saved dump. Returns None if it is missing, damaged or of a newer version."""
    dump = _FORMAT.read_informational(locate(file), StackDump)
    return dump if dump and all(stack.ranks for stack in dump.stacks) else None


def hang_stack_dump(run: RunDir, attempt: int) -> StackDump | None:
    """Returns the dump of the hang that ended the attempt, if one did."""
    return read_stack_dump(run.attempt_logs(attempt) / HANG)


def newest_stack_dump(run: RunDir, attempts: Iterable[int]) -> StackDump | None:
    """Returns the last dump of the first of `attempts` that has one. A hang's is always its attempt's last."""
    found = (hang_stack_dump(run, number) or read_stack_dump(run.attempt_logs(number) / ASKED) for number in attempts)
    return next((dump for dump in found if dump and dump.stacks), None)
