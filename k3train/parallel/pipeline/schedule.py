"""The order of a rank's work in a step, from `torch.distributed.pipelining`.

The one place that reads that package's private actions. Its schedules order the compute and place the sends and
receives so that no pair of ranks can deadlock. Its stages are not used: they keep a receive buffer for every
micro-batch of the step and a whole stage's gradients unsharded, and cannot share blocks between virtual stages.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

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


class PipelineAction(NamedTuple):
    kind: str
    stage: int
    micro: int


@functools.lru_cache(maxsize=8)
def training_order(name: str, rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> list[PipelineAction]:
    if ranks == 1:
        return [PipelineAction(kind, 0, micro) for micro in range(micro_batches) for kind in ("forward", "backward")]
    from torch.distributed.pipelining import schedules

    total = ranks * virtual_stages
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
    """Each rank runs as many forward passes ahead as there are ranks after it."""
    ahead = ranks - 1 - rank
    order = []
    for tick in range(micro_batches + ahead):
        order += [f"{rank}F{tick}"] * (tick < micro_batches) + [f"{rank}B{tick - ahead}"] * (tick >= ahead)
    return order


def evaluation_order(rank: int, ranks: int, virtual_stages: int) -> list[PipelineAction]:
    """One micro-batch, forward only."""
    total = ranks * virtual_stages
    order = []
    for stage in range(rank, total, ranks):
        kinds = ["receive_forward"] * (stage > 0) + ["forward"] + ["send_forward"] * (stage < total - 1)
        order += [PipelineAction(kind, stage, 0) for kind in kinds]
    return order
