"""Trains one of several runs that follow one another on this machine."""

from __future__ import annotations

from k3train.api import Notify, run_locally
from k3train.config import Config
from k3train.rundir import RunDir
from k3train.rundir.events import Signalled
from k3train.rundir.experiment import Intent
from k3train.rundir.lease import latest_attempt


def train_to_end(config: Config, warn: Notify) -> bool:
    """Trains a run, and returns whether the next one should follow: nobody has stopped this one."""
    result = run_locally(config, Intent.TRAIN, warn)
    # A run that gets Ctrl-C in its last step still finishes, but the next must not start.
    return not result.stopped and not _was_signalled(RunDir(config.run.dir))


def _was_signalled(run: RunDir) -> bool:
    attempt = latest_attempt(run)
    return attempt is not None and any(event.attempt == attempt.number for event in run.events_of(Signalled))
