"""Finds out whether a rank's GPU waits for other ranks, is busy or is stuck. It is called from a background thread.

The rank records a CUDA event (a *mark*) before and after each wait for other ranks. The last mark that the GPU has
passed tells where it is.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import torch

from k3train.launch.common.stacks import GpuState
from k3train.parallel.comm_timer import waits
from k3train.parallel.stream_marks import StreamMarks
from k3train.storage.timeouts import within

T = TypeVar("T")
_ANSWER_SECONDS = 3.0
_SECOND_LOOK_SECONDS = 1.0
_LONGEST_WORK_SECONDS = 10.0  # A GPU that computes for longer between two waits may be stuck.


def has_gpu() -> bool:
    return waits.stream_marks is not None


def ask_driver(query: Callable[[], T]) -> T:
    """Calls `query` in a thread of its own, and raises `TimeoutError` if it blocks."""

    def on_own_gpu() -> T:
        if waits.stream_marks is not None:
            # A new thread begins on GPU 0, where its first call would make a context and take another rank's memory.
            torch.cuda.set_device(waits.stream_marks.device)
        return query()

    return within(_ANSWER_SECONDS, "the driver", on_own_gpu)


def gpu_state(hang_timeout_seconds: float) -> GpuState:
    """Returns the state of this rank's GPU. Raises the GPU's error, if it has one."""
    marks = waits.stream_marks
    if marks is None:
        return GpuState.UNKNOWN
    stuck_after = min(_LONGEST_WORK_SECONDS, hang_timeout_seconds / 2)
    try:
        return ask_driver(lambda: _state_from_marks(marks, stuck_after))
    except TimeoutError:
        return GpuState.UNRESPONSIVE


def _state_from_marks(marks: StreamMarks, stuck_after: float) -> GpuState:
    position = marks.position()
    if position is None:
        return GpuState.UNKNOWN
    if position.waiting:
        return GpuState.WAITING
    if position.next_mark is None:
        return GpuState.UNKNOWN
    if time.monotonic() - position.next_mark.recorded_at < stuck_after:
        return GpuState.BUSY
    # The next mark was recorded long ago. That is also so for a healthy GPU that has just come out of a long wait, so
    # look again: a healthy one will have moved on.
    time.sleep(_SECOND_LOOK_SECONDS)
    return GpuState.STUCK if marks.position() == position else GpuState.BUSY
