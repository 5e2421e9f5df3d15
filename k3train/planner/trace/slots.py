"""A step's pipeline schedule as *slots*, and the few micro-batches that have to be traced to time them all.

A slot is one pass, or two that run together, with the transfers that follow. Slots of one `SlotKind` run the same code
on the same shapes, so one traced example gives the time of all.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from k3train.parallel.pipeline.actions import PipelineAction
from k3train.parallel.pipeline.overlapped import HalfSlot

Batch = tuple[PipelineAction, ...]


class Slot(NamedTuple):
    """A rank's passes, and its batches of sends and receives.

    Each batch comes with the kind of the pass at whose end it is posted, or with "" if it is posted before the passes.
    """

    passes: tuple[PipelineAction, ...]
    batches: tuple[tuple[str, Batch], ...]


class PassKind(NamedTuple):
    """A pass without its micro-batch. A stage's first pass gathers its weights, and its last reduces the gradients."""

    kind: str
    stage: int
    place: str  # "first", "last" or "".


SlotKind = tuple[PassKind, ...]


def slots_of_order(order: Iterable[PipelineAction]) -> list[Slot]:
    """Returns the slots of a schedule that runs one action at a time. The first has no pass."""
    slots = [Slot((), ())]
    for action in order:
        if action.kind.startswith(("send", "receive")):
            slots[-1] = _followed_by(slots[-1], (action,))
        else:
            slots.append(Slot((action,), ()))
    return slots


def slot_of_halves(halves: Iterable[HalfSlot]) -> Slot:
    """Returns a slot of the overlapped schedule in this form."""
    slot = Slot((), ())
    for half in halves:
        if half.compute:
            slot = Slot((*slot.passes, half.compute), slot.batches)
        if half.transfers:
            slot = _followed_by(slot, half.transfers)
    return slot


def _followed_by(slot: Slot, batch: Batch) -> Slot:
    return Slot(slot.passes, (*slot.batches, (slot.passes[-1].kind if slot.passes else "", batch)))


def kind_of(slot: Slot, micro_batches: int) -> SlotKind:
    """Returns the kind of a slot in a step of `micro_batches`."""

    def place(action: PipelineAction) -> str:
        if action.kind != "forward" and action.micro == micro_batches - 1:
            return "last"
        return "first" if action.micro == 0 else ""

    return tuple(PassKind(action.kind, action.stage, place(action)) for action in slot.passes)


def usual_predecessors(kinds: Sequence[SlotKind]) -> dict[SlotKind, SlotKind]:
    """Returns, for each kind that recurs among `kinds`, the kind that most often precedes it."""
    before: defaultdict[SlotKind, Counter[SlotKind]] = defaultdict(Counter)
    for earlier, kind in itertools.pairwise(kinds):
        before[kind][earlier] += 1
    return {kind: counts.most_common(1)[0][0] for kind, counts in before.items() if counts.total() > 1}


class Sample(NamedTuple):
    """Some micro-batches of a step, and the slots among theirs that are timed, by their passes."""

    micro_batches: list[int]
    timed: dict[tuple[PipelineAction, ...], SlotKind]


def sample_of(slots: Sequence[Slot], micro_batches: int) -> Sample:
    """Chooses few micro-batches whose passes make a slot of every kind.

    Copies and transfers outlast their slot, so the example of a recurring kind comes after its usual predecessor. A
    backward pass also prefetches for the next one, which is therefore part of the sample too.
    """
    passes = [slot.passes for slot in slots if slot.passes]
    kinds = [kind_of(slot, micro_batches) for slot in slots if slot.passes]
    usual = usual_predecessors(kinds)

    def needs(index: int) -> set[int]:
        if kinds[index] not in usual:
            return {action.micro for action in passes[index]}
        micros = {action.micro for action in (*passes[index - 1], *passes[index])}
        if passes[index][-1].kind != "forward":
            later = (
                action.micro for slot in passes[index + 1 : index + 4] for action in slot if action.kind != "forward"
            )
            micros.update(itertools.islice(later, 1))
        return micros

    chosen = {0, micro_batches - 1}
    timed = {}
    for kind, _ in Counter(kinds).most_common():
        examples = [n for n, one in enumerate(kinds) if one == kind and usual.get(kind, kinds[n - 1]) == kinds[n - 1]]
        best = min(examples, key=lambda index: len(needs(index) - chosen))
        chosen |= needs(best)
        timed[passes[best]] = kind
    return Sample(sorted(chosen), timed)
