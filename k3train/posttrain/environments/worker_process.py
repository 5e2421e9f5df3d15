"""A worker as its rank sees it: starting it, speaking to it, and ending it with all that it has started."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson
import psutil

from k3train.posttrain.environments import worker

# It leads the worker's process group, and kills that when the rank's end of its input closes. Unlike a death signal,
# this also reaches what the worker has started, and does not depend on the thread that started the worker.
_GUARD = "trap '' TERM INT USR1 USR2 HUP TTIN TTOU; read _; kill -s KILL 0"
_SEND_SECONDS = 10.0


class WorkerProcess:
    def __init__(self, shared: Sequence[int]) -> None:
        self.link, theirs = socket.socketpair()
        self.link.settimeout(_SEND_SECONDS)
        self._unread = bytearray()
        # The order of a set must be the same in every worker.
        variables = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONHASHSEED": "0"}
        before = signal.pthread_sigmask(signal.SIG_BLOCK, worker.STOP_SIGNALS)
        try:
            self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
            try:
                self._worker = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", worker.__name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    pass_fds=[theirs.fileno(), *shared],
                    process_group=self._guard.pid,
                    env=variables,
                )
            except OSError:
                self._guard.communicate()
                raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()

    def send(self, request: Any) -> None:
        """To a worker that waits for it. One that does not take it looks dead to `receive`."""
        try:
            self.link.sendall(pickle.dumps(request))
        except OSError:
            with suppress(OSError):
                self.link.shutdown(socket.SHUT_RDWR)

    def receive(self) -> list[tuple[int, Any]] | None:
        """The answers that have come whole, once the link is readable. None if the worker is gone."""
        try:
            data = self.link.recv(1 << 16)
        except OSError:
            return None
        self._unread += data
        if b"\n" not in data:
            return [] if data else None
        *lines, self._unread = self._unread.split(b"\n")
        return [orjson.loads(line) for line in lines]

    def ending(self) -> str:
        """How it went, for a worker that is gone."""
        with suppress(subprocess.TimeoutExpired):
            status = self._worker.wait(0.5)
            return f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"
        return "closed its link"

    def kill(self) -> None:
        strays: list[psutil.Process] = []  # Those in process groups of their own.
        with suppress(psutil.Error):
            strays = psutil.Process(self._worker.pid).children(recursive=True) if self._worker.poll() is None else []
        with suppress(OSError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._worker.kill()
        for process in strays:
            with suppress(psutil.Error):
                process.kill()
        self.link.close()
        self._guard.communicate()
        with suppress(subprocess.TimeoutExpired):  # A dead file server can hold it.
            self._worker.wait(1.0)
