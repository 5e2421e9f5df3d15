"""The sidecar process that keeps MLflow up to date while a run trains, and retries when it fails."""

from __future__ import annotations

import re
from collections.abc import Callable

from k3train.backoff import Backoff
from k3train.config.secrets import redact, without_values
from k3train.errors import InputError
from k3train.monitoring.mlflow.client import tracking_uri
from k3train.monitoring.mlflow.sync import MlflowSync
from k3train.monitoring.sidecar import Sidecar
from k3train.monitoring.state import RunState, state_of
from k3train.rundir import RunDir
from k3train.rundir.events import MlflowBehind

_POLL_SECONDS = 2.0
_MAX_BACKOFF_SECONDS = 60.0
_CREDENTIALS = "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
# For each pattern in an error's text, what the user should do.
_FIXES = {
    r"Host header": "Start the server with --allowed-hosts '{host}:*,localhost:*'.",
    r"error code 401|UNAUTHENTICATED|not authenticated": f"Export {_CREDENTIALS}.",
    r"error code 403|PERMISSION_DENIED": "Have this user given the right to edit the experiment.",
    r"CERTIFICATE_VERIFY_FAILED": "Export MLFLOW_TRACKING_SERVER_CERT_PATH, with the file of the server's certificate.",
    r"readonly database|unable to open database|Errno (13|30)": "Name a database of your own: --uri sqlite:///FILE.",
    r"Connection refused|timed out|Failed to resolve|unreachable": "Run k3 sync on a machine that reaches it.",
}


def describe_mlflow_error(error: Exception, uri: str = "") -> str:
    """Returns MLflow's error on one line and without secrets, followed by the fix if it is a known failure."""
    query = uri.partition("?")[2]
    text = redact(" ".join(without_values(str(error), {"the query of mlflow.uri": query}).split()))
    host = re.search(r"://([\w.-]+)", redact(uri))
    fix = next((fix for pattern, fix in _FIXES.items() if re.search(pattern, text)), "")
    return f"{text[:300] or type(error).__name__} {fix.format(host=host[1] if host else 'NAME')}".strip()


def follow(
    run: RunDir,
    uri: str,
    wait: Callable[[float], bool],
    report: Callable[[str], None],
    state: Callable[[RunDir], RunState] = state_of,
) -> bool:
    """Syncs repeatedly until the run ends, and then once more. Returns whether the last sync succeeded.

    `wait(seconds)` sleeps, and returns whether the run has ended. `report` gets the reason for each outage once.
    """
    mlflow_sync = None
    has_ended = False
    backoff = Backoff(2 * _POLL_SECONDS, _MAX_BACKOFF_SECONDS)
    while True:
        try:
            mlflow_sync = mlflow_sync or MlflowSync(run, uri, state)
            mlflow_sync.sync()
            backoff.reset()
            delay = _POLL_SECONDS
        except Exception as error:  # Whatever is wrong with MLflow, the logs keep everything for the next try.
            if backoff.failures == 0:
                report(describe_mlflow_error(error, uri))
            mlflow_sync = None
            delay = backoff.fail()
        if has_ended:
            return backoff.failures == 0
        has_ended = wait(delay)


def main(sidecar: Sidecar) -> int:
    """Runs the sidecar, and returns its exit status."""

    def report(reason: str) -> None:
        sidecar.record(MlflowBehind(reason=reason))

    try:
        uri = tracking_uri(sidecar.run.config())
    except InputError as error:  # The job has not inherited a variable that the URI names.
        report(str(error))
        return 1
    return 0 if follow(sidecar.run, uri, sidecar.wait, report) else 1
