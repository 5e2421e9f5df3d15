"""The process that keeps MLflow up to date beside a trainer. It ends once its standard input is closed."""

from __future__ import annotations

import select
import sys
from collections.abc import Callable

from k3train.config.secrets import redact
from k3train.monitoring.mirror import Mirror
from k3train.monitoring.tracking import tracking_uri
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_attempt

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 60.0


def reason_for(error: Exception) -> str:
    """MLflow's message on one line, with the fix for the failure that it explains worst."""
    text = redact(" ".join(str(error).split()))[:300]
    hint = " Start the server with --allowed-hosts NAME:*." if "Host header" in text else ""
    return (text or type(error).__name__) + hint


def follow(run: RunDir, uri: str, wait: Callable[[float], bool], report: Callable[[str], None]) -> bool:
    """Syncs until `wait` says that it is over, and once more. `report` hears of each outage once.

    Gives whether the last sync succeeded.
    """
    mirror, over, pause = None, False, _PAUSE_SECONDS
    while True:
        try:
            mirror = mirror or Mirror(run, uri)
            mirror.sync()
            pause = _PAUSE_SECONDS
        except Exception as error:  # Whatever is wrong with MLflow, the journal has it all for the next try.
            if pause == _PAUSE_SECONDS:
                report(reason_for(error))
            mirror, pause = None, min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if over:
            return mirror is not None
        over = wait(pause)


def main(path: str) -> int:
    run = RunDir(path)

    def closed(seconds: float) -> bool:
        return bool(select.select([sys.stdin], [], [], seconds)[0])

    def report(reason: str) -> None:
        run.record(attempt.number if (attempt := latest_attempt(run)) else 0, "mlflow_behind", reason=reason)

    return 0 if follow(run, tracking_uri(run.config()), closed, report) else 1
