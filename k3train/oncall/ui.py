"""``k3 ui`` and ``k3 sync``: copies a run's logs into MLflow, and serves MLflow on this machine if it has no server."""

from __future__ import annotations

import functools
import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from k3train.checkpoint.store.pretrained import load_run_config
from k3train.config.secrets import redact
from k3train.errors import InputError, K3Error
from k3train.launch.activity import activity
from k3train.launch.common.subprocesses import on_stop_signal
from k3train.monitoring.mlflow.client import QUIET_ENVIRONMENT, is_server, tracking_uri
from k3train.monitoring.mlflow.sidecar import describe_mlflow_error, follow
from k3train.monitoring.mlflow.sync import MlflowSync
from k3train.monitoring.sinks.sidecar import sync_sinks
from k3train.monitoring.state import RunState, state_of
from k3train.network.addresses import LOOPBACK
from k3train.network.owner_relay import OwnerRelay
from k3train.oncall.status import status
from k3train.rundir import RunDir

_DEFAULT_PORT = 5000
_START_SECONDS = 180


def _state_with_slurm(run: RunDir) -> RunState:
    """Returns the run's state, including what only Slurm knows, such as that a job was cancelled in the queue."""
    now = status(run)
    return RunState(now["state"], now["reason"])


def _cached_state_reader() -> Callable[[RunDir], RunState]:
    """Returns `_state_with_slurm`, cached: Slurm is asked once a minute, or when the run directory's state changes."""
    # The extra arguments only make the cache's key: the directory's state, and the current minute.
    ask = functools.lru_cache(maxsize=1)(lambda run, *_: _state_with_slurm(run))
    return lambda run: ask(run, state_of(run), time.monotonic() // 60)


def destination(run: RunDir, uri: str | None) -> str:
    """Returns the tracking URI to use: `uri` if it is given, or else the run's own."""
    return tracking_uri(load_run_config(run, [f"mlflow.uri={uri}"] if uri else []))


def sync(run: RunDir, uri: str | None = None) -> MlflowSync:
    """Sends MLflow whatever it lacks of the run. Returns the `MlflowSync`, which has the run's id and page."""
    uri = destination(run, uri)
    try:
        synced = MlflowSync(run, uri, _state_with_slurm)
        synced.bring_parent()
        synced.sync()
    except Exception as error:  # MLflow passes on the errors of HTTP, SQL and artifact stores as they are.
        raise K3Error(f"MLflow at {redact(uri)} cannot be filled: {describe_mlflow_error(error, uri)}") from None
    return synced


def fill_sinks(run: RunDir) -> None:
    """Gives the metric sinks of a run that is over the steps that they lack.

    That runs the classes which the run's config names, so it is done only for the user who owns that config.
    """
    if not run.config().monitoring.sinks or run.config_file.stat().st_uid != os.getuid() or activity(run).is_active:
        return
    if failures := sync_sinks(run):
        raise K3Error("; ".join(f"the sink {name} cannot be filled: {reason}" for name, reason in failures.items()))


def show(run: RunDir, port: int | None, say: Callable[[str], None], uri: str | None = None) -> None:
    """Syncs the run and tells `say` where its MLflow page is.

    If the tracking URI is a database and not a server, this also serves it and keeps it up to date, until a signal
    comes.
    """
    uri = destination(run, uri)
    ended = threading.Event()
    if is_server(uri):
        say(f"The run is at {sync(run, uri).page(redact(uri))}")
        return
    with ExitStack() as stack:
        # In /tmp, since the path of a Unix socket has at most 107 bytes.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="k3-ui-", dir="/tmp"))
        relay = stack.enter_context(_relay_on_free_port(port, Path(folder, "mlflow.sock")))
        port = relay.server_address[1]
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        stack.callback(relay.shutdown)
        stack.enter_context(on_stop_signal(lambda _: ended.set()))
        synced = sync(run, uri)
        server = stack.enter_context(_mlflow_server(uri, port, relay.target, ended))
        if ended.is_set():
            return
        say(f"The run is at {synced.page(f'http://{LOOPBACK}:{port}')}")
        say(f"From another machine, first: ssh -L {port}:{LOOPBACK}:{port} {socket.gethostname()}")
        say("Following the run. Ctrl-C ends this, and not the run.")
        follow(
            run,
            uri,
            lambda seconds: ended.wait(seconds) or server.poll() is not None,
            lambda why: say(f"warning: {why}"),
            _cached_state_reader(),
        )
        if not ended.is_set():
            raise K3Error(f"the MLflow server exited with status {server.returncode}")


def _relay_on_free_port(wanted: int | None, target: Path) -> OwnerRelay:
    """Opens the relay that lets only this user through to MLflow, on the `wanted` port or else the first free one."""
    for port in [wanted] if wanted else range(_DEFAULT_PORT, _DEFAULT_PORT + 100):
        with suppress(OSError):
            return OwnerRelay(port, target)
    raise InputError(f"--port {wanted or _DEFAULT_PORT} is in use. Choose another.")


@contextmanager
def _mlflow_server(uri: str, port: int, unix_socket: Path, ended: threading.Event) -> Iterator[subprocess.Popen[bytes]]:
    """Runs an MLflow server for the block. It is healthy when the block begins, unless `ended` has been set.

    MLflow asks for no password, so it listens only on `unix_socket`, behind the relay on `port`.
    """
    command = [sys.executable, "-P", "-m", "mlflow", "server", f"--host={LOOPBACK}", f"--port={port}", "--workers=1"]
    command.append(f"--uvicorn-opts=--uds {shlex.quote(str(unix_socket))}")
    # A database's password must not show in the list of processes.
    environment = QUIET_ENVIRONMENT | dict(os.environ) | {"MLFLOW_BACKEND_STORE_URI": uri}
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(port) and not ended.wait(0.2):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise K3Error(
                        f"the MLflow server did not start: {redact(log.read().decode(errors='replace'))[-1000:]}"
                    )
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # With its children. The database needs no clean shutdown.
            server.wait()


def _is_healthy(port: int) -> bool:
    # The empty ProxyHandler makes the request ignore the environment's proxy settings.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{LOOPBACK}:{port}/health", timeout=2):
            return True
    except (OSError, http.client.HTTPException):
        return False
