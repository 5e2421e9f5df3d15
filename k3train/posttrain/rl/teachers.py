"""The teachers' log-probabilities of the student's tokens. One teacher at a time has memory on the devices."""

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
from k3train.posttrain.checks import as_teacher
from k3train.posttrain.rl.decoder import tempered
from k3train.posttrain.rl.objective import log_probs_of
from k3train.posttrain.rl.packing import Packed


class _Scoring:
    terms = 0

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self.log_probs = list[Tensor]()

    def __call__(self, model: K3, micro: MicroBatch, sources: ResidualBlocks) -> Tensor:
        hidden = tempered(model.readout(sources)[1], self._temperature)
        self.log_probs.append(log_probs_of(model, hidden, micro.on_device(micro.batch.targets)))
        return self.log_probs[-1]


class _Shell:
    """A sharded model of some sizes, whose weights have storage only while a teacher is in it."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.model = ParallelModel(config, mesh)
        self.pieces = self.model.weights | self.model.biases
        storages = [piece.data.untyped_storage() for piece in self.model.weights.values()]
        self._storages = [(storage, storage.nbytes()) for storage in storages]
        self._release()

    def _release(self) -> None:
        for storage, _ in self._storages:
            storage.resize_(0)

    @contextmanager
    def occupied(self) -> Iterator[None]:
        for storage, size in self._storages:
            storage.resize_(size).fill_(0)  # FSDP pads uneven shards.
        yield
        self._release()


class Teachers:
    """All ranks call it together."""

    def __init__(self, config: Config, mesh: Mesh, set_deadline: Callable[[str], None]) -> None:
        self._config = config
        self._expect = set_deadline
        # A teacher that is still training must not change from step to step, or from rank to rank.
        self._origins = broadcast_from_rank0(
            lambda: [read_held_pretrained(config, teacher.path) for teacher in config.distill.teachers]
        )
        configs = [as_teacher(config, origin.model) for origin in self._origins]
        shells = {sizes: _Shell(each, mesh) for sizes, each in {each.model: each for each in configs}.items()}
        self._shells = [shells[each.model] for each in configs]
        self._on_host: dict[int, dict[str, Tensor]] = {}

    def log_probs(self, packed: Packed) -> np.ndarray:
        """The parts of `packed` are the teachers' numbers."""
        found = np.zeros_like(packed.log_probs)
        size = packed.micro_batch
        for teacher, rows in packed.parts.items():
            shell = self._shells[teacher]
            scoring = _Scoring(self._config.rl.temperature)
            with shell.occupied():
                self._expect(f"reading teacher {teacher}")
                self._fill(teacher, shell)
                self._expect(f"the pass of teacher {teacher}")
                batches = (packed.batch.rows(first, min(first + size, rows.stop)) for first in rows[::size])
                origin = self._origins[teacher]  # A released folder does not say how it was trained.
                with shell.model.quantized(origin.qat if origin.checkpoint else shell.model.config.train.qat):
                    shell.model.evaluate(batches, scoring)
                found[rows] = torch.cat(scoring.log_probs).cpu().numpy()
        return found

    @torch.no_grad()
    def _fill(self, teacher: int, shell: _Shell) -> None:
        if teacher in self._on_host:
            for name, kept in self._on_host[teacher].items():
                shell.pieces[name].data.copy_(kept, non_blocking=True)
            return
        path = self._origins[teacher].path
        if missing := sorted(shell.pieces.keys() - fill_from(path, shell.pieces)):
            raise InputError(f"distill.teachers.{teacher}.path={path} lacks {some(missing)}")
        if self._config.distill.keep_on_host:
            self._on_host[teacher] = {name: piece.data.to("cpu", copy=True) for name, piece in shell.pieces.items()}
