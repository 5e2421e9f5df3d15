"""The overlapped schedule: 1F1B in which each forward pass runs together with another micro-batch's backward pass.

Time is divided into *slots* that all pipeline ranks number alike. In a slot a rank has at most one forward and one
backward pass, and a micro-batch moves on by one stage. The ranks do not wait for each other at the ends of slots: the
numbers only fix the order of the transfers, which therefore cannot deadlock.

A micro-batch takes a whole slot for each stage in either direction. So with v virtual stages the first rank holds the
activations of about pp·(1 + 1/v) micro-batches, as in interleaved 1F1B. This file imports no torch.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from k3train.parallel.pipeline.actions import PipelineAction


class HalfSlot(NamedTuple):
    """What a rank does in one direction in a slot: at most one pass, and then its transfers as one batch.

    The transfers are the send of the pass's result, and the receive for the next slot's pass.
    """

    compute: PipelineAction | None
    transfers: tuple[PipelineAction, ...]

    @property
    def actions(self) -> tuple[PipelineAction, ...]:
        return (self.compute, *self.transfers) if self.compute else self.transfers


class Slot(NamedTuple):
    """One slot of one rank. The forward half's transfers are posted before the backward half's."""

    forward: HalfSlot
    backward: HalfSlot


@functools.lru_cache(maxsize=64)
def overlapped_slots(rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> list[Slot]:
    """Returns those slots of a training step in which pipeline rank `rank` has something to do."""
    stages = ranks * virtual_stages
    # Both are keyed by (slot number, direction).
    passes: dict[tuple[int, str], PipelineAction] = {}
    transfers: defaultdict[tuple[int, str], list[PipelineAction]] = defaultdict(list)
    for micro in range(micro_batches):
        # The first rank starts a round of `ranks` micro-batches, and then gives its slots to their later stages.
        round_number, place = divmod(micro, ranks)
        start = round_number * stages + place
        for stage in range(rank, stages, ranks):
            for direction, position, first in (
                ("forward", stage, start),
                ("backward", stages - 1 - stage, start + stages),
            ):
                number = first + position
                passes[number, direction] = PipelineAction(direction, stage, micro)
                if position > 0:
                    transfers[number - 1, direction].append(PipelineAction(f"receive_{direction}", stage, micro))
                if position < stages - 1:
                    transfers[number, direction].append(PipelineAction(f"send_{direction}", stage, micro))

    def half(number: int, direction: str) -> HalfSlot:
        return HalfSlot(passes.get((number, direction)), tuple(sorted(transfers.get((number, direction), ()))))

    numbers = sorted({number for number, _ in (*passes, *transfers)})
    return [Slot(half(number, "forward"), half(number, "backward")) for number in numbers]
