"""The record of a pass from which its turns are planned: its matmuls, collectives and waits, with nominal costs.

The order of the turns is the order of two passes' collectives, which must be the same on all ranks. So a cost is never
a measured time, and depends on no data: it is a matmul's multiply-adds, or a collective's bytes, for one token.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Link(IntEnum):
    """What a transfer occupies. Transfers on one link queue behind each other."""

    NODE = 0
    NETWORK = 1
    HOST = 2


class Segment(NamedTuple):
    """What a pass does from one point at which it may give up its turn to the next.

    It runs one `matmul`, or `waits_for` the transfer of that number in the pass. It then `begins` some transfers, each
    a link and its bytes.
    """

    matmul: int = 0
    waits_for: int | None = None
    begins: tuple[tuple[Link, int], ...] = ()


Script = tuple[Segment, ...]


class ScriptRecorder:
    """Collects the segments of one pass."""

    def __init__(self) -> None:
        self._segments = [Segment()]
        self._transfers = 0

    def matmul(self, cost: int) -> None:
        self._segments.append(Segment(matmul=cost))

    def begin(self, link: Link, size: int) -> int:
        """Adds the start of a transfer, and returns its number."""
        last = self._segments[-1]
        self._segments[-1] = last._replace(begins=(*last.begins, (link, size)))
        self._transfers += 1
        return self._transfers - 1

    def wait(self, transfer: int) -> None:
        self._segments.append(Segment(waits_for=transfer))

    def script(self) -> Script:
        return tuple(self._segments)
