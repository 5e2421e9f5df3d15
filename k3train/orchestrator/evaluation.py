"""A rank's part of ``k3 eval``: the loss of a checkpoint, or of a Hugging Face folder, on any dataset."""

from __future__ import annotations

from typing import Any

from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.config.phases import phase_at
from k3train.data.loader import Loader
from k3train.data.state import DataState
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.orchestrator.train_module import model_shards
from k3train.orchestrator.validation import validation_loss
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.rundir.reporter import RankReporter


def load_model(config: Config, mesh: Mesh, reporter: RankReporter, checkpoint: Checkpoint | None) -> ParallelModel:
    """Returns this rank's part of the model in `checkpoint`, or else in ``model.pretrained``."""
    reader = CheckpointReader(checkpoint) if checkpoint else None
    KernelSelection(config, mesh, reporter, in_run=False).settle(reader.state if reader else None)
    model = ParallelModel(config, mesh)
    if reader:
        reader.fill(model_shards(model))
    else:
        fill_first_weights(model)
    return model


def evaluate(
    config: Config, mesh: Mesh, reporter: RankReporter, checkpoint: Checkpoint | None, sequences: int | None
) -> dict[str, Any]:
    """Returns the step, the mean loss and the count of targets. Without `checkpoint`, it loads ``model.pretrained``."""
    model = load_model(config, mesh, reporter, checkpoint)
    # The loader starts at step 0, with nothing read. Only its validation batches are used.
    loader = Loader(config, DataState(), 0, mesh.dp.rank, mesh.dp.size)
    timeout = config.resilience.hang_timeout(warming_up=True)
    phase = phase_at(config, 1)
    batches = loader.validation(phase, sequences, phase.micro_batch)
    loss, tokens = validation_loss(
        model, batches, lambda: reporter.set_deadline("main", "a batch", timeout), qat=phase.qat
    )
    loader.close()
    return {"step": checkpoint.step if checkpoint else None, "loss": loss, "tokens": tokens}
