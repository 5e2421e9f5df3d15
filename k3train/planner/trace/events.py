"""What a rank asks of its GPU in a step, in the order in which its threads ask for it.

Every event but a `HostWait` is queued on a *stream*, which runs its events one after another, as in CUDA. Each process
group has a stream of its own, as in NCCL. Events hold sizes and no times, so one trace can be priced for any GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from k3train.config import Config
from k3train.config.phases import PhaseSettings
from k3train.planner.trace.slots import Slot, SlotKind

COMPUTE_STREAM = 0


class Origin(NamedTuple):
    """The code that caused an event."""

    site: str  # As "model/moe.py:70 forward", "fsdp FUNCTION" or "autograd NODE".
    part: str  # "forward", "replay" (a recomputation) or "backward". Outside the passes it is "forward".


class Operand(NamedTuple):
    """A tensor that a kernel reads or writes."""

    shape: tuple[int, ...]
    dtype: str


class Work(NamedTuple):
    """What a kernel has to do."""

    # "matmul", "grouped_matmul", "attention", "attention_backward", "kda", or "memory" if only its bytes count.
    kind: str
    bytes: int  # Read from and written to the GPU's memory.
    flops: int = 0
    precision: str = "bfloat16"  # Of the products: "bfloat16", "float8", "tf32" or "float32".


class Kernel(NamedTuple):
    """One of torch's operators, or one launch of a Triton kernel."""

    stream: int
    name: str
    origin: Origin
    work: Work
    reads: tuple[Operand, ...] = ()  # For a Triton kernel, all its tensors.
    writes: tuple[Operand, ...] = ()
    triton: bool = False


class HostCopy(NamedTuple):
    """A copy between the GPU's memory and the host's."""

    stream: int
    origin: Origin
    bytes: int
    to_host: bool


class Collective(NamedTuple):
    """A collective, or one batch of sends and receives. Ranks are global.

    An all-to-all and a batch exchange with each peer directly, and list (peer, bytes) in `sent` and `received`. The
    others go around the `ring` of their group's ranks, in which this rank sends and receives `ring_bytes`.
    """

    stream: int
    name: str
    origin: Origin
    axis: str
    sent: tuple[tuple[int, int], ...] = ()
    received: tuple[tuple[int, int], ...] = ()
    ring: tuple[int, ...] = ()
    ring_bytes: int = 0

    @property
    def between_stages(self) -> bool:
        """Whether it carries activations or their gradients along the pipeline."""
        return self.axis == "pp" and self.name == "send_receive"


class Wait(NamedTuple):
    """Holds `stream` until the stream `other` has finished its first `position` events."""

    stream: int
    other: int
    position: int


class HostWait(NamedTuple):
    """Holds the host, and so all later events, until the stream `other` has finished its first `position` events."""

    other: int
    position: int


class Section(NamedTuple):
    """Begins a part of the step: `SETUP`, a slot of the schedule, `UPDATE`, or None for a slot that is not timed."""

    label: SlotKind | str | None
    stream: int = COMPUTE_STREAM


class PassPoint(NamedTuple):
    """The point at which a pass of this `kind` "waits" for its input from another stage, or "ends"."""

    kind: str
    what: str
    stream: int = COMPUTE_STREAM


SETUP = "setup"
UPDATE = "update"
Event = Kernel | HostCopy | Collective | Wait | HostWait | Section | PassPoint


@dataclass(frozen=True)
class RankTrace:
    """The events of the first GPU of one pipeline rank, in a step that has one slot of every kind."""

    pipeline_rank: int
    rank: int
    events: list[Event]
    slots: Sequence[Slot] = ()  # Of the whole step.

    def sections(self) -> dict[SlotKind | str, list[Event]]:
        """Returns the events of each timed section."""
        found: dict[SlotKind | str, list[Event]] = {}
        current: list[Event] = []
        for event in self.events:
            if isinstance(event, Section):
                current = [] if event.label is None else found.setdefault(event.label, [])
            else:
                current.append(event)
        return found


@dataclass(frozen=True)
class StepTrace:
    """The traces of some or all pipeline ranks, in one training phase."""

    config: Config
    phase: PhaseSettings
    media_share: float
    ranks: list[RankTrace]
