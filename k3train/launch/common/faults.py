"""Faults of ranks and nodes: how each showed itself, what kind of failure it is, and which one caused the others."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Symptom(StrEnum):
    """How a fault showed itself."""

    LOST = "lost"  # A node's agent went away.
    DEAD = "dead"  # A node's agent went away and did not come back.
    UNFIT = "unfit"  # A node failed its preflight, or never started.
    KILLED = "killed"  # A rank's process ended without reporting an exception.
    FROZEN = "frozen"  # A rank that is stopped, does not answer, or is stuck in its own work.
    OVERDUE = "overdue"  # A rank that is past its deadline, but may only be waiting for another.
    RAISED = "raised"  # A rank raised an exception.
    TIMED_OUT = "timed_out"  # The job's last start was killed at its time limit.


class FailureKind(StrEnum):
    """The class of a failure. Kinds are listed from likeliest cause to likeliest consequence.

    One rank's failure makes a thousand others report a hang or a network error, so those come last.
    """

    USER_STOP = "user_stop"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    SPIKE = "spike"  # The ranks have exited to roll back to a checkpoint from before a loss spike.
    BAD_INPUT = "bad_input"
    NOT_FINITE = "not_finite"
    STORAGE_OUTAGE = "storage_outage"
    ENGINE = "engine"  # All engines that the job starts have been given up.
    NODE = "node"
    GPU = "gpu"
    OUT_OF_MEMORY = "out_of_memory"
    KILLED = "killed"
    STORAGE = "storage"
    CRASH = "crash"
    HANG = "hang"
    NETWORK = "network"
    ANOMALY = "anomaly"  # No rank failed, but the run ended with a spike, divergence or corruption unresolved.


@dataclass(frozen=True)
class Fault:
    """One thing that went wrong, as a rank, an agent or the supervisor saw it."""

    seen: str  # A `Symptom`.
    message: str  # Worded to follow the name of the rank or node, unless it is a `K3Error`'s.
    node: str | None = None
    rank: int | None = None
    time: float = 0.0
    types: Sequence[str] = ()  # The names of the exception's class and its bases.
    in_compiler: bool = False  # Whether Triton or torch.compile raised it.
    missing: str | None = None  # A file that the rank did not find.

    def __str__(self) -> str:
        if "K3Error" in self.types or self.node is None:
            return self.message
        who = self.node if self.rank is None else f"rank {self.rank} on {self.node}"
        return f"{who} {self.message}"


# Errors that prove a hardware defect.
BROKEN_GPU = re.compile(
    r"\bECC\b|ECC_UNCORRECTABLE|ECCUncorrectable|\bXid\b|fallen off the bus|GPU is lost|GPU requires reset"
    r"|NVLink(?! SHARP)|NVLINK_UNCORRECTABLE|no CUDA-capable device|busy or unavailable"
)
# Errors that a kernel's bug and a bad GPU can both cause. Which of these texts appears depends on the next CUDA call.
KERNEL_OR_GPU = re.compile(
    r"illegal memory access|misaligned address|illegal instruction|launch failure|invalid program counter"
    r"|hardware stack error|global/shared address space|STATUS_EXECUTION_FAILED|CUBLAS_STATUS_INTERNAL_ERROR"
)
DEVICE_ASSERT = "device-side assert"
# The first that matches counts: NCCL reports out of memory as an "unhandled cuda error", and all its errors say NCCL.
_BY_TEXT = {
    FailureKind.CRASH: (
        rf"{DEVICE_ASSERT}|no kernel image|kernel image is invalid|invalid configuration argument"
        r"|too many resources requested|CUBLAS_STATUS_(NOT_SUPPORTED|INVALID_VALUE)"
    ),
    FailureKind.OUT_OF_MEMORY: (
        r"(?i)out.of.memory|can't allocate memory|Cannot allocate memory|ALLOC(ATION)?_FAILED|bad_alloc|MemoryError"
        r"|Failed to (CUDA (host )?)?[cm]?alloc\b|shared memory segment.*No space left|failed to extend /dev/shm"
    ),
    FailureKind.GPU: (
        rf"{BROKEN_GPU.pattern}|{KERNEL_OR_GPU.pattern}|CUDA error|CUDA driver|Cuda failure|unhandled cuda error"
        r"|Triton Error \[CUDA\]|CUBLAS_STATUS|CUDNN_STATUS"
    ),
    FailureKind.NETWORK: r"(?i)nccl|gloo|TCPStore|connection (closed|reset|refused)|broken pipe|socket time ?out",
}
NO_ENGINE = "NoEngine"  # Stands in a fault's `types`.
_BY_TYPE = {
    NO_ENGINE: FailureKind.ENGINE,
    "RollingBack": FailureKind.SPIKE,
    "NotFinite": FailureKind.NOT_FINITE,
    "StorageOutage": FailureKind.STORAGE_OUTAGE,
    "K3Error": FailureKind.BAD_INPUT,
    "MemoryError": FailureKind.OUT_OF_MEMORY,
    "OutOfMemoryError": FailureKind.OUT_OF_MEMORY,
}


def classify(fault: Fault) -> FailureKind:
    """Returns the kind of failure, from the fault's symptom, then its exception's classes, then its text."""
    if fault.seen in (Symptom.LOST, Symptom.DEAD, Symptom.UNFIT):
        return FailureKind.NODE
    if fault.seen == Symptom.TIMED_OUT:
        return FailureKind.TIME_LIMIT
    if fault.seen in (Symptom.FROZEN, Symptom.OVERDUE):
        return FailureKind.HANG
    if fault.seen == Symptom.KILLED:
        by_text = _class_by_text(fault.message) if fault.message.startswith("was aborted") else None
        return by_text or FailureKind.KILLED
    for name, kind in _BY_TYPE.items():
        if name in fault.types:
            return kind
    if "OSError" in fault.types and not {"ConnectionError", "FileNotFoundError", "PermissionError"} & {*fault.types}:
        return FailureKind.OUT_OF_MEMORY if "Cannot allocate memory" in fault.message else FailureKind.STORAGE
    return _class_by_text(fault.message) or (FailureKind.NETWORK if "DistError" in fault.types else FailureKind.CRASH)


def _class_by_text(message: str) -> FailureKind | None:
    return next((kind for kind, pattern in _BY_TEXT.items() if re.search(pattern, message)), None)


def is_broken_gpu(fault: Fault) -> bool:
    """Whether the fault proves a hardware defect by itself, as an ECC error does."""
    return classify(fault) == FailureKind.GPU and BROKEN_GPU.search(fault.message) is not None


def blame_order(fault: Fault) -> tuple[int, ...]:
    """Returns a sort key. Of two faults, the one with the lower key is more likely to have caused the other.

    Faults go by their kind. Within a kind, a proven hardware defect comes first and a merely overdue rank last.
    """
    return list(FailureKind).index(classify(fault)), not is_broken_gpu(fault), fault.seen == Symptom.OVERDUE


def root_cause(faults: Sequence[Fault]) -> Fault:
    """Returns the fault that most likely caused the others: the lowest in `blame_order`, and then the earliest.

    A rank that ends frees memory that its node's other GPUs have mapped. So a later GPU error on that node is taken for
    a consequence and comes last, unless it proves a hardware defect.
    """
    first_end: dict[str | None, float] = {}
    for fault in faults:
        if classify(fault) in (FailureKind.OUT_OF_MEMORY, FailureKind.KILLED, FailureKind.CRASH):
            first_end[fault.node] = min(fault.time, first_end.get(fault.node, math.inf))

    def is_consequence(fault: Fault) -> bool:
        comes_later = fault.time > first_end.get(fault.node, math.inf)
        return comes_later and classify(fault) == FailureKind.GPU and not is_broken_gpu(fault)

    return min(faults, key=lambda fault: (is_consequence(fault), blame_order(fault), fault.time))
