"""The sidecar process that keeps one metric sink up to date, and retries it when it fails."""

from __future__ import annotations

import time
from collections.abc import Callable

from k3train.backoff import Backoff
from k3train.errors import InputError
from k3train.monitoring.sidecar import Sidecar
from k3train.monitoring.sinks.delivery import SinkDelivery
from k3train.monitoring.sinks.registry import configured_sinks
from k3train.monitoring.sinks.worker import SinkError
from k3train.rundir import RunDir
from k3train.rundir.events import SinkFailed

_POLL_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
_TRIES_AFTER_END = 3


def follow(delivery: SinkDelivery, wait: Callable[[float], bool], report: Callable[[str], None]) -> bool:
    """Delivers new steps until the run ends, then closes the sink. Returns whether the sink has every step.

    `wait(seconds)` sleeps, and returns whether the run has ended. `report` gets the reason for each outage once.
    """
    has_ended = wait(0)
    backoff = Backoff(2 * _POLL_SECONDS, _MAX_BACKOFF_SECONDS)
    tries_left = _TRIES_AFTER_END
    while True:
        try:
            delivery.deliver(close=has_ended)
        except (SinkError, InputError, OSError) as error:
            if backoff.failures == 0:
                report(str(error))
            delay = backoff.fail()
        else:
            if has_ended:
                return True
            backoff.reset()
            delay = _POLL_SECONDS
        if has_ended:
            tries_left -= 1
            if tries_left == 0:
                return False
            time.sleep(_POLL_SECONDS)
        else:
            has_ended = wait(delay)


def sync_sinks(run: RunDir) -> dict[str, str]:
    """Gives each sink of a run the steps that it lacks. Returns the reason for each sink that failed, by its name.

    The run must not be live, since its sidecars would deliver the same steps.
    """
    config = run.config()
    failures = {}
    for spec in configured_sinks(config):
        try:
            SinkDelivery(run, config, spec).deliver(close=True)
        except (SinkError, InputError, OSError) as error:
            failures[spec.name] = str(error)
    return failures


def main(sidecar: Sidecar, name: str) -> int:
    """Runs the sidecar of the sink called `name`, and returns its exit status."""

    def report(reason: str) -> None:
        sidecar.record(SinkFailed(sink=name, reason=reason))

    # A start that was refused has not saved its config, so the run directory may have an earlier one, or none.
    config = sidecar.run.saved_config()
    specs = {spec.name: spec for spec in configured_sinks(config)} if config else {}
    if config is None or name not in specs:
        return 0
    return 0 if follow(SinkDelivery(sidecar.run, config, specs[name]), sidecar.wait, report) else 1
