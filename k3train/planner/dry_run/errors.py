"""Turns an error in a rehearsal (a dry run on fake tensors) into a message that says where in the job it happened."""

from __future__ import annotations

import traceback
from collections.abc import Mapping

from torch import nn

from k3train.parallel.stage import PipelineStage
from k3train.planner.dry_run import attribution
from k3train.planner.dry_run.options import RehearsalFault

_WORK = {"send": "its send", "receive": "its receive", "backward": "the backward pass", "forward": "the forward pass"}
# Each send, the receive that matches it, and the distance to the stage that receives.
_TRANSFER_PAIRS = ("send_forward", "receive_forward", 1), ("send_backward", "receive_backward", -1)


def explain(error: BaseException, doing: str) -> str:
    """Describes an exception: what the rank was doing, in which module, at which line, and what went wrong."""
    walked = list(traceback.walk_tb(error.__traceback__))
    frames = [frame for frame, _ in walked]
    if action := attribution.action(frames):
        doing = f"stage {action.stage}, in {_WORK[action.kind.split('_')[0]]}"
    elif any((attribution.our_file(frame.f_code.co_filename) or "").startswith("optim/") for frame in frames):
        doing = "in the optimizer"
    modules = [m for frame in frames if isinstance(m := frame.f_locals.get("self"), nn.Module)]
    if stage := next((module for module in modules if isinstance(module, PipelineStage)), None):
        names = {module: name for name, module in getattr(stage, "model", stage).named_modules()}
        doing += next((f" of {names[module]}" for module in reversed(modules) if names.get(module)), "")
    lines = [
        f"k3train/{file}:{line}" for frame, line in walked if (file := attribution.our_file(frame.f_code.co_filename))
    ]
    place = f" ({lines[-1]})" if lines else ""
    return f"{doing}{place}: {next(iter(str(error).strip().splitlines()), type(error).__name__)}"


def check_transfers(transfers: Mapping[tuple[str, int], list[str]], stages: set[int]) -> None:
    """Checks that each pipeline stage sends the tensors that its neighbour expects.

    Only the rehearsed `stages` are compared. With a mismatch, a real job would hang or go on with wrong values.
    """
    for stage in sorted(stages):
        for send, receive, step in _TRANSFER_PAIRS:
            sent = transfers.get((send, stage), [])
            expected = transfers.get((receive, stage + step), [])
            if stage + step in stages and sent != expected:
                raise RehearsalFault(
                    f"stage {stage} sends {_listed(sent)} {send.removeprefix('send_')}, "
                    f"but stage {stage + step} waits for {_listed(expected)}"
                )


def _listed(tensors: list[str]) -> str:
    return f"{len(tensors)} of {tensors[0]}" if len(set(tensors)) == 1 else ", ".join(tensors) or "nothing"
