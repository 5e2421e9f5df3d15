"""The order of a rank's pipeline actions in a step, from the schedules of `torch.distributed.pipelining`.

This is the one file that reads that package's private actions. Its schedules order the compute, and place the sends and
receives so that no pair of ranks can deadlock. Its `PipelineStage` is not used: that keeps a receive buffer for every
micro-batch of the step and a whole stage's gradients unsharded, and cannot share AttnRes blocks between virtual stages.
`executor.py` takes its place.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

from k3train.parallel.pipeline.actions import PipelineAction
from k3train.parallel.pipeline.overlapped import overlapped_slots

# Our name for each of torch's actions. The rest are for FSDP, which `FSDPStage` drives itself.
_KINDS = {
    "FORWARD": "forward",
    "FULL_BACKWARD": "backward",
    "BACKWARD_INPUT": "backward_inputs",
    "BACKWARD_WEIGHT": "backward_weights",
    "SEND_F": "send_forward",
    "RECV_F": "receive_forward",
    "SEND_B": "send_backward",
    "RECV_B": "receive_backward",
}


@functools.lru_cache(maxsize=8)
def training_order(name: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> list[PipelineAction]:
    """Returns one pipeline rank's actions for a training step, under the schedule `name`.

    Of two passes that the overlapped schedule runs together, the forward pass is listed first.
    """
    if name == "overlapped":
        slots = overlapped_slots(rank, ranks, virtual_stages, micro_batches)
        return [action for slot in slots for half in slot for action in half.actions]
    if ranks == 1:
        return [PipelineAction(kind, 0, micro) for micro in range(micro_batches) for kind in ("forward", "backward")]
    from torch.distributed.pipelining import schedules

    total = ranks * virtual_stages
    # Stand-ins for torch's stages, with only the attributes that a schedule reads to compute its order.
    stages: list[Any] = [
        SimpleNamespace(stage_index=index, num_stages=total, group_size=ranks, group_rank=rank, submod=None)
        for index in range(rank, total, ranks)
    ]
    schedule: Any
    if name == "zero_bubble":
        schedule = schedules.ScheduleInterleavedZeroBubble(stages, micro_batches)
    elif virtual_stages > 1:
        schedule = schedules.ScheduleInterleaved1F1B(stages, micro_batches)
    else:
        schedule = schedules._PipelineScheduleRuntime(stages, micro_batches)
        orders = {
            r: [schedules._Action.from_str(a) for a in _one_f_one_b(r, ranks, micro_batches)] for r in range(ranks)
        }
        schedule._prepare_schedule_with_comms(orders)
    return [
        PipelineAction(_KINDS[action.computation_type.name], action.stage_index, action.microbatch_index)
        for action in schedule.pipeline_order_with_comms[rank]
        if action.computation_type.name in _KINDS
    ]


def _one_f_one_b(rank: int, ranks: int, micro_batches: int) -> list[str]:
    """Returns 1F1B in torch's notation. A rank runs as many forward passes ahead as there are ranks after it.

    In that notation, ``2F5`` is stage 2's forward pass of micro-batch 5, and ``2B5`` is its backward pass.
    """
    ahead = ranks - 1 - rank
    order = []
    for tick in range(micro_batches + ahead):
        if tick < micro_batches:
            order.append(f"{rank}F{tick}")
        if tick >= ahead:
            order.append(f"{rank}B{tick - ahead}")
    return order


def evaluation_order(rank: int, ranks: int, virtual_stages: int) -> list[PipelineAction]:
    """Returns one pipeline rank's actions for the forward pass of one micro-batch."""
    total = ranks * virtual_stages
    order = []
    for stage in range(rank, total, ranks):
        if stage > 0:
            order.append(PipelineAction("receive_forward", stage, 0))
        order.append(PipelineAction("forward", stage, 0))
        if stage < total - 1:
            order.append(PipelineAction("send_forward", stage, 0))
    return order
