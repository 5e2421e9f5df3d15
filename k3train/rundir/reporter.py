"""The interface through which a rank reports events and hang deadlines to whatever supervises it."""

from __future__ import annotations

import multiprocessing
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from k3train.rundir.events import Event
from k3train.rundir.run_dir import RunDir


class RankReporter:
    """Sends a rank's events and hang deadlines to its supervisor. Any thread may call it.

    This base class is for a rank with no supervisor: events go straight to the event log, and deadlines are ignored.
    Ranks that a node agent (the process that launches one node's ranks) has started use a subclass.
    """

    address = "127.0.0.1"  # Where other nodes reach this one.
    requeues = False  # Whether the job is requeued after it stops for a signal.

    def __init__(self, run: RunDir, attempt: int) -> None:
        self.run = run
        self.attempt = attempt
        self.node = socket.gethostname()
        # The secret that a client must know to connect to the job's servers. With no supervisor, it is the key that
        # forked processes inherit.
        self.token = multiprocessing.current_process().authkey.hex()

    def signalled(self) -> bool:
        """Returns whether this process has been told to stop."""
        return False

    def record(self, event: Event) -> None:
        """Adds an event to the run's event log, under this attempt."""
        self.run.record(self.attempt, event)

    def log(self, text: str) -> None:
        """Logs a message that many ranks may produce at once. With a node agent, the node logs it only once."""
        print(text.rstrip(), file=sys.stderr, flush=True)

    def set_deadline(self, thread: str, activity: str, seconds: float | None) -> None:
        """Sets the hang deadline of `thread` to `seconds` from now, or clears it if `seconds` is None.

        If the deadline passes before the next call, the rank is reported as hung in `activity`.
        """

    @contextmanager
    def deadline(self, activity: str, seconds: float) -> Iterator[None]:
        """Reports a hang in `activity` if the block takes longer than `seconds`. It is for background threads."""
        self.set_deadline(activity, activity, seconds)
        try:
            yield
        finally:
            self.set_deadline(activity, activity, None)
