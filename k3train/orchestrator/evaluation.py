"""A rank's part of ``k3 eval``: the loss of a checkpoint, or of a Hugging Face folder, on any dataset."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from k3train.checkpoint.coordination import read_once
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.tiers import Checkpoint
from k3train.config import Config
from k3train.config.phases import phase_at
from k3train.data.loader import Loader
from k3train.data.state import DataState
from k3train.data.token_bytes import token_bytes
from k3train.data.validation import ValidationPlan, named_sets
from k3train.orchestrator.init_weights import fill_base, fill_first_weights
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.orchestrator.train_module import model_shards
from k3train.orchestrator.validation import Score, score_batches
from k3train.orchestrator.validation_progress import CommandProgress
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.rundir.reporter import RankReporter


def load_model(config: Config, mesh: Mesh, reporter: RankReporter, checkpoint: Checkpoint | None) -> ParallelModel:
    """Returns this rank's part of the model in `checkpoint`, or else in ``model.pretrained``."""
    reader = CheckpointReader(checkpoint) if checkpoint else None
    KernelSelection(config, mesh, reporter, in_run=False).settle(reader.state if reader else None)
    model = ParallelModel(config, mesh)
    if reader:
        fill_base(model, reader)
        reader.fill(model_shards(model))
    else:
        fill_first_weights(model)
    return model


def evaluate(
    config: Config, mesh: Mesh, reporter: RankReporter, checkpoint: Checkpoint | None, sequences: int | None
) -> dict[str, Any]:
    """Returns the step, the mixture's `Score` and, under "datasets", each dataset's. `sequences` of None means all."""
    model = load_model(config, mesh, reporter, checkpoint)
    timeout = config.resilience.hang_timeout(warming_up=True)
    progress = CommandProgress(reporter, mesh.world.rank == 0)

    def on_progress(done: int, total: int, unit: str) -> None:
        reporter.set_deadline("main", "a batch", timeout)
        progress(done, total, unit)

    phase = phase_at(config, 1)
    # The loader starts at step 0, and reads nothing. It only opens the datasets.
    with closing(Loader(config, DataState(), 0)) as loader:
        sets = named_sets(config, loader.fingerprints(), loader.held_out, {})
        plan = ValidationPlan(config, loader.open_datasets, loader.held_out, sets, phase.seq_len, sequences)
        sizes = read_once(lambda: token_bytes(loader.tokenizer_dataset(), config.model.vocab_size))
        batches = plan.batches(mesh.dp.rank, mesh.dp.size, phase.micro_batch)
        scores = score_batches(model, plan, batches, sizes, on_progress, qat=phase.qat)
    return {
        "step": checkpoint.step if checkpoint else None,
        **(scores.mixture._asdict() if scores.mixture else dict.fromkeys(Score._fields)),
        "datasets": {name: score._asdict() for name, score in scores.by_name.items()},
    }
