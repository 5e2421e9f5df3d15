"""Tells from the Python stack which code an operation serves, so that the measured code needs no annotations."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType

import torch

import k3train
from k3train.parallel.group import Group
from k3train.parallel.pipeline.actions import PipelineAction
from k3train.planner.trace.events import Origin

_ROOT = f"{Path(k3train.__file__).parent}/"
_OWN = f"{Path(__file__).parent}/"
_FSDP = "/torch/distributed/fsdp/"
# The functions, FSDP's and ours, whose allocations all count under one *use*, a category of the memory report.
_USES = {
    "unshard": "gathered_weights",
    "wait_for_unshard": "gathered_weights",
    "post_backward": "gradients",
    "add_weight_gradient": "gradients",
}
# The axis under which traffic is reported, by a `Group`'s own axis, and by the folder of the calling code.
_GROUPS = {"replicas": "dp"} | {name: name for name in ("tp", "cp", "ep", "pp", "sequence")}
_AXES = {"optim/": "optimizer", "parallel/pipeline/": "pp", "parallel/context/": "cp"}
# These only pass a call on, so a trace names their callers.
_FORWARDERS = {"kernels/cpu.py", "parallel/group.py", "parallel/all_to_all.py"}


@functools.cache
def our_file(filename: str) -> str | None:
    """Returns a file's path within k3train, or None if it is a library's or the rehearsal's own."""
    return filename.removeprefix(_ROOT) if filename.startswith(_ROOT) and not filename.startswith(_OWN) else None


def _use(code: CodeType) -> str | None:
    """Returns the use of the memory that a function allocates, if it is one of `_USES`."""
    return _USES.get(code.co_name) if _FSDP in code.co_filename or our_file(code.co_filename) else None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def allocator() -> tuple[str | None, str]:
    """Returns the use of the memory that is being allocated, if the stack tells it, and the line that asks for it."""
    for frame in _frames():
        code = frame.f_code
        if code.co_name in _USES and (use := _use(code)):
            return use, code.co_name
        if code.co_name == "_engine_run_backward":
            break
        if (file := our_file(code.co_filename)) and file != "kernels/cpu.py":  # That only forwards a matmul.
            return frame.f_back and _use(frame.f_back.f_code), f"{file}:{frame.f_lineno}"
    return None, ""


def origin() -> Origin:
    """Returns the line that calls the present operator, and the part of a pass that it belongs to."""
    site = ""
    replayed = False
    for frame in _frames():
        code = frame.f_code
        if code.co_name == "_engine_run_backward":
            break
        replayed = replayed or code.co_qualname == "Recomputation.run"
        if site:
            continue
        if _FSDP in code.co_filename and code.co_name != "__call__":
            site = f"fsdp {code.co_name}"
        elif (file := our_file(code.co_filename)) and file not in _FORWARDERS:
            site = f"{file}:{frame.f_lineno} {code.co_name}"
    node = torch._C._current_autograd_node()
    if node is None:
        return Origin(site, "forward")
    return Origin(site or f"autograd {node.name()}", "replay" if replayed else "backward")


def axis() -> str:
    """Returns the parallel axis of the collective that is being called.

    Its communicator cannot tell that, since axes with the same ranks share one.
    """
    found = None
    for frame in _frames():
        filename = frame.f_code.co_filename
        if frame.f_code.co_name == "_engine_run_backward":
            break
        if found is None and _FSDP in filename:
            return "dp"
        if found is None and "/deepspeed/sequence/" in filename:
            return "cp"
        file = our_file(filename) or ""
        if file == "parallel/group.py" and isinstance(group := frame.f_locals.get("self"), Group):
            found = found or group.axis
        for folder, name in _AXES.items():
            if file.startswith(folder) and (found is None or name == "optimizer"):
                return name
    return _GROUPS.get(found or "", "other")


def action(frames: Iterable[FrameType] | None = None) -> PipelineAction | None:
    """Returns the action of the pipeline schedule that is under way, in `frames` or on the present stack."""
    for frame in _frames() if frames is None else frames:
        if frame.f_code.co_qualname == "PipelineExecutor.execute":
            return frame.f_locals.get("action")
    return None
