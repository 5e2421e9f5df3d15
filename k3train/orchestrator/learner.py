"""All the state of a run on one rank, and one step of it. Methods differ in their batches and their loss."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

from k3train.checkpoint.export import MODEL_PREFIX
from k3train.checkpoint.reader import CheckpointReader
from k3train.config import Config
from k3train.config.names import frozen_names
from k3train.config.saving import as_dict
from k3train.config.stages import stage_at
from k3train.data.manifest import TokenizerInfo
from k3train.model.pieces import Piece
from k3train.optim.recipe import Optimizer
from k3train.optim.schedule import learning_rate
from k3train.orchestrator.candidates import device_name
from k3train.orchestrator.compiling import compile_norms
from k3train.orchestrator.randomness import RandomState
from k3train.orchestrator.weights import fill_first_weights
from k3train.parallel.mesh import Mesh
from k3train.parallel.sharded import ShardedModel
from k3train.planner.counts import peak_tflops
from k3train.rundir.branches import Gap


def model_pieces(model: ShardedModel) -> dict[str, Piece]:
    return {MODEL_PREFIX + name: piece for name, piece in (model.weights | model.biases).items()}


class Learner(ABC):
    """Holds nothing useful until `start` or `load`."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.model = ShardedModel(config, mesh)
        if config.kernels.compile:
            compile_norms(self.model)
        self.optimizer = Optimizer(self.model)
        self._random = RandomState(mesh, config.run.seed)
        self._tensors = model_pieces(self.model) | {f"optimizer/{k}": p for k, p in self.optimizer.state().items()}
        self.pieces = self._tensors | self._random.pieces
        self.step = self._tokens_seen = self.skipped_in_a_row = 0
        self.before_update: Callable[[], None] = lambda: None
        self.untraced: Callable[[], AbstractContextManager[None]] = nullcontext
        # Of the last step, on this rank.
        self.data_seconds, self.own_megaflops = 0.0, 0
        self._peak_tflops = config.train.peak_tflops or peak_tflops(device_name(mesh.device), config.train.dtype)

    def start(self) -> None:
        """Also after a `load` that failed half-way."""
        fill_first_weights(self.model)
        for piece in self.optimizer.state().values():
            piece.data.zero_()
        self._random.reseed(0)
        self.step = self._tokens_seen = self.skipped_in_a_row = 0
        self._open(None)

    def load(self, reader: CheckpointReader) -> None:
        state = reader.state
        patterns = (tuple(state["config"]["train"].get(key, ())) for key in ("freeze", "unfreeze"))
        # A weight that was frozen until now has no optimizer state yet.
        was_frozen, stored = frozen_names(self.config.model, *patterns), dict(self._tensors)
        for name in self.optimizer.state():
            if name.partition("/")[2] in was_frozen:
                stored.pop(f"optimizer/{name}").data.zero_()
        reader.fill(stored)
        self._random.restore(reader)
        self.step, self._tokens_seen, self.skipped_in_a_row = (
            state["step"],
            state["tokens_seen"],
            state["skipped_in_a_row"],
        )
        self._open(reader)

    def capture(self) -> dict[str, Any]:
        """Brings `pieces` up to date, and gives the rest of the state. The schedule follows from the step."""
        self._random.capture()
        return {
            "step": self.step,
            "tokens_seen": self._tokens_seen,
            "skipped_in_a_row": self.skipped_in_a_row,
            **self._position(),
            "tokenizer": asdict(self.tokenizer_info()),
            "config": as_dict(self.config),
        }

    def train_step(self) -> dict[str, Any]:
        """Gives the step's line of the journal, which is the same on every rank apart from its times."""
        began, config = time.perf_counter(), self.config
        measured = self.compute_gradients()
        self.step += 1
        lr = self._learning_rate()
        self.before_update()
        update = self.optimizer.step(lr)
        self._tokens_seen += measured["tokens"]
        self.skipped_in_a_row = 0 if update.applied else self.skipped_in_a_row + 1

        seconds, stage, flops = time.perf_counter() - began, stage_at(config, self.step), measured.pop("flops")
        positions = measured.pop("positions", stage.global_batch * stage.seq_len)
        line = {
            "step": self.step,
            **measured,
            "grad_norm": update.grad_norm,
            "lr": lr,
            "tokens_seen": self._tokens_seen,
        }
        line |= {"seconds": seconds, "tokens_per_second": positions / seconds}
        where_known = {
            "mfu": self._peak_tflops and flops / seconds / (self._peak_tflops * 1e12 * self.mesh.world.size),
            "expert_load": update.expert_load or None,
            "idle_experts": update.idle_experts if update.expert_load else None,
            "expert_rank_load": update.rank_load if self.mesh.ep.size > 1 else None,
            "max_attention_score": update.max_score,
            "stage": stage.index if config.stages else None,
            "seq_len": stage.seq_len if config.stages else None,
            "skipped": not update.applied or None,
        }
        return line | {key: value for key, value in where_known.items() if value is not None}

    def _learning_rate(self) -> float:
        return learning_rate(self.config.optim, self.config.train.steps, self.step)

    def validation_is_due(self) -> bool:
        train = self.config.train
        regular = train.eval_every_steps and self.step % train.eval_every_steps == 0
        return bool(train.eval_sequences and (regular or self.step == train.steps))

    @abstractmethod
    def _open(self, reader: CheckpointReader | None) -> None:
        """Puts the source of batches at its start, or where the checkpoint has it."""

    @abstractmethod
    def _position(self) -> dict[str, Any]:
        """What `_open` needs of a checkpoint's state."""

    @abstractmethod
    def pass_over(self, gaps: Sequence[Gap]) -> None:
        """Leaves out the batches of those gaps that are yet to come. A checkpoint knows the earlier ones."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def tokenizer_info(self) -> TokenizerInfo: ...

    @abstractmethod
    def tokenizer_files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def loss_regime(self) -> list[int] | None:
        """The losses of steps with the same regime can be compared. Without one, the loss says nothing of health."""

    @abstractmethod
    def compute_gradients(self) -> dict[str, Any]:
        """For the next step. Gives at least its loss, tokens, batch_hash and flops."""

    @abstractmethod
    def validation(self, on_batch: Callable[[], None]) -> dict[str, float]:
        """Figures for the step's line, from data that is not trained on."""
