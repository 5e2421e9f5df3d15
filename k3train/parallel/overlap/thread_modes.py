"""Carries torch's dispatch modes, which belong to a thread, into another. It uses torch's private stack of modes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode


def inherited_modes() -> AbstractContextManager[None]:
    """Returns a context for another thread, in which the calling thread's dispatch modes are active too."""
    return _pushed(_get_current_dispatch_mode_stack())


@contextmanager
def _pushed(modes: Sequence[Any]) -> Iterator[None]:
    for mode in modes:
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            _pop_mode()
