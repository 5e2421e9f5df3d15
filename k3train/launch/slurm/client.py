"""Calls Slurm's commands and parses their output. States come from squeue, since sacct can lag or be turned off."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from k3train.errors import K3Error, RequeueRefused
from k3train.launch.common.subprocesses import signals_held
from k3train.rundir.lease import Attempt

_TIMEOUT_SECONDS = 20
_RETRY_SECONDS = 60
_ACCOUNTING_TRIES = 6
_WAITING = {"PENDING", "CONFIGURING", "EXPEDITING", "SPECIAL_EXIT"}
_WAITING |= {"REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_RUNNING = {"RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"}
_ENDING = {"COMPLETING", "STAGE_OUT"}
# The columns asked of squeue, in the order in which `_parse_state` takes them.
_NUMBERS = ("RestartCnt", "StartTime", "PreemptTime", "EndTime", "cpus-per-task", "PriorityLong", "Requeue")
_FIELDS = ("JobID", "State", *_NUMBERS, "Partition", "NodeList", "BatchHost", "Reason")
# How a job ends that neither failed by itself nor was cancelled. From Slurm 23.02 on, a reason has details after it.
_KILLED_STATES = ("NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "TIMEOUT", "PREEMPTED")
_KILLED_REASONS = ("RaisedSignal", "JobLaunchFailure", "OutOfMemory", "NodeDown")
# Parts of the errors with which Slurm's commands say that the controller is busy or unreachable.
_BUSY_WORDS = ("try again", "Unable to contact", "timed out", "Zero Bytes")
_OUT_OF_SERVICE = ("down", "drain", "fail", "inval", "maint")


class SlurmJobStatus(StrEnum):
    """What Slurm is doing with the run's own job."""

    RUNNING = "running"
    TIMED_OUT = "timed_out"
    PREEMPTED = "preempted"
    REQUEUED = "requeued"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class JobState:
    """What Slurm says of a job. `state` is Slurm's own word, or GONE for a job that it has forgotten."""

    state: str
    reason: str | None = None
    restarts: int = 0  # How often it has been requeued.
    preempted: bool = False  # Whether a preemption is ending it, or has.
    partition: str = ""
    nodes: str = ""  # In Slurm's short form.
    start: int | None = None  # A Unix time, like `end`. For a job that waits, it is Slurm's estimate.
    end: int | None = None
    cpus: int = 0  # Per task, and the job has one task on each node.
    batch_host: str | None = None
    in_grace_time: bool = False  # Whether it has been preempted, and may run on for a while.
    has_priority: bool = True  # A held job has priority 0.
    may_requeue: bool = True

    @property
    def is_held(self) -> bool:
        """Whether the job is held, or is still ending and will then be."""
        return not (self.has_priority or self.is_running or self.is_over)

    @property
    def was_killed(self) -> bool:
        """Whether a node's failure, a limit, a preemption or a signal ended it."""
        return self.state in _KILLED_STATES or (self.reason or "").startswith(_KILLED_REASONS)

    @property
    def has_failed(self) -> bool:
        """Whether the job has failed or was killed, and was not cancelled. It may still be ending."""
        by_itself = self.state == "FAILED" or (self.reason or "").startswith("NonZeroExitCode")
        return self.state != "CANCELLED" and (by_itself or self.was_killed)

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING

    @property
    def is_ending(self) -> bool:
        return self.state in _ENDING

    @property
    def is_over(self) -> bool:
        return not (self.is_waiting or self.is_running or self.is_ending)

    def fate(self, restarts: int) -> SlurmJobStatus:
        """Returns what has become of the job's start number `restarts`, counted from 0.

        A job that ends for no given reason was cancelled.
        """
        if self.is_waiting or self.restarts > restarts:
            return SlurmJobStatus.REQUEUED
        if self.is_running:
            return SlurmJobStatus.RUNNING
        if self.reason == "TimeLimit":
            return SlurmJobStatus.TIMED_OUT
        return SlurmJobStatus.PREEMPTED if self.preempted else SlurmJobStatus.CANCELLED


@dataclass(frozen=True)
class NodeKind:
    """The resources of some nodes of a partition."""

    description: str  # Its gres and features.
    memory: int  # In bytes.
    cpus: int


def _call(
    *command: str, text: str = "", environment: Mapping[str, str] = os.environ
) -> subprocess.CompletedProcess[str]:
    """Runs a command with `text` as its input. One that is missing or times out counts as having failed."""
    # A user's own defaults for these commands could hide the job or change the columns.
    environment = {k: v for k, v in environment.items() if not k.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))}
    try:
        with signals_held():  # Slurm signals all of a job's processes at once, and that includes this command.
            return subprocess.run(
                command,
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_SECONDS,
                input=text,
                env=environment | {"SLURM_TIME_FORMAT": "%s"},
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def job_state(job: str) -> JobState | None:
    """Returns the job's state, or None if Slurm cannot be asked. A job that Slurm has forgotten is over."""
    return job_states([job]).get(job)


def job_states(jobs: Collection[str]) -> dict[str, JobState]:
    """Returns the jobs' states, from one call of squeue. The result is empty if Slurm cannot be asked."""
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    answer = _call("squeue", "--noheader", "--states=all", f"--jobs={','.join(jobs)}", f"--Format={columns}")
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return {}
    rows = [[word.strip() for word in line.split("|")] for line in answer.stdout.splitlines()]
    known = {row[0]: _parse_state(*row[: len(_FIELDS)]) for row in rows if len(row) > len(_FIELDS)}
    return {job: known.get(job, JobState("GONE")) for job in jobs}


def _parse_state(job: str, state: str, *rest: str) -> JobState:
    """Parses one row of squeue, whose columns are `_FIELDS`."""
    *numbers, partition, nodes, batch_host, reason = rest
    restarts, start, preempt, end, cpus, priority, requeue = (int(word) if word.isdigit() else None for word in numbers)
    in_grace_time = start is not None and preempt is not None and preempt >= start
    return JobState(
        state,
        reason=None if reason == "None" else reason,
        restarts=restarts or 0,
        preempted=in_grace_time and state in {*_ENDING, "PREEMPTED"} and not _was_cancelled(job),
        partition=partition,
        nodes=nodes,
        start=start,
        end=end,
        cpus=cpus or 0,
        batch_host=None if batch_host in ("", "n/a") else batch_host,
        in_grace_time=in_grace_time and state in _RUNNING,
        has_priority=priority != 0,
        may_requeue=requeue != 0,
    )


def _was_cancelled(job: str) -> bool:
    """Whether someone has cancelled a preempted job in its grace time. While it ends, only accounting tells that."""
    for _ in range(_ACCOUNTING_TRIES):
        state = _call("sacct", "--noheader", "--allocations", "--parsable2", f"--jobs={job}", "--format=State").stdout
        if not state.startswith("RUNNING"):
            break
        time.sleep(0.5)
    return state.startswith("CANCELLED")


def waiting_jobs(name: str) -> list[str]:
    """Returns the ids of this user's pending jobs of that name."""
    return _call_or_raise("squeue", "--noheader", "--me", "--states=PENDING", f"--name={name}", "--format=%i").split()


def jobs_named(name: str) -> list[str]:
    """Returns the ids of the jobs of that name that wait, run or are ending, whoever submitted them."""
    return _call_or_raise("squeue", "--noheader", "--all", f"--name={name}", "--format=%i").split()


def recorded_end(job: str, name: str) -> JobState | None:
    """Returns from accounting how a job ended that squeue has forgotten, as it does after five minutes.

    Job ids are reused, so the name must match too.
    """
    asked = "--noheader", "--allocations", "--parsable2", f"--jobs={job}", f"--name={name}", "--format=State"
    words = _call("sacct", *asked).stdout.split()
    return JobState(words[0]) if words and JobState(words[0]).is_over else None


def job_is_over(attempt: Attempt) -> bool:
    """Whether Slurm vouches that the attempt's processes are gone."""
    now = job_state(attempt.job) if attempt.job else None
    return now is not None and (now.is_over or now.is_waiting or now.restarts > attempt.restarts)


def expand(nodes: str) -> list[str]:
    """Returns the names in a node list such as ``node[1-4]``."""
    return _call("scontrol", "show", "hostnames", nodes).stdout.split() if nodes else []


def nodes_in_service(partition: str | None) -> dict[str, bool] | None:
    """Returns whether each node of the partition, or of the default one, takes jobs. None if Slurm cannot be asked."""
    answer = _call(
        "sinfo", "--noheader", "--Node", "--format=%N %T %P", *([f"--partition={partition}"] if partition else [])
    )
    # A row is a node, its state and its partition. A star ends the name of the default partition, and the state of a
    # node that does not respond.
    rows = [row for row in map(str.split, answer.stdout.splitlines()) if len(row) == 3]
    rows = [row for row in rows if partition or row[2].endswith("*")] or rows
    return {name: not (state.startswith(_OUT_OF_SERVICE) or state.endswith("*")) for name, state, _ in rows} or None


def node_kinds(partition: str | None) -> list[NodeKind]:
    """Returns each kind of node in the partition, or in the default one."""
    where = [f"--partition={partition}"] if partition else []
    answer = _call("sinfo", "--noheader", "--exact", "--format=%P|%m|%c|%G %f", *where)
    # A row is a partition (the default one ends in a star), the memory in MiB, the CPUs, and the gres and features.
    rows = [line.split("|", 3) for line in answer.stdout.splitlines()]
    rows = [row for row in rows if len(row) == 4 and row[1].isdigit() and row[2].isdigit()]
    rows = [row for row in rows if partition or row[0].endswith("*")] or rows
    return [NodeKind(description, int(memory) << 20, int(cpus)) for _, memory, cpus, description in rows]


def has_slingshot() -> bool:
    """Whether the cluster's network is HPE Slingshot."""
    lines = _call("scontrol", "show", "config").stdout.splitlines()
    return any(line.startswith("SwitchType") and "slingshot" in line for line in lines)


def _call_or_raise(*command: str) -> str:
    answer = _call(*command)
    if answer.returncode:
        raise K3Error(f"{' '.join(command)} failed: {answer.stderr.strip()}")
    return answer.stdout


def _is_busy(error: K3Error) -> bool:
    """Whether Slurm has not answered, or has asked to try again."""
    return any(words in str(error) for words in _BUSY_WORDS)


def requeue(job: str, restarts: int, *, even_if_failed: bool = False) -> bool:
    """Requeues the job, and returns whether it will start again.

    `restarts` is the job's restart count as the caller knows it. If Slurm's is higher, it has been requeued already.

    Slurm would revive a cancelled job too, so each try checks the state first. A failed job counts as cancelled, unless
    `even_if_failed`. Raises `RequeueRefused` if Slurm refuses, and `K3Error` if it does not answer for a minute.
    """
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        now = job_state(job)
        try:
            if now is None:
                raise K3Error(f"Slurm does not answer, so job {job} has not been requeued")
            fate = now.fate(restarts)
            if fate == SlurmJobStatus.REQUEUED:
                return True
            if fate == SlurmJobStatus.CANCELLED and not (even_if_failed and now.has_failed):
                return False
            _call_or_raise("scontrol", "requeue", job)
            return True
        except K3Error as error:
            is_late = time.monotonic() > deadline
            if now and not _is_busy(error) and (is_late or not now.may_requeue):
                raise RequeueRefused(f"Slurm refuses to put job {job} back into the queue ({error})") from None
            if is_late:
                raise
        time.sleep(1)


def update(job: str, **fields: object) -> None:
    """Sets fields of a job with scontrol. It retries, because Slurm refuses for a moment just after a requeue."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            _call_or_raise("scontrol", "update", f"JobId={job}", *(f"{name}={value}" for name, value in fields.items()))
            return
        except K3Error as error:
            if time.monotonic() > deadline or not _is_busy(error):
                raise
        time.sleep(0.2)


def submit(options: Sequence[str], script: str, environment: Mapping[str, str]) -> str:
    """Submits a script, and returns the job's id."""
    answer = _call("sbatch", *options, text=script, environment=environment)
    if answer.returncode:
        raise K3Error(f"sbatch failed: {' '.join(answer.stderr.split())}")
    return re.findall(r"\d+", answer.stdout)[0]


def release(job: str) -> None:
    _call_or_raise("scontrol", "release", job)


def cancel(job: str) -> None:
    _call_or_raise("scancel", job)
