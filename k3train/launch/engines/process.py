"""Runs one vLLM server, with all its workers, so that none outlives the process that started it."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from k3train.config.secrets import redact

# The leader of the server's process group. Its input closes when its parent ends in any way, even by SIGKILL.
_GUARD = ("/bin/sh", "-c", "read _; kill -s KILL 0")
_EXIT_SECONDS = 20
_LOG_TAIL_BYTES = 1 << 17
_LONGEST_ERROR = 400
_ERROR = re.compile(r"(?:\b[\w.]*(?:Error|Exception)|\berror): \S.*")
# What vLLM's outer processes raise after the real error of an inner one.
_CONSEQUENCE = re.compile(r"(?i)see (the )?(root cause|stack trace)|EngineDeadError|check the stack trace")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class ServerProcess:
    """A server in a process group of its own, whose output is appended to `log`. Raises `OSError` if it cannot run."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        self._log_start = 0
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        with ExitStack() as stack:
            output = None
            with suppress(OSError):  # On a full disk, it shares this process's output.
                log.parent.mkdir(parents=True, exist_ok=True)
                output = stack.enter_context(open(log, "ab", buffering=0))
                output.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} starting: {shlex.join(command)}\n".encode())
                self._log_start = output.tell()
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                process_group=self._guard.pid,
            )

    def ending(self) -> str | None:
        """Says how the server has ended, or returns None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        if status < 0:
            return f"was killed by {next((each.name for each in signal.Signals if each == -status), -status)}"
        return f"exited with status {status}{self.logged_error()}"

    def logged_error(self) -> str:
        """Returns the last error in this start's log that does not only point to another, as a suffix."""
        with suppress(OSError), open(self._log, "rb") as stream:
            stream.seek(max(self._log_start, os.fstat(stream.fileno()).st_size - _LOG_TAIL_BYTES))
            text = _COLOUR.sub("", stream.read().decode(errors="replace"))
            errors = _ERROR.findall(text)
            causes = [error for error in errors if not _CONSEQUENCE.search(error)]
            if found := causes or errors or text.strip().splitlines():
                return ": " + redact(" ".join(found[-1].split()))[:_LONGEST_ERROR]
        return ""

    def kill(self) -> None:
        """Kills the server and its workers, and waits until they have given up their GPUs."""
        members = []
        with suppress(psutil.Error):
            members = psutil.Process().children(recursive=True)  # A wrapper may have moved some to another group.
        with suppress(OSError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
