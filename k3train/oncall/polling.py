"""The loop with which a command waits for a run to do something."""

from __future__ import annotations

import time
from collections.abc import Iterator


def poll(timeout: float | None, max_delay: float = 5.0) -> Iterator[None]:
    """Yields at once, and then after ever longer delays, until `timeout` seconds have passed. None means forever."""
    deadline = None if timeout is None else time.monotonic() + timeout
    delay = 0.1
    yield
    while deadline is None or time.monotonic() < deadline:
        delay = min(1.3 * delay, max_delay)
        time.sleep(delay)
        yield
