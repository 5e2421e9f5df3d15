"""Runs a metric sink in a child process, where it can be killed if it hangs and harms nothing if it crashes.

`SinkWorker` is the parent's handle, and `_serve` is the child's main loop. They exchange JSON lines over a socket pair.
The options travel that way too, since any user of a host can read a command line.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from k3train.config.deferred import quotable_values
from k3train.config.plugins import PluginConfig
from k3train.config.secrets import redact, without_values
from k3train.errors import InputError
from k3train.monitoring.sinks.base import MetricSink, RunInfo
from k3train.monitoring.sinks.registry import SinkSpec
from k3train.plugins import describe_error

CALL_TIMEOUT_SECONDS = 120.0  # Longer than the 90 s after which wandb.init gives its own error.
_EXIT_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1  # The option of prctl(2) that sets the signal which a process gets when its parent dies.


class SinkError(Exception):
    """A call of a sink failed. The message has none of the sink's options."""


class SinkRaised(SinkError):
    """The sink raised an exception. Its process can still take calls."""


class SinkWorker:
    """A child process that runs one sink. Each method calls the sink's method of that name, or raises `SinkError`."""

    def __init__(self, spec: SinkSpec) -> None:
        self._spec = spec
        options = quotable_values(f"{spec.key}.options", spec.plugin.options)
        # Output is filtered a line at a time, so each line of a value such as a private key is hidden by itself.
        self._secrets = options | {
            f"{key}, line {number}": line
            for key, value in options.items()
            if "\n" in value
            for number, line in enumerate(value.splitlines(), 1)
        }
        self._socket, child_socket = socket.socketpair()
        self._socket.settimeout(CALL_TIMEOUT_SECONDS)
        self._replies = self._socket.makefile("rb")
        with child_socket:
            # -P keeps the working directory off sys.path, and -u leaves the output unbuffered.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(child_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[child_socket.fileno()],
            )
        self._output_thread = threading.Thread(target=self._copy_output, args=(self._process.stdout,), daemon=True)
        self._output_thread.start()
        self.is_stored_on_flush = True

    def start(self, run: RunInfo) -> None:
        """Builds a new instance of the sink, and starts it."""
        spec = {"name": self._spec.name, "index": self._spec.index, "plugin": self._spec.plugin.model_dump(mode="json")}
        self.is_stored_on_flush = self._call("start", spec=spec, run=asdict(run) | {"dir": str(run.dir)})

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._call("log", step=step, metrics=metrics)

    def flush(self) -> None:
        self._call("flush")

    def close(self) -> None:
        self._call("close")

    def terminate(self) -> None:
        """Ends the process. One that is idle gets a moment to run its libraries' exit handlers."""
        self._replies.close()
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._output_thread.join(_EXIT_SECONDS)

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            self._socket.sendall(_encode({"method": method, **arguments}))
            reply = json.loads(self._replies.readline())
        except TimeoutError:
            raise SinkError(f"{method}() did not return within {CALL_TIMEOUT_SECONDS:g} s") from None
        except (OSError, ValueError):
            self.terminate()
            raise SinkError(f"its process ended with status {self._process.returncode} in {method}()") from None
        if "error" in reply:
            raise SinkRaised(f"{method}() failed: {self._without_secrets(reply['error'])}")
        return reply["result"]

    def _copy_output(self, output: IO[bytes]) -> None:
        """Copies what the sink and its libraries print to this process's stderr, which is the attempt's log."""
        with output:
            for line in output:
                text = self._without_secrets(line.decode(errors="replace")).rstrip()
                with suppress(OSError, ValueError):
                    print(f"[sink {self._spec.name}] {text}", file=sys.stderr, flush=True)

    def _without_secrets(self, text: str) -> str:
        return redact(without_values(text, self._secrets))


def _encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _serve(connection: socket.socket) -> None:
    """Carries out the parent's calls until it closes the connection."""
    sink: MetricSink
    for line in connection.makefile("rb"):
        call = json.loads(line)
        reply: dict[str, Any] = {"result": None}
        try:
            match call["method"]:
                case "start":
                    spec = call["spec"]
                    sink = SinkSpec(spec["name"], spec["index"], PluginConfig.model_validate(spec["plugin"])).build()
                    sink.start(RunInfo(**call["run"] | {"dir": Path(call["run"]["dir"])}))
                    reply = {"result": bool(sink.is_stored_on_flush)}
                case "log":
                    sink.log(call["step"], call["metrics"])
                case "flush":
                    sink.flush()
                case "close":
                    sink.close()
        except InputError as error:
            reply = {"error": str(error)}
        except Exception as error:
            reply = {"error": describe_error(error)}
        connection.sendall(_encode(reply))


def _die_with_parent() -> None:
    """Has Linux kill this process when the sidecar is killed. A thread could not, if a hung sink holds the GIL."""
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    _die_with_parent()
    _descriptor = int(sys.argv[1])
    os.set_inheritable(_descriptor, False)  # A child of the sink that held it open would hide a crash.
    _serve(socket.socket(fileno=_descriptor))
