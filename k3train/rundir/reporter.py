"""A rank's line to whatever watches over it."""

from __future__ import annotations

import multiprocessing
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from k3train.rundir.events import Event
from k3train.rundir.run_dir import RunDir


class RankReporter:
    """As it stands here, nothing watches, and events go straight to the journal. Any thread may call it."""

    address = "127.0.0.1"  # Where other nodes reach this one.
    requeues = False  # Whether a signal is followed by another start.

    def __init__(self, run: RunDir, attempt: int) -> None:
        self.run = run
        self.attempt = attempt
        self.node = socket.gethostname()
        # What the job's ports ask for. With no supervisor, it is the secret that one family of processes shares.
        self.token = multiprocessing.current_process().authkey.hex()

    def signalled(self) -> bool:
        """Whether this process has been told to stop."""
        return False

    def record(self, event: Event) -> None:
        self.run.record(self.attempt, event)

    def log(self, text: str) -> None:
        """For what many ranks may say at once. A node's log has it only once."""
        print(text.rstrip(), file=sys.stderr, flush=True)

    def expect(self, thread: str, activity: str, seconds: float | None) -> None:
        """Unless `thread` calls again within `seconds`, it hangs in `activity`. With no `seconds`, it is at rest."""

    @contextmanager
    def expecting(self, activity: str, seconds: float) -> Iterator[None]:
        """For work beside the main thread."""
        self.expect(activity, activity, seconds)
        try:
            yield
        finally:
            self.expect(activity, activity, None)
