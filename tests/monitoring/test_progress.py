"""The display of an evaluation's progress."""

import io
import sys

import pytest

from k3train.monitoring import progress
from k3train.monitoring.progress import ProgressDisplay
from tests.support.services import wait_for


def test_the_time_left_follows_from_the_present_work_alone(monkeypatch):
    times = iter([0, 500, 600, 600, 700, 710, 710])
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: next(times))
        display = ProgressDisplay()
        display.update(1000, 4000, "problems")  # An earlier command has done these.
        display.update(1500, 4000, "problems")
        first = display.text()
        display.update(0, 3, "tasks")
        display.update(1, 3, "tasks")
        second = display.text()
    assert first == "1,500 of 4,000 problems, 10 min so far, about 8 min left"
    assert second == "1 of 3 tasks, 12 min so far, about 20 s left"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_log_gets_plain_lines_and_a_terminal_a_bar(monkeypatch, capsys, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    for name in ("_FIRST_LINE_SECONDS", "_SECONDS_BETWEEN_LINES", "_SECONDS_BETWEEN_FRAMES"):
        monkeypatch.setattr(progress, name, 0.01)
    with ProgressDisplay() as display:
        wait_for(lambda: "loading the model" in stream.getvalue(), "the start", pause=0.01)
        display.update(3, 8, "sequences")
        wait_for(lambda: "3 of 8 sequences" in stream.getvalue(), "the count", pause=0.01)
    assert ("\x1b" in stream.getvalue()) == is_terminal and not capsys.readouterr().out
