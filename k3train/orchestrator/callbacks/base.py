"""The base class of callbacks. This module does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from k3train.config import Config
    from k3train.orchestrator.train_module import TrainModule
    from k3train.parallel.mesh import Mesh
    from k3train.parallel.parallelize import ParallelModel
    from k3train.rundir.reporter import RankReporter

Metrics = dict[str, Any]


class TrainerView(Protocol):
    """What a callback may use of the `Trainer`."""

    config: Config
    mesh: Mesh
    """The process groups: `world`, `dp`, `tp`, `cp`, `pp` and `ep`, each with `rank`, `size` and `all_reduce`."""
    module: TrainModule
    model: ParallelModel
    """This rank's part of the model. `weights` has its float32 shards by name, and `gradients()` their gradients."""
    reporter: RankReporter
    rank: int
    world_size: int
    device: torch.device
    run_dir: Path
    step: int
    """The step under way, counted from 1. In `pre_train` it is the last step done, which is 0 in a new run."""
    is_warmup_step: bool
    """Whether this is the first step of the process or of a training phase, which also compiles and allocates."""


class Callback:
    """Code that runs around each training step. Subclass it, override any hooks, and name it in ``train.callbacks``.

    Every rank has an instance and calls every hook, so a hook may use collectives. The hooks are listed in the order in
    which they run. An exception in one fails the attempt (this start of the run), as any bug in the step does.
    """

    def pre_train(self, trainer: TrainerView) -> None:
        """Runs once in each process, when the model has its weights and after any `load_state_dict`."""

    def pre_step(self, trainer: TrainerView) -> None:
        """Runs before a step reads its batch."""

    def pre_optim_step(self, trainer: TrainerView) -> None:
        """Runs when the gradients are complete, before they are clipped and applied."""

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        """Runs straight after the update, before validation. No other hook may change the weights."""

    def post_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        """Runs after the update and any validation. The numbers that rank 0 adds to `metrics` are recorded."""

    def post_record(self, trainer: TrainerView, metrics: Metrics) -> None:
        """Runs when the step is in ``metrics.jsonl``, before its checkpoint is saved."""

    def close(self) -> None:
        """Runs when training finishes or is stopped, before the last save. It does not run after a crash."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that a checkpoint keeps. Rank 0's is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores, on every rank, what `state_dict` returned on rank 0."""
