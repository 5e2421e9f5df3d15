"""Runs a forward pass in a second thread, in strict turns with a backward pass in the calling thread.

Only one of the two threads runs at any time, and both queue their kernels in the same stream. The threads only hold
the two call stacks, so the model is written once and knows nothing of the overlap. A pass may give up its turn before
it waits for a collective and before a large matmul, and `policy.py` decides whether it does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch

from k3train.kernels.matmul_hook import matmul_hook
from k3train.parallel.overlap.policy import BACKWARD, FORWARD, PassCost, TurnPolicy
from k3train.parallel.overlap.thread_modes import inherited_modes


class _ThreadState(threading.local):
    is_second = False  # Whether this is the thread for the forward passes of pairs.
    cost: PassCost | None = None  # Of the pass under way, if it is being counted.
    pair: _Pair | None = None


_thread = _ThreadState()
_thread_with_turn: int | None = None


def in_second_thread() -> bool:
    """Returns whether the caller is the forward pass of a pair."""
    return _thread.is_second


def thread_with_turn() -> int | None:
    """Returns the identifier of the thread that runs now, if a pair is under way. Any thread may call it."""
    return _thread_with_turn


def begin_collective(link: Hashable, cost: float) -> Callable[[], None]:
    """Announces a collective on `link`. Returns a call to make before waiting for it, in which the other pass may run.

    `cost` is its bytes for one token, weighted by the link's slowness. As with `before_matmul`, all ranks of a pipeline
    stage must make the same calls with the same values.
    """
    if _thread.cost is not None:
        _thread.cost.collectives += cost
    pair = _thread.pair
    if pair is None:
        return lambda: None
    return partial(pair.before_wait, pair.policy.begin_collective(link, cost))


def _before_matmul(cost: int) -> None:
    if _thread.cost is not None:
        _thread.cost.matmuls += cost
    if _thread.pair is not None:
        _thread.pair.before_matmul(cost)


@contextmanager
def counting_cost() -> Iterator[PassCost]:
    """A context that adds up the nominal cost of this thread's work."""
    cost = PassCost()
    _thread.cost = cost
    try:
        with matmul_hook(_before_matmul):
            yield cost
    finally:
        _thread.cost = None


class _OtherPassFailed(BaseException):
    """Unwinds one pass of a pair after the other has raised an exception."""


class _Pair:
    """The turns of one forward and one backward pass."""

    def __init__(self, policy: TurnPolicy) -> None:
        self.policy = policy
        self._turns = (threading.Semaphore(0), threading.Semaphore(0))
        self.error: BaseException | None = None  # The first exception of either pass.

    def before_wait(self, until: float) -> None:
        self._give_turn_to(self.policy.at_wait(_direction(), until))

    def before_matmul(self, cost: int) -> None:
        self._give_turn_to(self.policy.at_matmul(_direction()))
        self.policy.run_matmul(_direction(), cost)

    def _give_turn_to(self, direction: int) -> None:
        if self.error is not None:
            raise _OtherPassFailed
        if direction != _direction():
            self._turns[direction].release()
            self._await_turn()

    def _await_turn(self) -> None:
        global _thread_with_turn
        self._turns[_direction()].acquire()
        _thread_with_turn = threading.get_ident()
        if self.error is not None:
            raise _OtherPassFailed

    def give_first_turn(self) -> None:
        self._turns[BACKWARD].release()

    def run(self, work: Callable[[], None]) -> None:
        """Runs this thread's pass, and leaves all further turns to the other. An exception is kept in `error`."""
        direction = _direction()
        _thread.pair = self
        try:
            self._await_turn()
            # Otherwise autograd would run a GPU's backward pass in a thread of its own, which has no turns.
            with matmul_hook(_before_matmul), torch.autograd.set_multithreading_enabled(False):
                work()
        except BaseException as error:
            self.error = self.error or error
        finally:
            _thread.pair = None
            self.policy.finish(direction)
            self._turns[FORWARD if direction == BACKWARD else BACKWARD].release()


def _direction() -> int:
    return FORWARD if _thread.is_second else BACKWARD


class PassOverlap:
    """Runs pairs of passes on `device`, and owns the second thread."""

    def __init__(self, device: torch.device) -> None:
        self._second_thread = ThreadPoolExecutor(1, "forward pass", _start_second_thread, (device,))

    def run(self, forward: Callable[[], None], backward: Callable[[], None], policy: TurnPolicy) -> None:
        """Runs both passes to their ends. If one raises an exception, the other is unwound and that one is raised."""
        global _thread_with_turn
        pair = _Pair(policy)
        modes = inherited_modes()

        def run_forward() -> None:
            with modes:
                pair.run(forward)

        forward_ended = self._second_thread.submit(run_forward)
        pair.give_first_turn()
        try:
            pair.run(backward)
            forward_ended.result()
        finally:
            _thread_with_turn = None
        if pair.error is not None:
            raise pair.error


def _start_second_thread(device: torch.device) -> None:
    _thread.is_second = True
    if device.type == "cuda":
        torch.cuda.set_device(device)
