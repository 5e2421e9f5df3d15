"""The options of a rehearsal, which is a dry run of a job on fake tensors, and the error that it raises."""

from __future__ import annotations

from dataclasses import dataclass

from k3train.errors import K3Error

IMAGE_PATCHES = 32  # The patches along each side of an assumed image.
TRAINER = "k3train.orchestrator.lm_module:LMTrainModule"


class RehearsalFault(K3Error):
    """The rehearsal has found that the job would fail."""


@dataclass(frozen=True)
class DryRunOptions:
    """The arguments of `rehearse`, with their defaults resolved. `processes` ranks are rehearsed at a time."""

    gpu: bool
    forms: str  # The kernel backend: "triton" or "torch".
    imbalance: float  # Without balanced experts, the rank's load of token-expert pairs divided by the mean.
    borrowed: int | None  # With balanced experts, how many a rank copies in each layer. None is as many as it can.
    media_share: float  # The share of the tokens that stand for images.
    pipeline_ranks: tuple[int, ...]
    processes: int
    trainer: str = TRAINER  # The `TrainModule` class. It is given by name, since the caller has no torch.
    measured: bool = True  # Whether to measure memory and traffic, and to plan a checkpoint.
    traced: bool = False  # Whether to record the trace from which the step is timed.
