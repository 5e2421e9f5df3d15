"""A rank's handle on one environment worker: starts it, exchanges messages with it, and kills it."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from k3train.posttrain.environments import worker
from k3train.posttrain.environments.protocol import CallBatch, TaskSpec, WorkerReply
from k3train.signals import STOP_SIGNALS

# A shell that leads the worker's process group, and kills the group when the rank's end of its stdin closes. Unlike a
# parent-death signal, this also reaches the worker's children, and outlives the thread that started the worker.
_GUARD = "trap '' TERM INT USR1 USR2 HUP TTIN TTOU; read _; kill -s KILL 0"
_SEND_SECONDS = 10.0


class WorkerProcess:
    """One worker process and the socket to it.

    It inherits the open files in `shared_descriptors`, and the environment without `hidden_variables`.
    """

    def __init__(self, shared_descriptors: Sequence[int], hidden_variables: Sequence[str]) -> None:
        self.connection, workers_end = socket.socketpair()
        self.connection.settimeout(_SEND_SECONDS)
        self._unread = bytearray()
        inherited = {name: value for name, value in os.environ.items() if name not in hidden_variables}
        # A fixed hash seed makes sets iterate in the same order in every worker.
        variables = {"OMP_NUM_THREADS": "1", **inherited, "PYTHONHASHSEED": "0"}
        # The worker inherits this mask, so no stop signal ends it before it has installed its handlers.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
            try:
                self._worker = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", worker.__name__, str(workers_end.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # What an environment prints goes to the rank's stderr.
                    pass_fds=[workers_end.fileno(), *shared_descriptors],
                    process_group=self._guard.pid,
                    env=variables,
                )
            except OSError:
                self._guard.communicate()
                raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            workers_end.close()

    def send(self, request: list[TaskSpec] | CallBatch) -> None:
        """Sends a request to a worker that is waiting for one. If that fails, `receive` reports the worker as gone."""
        try:
            self.connection.sendall(pickle.dumps(request))
        except OSError:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    def receive(self) -> list[WorkerReply] | None:
        """Returns the complete replies that have arrived, or None if the worker is gone.

        Call it only when `connection` is readable.
        """
        try:
            data = self.connection.recv(1 << 16)
        except OSError:
            return None
        self._unread += data
        if b"\n" not in data:
            return [] if data else None
        *lines, self._unread = self._unread.split(b"\n")
        return [WorkerReply.from_line(line) for line in lines]

    def describe_exit(self) -> str:
        """Says how a worker that is gone ended, as the end of a sentence."""
        with suppress(subprocess.TimeoutExpired):
            status = self._worker.wait(0.5)
            return f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"
        return "closed its link"

    def kill(self) -> None:
        """Kills the worker and every process that it has started."""
        descendants: list[psutil.Process] = []  # Children that have left the process group need a kill of their own.
        with suppress(psutil.Error):
            if self._worker.poll() is None:
                descendants = psutil.Process(self._worker.pid).children(recursive=True)
        with suppress(OSError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._worker.kill()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        self.connection.close()
        self._guard.communicate()
        with suppress(subprocess.TimeoutExpired):  # A process that waits for a dead file server cannot exit.
            self._worker.wait(1.0)
