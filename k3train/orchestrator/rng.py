"""Saves and restores each rank's random number generators."""

from __future__ import annotations

import torch

from k3train.checkpoint.reader import CheckpointReader
from k3train.model.shard import TensorShard
from k3train.parallel.mesh import Mesh


class RandomState:
    """This rank's torch generators. In a checkpoint, each one's state is this rank's row of a [ranks, bytes] tensor."""

    def __init__(self, mesh: Mesh, seed: int) -> None:
        self._seed = seed
        self._rank = mesh.world.rank
        self._generators = {"random/cpu": torch.default_generator}
        if mesh.device.type == "cuda":
            torch.cuda.init()
            self._generators["random/cuda"] = torch.cuda.default_generators[mesh.device.index]
        self.reseed(0)
        states = {name: generator.get_state()[None] for name, generator in self._generators.items()}
        self.checkpoint_shards = {
            name: TensorShard(s, (mesh.world.size, s.shape[1]), (self._rank, 0)) for name, s in states.items()
        }

    def reseed(self, step: int) -> None:
        """Seeds the generators from the run's seed, the rank and `step`."""
        for generator in self._generators.values():
            generator.manual_seed(hash((self._seed, self._rank, step)))

    def capture(self) -> None:
        """Copies the generators' states into the checkpoint's tensors."""
        for name, generator in self._generators.items():
            self.checkpoint_shards[name].data[0] = generator.get_state()

    def restore(self, reader: CheckpointReader) -> None:
        """Restores the generators. With another number of ranks or kind of device, it seeds them afresh."""
        self.reseed(reader.checkpoint.step)
        for name, shard in self.checkpoint_shards.items():
            if tuple(reader.index.tensors.get(name, {}).get("shape", ())) == shard.shape:
                reader.fill({name: shard})
                self._generators[name].set_state(shard.data[0].clone())
