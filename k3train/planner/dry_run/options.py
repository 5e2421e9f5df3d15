"""The assumptions of a rehearsal, and its error."""

from __future__ import annotations

from dataclasses import dataclass

from k3train.errors import K3Error

IMAGE_PATCHES = 32  # Along each side.
TRAINER = "k3train.orchestrator.lm_module:LMTrainModule"


class RehearsalFault(K3Error):
    """The rehearsal has found that the job would fail."""


@dataclass(frozen=True)
class DryRunOptions:
    """The arguments of `rehearse`, with their defaults resolved. `processes` ranks are rehearsed at a time."""

    gpu: bool
    forms: str
    imbalance: float
    borrowed: int | None
    media_share: float
    pipeline_ranks: tuple[int, ...]
    processes: int
    trainer: str = TRAINER  # The `TrainModule` class. It is given by name, since the caller has no torch.
