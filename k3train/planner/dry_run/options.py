"""What a rehearsal assumes, and how it fails."""

from __future__ import annotations

from dataclasses import dataclass

from k3train.errors import K3Error

PICTURE_PATCHES = 32  # Along each side.
TRAINER = "k3train.orchestrator.lm_module:LMTrainModule"


class RehearsalFault(K3Error):
    """The job would fail."""


@dataclass(frozen=True)
class DryRunOptions:
    gpu: bool
    forms: str
    imbalance: float
    borrowed: int | None
    media_share: float
    pipeline_ranks: tuple[int, ...]
    processes: int
    trainer: str = TRAINER  # By name, since the caller has no torch, and the class may be of a higher floor.
