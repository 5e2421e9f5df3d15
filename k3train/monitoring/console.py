"""Shows a run's steps and events in its log file and the terminal, with a progress bar if that is a TTY."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from k3train.monitoring.event_text import event_line, topic_of
from k3train.monitoring.format import printable, step_line, step_summary
from k3train.rundir import RunDir
from k3train.rundir.events import Event, Failed, Recurring
from k3train.rundir.journal import Entry

if TYPE_CHECKING:
    from rich.progress import Progress

_POLL_SECONDS = 0.2
_SECONDS_BETWEEN_STEP_LINES = 5.0
_SECONDS_BETWEEN_REPEATS = 60.0


class Console:
    """A thread that shows what the metrics log and the event log gain, from now until `close`."""

    def __init__(self, run: RunDir, total_steps: int, log_file: Path) -> None:
        self._run = run
        self._total_steps = total_steps
        self._log_file = log_file
        self._metrics_offset = run.metrics.size()
        self._events_offset = run.events.size()
        self._last_step_line_at = 0.0
        self._last_shown_at: dict[tuple[str, str | None], float] = {}  # By the topic of an event.
        self._bar = _start_progress_bar(total_steps) if sys.stdout.isatty() else None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._follow, name="k3-console", daemon=True)
        self._thread.start()

    def switch_log_file(self, log_file: Path) -> None:
        """Writes what is pending to the present log file, and switches to another, as for a new attempt."""
        self._show_new()
        self._log_file = log_file

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._show_new()
        if self._bar:
            self._bar.stop()

    def _follow(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._show_new()

    def _show_new(self) -> None:
        """Shows the new records and events in the order of their times."""
        # A closed pipe or an unavailable file system loses some lines here, and does no other harm.
        with self._lock, suppress(OSError):
            items: list[Entry | Event] = []
            for record, offset in self._run.metrics.read(self._metrics_offset):
                self._metrics_offset = offset
                items.append(record)
            for event, offset in self._run.events.read(self._events_offset):
                self._events_offset = offset
                items.append(event)
            for item in sorted(items, key=lambda item: item.time if isinstance(item, Event) else item["time"]):
                if isinstance(item, Event):
                    self._show_event(item)
                else:
                    self._show_step(item)

    def _show_event(self, event: Event) -> None:
        text = event_line(event)
        topic = topic_of(event)
        was_just_shown = event.time - self._last_shown_at.get(topic, 0) < _SECONDS_BETWEEN_REPEATS
        if not text or (isinstance(event, Recurring) and was_just_shown):
            return
        self._last_shown_at[topic] = event.time
        self._write(text, to_terminal=not isinstance(event, Failed))  # The command prints a failure as its error.

    def _show_step(self, record: Entry) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=record["step"], description=step_summary(record))
        is_notable = any(key.startswith("val_") for key in record) or record["step"] == self._total_steps
        if is_notable or record["time"] - self._last_step_line_at >= _SECONDS_BETWEEN_STEP_LINES:
            self._last_step_line_at = record["time"]
            self._write(step_line(record, self._total_steps), to_terminal=is_notable or not self._bar)

    def _write(self, text: str, *, to_terminal: bool) -> None:
        with suppress(OSError), open(self._log_file, "a", encoding="utf-8") as stream:
            stream.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")
        if to_terminal:
            print(printable(text), flush=True)


def _start_progress_bar(total_steps: int) -> Progress:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    bar = Progress(
        BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"), transient=True
    )
    bar.add_task("starting", total=total_steps)
    bar.start()
    return bar
