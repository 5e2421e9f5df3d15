"""For the tests of k3 change: a callback that cannot start, and the run that a changed one must equal."""

import os

import k3train
from k3train.rundir import RunDir
from tests.support.commands import exact
from tests.support.training import differing, quick, resume, saved_tensors, start


class Fragile(k3train.Callback):
    """Passes every check before the queue, and raises on the ranks if it is told to."""

    def __init__(self, breaks: bool = False, note: str = ""):
        self.breaks = breaks

    def pre_train(self, trainer):
        if self.breaks:
            raise RuntimeError("this cannot start")


def assert_as_if_stopped_and_resumed(run, data, settings, changes):
    """Compares a run with one that was stopped at each step of `changes`, and resumed with that step's overrides."""
    reference = f"{os.fspath(run)}-resumed"
    lines = k3train.Run(run).metrics()
    stops = [*changes, lines[-1]["step"]]
    start(quick(reference, data, *settings), stop_after=stops[0])
    for overrides, stop in zip(changes.values(), stops[1:], strict=True):
        resume(reference, *overrides, stop_after=stop)
    assert exact(lines) == exact(k3train.Run(reference).metrics())
    assert differing(saved_tensors(run), saved_tensors(reference)) == []
    assert RunDir(run).config().optim == RunDir(reference).config().optim
