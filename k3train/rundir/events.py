"""The records of ``events.jsonl``. Writers and readers share these classes, so mypy holds them to the same fields.

A line is a record's fields and its `kind`. A field that a later release adds needs a default, so that earlier lines
still read.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from time import time as current_time
from typing import Annotated, Any, ClassVar, Literal, dataclass_transform

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from k3train.rundir.records import Moment

_CLASSES: dict[str, type[Event]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class _Record:
    """Makes each subclass a frozen dataclass, and registers those that name a `kind`."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        if kind is not None and issubclass(cls, Event):
            cls.kind = kind
            _CLASSES[kind] = cls


class Event(_Record):
    """Something that happened to a run. Whoever records it fills in `attempt`."""

    time: Moment = field(default_factory=current_time)
    attempt: int = 0


@functools.cache
def _adapter(kind: str) -> TypeAdapter[Event]:
    return TypeAdapter(_CLASSES[kind])


def as_entry(event: Event) -> dict[str, Any]:
    """The event as a line of the journal holds it."""
    details = _adapter(event.kind).dump_python(event, by_alias=True, warnings=False)
    return {"time": event.time, "attempt": event.attempt, "kind": event.kind, **details}


def from_entry(entry: dict[str, Any]) -> Event | None:
    """The event of a line. There is none if the line is damaged, or is of a kind that only a later release knows."""
    kind = entry.get("kind")
    if not (isinstance(kind, str) and kind in _CLASSES and "time" in entry and "attempt" in entry):
        return None
    try:
        return _adapter(kind).validate_python(entry)
    except ValidationError:
        return None


# Attempts


class Start(Event, kind="start"):
    host: str
    job: str | None
    ranks: int
    answers: bool = False  # Whether its supervisor answers requests for stacks and exclusions.


class ConfigChanged(Event, kind="config_changed"):
    changes: dict[str, tuple[Any, Any]]  # The old and the new value of each key.


class CodeChanged(Event, kind="code_changed"):
    """The attempt runs another k3train than the last one did. Each is named by its digest and its commit."""

    code: str
    commit: str | None
    earlier_code: str | None
    earlier_commit: str | None


class Resumed(Event, kind="resume"):
    step: int
    tier: str = "shared"


class Ready(Event, kind="ready"):
    """The ranks hold the state of `step`, and are about to train."""

    step: int
    parameters: int
    active_parameters: int
    ranks: int
    device: str
    course: str | None = None


class Signalled(Event, kind="signal"):
    signal: str


class TimedOut(Event, kind="timed_out"):
    """Slurm ended the job at its time limit."""


class RequeueFailed(Event, kind="requeue_failed"):
    reason: str


class JobEnding(Event, kind="job_ending"):
    """Slurm has begun to end the job, and may kill it before it has recorded its end."""

    cancelled: bool


class PreemptedWithGrace(Event, kind="preempted_with_grace"):
    """The job has gone back into the queue in a preemption's grace time. Slurm then requeues it once more."""


class JobHeld(Event, kind="job_held"):
    """Slurm keeps the job from starting. `restarts` tells one hold of a job from the next."""

    job: str
    restarts: int
    reason: str
    released: bool


class JobRevived(Event, kind="job_revived"):
    """The watchdog found the job over with no end recorded, and has queued the run again as `job`."""

    job: str
    reason: str


class Faulted(Event, kind="fault"):
    """A failure, and what the supervisor decided. `reason` explains the decision, and `message` is the error."""

    fault_class: Annotated[str, Field(alias="class")]
    action: str
    reason: str
    node: str | None
    rank: int | None
    message: str
    counts: bool  # Whether it counts toward resilience.max_restarts_without_progress.
    step: int
    checkpoint_step: int


class Ended(Event):
    """The end of a supervisor's last attempt. `step` is that of the newest checkpoint."""

    step: int
    reason: str | None


class Finished(Ended, kind="finished"):
    pass


class Stopped(Ended, kind="stopped"):
    pass


class Requeued(Ended, kind="requeued"):
    pass


class Failed(Ended, kind="failed"):
    pass


ENDINGS: dict[str, type[Ended]] = {ending.kind: ending for ending in (Finished, Stopped, Requeued, Failed)}


# Nodes


class NodeExcluded(Event, kind="node_excluded"):
    node: str
    reason: str | None
    effect: str | None = None  # What a live job did about it.


class NodeReadmitted(Event, kind="node_readmitted"):
    node: str


class NodeAwaited(Event, kind="node_awaited"):
    """A node is cut off, and has `seconds` to come back."""

    node: str
    reason: str
    seconds: float


class LinkFailed(Event, kind="link_failed"):
    """A node has failed the check between nodes with each of `peers`."""

    node: str
    peers: list[str]


class NodeCannotSave(Event, kind="node_cannot_save"):
    """A node keeps failing to write to the shared file system, while most others succeed."""

    node: str
    reason: str


class SlowHostFound(Event, kind="slow_host"):
    step: int
    node: str
    ranks: list[int]
    ratio: float
    swap: bool  # Whether a spare should take its place.


class StacksSaved(Event, kind="stacks"):
    file: str
    ranks: int


class NvmlUnread(Event, kind="nvml_unread"):
    reason: str


class KernelsChosen(Event, kind="kernels"):
    choice: dict[str, str]  # The backend of each operator.
    tried: bool  # False if the choice was read from the run directory.


class KernelFailed(Event, kind="kernel_failed"):
    operator: str
    backend: str
    reason: str | None


class Checked(Event, kind="checkup"):
    """One result of ``k3 doctor --cluster``."""

    check: Literal["link", "layout", "resume", "job"]
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    bytes_per_second: float | None
    error: float | None


# Checkpoints


class Saved(Event, kind="checkpoint"):
    tier: str = "shared"
    step: int
    bytes: int
    seconds: float
    stall_seconds: float | None = None  # How long the step waited. None for an upload.


class SaveFailed(Event, kind="checkpoint_failed"):
    tier: str = "shared"
    step: int | None  # None if the remote tier failed before an upload was chosen.
    reason: str


class SavePutOff(Event, kind="checkpoint_put_off"):
    step: int


class SaveUnmirrored(Event, kind="checkpoint_unmirrored"):
    step: int
    reason: str


class CheckpointDamaged(Event, kind="checkpoint_damaged"):
    step: int
    reason: str


class CheckpointUnread(Event, kind="checkpoint_unread"):
    tier: str
    step: int
    reason: str


class CheckpointSkipped(Event, kind="checkpoint_skipped"):
    tier: str = "shared"
    step: int
    reason: str


class CopySkipped(Event, kind="copy_skipped"):
    step: int
    reason: str


class RemoteUnread(Event, kind="remote_unread"):
    reason: str


class UploadUnderWay(Event, kind="upload_under_way"):
    """A long upload goes on. `has_advanced` says whether a shard has arrived since its start or its last such event."""

    step: int
    sent: int
    shards: int
    has_advanced: bool


class UploadsRecovered(Event, kind="uploads_recovered"):
    """The remote tier answers again, and lacks nothing."""


class UploadAbandoned(Event, kind="upload_abandoned"):
    tier: str
    step: int
    reason: str


class Synced(Event, kind="synced"):
    """``k3 sync`` uploaded these steps."""

    steps: list[int]


# Training


class StageBegan(Event, kind="stage"):
    step: int
    stage: int
    seq_len: int
    global_batch: int


class DataWarning(Event, kind="data_warning"):
    """The counts are given for conversations that are too long."""

    dataset: str
    reason: str
    use: str | None = None
    seq_len: int | None = None
    conversations: int | None = None
    too_long: int | None = None


class RateChanged(Event, kind="rate_changed"):
    """A resume has given the learning rate another course from `step` on."""

    step: int
    earlier_rate: float  # That of the step before.
    rate: float
    top_step: int  # Where it is highest.
    top_rate: float
    last_step: int
    last_rate: float
    below_schedule: bool  # Whether it stays under the rates that the settings would give a new run.


class DataChanged(Event, kind="data_changed"):
    """From `step` on, a path holds other data, which a person has accepted."""

    step: int
    path: str
    fingerprint: str
    earlier_fingerprint: str


class ValidationChanged(Event, kind="validation_changed"):
    """From `step` on, ``val_loss`` is measured on other rows."""

    step: int
    reason: str


class ValidationSkipped(Event, kind="validation_skipped"):
    step: int
    reason: str


class StepSkipped(Event, kind="step_skipped"):
    step: int


class ExpertCollapse(Event, kind="expert_collapse"):
    step: int
    expert_load: float


class Spike(Event, kind="spike"):
    step: int
    branch: int
    loss: float
    expected: float
    grad_norm: float | None


class Divergence(Event, kind="divergence"):
    """A check found corrupted weights or a miscomputed step, or the loss has not come back from a spike."""

    step: int
    check: Literal["weights", "replicas", "replay", "loss"]
    reason: str
    rank: int | None = None
    node: str | None = None
    tensor: str | None = None
    ranks: list[int] | None = None


class ReplayAgrees(Event, kind="replay_agrees"):
    step: int
    steps: int
    exact: bool


class RolledBack(Event, kind="rollback"):
    branch: int
    step: int
    from_step: int
    skip: tuple[int, int] | None
    automatic: bool
    reason: str


class RollbackFailed(Event, kind="rollback_failed"):
    id: str | None = None  # The request's, if there was one and it could be read.
    step: int | None = None
    reason: str


class Profiled(Event, kind="profile"):
    id: str
    step: int
    steps: int
    files: Annotated[list[str], Field(min_length=1)]
    errors: list[str]


class ProfileFailed(Event, kind="profile_failed"):
    id: str | None  # None if the request could not be read.
    reason: str


# Reinforcement learning


class Recurring(Event):
    """A loss of work that can come in every step. A report merges such events, up to `last_step`."""

    step: int
    count: int
    reason: str | None
    last_step: int | None = None


class EnvironmentFailed(Recurring, kind="environment_failed"):
    domain: str


class VerdictsLost(Recurring, kind="verdicts_lost"):
    pass


class NoAdvantage(Recurring, kind="no_advantage"):
    """A step changed nothing, since in each of `count` groups all rewards were equal."""


class JudgeBiased(Recurring, kind="judge_biased"):
    """One position won most of `count` decided matches."""


class RolloutsRestarted(Event, kind="rollouts_restarted"):
    step: int
    prompts: int
    reason: str


# Observers


class MlflowBehind(Event, kind="mlflow_behind"):
    reason: str


class AlertFailed(Event, kind="alert_failed"):
    reason: str


# From rank 0 to a command that trains nothing, and has no journal.


class Answered(Event, kind="answers"):
    rows: list[dict[str, Any]]


class Progressed(Event, kind="progress"):
    done: int
    problems: int


class Evaluated(Event, kind="result"):
    result: dict[str, Any]
