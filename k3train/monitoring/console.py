"""Follows a run's journals into its log and the terminal: a progress bar on a TTY, and plain lines otherwise."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3train.monitoring.event_text import event_line, topic_of
from k3train.monitoring.format import printable, step_line, step_summary
from k3train.rundir import RunDir
from k3train.rundir.events import Event, Failed, Recurring
from k3train.rundir.journal import Entry

_POLL_SECONDS = 0.2
_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_REPEATS = 60.0


class Console:
    """Shows what the journals gain from now until `close`."""

    def __init__(self, run: RunDir, steps: int, log: Path) -> None:
        self._steps = steps
        self._log = log
        self._run = run
        self._metrics_read = run.metrics.size()
        self._events_read = run.events.size()
        self._last_line = 0.0
        self._last_told = dict[tuple[str, str | None], float]()
        self._bar: Any = _progress_bar(steps) if sys.stdout.isatty() else None
        self._closed = threading.Event()
        self._showing = threading.Lock()
        self._thread = threading.Thread(target=self._follow, name="k3-console", daemon=True)
        self._thread.start()

    def go_on_in(self, log: Path) -> None:
        self._show_new()
        self._log = log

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
        news: list[tuple[float, Entry | Event]] = []
        # A closed pipe or a file system that is away costs lines here, and nothing else.
        with self._showing, suppress(OSError):
            for line, self._metrics_read in self._run.metrics.read(self._metrics_read):  # noqa: B020
                news.append((line["time"], line))
            for event, self._events_read in self._run.events.read(self._events_read):  # noqa: B020
                news.append((event.time, event))
            for _, item in sorted(news, key=lambda timed: timed[0]):
                if not isinstance(item, Event):
                    self._show_step(item)
                elif (text := event_line(item)) and not self._repeats(item):
                    self._say(text, to_terminal=not isinstance(item, Failed))

    def _repeats(self, event: Event) -> bool:
        topic = topic_of(event)
        if isinstance(event, Recurring) and event.time - self._last_told.get(topic, 0) < _SECONDS_BETWEEN_REPEATS:
            return True
        self._last_told[topic] = event.time
        return False

    def _show_step(self, line: Entry) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=line["step"], description=step_summary(line))
        notable = any(key.startswith("val_") for key in line) or line["step"] == self._steps
        if notable or line["time"] - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = line["time"]
            self._say(step_line(line, self._steps), to_terminal=notable or not self._bar)

    def _say(self, text: str, *, to_terminal: bool) -> None:
        with suppress(OSError), open(self._log, "a", encoding="utf-8") as stream:
            stream.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")
        if to_terminal:
            print(printable(text), flush=True)


def _progress_bar(steps: int) -> Any:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    bar = Progress(
        BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"), transient=True
    )
    bar.add_task("starting", total=steps)
    bar.start()
    return bar
