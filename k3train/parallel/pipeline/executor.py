"""Carries out a rank's order of work for one step.

A stage needs every AttnRes block before it. A rank keeps the blocks that its earlier stage had for the same
micro-batch, so only the rest travel. The gradients of kept blocks stay on the rank in the same way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from k3train.parallel.comm_timer import waits
from k3train.parallel.fsdp import FSDPStage
from k3train.parallel.group import Group
from k3train.parallel.pipeline.schedule import PipelineAction
from k3train.parallel.pipeline.zero_bubble import DeferredWeights, Work
from k3train.parallel.stage import MicroBatch, PipelineStage

_Key = tuple[int, int]  # A stage and a micro-batch.


@dataclass(frozen=True)
class LocalStage:
    module: PipelineStage
    sharding: FSDPStage
    deferred: DeferredWeights | None


@dataclass(frozen=True)
class _Transfer:
    peer: int
    turn: int
    tensors: list[Tensor]
    works: list[Any]

    def wait(self) -> list[Tensor]:
        with waits:
            for work in self.works:
                work.wait()
        return self.tensors


class PipelineExecutor:
    """`incoming[s]` is the range of sources that is sent to stage s, each shaped like `empty()`."""

    def __init__(
        self,
        stages: Mapping[int, LocalStage],
        incoming: Sequence[range],
        group: Group,
        micros: Sequence[MicroBatch],
        empty: Callable[[], Tensor],
    ) -> None:
        self._stages = stages
        self._incoming = incoming
        self._group = group
        self._micros = micros
        self._empty = empty
        self._turn = 0
        self._sends: list[_Transfer] = []
        self._receives: dict[_Key, _Transfer] = {}
        self._inputs: dict[_Key, list[Tensor]] = {}
        self._outputs: dict[_Key, Sequence[Tensor]] = {}
        self._to_return: dict[_Key, list[Tensor]] = {}
        self._kept_gradients: dict[_Key, list[Tensor]] = {}
        self._weight_work: dict[_Key, Work] = {}
        self._finished: Counter[int] = Counter()

    def run(self, order: Sequence[PipelineAction]) -> None:
        for self._turn, action in enumerate(order):
            getattr(self, f"_{action.kind}")(action.stage, action.micro)
        for send in self._sends:
            send.wait()

    def _forward(self, stage: int, micro: int) -> None:
        kept = self._outputs.get((stage - self._group.size, micro), ())[: self._incoming[stage].start]
        sources = [*kept, *self._arrived(stage, micro)]
        self._inputs[stage, micro] = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in sources]
        self._outputs[stage, micro] = self._stages[stage].module(self._micros[micro], *self._inputs[stage, micro])

    def _backward(self, stage: int, micro: int, weights_follow: bool = False) -> None:
        outputs = self._outputs.pop((stage, micro))
        inputs = self._inputs.pop((stage, micro))
        gradients: dict[int, Tensor | None] = {0: None}
        if stage + 1 < len(self._incoming):
            gradients = dict(zip(self._incoming[stage + 1], self._arrived(stage, micro), strict=True))
            for index, kept in enumerate(self._kept_gradients.pop((stage, micro), ())):
                sent = gradients.get(index)
                gradients[index] = kept if sent is None else kept + sent
        last = not weights_follow and self._is_last(stage)
        self._stages[stage].sharding.before_backward(last=last, weights_follow=weights_follow)
        torch.autograd.backward([outputs[index] for index in gradients], list(gradients.values()))

        d_inputs = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
        first_sent = self._incoming[stage].start
        if first_sent:
            self._kept_gradients[stage - self._group.size, micro] = d_inputs[:first_sent]
        if stage:
            self._to_return[stage, micro] = d_inputs[first_sent:]

    def _backward_inputs(self, stage: int, micro: int) -> None:
        self._backward(stage, micro, weights_follow=True)
        deferred = self._stages[stage].deferred
        assert deferred is not None
        self._weight_work[stage, micro] = deferred.take()

    def _backward_weights(self, stage: int, micro: int) -> None:
        with torch.no_grad():
            work = self._weight_work.pop((stage, micro))
            self._stages[stage].sharding.add_weight_gradients(work, last=self._is_last(stage))

    def _is_last(self, stage: int) -> bool:
        self._finished[stage] += 1
        return self._finished[stage] == len(self._micros)

    def _send_forward(self, stage: int, micro: int) -> None:
        self._send(stage + 1, self._outputs[stage, micro][self._incoming[stage + 1].start :])

    def _send_backward(self, stage: int, micro: int) -> None:
        self._send(stage - 1, self._to_return.pop((stage, micro)))

    def _receive_forward(self, stage: int, micro: int) -> None:
        self._receives[stage, micro] = self._post(dist.irecv, stage - 1, [self._empty() for _ in self._incoming[stage]])

    def _receive_backward(self, stage: int, micro: int) -> None:
        self._receives[stage, micro] = self._post(
            dist.irecv, stage + 1, [self._empty() for _ in self._incoming[stage + 1]]
        )

    def _send(self, to_stage: int, tensors: Sequence[Tensor]) -> None:
        self._group.sent_bytes += sum(x.nbytes for x in tensors)
        self._sends.append(self._post(dist.isend, to_stage, [x.detach().contiguous() for x in tensors]))

    def _post(self, operation: Any, stage: int, tensors: list[Tensor]) -> _Transfer:
        peer = self._group.ranks[stage % self._group.size]
        works = dist.batch_isend_irecv([dist.P2POp(operation, x, peer, self._group.process_group) for x in tensors])
        return _Transfer(peer, self._turn, tensors, works)

    def _arrived(self, stage: int, micro: int) -> list[Tensor]:
        receive = self._receives.pop((stage, micro), None)
        if receive is None:
            return []
        tensors = receive.wait()
        # Both ranks post their transfers in one order. So the peer has asked for all that was sent to it before.
        for send in [s for s in self._sends if s.peer == receive.peer and s.turn < receive.turn]:
            send.wait()
            self._sends = [other for other in self._sends if other is not send]
        return tensors
