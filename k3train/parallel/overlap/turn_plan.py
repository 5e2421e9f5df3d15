"""Plans the turns of a forward and a backward pass: the merge of their scripts in which the device waits least.

It is a shortest path through a grid, in which point (f, b) has run f segments of the forward pass and b of the backward
pass. Each point keeps those timelines that no other beats on both the device and the links. All arithmetic is in
integers, so all ranks get the same plan.

No rate of any GPU or link is used. The transfers are stretched until together they last over half as long as the
matmuls. A plan that hides those also hides shorter ones, and much longer ones cannot be hidden.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from k3train.parallel.overlap.script import Link, Script

FORWARD = 0
BACKWARD = 1

# How much longer a byte takes on each link than within a node, and a transfer's latency, as bytes for one token.
_SLOWNESS = {Link.NODE: 1, Link.NETWORK: 7, Link.HOST: 1}
_LATENCY_BYTES = 2048
# All transfers' time, as a percentage of all matmuls'.
_TRANSFER_PERCENT = 60
# How many segments the forward pass may be ahead of an even pace, or behind it. A layer has about 40. This bounds the
# search, and the memory that the forward pass takes before the backward pass has freed as much.
_MOST_DRIFT = 32
_MOST_TIMELINES = 8  # At one point of the grid.


class _Step(NamedTuple):
    """A `Segment` in units of time. `begins` has each transfer's key, link and duration; `waits_for` is such a key."""

    matmul: int
    waits_for: tuple[int, int] | None
    begins: tuple[tuple[tuple[int, int], Link, int], ...]


class _Timeline(NamedTuple):
    """Where a sequence of turns has come. `turns` is a linked list: the earlier turns, and the last."""

    now: int
    link_free_at: tuple[int, ...]
    transfer_ends: dict[tuple[int, int], int]  # Of those that have not been waited for.
    turns: tuple[object, int] | None

    def beats(self, later: _Timeline) -> bool:
        """Returns whether every link is free as early as in `later`, a timeline whose device is no further ahead."""
        links = zip(self.link_free_at, later.link_free_at, strict=True)
        return all(ours <= theirs or ours <= later.now for ours, theirs in links)

    def after(self, step: _Step, direction: int) -> _Timeline:
        now = self.now + step.matmul
        link_free_at = self.link_free_at
        ends = self.transfer_ends
        if step.waits_for is not None or step.begins:
            ends = dict(ends)
            if step.waits_for is not None:
                now = max(now, ends.pop(step.waits_for, 0))
            links = list(link_free_at)
            for key, link, duration in step.begins:
                links[link] = max(now, links[link]) + duration
                ends[key] = links[link]
            link_free_at = tuple(links)
        return _Timeline(now, link_free_at, ends, (self.turns, direction))


def _weighted(link: Link, size: int) -> int:
    return _SLOWNESS[link] * (size + _LATENCY_BYTES)


def _steps(scripts: tuple[Script, Script]) -> list[list[_Step]]:
    """Converts both scripts to one unit of time."""
    segments = [segment for script in scripts for segment in script]
    matmuls = sum(segment.matmul for segment in segments)
    transfers = sum(_weighted(*transfer) for segment in segments for transfer in segment.begins)

    def converted(direction: int) -> list[_Step]:
        numbers = itertools.count()
        return [
            _Step(
                matmul * max(transfers, 1) * 100,
                None if waits_for is None else (direction, waits_for),
                tuple(
                    ((direction, next(numbers)), link, _weighted(link, size) * max(matmuls, 1) * _TRANSFER_PERCENT)
                    for link, size in begins
                ),
            )
            for matmul, waits_for, begins in scripts[direction]
        ]

    return [converted(FORWARD), converted(BACKWARD)]


def _unbeaten(timelines: list[_Timeline]) -> list[_Timeline]:
    """Returns the timelines that no other beats, earliest first."""
    kept: list[_Timeline] = []
    for timeline in sorted(timelines, key=lambda each: (each.now, each.link_free_at)):
        if not any(earlier.beats(timeline) for earlier in kept):
            kept.append(timeline)
    return kept[:_MOST_TIMELINES]


@functools.lru_cache(maxsize=64)
def plan_turns(forward: Script, backward: Script) -> tuple[int, ...]:
    """Returns, for all segments of both passes in the order in which they run, `FORWARD` or `BACKWARD`."""
    forward_steps, backward_steps = _steps((forward, backward))
    earlier: dict[int, list[_Timeline]] = {}  # The grid's previous row, by f.
    for b in range(len(backward) + 1):
        row = {} if b else {0: [_Timeline(0, (0,) * len(Link), {}, None)]}
        first = max(0, (b - 1) * len(forward) // len(backward) - _MOST_DRIFT)
        last = min(len(forward), (b + 1) * len(forward) // len(backward) + _MOST_DRIFT)
        for f in range(first, last + 1):
            ways = [timeline.after(backward_steps[b - 1], BACKWARD) for timeline in earlier.get(f, ())]
            ways += [timeline.after(forward_steps[f - 1], FORWARD) for timeline in row.get(f - 1, ())]
            if ways:
                row[f] = _unbeaten(ways)
        earlier = row
    turns = []
    linked: object = earlier[len(forward)][0].turns
    while isinstance(linked, tuple):
        linked, direction = linked
        turns.append(direction)
    return tuple(reversed(turns))
