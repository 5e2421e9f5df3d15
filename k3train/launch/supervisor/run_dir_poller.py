"""Reads the run directory for the supervisor: people's requests, exclusions, and the size of the metrics log."""

from __future__ import annotations

import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from k3train.launch.common import stack_dump
from k3train.rundir import RunDir, bad_nodes
from k3train.storage.timeouts import in_background


@dataclass(frozen=True)
class RunDirState:
    """The result of one read."""

    stacks_requested: bool
    exclusions: dict[str, dict[str, Any]] | None  # The records of ``k3 exclude`` by node, if they may have changed.
    metrics_size: int


class RunDirPoller:
    """Reads in a background thread, because stacks are wanted most when the file system hangs.

    A read that takes longer than `timeout` counts as a lost mount. A hard NFS mount blocks where another would fail,
    but so does a busy file system, so the timeout must be long. Only a `submitted` job reads exclusions.
    """

    def __init__(self, run: RunDir, timeout: float, *, submitted: bool) -> None:
        self._run = run
        self._timeout = timeout
        self._submitted = submitted
        self._read: Future[RunDirState] | None = None
        self._read_began = time.monotonic()
        self._is_mounted = True
        self._has_read_exclusions = False
        self.stop_is_requested = False

    @property
    def is_unreachable(self) -> bool:
        """Whether this host has lost the run directory's mount, or that hangs."""
        return not self._is_mounted or time.monotonic() - self._read_began > self._timeout

    def poll(self) -> RunDirState | None:
        """Returns the result of the last read if that has just succeeded, and starts the next. It never blocks."""
        if self._read and not self._read.done():
            return None
        state = None
        if self._read:
            with suppress(OSError):
                state = self._read.result()
                self._has_read_exclusions = True
        self._read_began = time.monotonic()
        self._read = in_background(self._read_state)
        return state

    def _read_state(self) -> RunDirState:
        self._is_mounted = self._run.is_mounted()
        self._run.check_mounted()
        requests = self._run.requests()
        self.stop_is_requested = "stop" in requests
        served = {stack_dump.REQUEST, bad_nodes.REQUEST} & set(requests)
        for name in served:
            with suppress(OSError):  # It may be a colleague's file, whose command then removes it.
                self._run.clear_request(name)
        exclusions = None
        if self._submitted and (bad_nodes.REQUEST in served or not self._has_read_exclusions):
            exclusions = bad_nodes.excluded_by_hand(self._run)
        return RunDirState(stack_dump.REQUEST in served, exclusions, self._run.metrics.size())
