"""Shows how far a long evaluation has come: as a bar on a terminal, and as a line now and then in a log."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Self

from k3train.monitoring.format import duration

if TYPE_CHECKING:
    from rich.progress import Progress

_FIRST_LINE_SECONDS = 10.0
_SECONDS_BETWEEN_LINES = 30.0
_SECONDS_BETWEEN_FRAMES = 0.5


class _Count(NamedTuple):
    done: int
    total: int
    unit: str
    time: float


class ProgressDisplay:
    """A context that shows the last `update` on stderr. It goes on showing the time while no update comes."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        # The counts from which the speed follows: the first of the present work, and the newest.
        self._counts: tuple[_Count, _Count] | None = None
        self._bar: Progress | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._show, name="k3-progress", daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._bar = _start_bar()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        if self._bar:
            self._bar.stop()

    def update(self, done: int, total: int, unit: str) -> None:
        """Notes that `done` of `total` are done. `unit` is a plural, such as "sequences"."""
        now = _Count(done, total, unit, time.monotonic())
        first = self._counts[0] if self._counts else now
        is_same_work = (first.total, first.unit) == (total, unit) and first.done <= done
        self._counts = (first if is_same_work else now, now)

    def text(self) -> str:
        """Returns the progress in words."""
        elapsed = f"{duration(time.monotonic() - self._started)} so far"
        if self._counts is None:
            return f"starting the ranks and loading the model, {elapsed}"
        first, last = self._counts
        parts = [f"{last.done:,} of {last.total:,} {last.unit}", elapsed]
        if first.done < last.done < last.total:
            seconds_each = (last.time - first.time) / (last.done - first.done)
            parts.append(f"about {duration((last.total - last.done) * seconds_each)} left")
        return ", ".join(parts)

    def _show(self) -> None:
        wait = _SECONDS_BETWEEN_FRAMES if self._bar else _FIRST_LINE_SECONDS
        while not self._closed.wait(wait):
            if self._bar:
                done, total = self._counts[1][:2] if self._counts else (0, None)
                self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=self.text())
                continue
            with suppress(OSError):  # A closed pipe must not end the evaluation.
                print(f"evaluating: {self.text()}", file=sys.stderr, flush=True)
            wait = _SECONDS_BETWEEN_LINES


def _start_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=None)
    bar.start()
    return bar
