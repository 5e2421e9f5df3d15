"""A step's pipeline schedule as *slots*, and the few micro-batches that have to be traced to time them all.

A slot is one pass, or two that run together, with the transfers that follow. Slots of one `SlotKind` run the same code
on the same shapes, so one traced example gives the time of all.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from k3train.config.schema import ParallelConfig
from k3train.parallel.pipeline.actions import PipelineAction
from k3train.parallel.pipeline.overlapped import HalfSlot, overlapped_slots
from k3train.planner.activation_model import pipeline_order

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


def slots_of(parallel: ParallelConfig, rank: int, micro_batches: int) -> list[Slot]:
    """Returns the slots of pipeline rank `rank` in a step."""
    shape = parallel.pp, parallel.virtual_stages, micro_batches
    if parallel.schedule == "overlapped":
        return [_slot_of(halves) for halves in overlapped_slots(rank, *shape)]
    slots = [Slot((), ())]
    for action in map(PipelineAction._make, pipeline_order.orders(parallel.schedule, *shape)[rank]):
        if action.kind.startswith(("send", "receive")):
            slots[-1] = _followed_by(slots[-1], (action,))
        else:
            slots.append(Slot((action,), ()))
    return slots


def _slot_of(halves: Sequence[HalfSlot]) -> Slot:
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
        # A first backward pass differs only in that it makes the gradients' sums. That is not worth tracing in a pair.
        return "first" if action.micro == 0 and (action.kind == "forward" or len(slot.passes) == 1) else ""

    return tuple(PassKind(action.kind, action.stage, place(action)) for action in slot.passes)


class Sample(NamedTuple):
    """Some micro-batches of a step, and the slots among theirs that are timed, by index."""

    micro_batches: list[int]
    timed: dict[int, SlotKind]


def sample_of(slots: Sequence[Slot], micro_batches: int) -> Sample:
    """Chooses few micro-batches whose passes make a slot of every kind.

    Copies and transfers outlast their slot. So the example of a kind follows the kind of slot that most often precedes
    it in the whole step.
    """
    kinds = [kind_of(slot, micro_batches) for slot in slots]
    examples: defaultdict[SlotKind, list[int]] = defaultdict(list)
    for index, kind in enumerate(kinds):
        if kind:
            examples[kind].append(index)
    chosen = {0, micro_batches - 1}
    timed = {}
    for kind, indices in sorted(examples.items(), key=lambda entry: -len(entry[1])):
        usual = Counter(kinds[index - 1] for index in indices).most_common(1)[0][0]
        context = 1 if len(indices) > 1 else 0
        needs = {
            index: {action.micro for slot in slots[max(index - context, 0) : index + 1] for action in slot.passes}
            for index in indices
            if kinds[index - 1] == usual
        }
        best = min(needs, key=lambda index: len(needs[index] - chosen))
        chosen |= needs[best]
        timed[best] = kind
    return Sample(sorted(chosen), timed)
