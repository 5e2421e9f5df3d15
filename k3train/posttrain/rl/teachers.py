"""Computes the teachers' log-probabilities of the student's tokens, for on-policy distillation.

Only one teacher at a time is on the devices. Its weights are loaded for its forward passes, and freed after them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from k3train.checkpoint.coordination import broadcast_from_rank0
from k3train.config import Config
from k3train.errors import InputError, some
from k3train.model.backbone import ResidualBlocks
from k3train.model.k3 import K3
from k3train.orchestrator.init_weights import fill_from
from k3train.orchestrator.pretrained_source import read_held_pretrained
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.parallel.stage import MicroBatch
from k3train.posttrain.checks import teacher_config
from k3train.posttrain.rl.decoder import tempered
from k3train.posttrain.rl.objective import log_probs_of
from k3train.posttrain.rl.packing import PackedRollouts


class _LogProbCollector:
    """An `Objective` without a loss, which keeps each micro-batch's log-probabilities, with their positions."""

    terms = 0

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self.log_probs: list[Tensor] = []
        self.positions = np.empty(0, np.int64)  # This context-parallel rank's.

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        hidden = tempered(model.readout(sources)[1], self._temperature)
        self.log_probs.append(log_probs_of(model, hidden, micro.on_device(micro.batch.targets)))
        self.positions = micro.layout.context
        return self.log_probs[-1]


class _TeacherModel:
    """A sharded model whose weights have storage only while a teacher is loaded into it."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.model = ParallelModel(config, mesh)
        self.shards = self.model.weights | self.model.biases
        storages = [shard.data.untyped_storage() for shard in self.model.weights.values()]
        self._storages = [(storage, storage.nbytes()) for storage in storages]
        self._release()

    def _release(self) -> None:
        for storage, _ in self._storages:
            storage.resize_(0)

    @contextmanager
    def allocated(self) -> Iterator[None]:
        """Gives the weights zeroed storage for the length of the block."""
        for storage, size in self._storages:
            storage.resize_(size).fill_(0)  # Loading does not write FSDP's padding of uneven shards.
        yield
        self._release()


class Teachers:
    """The models of ``distill.teachers``. All ranks call it together.

    `set_deadline` renews the hang deadline, and takes the name of the activity that begins.
    """

    def __init__(self, config: Config, mesh: Mesh, set_deadline: Callable[[str], None]) -> None:
        self._config = config
        self._set_deadline = set_deadline
        # Rank 0 resolves the checkpoints once, so that a teacher that is still training is the same for every step
        # and every rank.
        self._sources = broadcast_from_rank0(
            lambda: [read_held_pretrained(config, teacher.path) for teacher in config.distill.teachers]
        )
        configs = [source.with_its_adapters(teacher_config(config, source.model)) for source in self._sources]
        # Teachers with the same architecture share one sharded model.
        by_architecture = {(each.model, each.lora): each for each in configs}
        holders = {architecture: _TeacherModel(each, mesh) for architecture, each in by_architecture.items()}
        self._holders = [holders[each.model, each.lora] for each in configs]
        self._on_host: dict[int, dict[str, Tensor]] = {}

    def log_probs(self, packed: PackedRollouts) -> np.ndarray:
        """Returns each target's log-probability under its teacher. The parts of `packed` are the teachers' indexes.

        A rank gets those that its objective reads: in the last pipeline stage, and at its context-parallel positions.
        """
        found = np.zeros_like(packed.log_probs)
        size = packed.micro_batch
        for teacher, rows in packed.parts.items():
            holder = self._holders[teacher]
            if holder.model.config.model.vision is None and packed.batch.rows(rows.start, rows.stop).media:
                raise InputError(f"a prompt has an image, and distill.teachers.{teacher} has no vision tower")
            collector = _LogProbCollector(self._config.rl.temperature)
            with holder.allocated():
                self._set_deadline(f"reading teacher {teacher}")
                self._load(teacher, holder)
                self._set_deadline(f"the pass of teacher {teacher}")
                batches = (packed.batch.rows(first, min(first + size, rows.stop)) for first in rows[::size])
                source = self._sources[teacher]  # A Hugging Face folder does not say whether it had QAT.
                with holder.model.quantized(source.qat if source.checkpoint else holder.model.config.train.qat):
                    holder.model.evaluate(batches, collector)
            if collector.log_probs:
                found[rows.start : rows.stop, collector.positions] = torch.cat(collector.log_probs).cpu().numpy()
        return found

    @torch.no_grad()
    def _load(self, teacher: int, holder: _TeacherModel) -> None:
        """Fills the model with a teacher's weights, from host memory if they are kept there and otherwise from disk."""
        if teacher in self._on_host:
            for name, kept in self._on_host[teacher].items():
                holder.shards[name].data.copy_(kept, non_blocking=True)
            return
        path = self._sources[teacher].path
        if missing := sorted(holder.shards.keys() - fill_from(path, holder.shards, merge=False)):
            raise InputError(f"distill.teachers.{teacher}.path={path} lacks {some(missing)}")
        if self._config.distill.keep_on_host:
            self._on_host[teacher] = {name: shard.data.to("cpu", copy=True) for name, shard in holder.shards.items()}
