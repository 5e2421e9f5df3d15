"""Timeouts for storage calls, which can block forever without an error. The call runs in a daemon thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a new daemon thread. Unlike an executor's, a stuck one delays neither later work nor the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="k3-storage", daemon=True).start()
    return future


def within(seconds: float, where: object, work: Callable[[], T]) -> T:
    """Returns the result of `work`, or raises `TimeoutError` after `seconds`.

    `where` names the storage in the error. After a timeout, `work` goes on in its thread.
    """
    future = in_background(work)
    if not wait([future], seconds).done:
        raise TimeoutError(f"{where} has not answered in {seconds:g} s")
    return future.result()


def while_progressing(seconds: float, where: object, work: Callable[[Callable[[], None]], T]) -> T:
    """Returns the result of `work`, or raises `TimeoutError` once it has made no progress for `seconds`.

    `work` reports progress by calling its argument. After a timeout that call raises too, which aborts `work`.
    """
    progressed_at = time.monotonic()
    stalled = threading.Event()
    message = f"{where} has made no progress for {seconds:g} s"

    def on_progress() -> None:
        nonlocal progressed_at
        if stalled.is_set():
            raise TimeoutError(message)
        progressed_at = time.monotonic()

    future = in_background(lambda: work(on_progress))
    while not wait([future], progressed_at + seconds - time.monotonic()).done:
        if time.monotonic() - progressed_at >= seconds:
            stalled.set()
            raise TimeoutError(message)
    return future.result()
