"""Executes one rank's pipeline schedule for one step: forward and backward passes, sends and receives.

K3 has no single residual stream. Under Block Attention Residuals (AttnRes), a layer reads the summed outputs of each
earlier block of layers and the running sum of the current one. These tensors are the *AttnRes blocks*, and a stage
needs every one that came before it.

With virtual stages, a rank keeps the blocks that its earlier stage had for the same micro-batch, so only the newer ones
are sent. The gradients of the kept blocks stay on the rank likewise.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from k3train.parallel.activations.window import OffloadWindow, Sublayer
from k3train.parallel.comm_timer import waits
from k3train.parallel.fsdp import FSDPStage
from k3train.parallel.group import Group
from k3train.parallel.pipeline.actions import PipelineAction
from k3train.parallel.pipeline.zero_bubble import DeferredWeights, DeferredWork
from k3train.parallel.stage import MicroBatch, PipelineStage

PassKey = tuple[int, int]  # A stage and a micro-batch.


@dataclass(frozen=True)
class LocalStage:
    """One of this rank's pipeline stages. It has `deferred` under the zero-bubble schedule."""

    module: PipelineStage
    sharding: FSDPStage
    deferred: DeferredWeights | None
    window: OffloadWindow


@dataclass(frozen=True)
class _Transfer:
    """A send or a receive under way, which the schedule's action number `action_index` posted."""

    peer: int
    action_index: int
    tensors: list[Tensor]
    works: list[Any]

    def wait(self) -> list[Tensor]:
        with waits:
            for work in self.works:
                work.wait()
        return self.tensors


class PipelineExecutor:
    """Holds a step's activations and transfers between the actions of its schedule.

    Args:
        stages: This rank's stages, by their index in the pipeline.
        incoming: For each stage of the pipeline, the indices of the AttnRes blocks that are sent to it.
        group: The pipeline-parallel group.
        micros: The step's micro-batches.
        new_buffer: Allocates a tensor in which to receive one of a micro-batch's blocks, or its gradient.
    """

    def __init__(
        self,
        stages: Mapping[int, LocalStage],
        incoming: Sequence[range],
        group: Group,
        micros: Sequence[MicroBatch],
        new_buffer: Callable[[MicroBatch], Tensor],
    ) -> None:
        self._stages = stages
        self._incoming = incoming
        self._group = group
        self._micros = micros
        self._new_buffer = new_buffer
        self._action_index = 0
        self._sends: list[_Transfer] = []
        self._receives: dict[PassKey, _Transfer] = {}
        self._inputs: dict[PassKey, list[Tensor]] = {}
        self._outputs: dict[PassKey, Sequence[Tensor]] = {}
        self._input_gradients: dict[PassKey, list[Tensor]] = {}
        self._kept_gradients: dict[PassKey, list[Tensor]] = {}  # For a stage, from this rank's next virtual stage.
        self._weight_work: dict[PassKey, DeferredWork] = {}
        self._backward_passes: Counter[int] = Counter()
        self._last_sublayers: dict[PassKey, Sublayer] = {}  # Where each pending backward pass will begin.
        self._next_backward: dict[PassKey, PassKey] = {}

    def run(self, order: Sequence[PipelineAction]) -> None:
        """Executes the actions in `order`, and waits for the last sends."""
        self._note_backward_order(order)
        for index, action in enumerate(order):
            self._action_index = index
            self.execute(action)
        for send in self._sends:
            send.wait()

    def _note_backward_order(self, order: Iterable[PipelineAction]) -> None:
        """Notes which backward pass follows which, so that each can prefetch the next one's activations."""
        passes = [(action.stage, action.micro) for action in order if action.kind in ("backward", "backward_inputs")]
        self._next_backward = dict(itertools.pairwise(passes))

    def execute(self, action: PipelineAction) -> None:
        handlers: dict[str, Callable[[int, int], None]] = {
            "forward": self._forward,
            "backward": self._backward,
            "backward_inputs": self._backward_inputs,
            "backward_weights": self._backward_weights,
            "send_forward": self._send_forward,
            "receive_forward": self._receive_forward,
            "send_backward": self._send_backward,
            "receive_backward": self._receive_backward,
        }
        handlers[action.kind](action.stage, action.micro)

    def _forward(self, stage: int, micro: int) -> None:
        # The blocks that are not sent come from this rank's previous virtual stage, which is pp stages back.
        kept = self._outputs.get((stage - self._group.size, micro), ())[: self._incoming[stage].start]
        residual_blocks = [*kept, *self._wait_for_receive(stage, micro)]
        self._inputs[stage, micro] = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in residual_blocks]
        self._outputs[stage, micro] = self._stages[stage].module(self._micros[micro], *self._inputs[stage, micro])
        self._last_sublayers[stage, micro] = self._stages[stage].window.newest

    def _backward(self, stage: int, micro: int, weights_follow: bool = False) -> None:
        """Runs a stage's backward pass. With `weights_follow` (zero-bubble), most weight gradients are deferred."""
        following = self._next_backward.get((stage, micro))
        following_sublayer = self._last_sublayers.get(following) if following else None
        self._stages[stage].window.begin_backward(self._last_sublayers.pop((stage, micro)), following_sublayer)
        outputs = self._outputs.pop((stage, micro))
        inputs = self._inputs.pop((stage, micro))
        gradients: dict[int, Tensor | None] = {0: None}  # By output. The last stage's only output is the loss.
        if stage + 1 < len(self._incoming):
            gradients = dict(zip(self._incoming[stage + 1], self._wait_for_receive(stage, micro), strict=True))
            for index, kept in enumerate(self._kept_gradients.pop((stage, micro), ())):
                sent = gradients.get(index)
                gradients[index] = kept if sent is None else kept + sent
        last = not weights_follow and self._count_backward(stage)
        self._stages[stage].sharding.before_backward(last=last, weights_follow=weights_follow)
        torch.autograd.backward([outputs[index] for index in gradients], list(gradients.values()))

        d_inputs = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
        first_sent = self._incoming[stage].start
        if first_sent:
            self._kept_gradients[stage - self._group.size, micro] = d_inputs[:first_sent]
        if stage:
            self._input_gradients[stage, micro] = d_inputs[first_sent:]

    def _backward_inputs(self, stage: int, micro: int) -> None:
        self._backward(stage, micro, weights_follow=True)
        deferred = self._stages[stage].deferred
        assert deferred is not None
        self._weight_work[stage, micro] = deferred.take()

    def _backward_weights(self, stage: int, micro: int) -> None:
        with torch.no_grad():
            work = self._weight_work.pop((stage, micro))
            self._stages[stage].sharding.add_weight_gradients(work, last=self._count_backward(stage))

    def _count_backward(self, stage: int) -> bool:
        """Counts one finished backward pass of `stage`, and returns whether it is the step's last."""
        self._backward_passes[stage] += 1
        return self._backward_passes[stage] == len(self._micros)

    def _send_forward(self, stage: int, micro: int) -> None:
        self._send(stage + 1, self._outputs[stage, micro][self._incoming[stage + 1].start :])

    def _send_backward(self, stage: int, micro: int) -> None:
        self._send(stage - 1, self._input_gradients.pop((stage, micro)))

    def _receive_forward(self, stage: int, micro: int) -> None:
        self._receive(stage - 1, (stage, micro), self._new_buffers(stage, micro))

    def _receive_backward(self, stage: int, micro: int) -> None:
        self._receive(stage + 1, (stage, micro), self._new_buffers(stage + 1, micro))

    def _new_buffers(self, stage: int, micro: int) -> list[Tensor]:
        """Returns a buffer for each block that is sent to `stage`."""
        return [self._new_buffer(self._micros[micro]) for _ in self._incoming[stage]]

    def _receive(self, from_stage: int, key: PassKey, buffers: list[Tensor]) -> None:
        self._receives[key] = self._post(dist.irecv, from_stage, buffers)

    def _send(self, to_stage: int, tensors: Sequence[Tensor]) -> None:
        self._group.sent_bytes += sum(x.nbytes for x in tensors)
        self._sends.append(self._post(dist.isend, to_stage, [x.detach().contiguous() for x in tensors]))

    def _post(self, operation: Any, stage: int, tensors: list[Tensor]) -> _Transfer:
        """Starts `dist.isend` or `dist.irecv` of `tensors` with the rank that has `stage`."""
        operations = self._operations(operation, stage, tensors)
        return _Transfer(operations[0].peer, self._action_index, tensors, dist.batch_isend_irecv(operations))

    def _operations(self, operation: Any, stage: int, tensors: Sequence[Tensor]) -> list[dist.P2POp]:
        peer = self._group.ranks[stage % self._group.size]
        return [dist.P2POp(operation, x, peer, self._group.process_group) for x in tensors]

    def _wait_for_receive(self, stage: int, micro: int) -> list[Tensor]:
        """Returns the tensors that were sent for this pass, if any, and frees the sends that must be done by then."""
        receive = self._receives.pop((stage, micro), None)
        if receive is None:
            return []
        tensors = receive.wait()
        # Both ranks post their transfers in the same order, so the peer has already posted receives for earlier sends.
        for send in [s for s in self._sends if s.peer == receive.peer and s.action_index < receive.action_index]:
            send.wait()
            self._sends = [other for other in self._sends if other is not send]
        return tensors
