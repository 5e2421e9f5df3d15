"""A hook that runs before the decoder layers' large matmuls. The overlapped schedule switches passes there."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _ThreadState(threading.local):
    hook: Callable[[int], None] | None = None


_thread = _ThreadState()


def before_matmul(multiply_adds_per_token: int) -> None:
    """Announces a matmul, of this many multiply-adds for each of the rank's tokens.

    The calls decide the order of two passes' collectives. So all ranks of a pipeline stage must make the same calls
    with the same values, whatever their data: a rank that has no rows for a matmul still announces it.
    """
    if _thread.hook is not None:
        _thread.hook(multiply_adds_per_token)


@contextmanager
def matmul_hook(hook: Callable[[int], None] | None) -> Iterator[None]:
    """A context in which this thread's `before_matmul` calls `hook`."""
    before = _thread.hook
    _thread.hook = hook
    try:
        yield
    finally:
        _thread.hook = before
