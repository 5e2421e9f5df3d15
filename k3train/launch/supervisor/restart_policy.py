"""The restart policy: from what was seen to what is done. It reads no clock, file or process."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum


class Symptom(StrEnum):
    """How a fault showed itself."""

    LOST = "lost"  # A node's agent went away.
    DEAD = "dead"  # And it did not come back.
    UNFIT = "unfit"  # A node failed its preflight, or never started.
    KILLED = "killed"
    FROZEN = "frozen"  # A rank that is stopped, does not answer, or is stuck in its own work.
    OVERDUE = "overdue"  # A rank that may only be waiting for another.
    RAISED = "raised"
    TIMED_OUT = "timed_out"  # The job's last start was killed at its time limit.


class FailureKind(StrEnum):
    """In the order of blame: one failure makes a thousand other ranks report the last."""

    USER_STOP = "user_stop"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    SPIKE = "spike"  # The ranks have left for a rollback.
    BAD_INPUT = "bad_input"
    NOT_FINITE = "not_finite"
    STORAGE_OUTAGE = "storage_outage"
    NODE = "node"
    GPU = "gpu"
    OUT_OF_MEMORY = "out_of_memory"
    KILLED = "killed"
    STORAGE = "storage"
    CRASH = "crash"
    HANG = "hang"
    NETWORK = "network"
    ANOMALY = "anomaly"  # No rank failed, but the last step was made with a spike, divergence or corruption open.


class RestartAction(StrEnum):
    RESTART = "restart"  # On the nodes at hand.
    REQUEUE = "requeue"
    STOP = "stop"
    FAIL = "fail"


class SlurmJobStatus(StrEnum):
    """What Slurm is doing with the run's own job."""

    RUNNING = "running"
    TIMED_OUT = "timed_out"
    PREEMPTED = "preempted"
    REQUEUED = "requeued"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Fault:
    seen: str
    message: str
    node: str | None = None
    rank: int | None = None
    time: float = 0.0
    types: Sequence[str] = ()  # The names of the exception's class and its bases.
    in_compiler: bool = False  # Whether Triton or torch.compile raised it.
    missing: str | None = None  # A file that the rank did not find.

    def __str__(self) -> str:
        if "K3Error" in self.types or self.node is None:
            return self.message
        return f"{self.node if self.rank is None else f'rank {self.rank} on {self.node}'} {self.message}"


@dataclass(frozen=True)
class PastFailure:
    """An earlier failure since the user last started the run, with how far the run had come."""

    kind: str
    message: str
    node: str | None
    step: int
    checkpoint_step: int


@dataclass(frozen=True)
class JobSnapshot:
    limit: int  # Of restarts without progress.
    step: int = 0
    checkpoint_step: int = 0
    nodes: int = 1
    spares: int = 0  # Fit nodes beyond those needed. Below 0, too few are left.
    job: SlurmJobStatus | None = None  # Nothing, unless k3train submitted it.
    signal: str | None = None
    stop_requested: bool = False
    down: frozenset[str] = frozenset()  # The nodes that Slurm has out of service.
    viable: bool = True  # Whether the job can go on at all, which it cannot without its batch host.


@dataclass(frozen=True)
class Decision:
    kind: FailureKind
    action: RestartAction
    reason: str
    cause: Fault | None = None
    exclude: tuple[Fault, ...] = ()  # One for each node that is not to be used again.
    counts: bool = False  # Whether it is a strike.
    pause: float = 0.0
    cleared: tuple[PastFailure, ...] = ()  # Earlier faults that have turned out not to be their nodes'.

    def strike(self, now: JobSnapshot) -> PastFailure:
        assert self.cause is not None
        return PastFailure(self.kind, self.cause.message, self.cause.node, now.step, now.checkpoint_step)


_BROKEN_GPU = re.compile(
    r"\bECC\b|ECC_UNCORRECTABLE|ECCUncorrectable|\bXid\b|fallen off the bus|GPU is lost|GPU requires reset"
    r"|NVLink(?! SHARP)|NVLINK_UNCORRECTABLE|no CUDA-capable device|busy or unavailable"
)
# A kernel's bug and a bad GPU both give these, and which of them it is depends on the call that comes next.
_KERNEL_OR_GPU = re.compile(
    r"illegal memory access|misaligned address|illegal instruction|launch failure|invalid program counter"
    r"|hardware stack error|global/shared address space|STATUS_EXECUTION_FAILED|CUBLAS_STATUS_INTERNAL_ERROR"
)
_DEVICE_ASSERT = "device-side assert"
# The first that matches counts: NCCL calls its want of memory an "unhandled cuda error", and names itself in all.
_BY_TEXT = {
    FailureKind.CRASH: (
        rf"{_DEVICE_ASSERT}|no kernel image|kernel image is invalid|invalid configuration argument"
        r"|too many resources requested|CUBLAS_STATUS_(NOT_SUPPORTED|INVALID_VALUE)"
    ),
    FailureKind.OUT_OF_MEMORY: (
        r"(?i)out.of.memory|can't allocate memory|Cannot allocate memory|ALLOC(ATION)?_FAILED|bad_alloc|MemoryError"
        r"|Failed to (CUDA (host )?)?[cm]?alloc\b|shared memory segment.*No space left|failed to extend /dev/shm"
    ),
    FailureKind.GPU: (
        rf"{_BROKEN_GPU.pattern}|{_KERNEL_OR_GPU.pattern}|CUDA error|CUDA driver|Cuda failure|unhandled cuda error"
        r"|Triton Error \[CUDA\]|CUBLAS_STATUS|CUDNN_STATUS"
    ),
    FailureKind.NETWORK: r"(?i)nccl|gloo|TCPStore|connection (closed|reset|refused)|broken pipe|socket time ?out",
}
# What differs between two reports of one error: pids, ports, times, addresses, ids and temporary files.
_INCIDENTAL = re.compile(r"\w*\d\w*|\btmp\w+")
_BY_TYPE = {
    "RollingBack": FailureKind.SPIKE,
    "NotFinite": FailureKind.NOT_FINITE,
    "StorageOutage": FailureKind.STORAGE_OUTAGE,
    "K3Error": FailureKind.BAD_INPUT,
    "MemoryError": FailureKind.OUT_OF_MEMORY,
    "OutOfMemoryError": FailureKind.OUT_OF_MEMORY,
}
_CERTAIN_TO_REPEAT = (FailureKind.BAD_INPUT, FailureKind.NOT_FINITE, FailureKind.STORAGE_OUTAGE)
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
_FIRST_PAUSE_SECONDS = {FailureKind.STORAGE: 15.0, FailureKind.NETWORK: 2.0}
_LONGEST_PAUSE_SECONDS = 300.0


def classify(fault: Fault) -> FailureKind:
    if fault.seen in (Symptom.LOST, Symptom.DEAD, Symptom.UNFIT):
        return FailureKind.NODE
    if fault.seen == Symptom.TIMED_OUT:
        return FailureKind.TIME_LIMIT
    if fault.seen in (Symptom.FROZEN, Symptom.OVERDUE):
        return FailureKind.HANG
    if fault.seen == Symptom.KILLED:
        by_text = _class_by_text(fault.message) if fault.message.startswith("was aborted") else None
        return by_text or FailureKind.KILLED
    if by_type := next((kind for name, kind in _BY_TYPE.items() if name in fault.types), None):
        return by_type
    if "OSError" in fault.types and not {"ConnectionError", "FileNotFoundError", "PermissionError"} & {*fault.types}:
        return FailureKind.OUT_OF_MEMORY if "Cannot allocate memory" in fault.message else FailureKind.STORAGE
    return _class_by_text(fault.message) or (FailureKind.NETWORK if "DistError" in fault.types else FailureKind.CRASH)


def _class_by_text(message: str) -> FailureKind | None:
    return next((kind for kind, pattern in _BY_TEXT.items() if re.search(pattern, message)), None)


def _is_broken_gpu(fault: Fault) -> bool:
    return classify(fault) == FailureKind.GPU and _BROKEN_GPU.search(fault.message) is not None


def gravity(fault: Fault) -> tuple[int, ...]:
    """A fault's place in the order of blame. Of two faults, the lower is more likely to have caused the other."""
    return list(FailureKind).index(classify(fault)), not _is_broken_gpu(fault), fault.seen == Symptom.OVERDUE


def root_cause(faults: Sequence[Fault]) -> Fault:
    """The gravest fault, and of several the first.

    A rank that ends takes away memory that its node's other GPUs have mapped, so their errors after that do not count.
    """
    first_end: dict[str | None, float] = {}
    for fault in faults:
        if classify(fault) in (FailureKind.OUT_OF_MEMORY, FailureKind.KILLED, FailureKind.CRASH):
            first_end[fault.node] = min(fault.time, first_end.get(fault.node, math.inf))

    def is_consequence(fault: Fault) -> bool:
        comes_later = fault.time > first_end.get(fault.node, math.inf)
        return comes_later and classify(fault) == FailureKind.GPU and not _is_broken_gpu(fault)

    return min(faults, key=lambda fault: (is_consequence(fault), gravity(fault), fault.time))


def decide(faults: Sequence[Fault], past: Sequence[PastFailure], now: JobSnapshot) -> Decision:
    """`faults` are all that was seen since the ranks last started. There are none if they saved and left."""
    unfit = [fault for fault in faults if fault.seen == Symptom.UNFIT]
    # When most nodes fail their checks, the fault is not theirs. A job's only node may still be broken.
    broken = now.job and len(unfit) == 1 and (len(faults) > 1 or (unfit[0].types and "K3Error" not in unfit[0].types))
    general = 2 * len(unfit) > now.nodes and not broken
    exclude = _out_of_use([fault for fault in faults if not (general and fault.seen == Symptom.UNFIT)], now)
    if now.signal or now.stop_requested or not faults or now.job not in (None, SlurmJobStatus.RUNNING):
        return _interrupted(faults, now, exclude)
    if general:
        others = f" {len(unfit) - 1} more of the {now.nodes} nodes failed too." if unfit[1:] else ""
        return Decision(FailureKind.BAD_INPUT, RestartAction.FAIL, f"{str(unfit[0]).rstrip('.')}.{others}", unfit[0])

    cause = root_cause(faults)
    fruitless = _since_progress(past, now)
    kind = classify(cause)
    reason = str(cause)
    alike = [strike for strike in fruitless if strike.kind == kind]
    if kind == FailureKind.SPIKE:
        action = RestartAction.RESTART if now.viable and now.spares >= 0 else RestartAction.REQUEUE
        return Decision(kind, action, reason, cause, exclude)
    if kind in _CERTAIN_TO_REPEAT:
        return Decision(kind, RestartAction.FAIL, reason, cause, exclude)
    crashed_again = kind == FailureKind.CRASH and any(_same_error(cause.message, strike.message) for strike in alike)
    if crashed_again or (kind == FailureKind.OUT_OF_MEMORY and alike):
        return _give_up(cause, "It did so twice with no progress between, so it will again.", exclude)
    if earlier := _same_bug_before(cause, faults, alike, now):
        return replace(_give_up(cause, _KERNEL_BUG, exclude), kind=FailureKind.CRASH, cleared=earlier)

    suspect = _is_suspect(cause, alike, past, now) and all(fault.node != cause.node for fault in exclude)
    exclude += (cause,) if suspect else ()
    short = not now.viable or now.spares < suspect
    if short and not now.job:
        return _give_up(cause, "No node can take its place.", exclude)
    # It costs nothing to lose a node that was not training.
    counts = short or any(fault.seen not in (Symptom.DEAD, Symptom.UNFIT) for fault in faults)
    if counts and len(fruitless) >= now.limit:
        bound = f"The run has used the {now.limit} restarts of resilience.max_restarts_without_progress."
        return _give_up(cause, bound, exclude)
    pause = min(_FIRST_PAUSE_SECONDS.get(kind, 0) * (2 ** len(alike) - 1), _LONGEST_PAUSE_SECONDS)
    return Decision(
        kind, RestartAction.REQUEUE if short else RestartAction.RESTART, reason, cause, exclude, counts, pause
    )


def _out_of_use(faults: Sequence[Fault], now: JobSnapshot) -> tuple[Fault, ...]:
    """Silence proves nothing in a job that Slurm is ending, or if most nodes fall silent: the supervisor is cut off."""
    gone = {fault.node: fault for fault in faults if now.job and fault.seen in (Symptom.DEAD, Symptom.UNFIT)}
    proves = now.job == SlurmJobStatus.RUNNING and len(gone) <= max(2, now.nodes // 2)
    return tuple(fault for fault in gone.values() if proves or fault.node in now.down or fault.types)


def _same_error(one: str, other: str) -> bool:
    """A device-side assert has many wordings, since any thread and any library may be the first to meet it."""
    if _DEVICE_ASSERT in one and _DEVICE_ASSERT in other:
        return True
    return _INCIDENTAL.sub("", one) == _INCIDENTAL.sub("", other)


def _same_bug_before(
    cause: Fault, faults: Sequence[Fault], alike: Sequence[PastFailure], now: JobSnapshot
) -> tuple[PastFailure, ...]:
    """The earlier strikes of a kernel's bug, if `cause` is one. A bug stays with its step, a bad GPU with its node."""
    if classify(cause) != FailureKind.GPU or _is_broken_gpu(cause) or not _KERNEL_OR_GPU.search(cause.message):
        return ()
    earlier = tuple(
        strike
        for strike in alike
        if strike.step == now.step and _KERNEL_OR_GPU.search(strike.message) and not _BROKEN_GPU.search(strike.message)
    )
    nodes = {strike.node for strike in earlier}
    nodes |= {fault.node for fault in faults if _KERNEL_OR_GPU.search(fault.message)}
    return earlier if len(nodes) > 1 else ()


def _is_suspect(cause: Fault, alike: Sequence[PastFailure], past: Sequence[PastFailure], now: JobSnapshot) -> bool:
    """A node that passes its preflight and yet is at fault. Only a GPU is worth a return to the queue.

    What moves from node to node is not theirs, so an error that proves nothing by itself must have come nowhere else.
    """
    if now.job and classify(cause) == FailureKind.GPU:
        return _is_broken_gpu(cause) or {cause.node} in (_doubtful_nodes(alike), _doubtful_nodes(past))
    return cause.seen == Symptom.FROZEN and {strike.node for strike in alike} == {cause.node} and now.spares > 0


def _doubtful_nodes(strikes: Sequence[PastFailure]) -> set[str | None]:
    """Those that have had a GPU error which does not prove the GPU broken."""
    return {
        strike.node for strike in strikes if strike.kind == FailureKind.GPU and not _BROKEN_GPU.search(strike.message)
    }


def _give_up(cause: Fault, why: str, exclude: tuple[Fault, ...]) -> Decision:
    kind = classify(cause)
    return Decision(
        kind, RestartAction.FAIL, f"{str(cause).rstrip('.')}. {why} {_ADVICE.get(kind, '')}".strip(), cause, exclude
    )


def _interrupted(faults: Sequence[Fault], now: JobSnapshot, exclude: tuple[Fault, ...]) -> Decision:
    """Someone wants the ranks gone, whether or not they managed to save."""
    signal = now.signal or "a signal to one rank"
    if now.stop_requested:
        return Decision(FailureKind.USER_STOP, RestartAction.STOP, "k3 stop", exclude=exclude)
    if now.job in (None, SlurmJobStatus.CANCELLED):
        return Decision(FailureKind.USER_STOP, RestartAction.STOP, "scancel" if now.job else signal, exclude=exclude)
    lost = [fault for fault in faults if classify(fault) == FailureKind.NODE]
    if lost and now.job == SlurmJobStatus.REQUEUED:  # NODE_FAIL
        return Decision(FailureKind.NODE, RestartAction.REQUEUE, str(lost[0]), lost[0], exclude, counts=True)
    if now.job == SlurmJobStatus.TIMED_OUT or (now.signal == "SIGUSR2" and now.job == SlurmJobStatus.RUNNING):
        return Decision(FailureKind.TIME_LIMIT, RestartAction.REQUEUE, signal, exclude=exclude)
    return Decision(FailureKind.PREEMPTED, RestartAction.REQUEUE, signal, exclude=exclude)


def _since_progress(past: Sequence[PastFailure], now: JobSnapshot) -> list[PastFailure]:
    """Progress is a step or a checkpoint beyond all before it. Replaying steps is none."""
    strikes: list[PastFailure] = []
    step = checkpoint_step = -1
    for strike in (*past, PastFailure("", "", None, now.step, now.checkpoint_step)):
        if strike.step > step or strike.checkpoint_step > checkpoint_step:
            strikes = []
        step = max(step, strike.step)
        checkpoint_step = max(checkpoint_step, strike.checkpoint_step)
        strikes.append(strike)
    return strikes[:-1]
