"""Runs a forward pass in a second thread, in strict turns with a backward pass in the calling thread.

Only one of the two threads runs at any time, and both queue their kernels in the same stream. The threads only hold
the two call stacks, so the model is written once and knows nothing of the overlap. A pass may give up its turn before
it waits for a collective and before a large matmul, and the plan from `turn_plan.py` says whether it does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch

from k3train.kernels.matmul_hook import matmul_hook
from k3train.parallel.overlap.script import Link, Script, ScriptRecorder
from k3train.parallel.overlap.thread_modes import inherited_modes
from k3train.parallel.overlap.turn_plan import BACKWARD, FORWARD, plan_turns


class _ThreadState(threading.local):
    is_second = False  # Whether this is the thread for the forward passes of pairs.
    recorder: ScriptRecorder | None = None  # Of the pass under way, under the overlapped schedule.
    pair: _Pair | None = None


_thread = _ThreadState()
_thread_with_turn: int | None = None


def in_second_thread() -> bool:
    """Returns whether the caller is the forward pass of a pair."""
    return _thread.is_second


def thread_with_turn() -> int | None:
    """Returns the identifier of the thread that runs now, if a pair is under way. Any thread may call it."""
    return _thread_with_turn


def begin_transfer(link: Link, bytes_per_token: int) -> Callable[[], None]:
    """Announces a transfer. Returns a call to make before waiting for it, in which the other pass may run.

    As with `before_matmul`, all ranks of a pipeline stage must make the same calls with the same values.
    """
    recorder = _thread.recorder
    if recorder is None:
        return lambda: None
    number = recorder.begin(link, bytes_per_token)

    def before_wait() -> None:
        if _thread.recorder is recorder:  # A recomputation may ask again for what its forward pass waited for.
            recorder.wait(number)
            if _thread.pair is not None:
                _thread.pair.next_turn(at_wait=True)

    return before_wait


@contextmanager
def unannounced_transfers() -> Iterator[None]:
    """A context whose transfers are left out of the plan, and in which this pass keeps its turn while it waits.

    It is for collectives whose number or size depends on data. All members of their group must have the same data.
    """
    recorder = _thread.recorder
    _thread.recorder = None
    try:
        yield
    finally:
        _thread.recorder = recorder


def _before_matmul(cost: int) -> None:
    if _thread.recorder is not None:
        _thread.recorder.matmul(cost)
    if _thread.pair is not None:
        _thread.pair.next_turn(at_wait=False)


class _OtherPassFailed(BaseException):
    """Unwinds one pass of a pair after the other has raised an exception."""


class _Pair:
    """The turns of one forward and one backward pass. Where the `plan` has none, they switch at every wait."""

    def __init__(self, plan: Sequence[int]) -> None:
        self._plan: Iterator[int] = iter(plan)
        self._turns = (threading.Semaphore(0), threading.Semaphore(0))
        self._one_has_ended = False
        self.error: BaseException | None = None  # The first exception of either pass.

    def next_turn(self, *, at_wait: bool) -> None:
        """Ends a segment of this thread's pass, and returns when its next one may run."""
        if self.error is not None:
            raise _OtherPassFailed
        direction = next(self._plan, _other_direction() if at_wait else _direction())
        if direction != _direction() and not self._one_has_ended:
            self._turns[direction].release()
            self._await_turn()

    def _await_turn(self) -> None:
        global _thread_with_turn
        self._turns[_direction()].acquire()
        _thread_with_turn = threading.get_ident()
        if self.error is not None:
            raise _OtherPassFailed

    def give_first_turn(self) -> None:
        self._turns[next(self._plan, BACKWARD)].release()

    def run(self, work: Callable[[], None]) -> None:
        """Runs this thread's pass, and leaves all further turns to the other. An exception is kept in `error`."""
        _thread.pair = self
        try:
            self._await_turn()
            work()
        except BaseException as error:
            self.error = self.error or error
        finally:
            _thread.pair = None
            self._one_has_ended = True
            self._turns[_other_direction()].release()


def _direction() -> int:
    return FORWARD if _thread.is_second else BACKWARD


def _other_direction() -> int:
    return BACKWARD if _thread.is_second else FORWARD


class Pass(NamedTuple):
    """A forward or a backward pass. Passes of one `kind` run the same code, so the last one's script plans the next."""

    kind: Hashable
    run: Callable[[], None]


class PassOverlap:
    """Runs passes on `device`, alone or in pairs. It owns the second thread, and the script of each kind of pass."""

    def __init__(self, device: torch.device) -> None:
        self._second_thread = ThreadPoolExecutor(1, "forward pass", _start_second_thread, (device,))
        self._scripts: dict[Hashable, Script] = {}

    def run_recorded(self, one: Pass) -> None:
        """Runs one pass in this thread, and keeps its script."""
        recorder = ScriptRecorder()
        _thread.recorder = recorder
        try:
            # Otherwise autograd would run a GPU's backward pass in a thread of its own.
            with matmul_hook(_before_matmul), torch.autograd.set_multithreading_enabled(False):
                one.run()
        finally:
            _thread.recorder = None
        self._scripts[one.kind] = recorder.script()

    def run_pair(self, forward: Pass, backward: Pass) -> None:
        """Runs both passes to their ends. If one raises an exception, the other is unwound and that one is raised."""
        global _thread_with_turn
        known = forward.kind in self._scripts and backward.kind in self._scripts
        pair = _Pair(plan_turns(self._scripts[forward.kind], self._scripts[backward.kind]) if known else ())
        modes = inherited_modes()

        def run_forward() -> None:
            with modes:
                pair.run(lambda: self.run_recorded(forward))

        forward_ended = self._second_thread.submit(run_forward)
        pair.give_first_turn()
        try:
            pair.run(lambda: self.run_recorded(backward))
            forward_ended.result()
        finally:
            _thread_with_turn = None
        if pair.error is not None:
            raise pair.error


def _start_second_thread(device: torch.device) -> None:
    _thread.is_second = True
    if device.type == "cuda":
        torch.cuda.set_device(device)
