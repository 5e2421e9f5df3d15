"""Merges and formats the ranks' Python stacks. Equal ones are merged, so the odd one stands out among thousands."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum

# What a `Stack.state` can say of its ranks.
STOPPED = "was stopped by a signal"
SILENT = "does not answer"
STUCK_GPU = "with a stuck GPU"
# A rank's own work is called from these files, so `frames` leaves out all from there outwards. The last two are the
# paths in k3train's first release, whose logs are still read.
_OUTERMOST_FILES = (
    "k3train/launch/agent/tasks.py",
    "k3train/launch/agent/worker.py",
    "k3train/launch/node/work.py",
    "k3train/launch/node/rank.py",
)
# The line that begins a thread in faulthandler's output, and a frame there or in a traceback: file, line, function.
_THREAD = re.compile(r"(?m)^(?:Current t|T)hread 0x.*")
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+|\?+),? in (.*)$')
# The innermost frame of a thread that has nothing to do.
_IDLE = re.compile(r'/(threading|queue|selectors|futures/thread)\.py"|/socket\.py".* in accept$')


class GpuState(StrEnum):
    """What a rank's GPU is doing. Its stack cannot tell, because the host runs ahead of the GPU."""

    UNKNOWN = "unknown"
    WAITING = "waiting"  # For other ranks.
    BUSY = "busy"
    STUCK = "stuck"  # In its own work, or with an error.
    UNRESPONSIVE = "unresponsive"  # The driver blocks when it is asked.


@dataclass(frozen=True)
class Stack:
    """The stacks of all threads of a rank, or of several ranks whose stacks are the same."""

    ranks: list[int]
    node: str  # Of the first rank.
    state: str  # Text that follows the node's name, such as ", in step 3".
    text: str  # As faulthandler prints it, with the main thread last.
    nodes: list[str] = field(default_factory=list)  # Of each rank, if known.
    waits: bool = False  # Whether the main thread is in a call that waits for other ranks.

    def __str__(self) -> str:
        others = f"The same in {format_ranks(self.ranks[1:])}.\n" if self.ranks[1:] else ""
        return f"rank {self.ranks[0]} on {self.node}{self.state}\n{others}{self.text}"

    @property
    def is_frozen(self) -> bool:
        """Whether its ranks are stopped, or do not answer."""
        return STOPPED in self.state or SILENT in self.state

    def threads(self) -> list[str]:
        """Returns the main thread's stack, and then those of the other threads that are not idle."""
        *others, main = [thread.strip("\n") for thread in _THREAD.split(self.text)]
        busy = (thread for thread in others if _FRAME.search(thread) and not _IDLE.search(thread.partition("\n")[0]))
        return [main, *sorted(set(busy))]


def frames(text: str, *, is_traceback: bool = False) -> list[str]:
    """Returns the frames of one stack or traceback as ``file:line in function``, innermost first.

    The launcher's own frames are left out, and paths begin at their package.
    """
    found: list[str] = []
    matches = _FRAME.findall(text)
    if is_traceback:
        matches.reverse()
    for file, line, function in matches:
        if file.endswith(_OUTERMOST_FILES) and found:
            break
        found.append(f"{_short(file)}:{line} in {function}")
    return found


@functools.cache
def _short(file: str) -> str:
    """Returns the path from its package on, without the folder in which that is installed."""
    return re.sub(r".*/(?:(?:site|dist)-packages/|python3\.\d+/|(?=k3train/))", "", file)


def merged(stacks: Iterable[Stack]) -> list[Stack]:
    """Merges the stacks that have the same state and the same busy threads. Returns them by their first ranks."""
    alike: dict[tuple[str, ...], list[Stack]] = {}
    for stack in sorted(stacks, key=lambda stack: stack.ranks[0]):
        alike.setdefault((stack.state, *stack.threads()), []).append(stack)
    result = []
    for group in alike.values():
        ranks = sorted(rank for stack in group for rank in stack.ranks)
        nodes = {rank: node for s in group for rank, node in zip(s.ranks, s.nodes or [s.node], strict=False)}
        known = [nodes[rank] for rank in ranks] if len(nodes) == len(ranks) else []
        result.append(replace(group[0], ranks=ranks, nodes=known, waits=any(stack.waits for stack in group)))
    return result


def format_ranks(ranks: Iterable[int], most: int | None = None) -> str:
    """Formats ranks as in ``ranks 1-7, 12``. After `most` ranges, the rest are only counted."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    if most and runs[most:]:
        text += f" and {sum(last - first + 1 for first, last in runs[most:])} more"
    return f"rank {text}" if text.isdigit() else f"ranks {text}"
