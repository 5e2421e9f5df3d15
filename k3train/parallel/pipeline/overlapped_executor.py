"""Executes the overlapped schedule: in each slot, a forward pass takes turns with a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from k3train.parallel.comm_timer import waits
from k3train.parallel.group import Group
from k3train.parallel.overlap.turns import Pass, PassOverlap
from k3train.parallel.pipeline.executor import LocalStage, PassKey, PipelineExecutor
from k3train.parallel.pipeline.overlapped import HalfSlot, Slot
from k3train.parallel.stage import MicroBatch

# A transfer between stages begins only when both have posted it, so it is planned as this much longer than its bytes.
_PEER_MARGIN = 1.5


@dataclass
class _Batch:
    """The sends and receives of one half of a slot. They are posted together, so that a ring cannot deadlock."""

    operations: list[dist.P2POp] = field(default_factory=list)
    works: list[Any] = field(default_factory=list)

    def post(self) -> None:
        if self.operations:
            self.works = dist.batch_isend_irecv(self.operations)

    def wait(self) -> None:
        """Waits for the transfers, and lets go of their tensors. A second call does nothing."""
        if self.works:
            with waits:
                for work in self.works:
                    work.wait()
        self.works = []
        self.operations = []


class OverlappedExecutor(PipelineExecutor):
    """A `PipelineExecutor` for the slots of `overlapped.py`. `overlap` runs the slots that have two passes."""

    def __init__(
        self,
        stages: Mapping[int, LocalStage],
        incoming: Sequence[range],
        group: Group,
        micros: Sequence[MicroBatch],
        new_buffer: Callable[[MicroBatch], Tensor],
        overlap: PassOverlap,
    ) -> None:
        super().__init__(stages, incoming, group, micros, new_buffer)
        self._overlap = overlap
        self._batches = {"forward": _Batch(), "backward": _Batch()}  # The last of each direction.
        self._filling = _Batch()
        self._arriving: dict[PassKey, tuple[list[Tensor], _Batch]] = {}

    def run_slots(self, slots: Sequence[Slot]) -> None:
        """Executes `slots`, and waits for the last sends."""
        self._note_backward_order(slot.backward.compute for slot in slots if slot.backward.compute)
        for slot in slots:
            self.run_slot(slot)
        for batch in self._batches.values():
            batch.wait()

    def run_slot(self, slot: Slot) -> None:
        forward = slot.forward.compute
        backward = slot.backward.compute
        forward_pass = forward and Pass(("forward", forward.stage), partial(self._run_forward_half, slot.forward))
        backward_pass = backward and Pass(("backward", backward.stage), partial(self.execute, backward))
        if forward_pass and backward_pass:
            self._overlap.run_pair(forward_pass, backward_pass)
        else:
            if forward_pass:
                self._overlap.run_recorded(forward_pass)
            else:
                self._post_transfers("forward", slot.forward)
            if backward_pass:
                self._overlap.run_recorded(backward_pass)
        self._post_transfers("backward", slot.backward)

    def _run_forward_half(self, half: HalfSlot) -> None:
        """Runs the forward pass and sends its result at once, while the backward pass still has work to hide that."""
        assert half.compute is not None
        self.execute(half.compute)
        self._post_transfers("forward", half)
        self._announce([operation.tensor for operation in self._filling.operations if operation.op is dist.isend])

    def _announce(self, blocks: Sequence[Tensor]) -> None:
        """Tells the plan of turns that `blocks` are under way, and that the other pass has to hide their transfer."""
        if blocks:
            size = sum(x.shape[-1] * x.element_size() for x in blocks)
            self._group.announce(int(_PEER_MARGIN * size))()

    def _post_transfers(self, direction: str, half: HalfSlot) -> None:
        # A batch that only sends has had no pass wait for it.
        self._batches[direction].wait()
        self._filling = _Batch()
        for action in half.transfers:
            self.execute(action)
        self._filling.post()
        self._batches[direction] = self._filling

    def _send(self, to_stage: int, tensors: Sequence[Tensor]) -> None:
        self._group.sent_bytes += sum(x.nbytes for x in tensors)
        self._filling.operations += self._operations(dist.isend, to_stage, [x.detach().contiguous() for x in tensors])

    def _receive(self, from_stage: int, key: PassKey, buffers: list[Tensor]) -> None:
        self._filling.operations += self._operations(dist.irecv, from_stage, buffers)
        self._arriving[key] = (buffers, self._filling)

    def _wait_for_receive(self, stage: int, micro: int) -> list[Tensor]:
        if (stage, micro) not in self._arriving:
            return []
        buffers, batch = self._arriving.pop((stage, micro))
        if batch is self._batches["backward"]:
            # The gradients were sent only at the end of the last slot, so the forward pass runs while they arrive.
            self._announce(buffers)
        batch.wait()
        return buffers
