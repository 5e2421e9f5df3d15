"""Runs parts one after another, each within its time limit, and records what they find as they find it."""

from __future__ import annotations

import contextlib
import ctypes
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from scripts.gpu import records
from scripts.gpu.parts import Part
from scripts.gpu.results import PartResult, Results

_POLL_SECONDS = 0.5
_KEPT_OUTPUT = 20_000  # Characters.
_PR_SET_CHILD_SUBREAPER = 36


def run_parts(parts: Sequence[Part], results: Results, environment: dict[str, str]) -> bool:
    """Returns whether all passed. It goes on after a part that fails, but not after Ctrl-C or SIGTERM."""
    # A process whose parent has died becomes a child of this one, so it can still be found and ended.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for part in parts:
        print(f"\n== {part.name}: {part.description}", flush=True)
        with tempfile.TemporaryDirectory(prefix="k3-gpu-") as folder:
            _PartRun(part, results, Path(folder)).run(environment)
        if results.parts[-1].status == "interrupted":
            break
    print(f"\n== Results, which {results.path} has in full")
    for result in results.parts:
        print(*result.summary(), sep="\n", flush=True)
    return all(result.status in ("passed", "skipped") for result in results.parts)


def _end_descendants() -> None:
    """Kills all that the part started, also in sessions of their own. One of them may fork meanwhile, so it repeats."""
    deadline = time.monotonic() + 10  # A process that is stuck in the driver cannot be killed.
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


class _GrowingFile:
    """A file that other processes append lines to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read_bytes = 0
        path.touch()

    def new_text(self, *, whole_lines: bool) -> str:
        with self.path.open("rb") as file:
            file.seek(self._read_bytes)
            new = file.read()
        if whole_lines:
            new = new[: new.rfind(b"\n") + 1]
        self._read_bytes += len(new)
        return new.decode(errors="replace")


class _PartRun:
    def __init__(self, part: Part, results: Results, folder: Path) -> None:
        self._part = part
        self._results = results
        self._result = PartResult(part.name)
        self._output = _GrowingFile(folder / "output")
        self._records = _GrowingFile(folder / "records")
        self._began = time.monotonic()

    def run(self, environment: dict[str, str]) -> None:
        self._results.parts.append(self._result)
        environment = environment | self._part.environment | {records.VARIABLE: str(self._records.path)}
        try:
            exit_codes = [self._run_command(command, environment) for command in self._part.commands]
            status = "failed" if any(exit_codes) else "passed"
        except TimeoutError:
            status = "stopped at its time limit"
        except KeyboardInterrupt:
            status = "interrupted"
        finally:
            _end_descendants()
        self._collect()
        outcomes = {test["outcome"] for test in self._result.tests.values()}
        self._result.status = "skipped" if status == "passed" and outcomes == {"skipped"} else status
        self._results.write()

    def _run_command(self, arguments: list[str], environment: dict[str, str]) -> int:
        with self._output.path.open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments], env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_SECONDS)
            self._collect()
            if time.monotonic() - self._began > self._part.limit_seconds:
                raise TimeoutError

    def _collect(self) -> None:
        """Passes on what the part has printed, and writes what it has found to the results."""
        printed = self._output.new_text(whole_lines=False)
        print(printed, end="", flush=True)
        self._result.output = (self._result.output + printed)[-_KEPT_OUTPUT:]
        for line in self._records.new_text(whole_lines=True).splitlines():
            self._result.add(json.loads(line))
        self._result.seconds = round(time.monotonic() - self._began)
        self._results.write()
