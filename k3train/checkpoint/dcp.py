"""Calling `torch.distributed.checkpoint` for one rank. The ranks agree among themselves afterwards, in `store.py`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch.distributed.checkpoint import CheckpointException
from torch.futures import Future

T = TypeVar("T")


def run_alone(operation: Callable[..., Any], **arguments: Any) -> None:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            operation({}, no_dist=True, **arguments)
    except CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None


def done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
