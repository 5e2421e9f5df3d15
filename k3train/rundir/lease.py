"""The lease on a run directory, which keeps a second trainer out.

Each start or restart of the run is an *attempt*. It is claimed by making the next numbered folder under ``attempts/``,
which is atomic on any file system. The highest attempt holds the lease, and renews a heartbeat in its ``lease.json``.
A trainer that was wrongly taken for dead sees the higher number before it commits anything.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from k3train.errors import InputError, K3Error
from k3train.rundir.events import ENDINGS, Ended, Start
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.records import UNREADABLE, Count, Moment, read_record

HEARTBEAT_SECONDS = 2.0
EXPIRY_SECONDS = 30.0  # Without a heartbeat for this long, a holder on another machine counts as dead.
_WATCH_SECONDS = 3 * HEARTBEAT_SECONDS  # How long an expired holder is watched, in case the clocks differ.
_MOST_SKEW_SECONDS = 86400.0  # An older heartbeat cannot be explained by clock skew.
_LEASE_FILE = "lease.json"
_STATES = ("running", "restarted", *ENDINGS)


@dataclass(frozen=True)
class Attempt:
    """One start of the run, as its ``lease.json`` records it."""

    number: int
    started: Moment
    heartbeat: Moment
    state: str = "running"  # Or how it ended: finished, stopped, requeued, restarted, failed.
    reason: str | None = None
    host: str | None = None
    pid: Count | None = None
    machine: str | None = None  # The boot and pid namespace in which `pid` is valid.
    process: str | None = None  # The process's start time, to tell it from a later one with its pid.
    job: str | None = None  # Its Slurm job, if any.
    restarts: int = 0  # How often Slurm had requeued `job`.

    @property
    def holder(self) -> str:
        """An id for the process that holds the lease. It is the same in all attempts of one supervisor."""
        return f"{self.machine}:{self.pid}:{self.process}"

    def process_exists(self) -> bool | None:
        """Returns whether the holder's process exists, or None if it ran on another machine."""
        if self.pid is None or self.machine != _machine():
            return None
        return _process(self.pid) == self.process

    def is_silent(self) -> bool:
        """Returns whether the heartbeat has expired."""
        return time.time() - self.heartbeat > EXPIRY_SECONDS

    def is_live(self) -> bool:
        """Returns whether the attempt is running, judged by its process if possible and by its heartbeat if not."""
        exists = self.process_exists()
        return self.state == "running" and (not self.is_silent() if exists is None else exists)


def _machine() -> str:
    """Returns an id for this boot and pid namespace, or the host name where there is no ``/proc``."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _process(pid: int) -> str | None:
    """Returns the start time of process `pid` as text, or None if it has ended."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # Ticks since boot: unlike a date, they do not move when the clock is set.
            # The start time is field 22. Counting resumes after field 2, the name in parentheses, which may have
            # spaces.
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
        return str(process.create_time())
    except (psutil.Error, OSError, OverflowError):
        return None


def attempt_folder(run: RunDir, number: int) -> Path:
    return run.path / "attempts" / f"{number:04d}"


def latest_number(run: RunDir) -> int:
    """Returns the number of the newest attempt, or 0 if there is none."""
    return max((int(name) for name in locate(run.path / "attempts").names() if name.isdecimal()), default=0)


def latest_attempt(run: RunDir) -> Attempt | None:
    """Returns the newest attempt. If its record is missing or damaged, it is reconstructed as far as possible."""
    number = latest_number(run)
    if not number:
        return None
    try:
        attempt = read_attempt(run, number)
    except FileNotFoundError:
        # The folder was made a moment ago, or its maker was killed then. It counts as live for one heartbeat.
        claimed = attempt_folder(run, number).stat().st_mtime
        return Attempt(number, claimed, claimed + HEARTBEAT_SECONDS - EXPIRY_SECONDS)
    except UNREADABLE:
        attempt = _attempt_from_event_log(run, number)
    if attempt.state in ("running", "restarted", "requeued"):
        with suppress(*UNREADABLE):  # If run.json is unreadable, assume that this is no copy, and may be alive.
            original = run.identity().copied_from
            if original and number <= original.attempts:
                return replace(attempt, state="stopped", reason=f"it is a copy of {original.dir}, made while that ran")
    return attempt


def read_attempt(run: RunDir, number: int) -> Attempt:
    """Reads an attempt's record. Raises `InputError` if it is damaged."""
    file = locate(attempt_folder(run, number) / _LEASE_FILE)
    attempt = read_record(file, Attempt)
    if attempt.number != number or attempt.state not in _STATES:
        raise InputError(f"{file} is damaged, or from a later k3train: it is not a state of attempt {number}")
    return attempt


def check_record(run: RunDir) -> None:
    """Raises `InputError` if the newest attempt has a record that is damaged."""
    with suppress(FileNotFoundError):
        read_attempt(run, latest_number(run))


def _attempt_from_event_log(run: RunDir, number: int) -> Attempt:
    """Reconstructs an attempt whose record cannot be read. The file's modification time serves as its heartbeat."""
    written = (attempt_folder(run, number) / _LEASE_FILE).stat().st_mtime
    attempt = Attempt(number, written, written)
    with suppress(OSError):
        for event in run.events.backward():
            if event.attempt < number:
                break
            if event.attempt == number and isinstance(event, Ended):
                attempt = replace(attempt, state=event.kind, reason=event.reason)
            elif event.attempt == number and isinstance(event, Start):
                return replace(attempt, started=event.time, host=event.host, job=event.job)
    return attempt


def attempt_started(run: RunDir, number: int) -> float | None:
    """Returns when an attempt began, or None if the run has no record of it."""
    try:
        return locate(attempt_folder(run, number) / _LEASE_FILE).read_json().get("started")
    except (FileNotFoundError, InputError):
        return None


def record_end(run: RunDir, attempt: Attempt, state: str, reason: str) -> None:
    """Records how an attempt ended, on behalf of a supervisor that is known to be gone."""
    ended = replace(attempt, state=state, reason=reason)
    locate(attempt_folder(run, attempt.number) / _LEASE_FILE).write_json(asdict(ended))


def confirm_lease(run: RunDir, number: int) -> None:
    """Raises `K3Error` if attempt `number` has lost the lease. A failed or stale listing does not count as a loss."""
    # Whether the folder was deleted or moved, and another run made in its place.
    is_replaced = run.is_replaced()
    try:
        latest = latest_number(run)
    except OSError:
        return
    if latest > number:
        raise K3Error(f"attempt {number} no longer holds {run}: attempt {latest} has taken it over")
    if latest < number and is_replaced:
        raise K3Error(f"attempt {number} no longer holds {run}: the folder has another run now")


def wait_until_free(run: RunDir, job_is_over: Callable[[Attempt], bool]) -> int:
    """Waits until the last attempt is known to be over, and returns its number, or 0 if there is none.

    Raises `InputError` as soon as the attempt is known to be alive. `job_is_over` asks Slurm about an attempt's job.
    """
    first = latest_attempt(run)
    deadline = time.monotonic() + EXPIRY_SECONDS
    if first is None:
        return 0
    runs_elsewhere = first.state == "running" and first.process_exists() is None
    is_in_doubt = runs_elsewhere and time.time() - first.heartbeat < _MOST_SKEW_SECONDS
    if is_in_doubt and first.job and job_is_over(first):
        return first.number
    # If this machine's clock is ahead, a live holder looks expired. So it always gets time for one more heartbeat.
    watch_until = time.monotonic() + (_WATCH_SECONDS if is_in_doubt else 0)
    holder = first
    # The deadline is by this machine's clock, so a holder whose clock was ahead does not hold the run for longer.
    while holder.state == "running" and time.monotonic() < (deadline if holder.is_live() else watch_until):
        has_advanced = (holder.number, holder.heartbeat) != (first.number, first.heartbeat)
        if holder.process_exists() or has_advanced:
            where = f"Slurm job {holder.job}" if holder.job else f"process {holder.pid}"
            raise InputError(
                f"run.dir={run} is in use: attempt {holder.number} is running as {where} on {holder.host} and holds "
                f"its lease. Stop it with 'k3 stop {run}', or choose another run.dir."
            )
        time.sleep(0.2)
        holder = latest_attempt(run) or holder
    return holder.number


class Lease:
    """Claims the run's next attempt, and writes its heartbeat from a thread until `release`.

    `job` is the Slurm job of this process, if any, and `restarts` how often Slurm has requeued it. `job_is_over` is
    passed to `wait_until_free`.
    """

    def __init__(self, run: RunDir, job_is_over: Callable[[Attempt], bool], job: str | None, restarts: int) -> None:
        while True:
            self.number = wait_until_free(run, job_is_over) + 1
            self.folder = attempt_folder(run, self.number)
            with suppress(FileExistsError):
                self.folder.mkdir(parents=True)
                break
        now = time.time()
        pid = os.getpid()
        self._attempt = Attempt(
            number=self.number,
            started=now,
            heartbeat=now,
            host=socket.gethostname(),
            pid=pid,
            machine=_machine(),
            process=_process(pid),
            job=job,
            restarts=restarts,
        )
        self._run = run
        self._lock = threading.RLock()
        self._write()
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, name="k3-lease", daemon=True)
        self._heartbeat_thread.start()

    @property
    def holder(self) -> str:
        return self._attempt.holder

    def _write(self, **changes: Any) -> None:
        """Writes the attempt's record with a fresh heartbeat and any `changes` to its fields."""
        with self._lock:
            self._run.check_mounted()
            self._attempt = replace(self._attempt, heartbeat=time.time(), **changes)
            locate(self.folder / _LEASE_FILE).write_json(asdict(self._attempt))

    def renew(self, reason: str) -> None:
        """Ends this attempt as restarted, and claims the next.

        The new folder is renamed into place with its record already in it, so the run is never seen to be free.
        """
        with self._lock:
            self._run.check_mounted()
            confirm_lease(self._run, self.number)
            now = time.time()
            folder = attempt_folder(self._run, self.number + 1)
            attempt = replace(self._attempt, number=self.number + 1, started=now, heartbeat=now)
            draft = self.folder / "next"
            locate(draft / _LEASE_FILE).write_json(asdict(attempt))
            os.rename(draft, folder)
            with suppress(OSError):
                self._write(state="restarted", reason=reason)
            self._attempt = attempt
            self.number = attempt.number
            self.folder = folder

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # A file system that is away for a moment must not end the run.
                self._write()

    def release(self, state: str, reason: str | None) -> None:
        """Stops the heartbeat, and records how the attempt ended."""
        self._released.set()
        self._heartbeat_thread.join()
        self._write(state=state, reason=reason)
