"""The events of ``events.jsonl``, one class for each kind.

Writers and readers share these classes, so mypy holds them to the same fields. A line of the log has an event's fields
and its `kind`. A field that a later release adds needs a default, so that earlier lines can still be read.

An *attempt* is one start of the run's ranks, and the *supervisor* is the process that starts and restarts them. A
*course* is the run's steps between two rollbacks: rollback N begins course N, stored as `branch`. A checkpoint's *tier*
is where it is kept: ``local`` (on the nodes), ``shared`` (in the run directory) or ``remote`` (usually in S3).
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from time import time as current_time
from typing import Annotated, Any, ClassVar, Literal, dataclass_transform

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from k3train.storage.records import Moment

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
    """Returns the JSON object that the event log stores for an event."""
    details = _adapter(event.kind).dump_python(event, by_alias=True, warnings=False)
    return {"time": event.time, "attempt": event.attempt, "kind": event.kind, **details}


def from_entry(entry: dict[str, Any]) -> Event | None:
    """Parses an event. Returns None if the entry is damaged, or is of a kind that only a later release knows."""
    kind = entry.get("kind")
    if not (isinstance(kind, str) and kind in _CLASSES and "time" in entry and "attempt" in entry):
        return None
    try:
        return _adapter(kind).validate_python(entry)
    except ValidationError:
        return None


# Attempts


class Start(Event, kind="start"):
    """An attempt began. `job` is its Slurm job, if any."""

    host: str
    job: str | None
    ranks: int
    answers: bool = False  # Whether its supervisor answers requests to dump stack traces and to exclude nodes.
    takes_changes: bool = False  # Whether its supervisor applies ``k3 change``.


class ConfigChanged(Event, kind="config_changed"):
    """The attempt has another config than the last one had."""

    changes: dict[str, tuple[Any, Any]]  # The old and the new value of each key.
    step: int | None = None  # After ``k3 change``, the step of the checkpoint from which they apply.
    users: list[str] | None = None  # After ``k3 change``, who asked.
    ids: list[str] | None = None  # After ``k3 change``, the ids of its changes.


class ChangeDue(Event, kind="change_due"):
    """The ranks save `step` and exit, to start again with the settings of ``k3 change``."""

    step: int


class ChangeFailed(Event, kind="change_failed"):
    """The changes `ids` of ``k3 change`` were refused or undone, and the run goes on with its earlier settings."""

    ids: list[str]
    changes: dict[str, tuple[Any, Any]]
    reason: str


class CodeChanged(Event, kind="code_changed"):
    """The attempt runs another k3train than the last one did. `code` is the digest of its code."""

    code: str
    commit: str | None
    earlier_code: str | None
    earlier_commit: str | None


class Resumed(Event, kind="resume"):
    """The ranks loaded the checkpoint of `step` from `tier`."""

    step: int
    tier: str = "shared"


class Ready(Event, kind="ready"):
    """The ranks hold the state of `step`, and are about to train."""

    step: int
    parameters: int
    active_parameters: int
    ranks: int
    device: str
    course: str | None = None  # The determinism fingerprint. Attempts with the same one must agree bit for bit.
    adapter_parameters: int | None = None  # Under LoRA, the values that are trained.


class Signalled(Event, kind="signal"):
    """The supervisor received a signal to stop."""

    signal: str


class TimedOut(Event, kind="timed_out"):
    """Slurm ended the job at its time limit."""


class RequeueFailed(Event, kind="requeue_failed"):
    """The job could not be put back into Slurm's queue."""

    reason: str


class JobEnding(Event, kind="job_ending"):
    """Slurm has begun to end the job, and may kill it before it has recorded its end."""

    cancelled: bool


class PreemptedWithGrace(Event, kind="preempted_with_grace"):
    """The job requeued itself during a preemption's grace time. Slurm then requeues it once more."""


class JobHeld(Event, kind="job_held"):
    """Slurm put the job on hold, so that it could not start."""

    job: str
    restarts: int  # How often Slurm had requeued the job. It tells one hold of a job from the next.
    reason: str
    released: bool  # Whether the watchdog has lifted the hold.


class JobRevived(Event, kind="job_revived"):
    """The watchdog found the job over with no end recorded, and has queued the run again as `job`."""

    job: str
    reason: str


class Faulted(Event, kind="fault"):
    """The attempt failed, and the supervisor chose an `action`. `reason` explains that, and `message` is the error."""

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
    """Base of the events that end a supervisor's last attempt. `step` is that of the newest checkpoint."""

    step: int
    reason: str | None


class Finished(Ended, kind="finished"):
    """The run completed its last step."""


class Stopped(Ended, kind="stopped"):
    """The run was stopped, signalled or cancelled, and can be resumed."""


class Requeued(Ended, kind="requeued"):
    """The job went back into Slurm's queue, and will resume by itself."""


class Failed(Ended, kind="failed"):
    """The supervisor gave up, or the run's last step left an anomaly open."""


ENDINGS: dict[str, type[Ended]] = {ending.kind: ending for ending in (Finished, Stopped, Requeued, Failed)}


# Nodes


class NodeExcluded(Event, kind="node_excluded"):
    """A node was added to the run's excluded nodes."""

    node: str
    reason: str | None
    effect: str | None = None  # What a live job did about it.


class NodeReadmitted(Event, kind="node_readmitted"):
    """An excluded node was let back in."""

    node: str


class NodeAwaited(Event, kind="node_awaited"):
    """A node is unreachable, and has `seconds` to come back."""

    node: str
    reason: str
    seconds: float


class LinkFailed(Event, kind="link_failed"):
    """A node failed the network check with each of `peers`."""

    node: str
    peers: list[str]


class NodeCannotSave(Event, kind="node_cannot_save"):
    """A node keeps failing to write to the shared file system, while most others succeed."""

    node: str
    reason: str


class SlowHostFound(Event, kind="slow_host"):
    """A node is a straggler: its `ranks` compute `ratio` times as long as their pipeline stage's median."""

    step: int
    node: str
    ranks: list[int]
    ratio: float
    swap: bool  # Whether a spare node should take its place.


class StacksSaved(Event, kind="stacks"):
    """The stack traces of `ranks` ranks were written to `file`."""

    file: str
    ranks: int


class NvmlUnread(Event, kind="nvml_unread"):
    """GPU metrics could not be read through NVML, NVIDIA's management library."""

    reason: str


class KernelsChosen(Event, kind="kernels"):
    """A backend was selected for each operator."""

    choice: dict[str, str]  # The backend of each operator.
    tried: bool  # Whether the backends were tested now. If not, an earlier choice was read from the run directory.


class KernelFailed(Event, kind="kernel_failed"):
    """A backend of an operator failed its check, and is not used."""

    operator: str
    backend: str
    reason: str | None


class Checked(Event, kind="checkup"):
    """A check of ``k3 doctor --cluster`` ended. The fields are those of `cluster_check.Finding`."""

    check: Literal["link", "layout", "resume", "job"]
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    bytes_per_second: float | None
    error: float | None


# Checkpoints


class Saved(Event, kind="checkpoint"):
    """A checkpoint was committed in `tier`, `seconds` after its save or upload began."""

    tier: str = "shared"
    step: int
    bytes: int
    seconds: float
    stall_seconds: float | None = None  # How long the step waited. None for an upload.


class SaveFailed(Event, kind="checkpoint_failed"):
    """A save or an upload failed, and will be retried."""

    tier: str = "shared"
    step: int | None  # None if the remote tier failed before an upload was chosen.
    reason: str


class PruneFailed(Event, kind="prune_failed"):
    """Retention could not delete something in `tier`, which therefore still takes its space."""

    tier: str
    reason: str


class SavePutOff(Event, kind="checkpoint_put_off"):
    """A shared save that was due at `step` was postponed, since the last one was still being written."""

    step: int


class SaveUnmirrored(Event, kind="checkpoint_unmirrored"):
    """A node-local checkpoint was committed with only one of the two copies of some shard."""

    step: int
    reason: str


class CheckpointDamaged(Event, kind="checkpoint_damaged"):
    """An upload found that the shared checkpoint of `step` is damaged, and left it out."""

    step: int
    reason: str


class CheckpointUnread(Event, kind="checkpoint_unread"):
    """A resume met an I/O error in a checkpoint. The next restart tries it again."""

    tier: str
    step: int
    reason: str


class CheckpointSkipped(Event, kind="checkpoint_skipped"):
    """A resume skipped a checkpoint that is unfinished, damaged or unreadable."""

    tier: str = "shared"
    step: int
    reason: str


class CopySkipped(Event, kind="copy_skipped"):
    """A resume found one copy of a node-local shard damaged or unreachable, and read the other."""

    step: int
    reason: str


class RemoteUnread(Event, kind="remote_unread"):
    """A resume left out the remote tier, which did not answer or belongs to another run."""

    reason: str


class UploadUnderWay(Event, kind="upload_under_way"):
    """A long upload is still in progress, with about `sent` of its `shards` shards sent."""

    step: int
    sent: int
    shards: int
    has_advanced: bool  # Whether a shard has arrived since the upload began, or since its last such event.


class UploadsRecovered(Event, kind="uploads_recovered"):
    """The remote tier answers again after a failure, and has every checkpoint that it should."""


class UploadAbandoned(Event, kind="upload_abandoned"):
    """The run ended without waiting for the upload of `step`."""

    tier: str
    step: int
    reason: str


class Synced(Event, kind="synced"):
    """``k3 sync`` uploaded these steps."""

    steps: list[int]


# Training


class StageBegan(Event, kind="stage"):
    """Training phase number `stage` began at `step`."""

    step: int
    stage: int
    seq_len: int
    global_batch: int


class DataWarning(Event, kind="data_warning"):
    """A dataset has a problem that does not stop the run. The counts are set for overlong conversations."""

    dataset: str
    reason: str
    use: str | None = None  # What the conversations are for, such as "training".
    seq_len: int | None = None
    conversations: int | None = None
    too_long: int | None = None  # How many of them are longer than `seq_len`, and so are left out.


class RateChanged(Event, kind="rate_changed"):
    """A resume changed the learning rate's schedule from `step` on."""

    step: int
    earlier_rate: float  # The rate of the step before.
    rate: float  # The new rate at `step`.
    top_step: int  # The step at which the new rate peaks.
    top_rate: float
    last_step: int  # The schedule's last step.
    last_rate: float
    below_schedule: bool  # Whether it stays under the rates that the settings would give a new run.


class DataChanged(Event, kind="data_changed"):
    """From `step` on, a path holds other data, which a person has accepted."""

    step: int
    path: str
    fingerprint: str
    earlier_fingerprint: str


class ValidationChanged(Event, kind="validation_changed"):
    """From `step` on, `metric` is measured on other sequences."""

    step: int
    reason: str
    metric: str = "val_loss"


class ValidationSkipped(Event, kind="validation_skipped"):
    """A validation that was due did not run."""

    step: int
    reason: str
    metrics: list[str] = field(default_factory=list)  # Those that are missing, if not all.


class Evaluating(Event, kind="evaluating"):
    """A long evaluation has done `done` of `total` units. `step` is set for a validation inside a run."""

    done: int
    total: int
    unit: str  # In the plural, such as "sequences".
    step: int | None = None


class StepSkipped(Event, kind="step_skipped"):
    """The optimizer skipped a step whose loss or gradients were not finite."""

    step: int


class ExpertCollapse(Event, kind="expert_collapse"):
    """Routing has collapsed onto few experts. `expert_load` is the busiest one's load over the mean."""

    step: int
    expert_load: float


class Spike(Event, kind="spike"):
    """The loss spiked far above its `expected` value."""

    step: int
    branch: int
    loss: float
    expected: float
    grad_norm: float | None


class Divergence(Event, kind="divergence"):
    """A check found corrupted weights or a miscomputed step, or the loss has not come back from a spike."""

    step: int
    # "weights": they changed with no optimizer update. "replicas": ranks' copies of the same tensors differ.
    # "replay": a step that was re-run after a restart gave another result. "loss": it stayed high after a spike.
    check: Literal["weights", "replicas", "replay", "loss"]
    reason: str
    rank: int | None = None
    node: str | None = None
    tensor: str | None = None
    ranks: list[int] | None = None  # For "replicas", the ranks whose copies differ.


class ReplayAgrees(Event, kind="replay_agrees"):
    """After a restart, `steps` re-run steps gave their first results again: bit for bit if `exact`."""

    step: int
    steps: int
    exact: bool


class RolledBack(Event, kind="rollback"):
    """The run went back from `from_step` to `step`, which began the course numbered `branch`."""

    branch: int
    step: int
    from_step: int
    skip: tuple[int, int] | None  # The first and last skipped batch, by their steps on the abandoned course.
    automatic: bool
    reason: str


class RollbackFailed(Event, kind="rollback_failed"):
    """A rollback could not be made."""

    id: str | None = None  # The request's, if there was one and it could be read.
    step: int | None = None
    reason: str


class Profiled(Event, kind="profile"):
    """The traces that the profile request `id` asked for were written to `files`."""

    id: str
    step: int
    steps: int
    files: Annotated[list[str], Field(min_length=1)]
    errors: list[str]


class ProfileFailed(Event, kind="profile_failed"):
    """A profile request gave no trace."""

    id: str | None  # None if the request could not be read.
    reason: str


# Reinforcement learning


class Recurring(Event):
    """Base of the events for lost RL work, which can come in every step. A report merges them up to `last_step`."""

    step: int
    count: int
    reason: str | None
    last_step: int | None = None


class EnvironmentFailed(Recurring, kind="environment_failed"):
    """`count` rollouts failed in the environment of `domain`."""

    domain: str


class VerdictsLost(Recurring, kind="verdicts_lost"):
    """`count` requests to the judge gave no verdict."""


class NoAdvantage(Recurring, kind="no_advantage"):
    """A step changed nothing, since in each of `count` groups all rewards were equal."""


class JudgeBiased(Recurring, kind="judge_biased"):
    """The judge seems biased by the order of answers: one position won most of `count` decided matches."""


class DumpFailed(Recurring, kind="dump_failed"):
    """`count` rollouts are missing from the dump of all rollouts."""


class RolloutsRestarted(Event, kind="rollouts_restarted"):
    """A resume could not keep the partial rollouts of `prompts` prompts, so they are sampled again."""

    step: int
    prompts: int
    reason: str


class EngineDown(Event, kind="engine_down"):
    """The engine's replica at `url` is down, and its rollouts go on at the others."""

    step: int
    url: str
    reason: str


class EngineBack(Event, kind="engine_back"):
    """A replica that was down serves again, with the current weights."""

    step: int
    url: str


class EngineStarted(Event, kind="engine_started"):
    """The server of a replica that the job has started on `nodes` answers at `url`."""

    replica: int
    nodes: list[str]
    url: str


class EngineFailed(Event, kind="engine_failed"):
    """A replica that the job starts has failed. It is started again, is given up, or has to wait for nodes."""

    replica: int
    node: str | None
    reason: str
    action: Literal["restart", "give_up", "wait"]
    log: str | None = None


# Benchmarks. These may follow the run's end.


class BenchmarksStarted(Event, kind="benchmarks_started"):
    """A side job was started to score the checkpoint of `step`. `job` names it, as in "job 17" or "process 4711"."""

    step: int
    branch: int
    number: int  # Of the try, from 1.
    job: str


class BenchmarksScored(Event, kind="benchmarks_scored"):
    """A side job has scored the checkpoint of `step`. `scores` leaves out the subtasks of groups."""

    step: int
    branch: int
    number: int
    scores: dict[str, float]


class BenchmarksFailed(Event, kind="benchmarks_failed"):
    """A side job has ended without scores, or could not start. With `gave_up`, its checkpoint is no longer held."""

    step: int | None = None
    branch: int = 0
    number: int = 0
    reason: str
    gave_up: bool = False


# Metric sinks and alerts


class MlflowBehind(Event, kind="mlflow_behind"):
    """Syncing to MLflow failed. It is retried, and catches up from the logs."""

    reason: str


class AlertFailed(Event, kind="alert_failed"):
    """An alert could not be delivered."""

    reason: str


class SinkFailed(Event, kind="sink_failed"):
    """A metric sink raised, hung or crashed. It is recorded once for each outage."""

    sink: str
    reason: str


# Messages from rank 0 to a command that trains nothing, such as k3 eval. They reach no event log.


class Answered(Event, kind="answers"):
    """Rank 0 reports a batch of sampled answers."""

    rows: list[dict[str, Any]]


class Progressed(Event, kind="progress"):
    """Sampling is done for `done` of `problems` problems."""

    done: int
    problems: int


class Evaluated(Event, kind="result"):
    """Rank 0 reports the final result."""

    result: dict[str, Any]
