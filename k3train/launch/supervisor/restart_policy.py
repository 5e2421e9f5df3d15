"""The restart policy: decides from an attempt's faults whether to restart, requeue, stop or fail.

An *attempt* is one start of the ranks. A restart begins another within the same job, and a requeue sends the job back
to Slurm's queue. `decide` is a pure function. It reads no clock, file or process.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from k3train.launch.common.faults import (
    BROKEN_GPU,
    DEVICE_ASSERT,
    KERNEL_OR_GPU,
    FailureKind,
    Fault,
    Symptom,
    classify,
    is_broken_gpu,
    root_cause,
)
from k3train.launch.slurm.client import SlurmJobStatus


class RestartAction(StrEnum):
    """What the supervisor does after an attempt."""

    RESTART = "restart"  # Within the job, on the nodes that it has.
    REQUEUE = "requeue"
    STOP = "stop"
    FAIL = "fail"


@dataclass(frozen=True)
class PastFailure:
    """A failure since the user last started the run, with the last step and checkpoint at that time."""

    kind: str
    message: str
    node: str | None
    step: int
    checkpoint_step: int


@dataclass(frozen=True)
class JobSnapshot:
    """The state of the job and the run when a decision is due."""

    limit: int  # resilience.max_restarts_without_progress
    step: int = 0  # The last that was made.
    checkpoint_step: int = 0
    nodes: int = 1  # Spares included.
    spares: int = 0  # Fit nodes beyond those needed. Below 0, too few are left.
    job: SlurmJobStatus | None = None  # None unless k3train submitted it.
    signal: str | None = None  # The name of the stop signal, if one has come.
    stop_requested: bool = False  # By ``k3 stop``.
    down: frozenset[str] = frozenset()  # The nodes that Slurm has out of service.
    viable: bool = True  # Whether the job can go on at all, which needs its batch host and an engine's nodes.


@dataclass(frozen=True)
class Decision:
    """What to do after an attempt, and why."""

    kind: FailureKind
    action: RestartAction
    reason: str
    cause: Fault | None = None
    exclude: tuple[Fault, ...] = ()  # One for each node that is not to be used again.
    counts: bool = False  # Whether it counts against the limit of restarts without progress.
    backoff: float = 0.0  # Seconds to wait before the restart.
    cleared: tuple[PastFailure, ...] = ()  # Earlier faults that have turned out not to be their nodes'.

    def as_past_failure(self, now: JobSnapshot) -> PastFailure:
        assert self.cause is not None
        return PastFailure(self.kind, self.cause.message, self.cause.node, now.step, now.checkpoint_step)


# What differs between two reports of one error: pids, ports, times, addresses, ids and temporary files.
_INCIDENTAL = re.compile(r"\w*\d\w*|\btmp\w+")
_CERTAIN_TO_REPEAT = (FailureKind.BAD_INPUT, FailureKind.NOT_FINITE, FailureKind.STORAGE_OUTAGE, FailureKind.ENGINE)
_ADVICE = {
    FailureKind.OUT_OF_MEMORY: "Lower train.micro_batch, or spread the model over more ranks.",
    FailureKind.TIME_LIMIT: "Raise slurm.time, or slurm.signal_seconds.",
    FailureKind.HANG: "If a step takes that long, raise resilience.hang_timeout_seconds.",
}
_KERNEL_BUG = (
    "It has done so at the same step on more than one node, so a kernel is at fault and no GPU. "
    "CUDA_LAUNCH_BLOCKING=1 shows which, and kernels.backend=torch may avoid it."
)
# Storage and networks often come back by themselves, so restarts must not be used up in seconds.
_FIRST_BACKOFF_SECONDS = {FailureKind.STORAGE: 15.0, FailureKind.NETWORK: 2.0}
_LONGEST_BACKOFF_SECONDS = 300.0


def decide(faults: Sequence[Fault], past: Sequence[PastFailure], now: JobSnapshot) -> Decision:
    """Decides what follows an attempt.

    `faults` are all that was seen since the ranks last started. There are none if the ranks saved and exited.
    """
    unfit = [fault for fault in faults if fault.seen == Symptom.UNFIT]
    general = _is_general_failure(unfit, faults, now)
    exclude = _nodes_to_exclude([fault for fault in faults if not (general and fault.seen == Symptom.UNFIT)], now)
    slurm_ends_job = now.job not in (None, SlurmJobStatus.RUNNING)
    if now.signal or now.stop_requested or slurm_ends_job or not faults:
        return _decide_interruption(faults, now, exclude)
    if general:
        others = f" {len(unfit) - 1} more of the {now.nodes} nodes failed too." if unfit[1:] else ""
        return Decision(FailureKind.BAD_INPUT, RestartAction.FAIL, f"{str(unfit[0]).rstrip('.')}.{others}", unfit[0])

    cause = root_cause(faults)
    since_progress = _since_progress(past, now)
    kind = classify(cause)
    reason = str(cause)
    alike = [failure for failure in since_progress if failure.kind == kind]  # Earlier failures of the same kind.
    if kind == FailureKind.SPIKE:
        action = RestartAction.RESTART if now.viable and now.spares >= 0 else RestartAction.REQUEUE
        return Decision(kind, action, reason, cause, exclude)
    if kind in _CERTAIN_TO_REPEAT:
        return Decision(kind, RestartAction.FAIL, reason, cause, exclude)
    crashed_again = kind == FailureKind.CRASH and any(_same_error(cause.message, failure.message) for failure in alike)
    if crashed_again or (kind == FailureKind.OUT_OF_MEMORY and alike):
        return _give_up(cause, "It did so twice with no progress between, so it will again.", exclude)
    if earlier := _earlier_failures_of_kernel_bug(cause, faults, alike, now):
        return replace(_give_up(cause, _KERNEL_BUG, exclude), kind=FailureKind.CRASH, cleared=earlier)

    suspect = _is_suspect(cause, alike, past, now) and all(fault.node != cause.node for fault in exclude)
    spares = now.spares
    if suspect:
        exclude += (cause,)
        spares -= 1
    lacks_nodes = not now.viable or spares < 0
    if lacks_nodes and not now.job:
        return _give_up(cause, "No node can take its place.", exclude)
    # It costs nothing to lose a node that was not training.
    counts = lacks_nodes or any(fault.seen not in (Symptom.DEAD, Symptom.UNFIT) for fault in faults)
    if counts and len(since_progress) >= now.limit:
        bound = f"The run has used the {now.limit} restarts of resilience.max_restarts_without_progress."
        return _give_up(cause, bound, exclude)
    # No wait after the first failure of a kind, and then 1, 3, 7, ... times the kind's first backoff.
    backoff = min(_FIRST_BACKOFF_SECONDS.get(kind, 0) * (2 ** len(alike) - 1), _LONGEST_BACKOFF_SECONDS)
    action = RestartAction.REQUEUE if lacks_nodes else RestartAction.RESTART
    return Decision(kind, action, reason, cause, exclude, counts, backoff)


def _is_general_failure(unfit: Sequence[Fault], faults: Sequence[Fault], now: JobSnapshot) -> bool:
    """Whether most nodes have failed their checks, so that the config or the site is at fault, and no node.

    A submitted job's only node may still be broken: if it had other faults, or raised an error that is not k3train's.
    """
    if now.job and len(unfit) == 1:
        is_library_error = bool(unfit[0].types) and "K3Error" not in unfit[0].types
        if len(faults) > 1 or is_library_error:
            return False
    return 2 * len(unfit) > now.nodes


def _nodes_to_exclude(faults: Sequence[Fault], now: JobSnapshot) -> tuple[Fault, ...]:
    """Returns one fault for each dead or unfit node that a submitted job should not use again.

    Silence proves nothing in a job that Slurm is ending, or if most nodes fall silent, since the supervisor is then the
    one cut off. A node is then excluded only if Slurm has it down, or it raised an error.
    """
    gone = {fault.node: fault for fault in faults if now.job and fault.seen in (Symptom.DEAD, Symptom.UNFIT)}
    proves = now.job == SlurmJobStatus.RUNNING and len(gone) <= max(2, now.nodes // 2)
    return tuple(fault for fault in gone.values() if proves or fault.node in now.down or fault.types)


def _same_error(one: str, other: str) -> bool:
    """Whether two messages report the same error, apart from numbers, addresses and temporary names.

    Any two device-side asserts do: any thread and any library may be the first to meet one, and each words it
    differently.
    """
    if DEVICE_ASSERT in one and DEVICE_ASSERT in other:
        return True
    return _INCIDENTAL.sub("", one) == _INCIDENTAL.sub("", other)


def _earlier_failures_of_kernel_bug(
    cause: Fault, faults: Sequence[Fault], alike: Sequence[PastFailure], now: JobSnapshot
) -> tuple[PastFailure, ...]:
    """Returns the earlier failures that show `cause` to be a kernel's bug, or none if they do not.

    A bug stays with its step, and a bad GPU with its node. So the error must have come at one step on several nodes.
    """
    if classify(cause) != FailureKind.GPU or is_broken_gpu(cause) or not KERNEL_OR_GPU.search(cause.message):
        return ()
    earlier = tuple(
        failure
        for failure in alike
        if failure.step == now.step and KERNEL_OR_GPU.search(failure.message) and not BROKEN_GPU.search(failure.message)
    )
    nodes = {failure.node for failure in earlier}
    nodes |= {fault.node for fault in faults if KERNEL_OR_GPU.search(fault.message)}
    return earlier if len(nodes) > 1 else ()


def _is_suspect(cause: Fault, alike: Sequence[PastFailure], past: Sequence[PastFailure], now: JobSnapshot) -> bool:
    """Whether the node of `cause` should be excluded although it passes its preflight.

    An error that moves from node to node is not the nodes' fault. So unless it proves a hardware defect, it must have
    come on this node before, and on no other. After a GPU error the node is excluded even if the job must then be
    requeued. A frozen rank's node is excluded only if there is a spare.
    """
    if now.job and classify(cause) == FailureKind.GPU:
        return is_broken_gpu(cause) or {cause.node} in (
            _nodes_with_ambiguous_gpu_errors(alike),
            _nodes_with_ambiguous_gpu_errors(past),
        )
    return cause.seen == Symptom.FROZEN and {failure.node for failure in alike} == {cause.node} and now.spares > 0


def _nodes_with_ambiguous_gpu_errors(failures: Sequence[PastFailure]) -> set[str | None]:
    """Returns the nodes that have had a GPU error which does not prove the GPU broken."""
    return {
        failure.node
        for failure in failures
        if failure.kind == FailureKind.GPU and not BROKEN_GPU.search(failure.message)
    }


def _give_up(cause: Fault, why: str, exclude: tuple[Fault, ...]) -> Decision:
    """Returns the decision to fail the run, with advice for that kind of failure."""
    kind = classify(cause)
    return Decision(
        kind, RestartAction.FAIL, f"{str(cause).rstrip('.')}. {why} {_ADVICE.get(kind, '')}".strip(), cause, exclude
    )


def _decide_interruption(faults: Sequence[Fault], now: JobSnapshot, exclude: tuple[Fault, ...]) -> Decision:
    """Decides for ranks that a person, a signal or Slurm has ended, whether or not they managed to save."""
    signal = now.signal or "a signal to one rank"
    if now.stop_requested:
        return Decision(FailureKind.USER_STOP, RestartAction.STOP, "k3 stop", exclude=exclude)
    if now.job in (None, SlurmJobStatus.CANCELLED):
        return Decision(FailureKind.USER_STOP, RestartAction.STOP, "scancel" if now.job else signal, exclude=exclude)
    lost = [fault for fault in faults if classify(fault) == FailureKind.NODE]
    if lost and now.job == SlurmJobStatus.REQUEUED:  # Slurm has requeued the job for a failed node (NODE_FAIL).
        return Decision(FailureKind.NODE, RestartAction.REQUEUE, str(lost[0]), lost[0], exclude, counts=True)
    # SIGUSR2 is Slurm's warning that the time limit is near.
    if now.job == SlurmJobStatus.TIMED_OUT or (now.signal == "SIGUSR2" and now.job == SlurmJobStatus.RUNNING):
        return Decision(FailureKind.TIME_LIMIT, RestartAction.REQUEUE, signal, exclude=exclude)
    return Decision(FailureKind.PREEMPTED, RestartAction.REQUEUE, signal, exclude=exclude)


def _since_progress(past: Sequence[PastFailure], now: JobSnapshot) -> list[PastFailure]:
    """Returns the failures since the run last made progress.

    Progress is a step or a checkpoint beyond all before it. Re-running steps is none.
    """
    failures: list[PastFailure] = []
    step = -1
    checkpoint_step = -1
    # The present is appended as if it were a failure, to see whether there was progress since the last one.
    for failure in (*past, PastFailure("", "", None, now.step, now.checkpoint_step)):
        if failure.step > step or failure.checkpoint_step > checkpoint_step:
            failures = []
        step = max(step, failure.step)
        checkpoint_step = max(checkpoint_step, failure.checkpoint_step)
        failures.append(failure)
    return failures[:-1]
