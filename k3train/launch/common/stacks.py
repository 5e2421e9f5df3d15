"""The ranks' stacks. Those that are alike are kept once, so the odd one stands out among thousands."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum

STOPPED = "was stopped by a signal"
SILENT = "does not answer"
STUCK_GPU = "with a stuck GPU"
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
    ranks: list[int]
    node: str  # Of the first rank.
    state: str  # As it follows the node's name: ", in step 3".
    text: str  # As faulthandler prints it, with the main thread last.
    nodes: list[str] = field(default_factory=list)  # Of each rank, if known.
    waits: bool = False  # Whether the main thread is in a call that waits for other ranks.

    def __str__(self) -> str:
        others = f"The same in {spell_ranks(self.ranks[1:])}.\n" if self.ranks[1:] else ""
        return f"rank {self.ranks[0]} on {self.node}{self.state}\n{others}{self.text}"

    @property
    def is_frozen(self) -> bool:
        return STOPPED in self.state or SILENT in self.state

    def threads(self) -> list[str]:
        """The main thread, and then the others that are at work."""
        *others, main = [thread.strip("\n") for thread in _THREAD.split(self.text)]
        busy = (thread for thread in others if _FRAME.search(thread) and not _IDLE.search(thread.partition("\n")[0]))
        return [main, *sorted(set(busy))]


def frames(text: str, *, is_traceback: bool = False) -> list[str]:
    """Innermost first, as far as the rank's own work goes, and with paths from the package on."""
    found: list[str] = []
    for file, line, function in _FRAME.findall(text)[:: -1 if is_traceback else 1]:
        if file.endswith(("k3train/launch/agent/tasks.py", "k3train/launch/agent/worker.py")) and found:
            break
        found.append(f"{_short(file)}:{line} in {function}")
    return found


@functools.cache
def _short(file: str) -> str:
    return re.sub(r".*/(?:(?:site|dist)-packages/|python3\.\d+/|(?=k3train/))", "", file)


def merged(stacks: Iterable[Stack]) -> list[Stack]:
    """In the order of their first ranks."""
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


def spell_ranks(ranks: Iterable[int], most: int | None = None) -> str:
    """As in ``ranks 1-7, 12``, with at `most` so many parts."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    if rest := most and sum(last - first + 1 for first, last in runs[most:]):
        text += f" and {rest} more"
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def read_ranks(text: str) -> list[int]:
    """What `spell_ranks` has spelt in full."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [rank for first, last in runs for rank in range(int(first), int(last or first) + 1)]
