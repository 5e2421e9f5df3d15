"""A model's first weights: from the seed, or from a released folder."""

from __future__ import annotations

from k3train.config import released
from k3train.model.init import initialise
from k3train.model.release.reader import ReleasedFolder
from k3train.parallel.sharded import ShardedModel
from k3train.storage import locate


def fill_first_weights(model: ShardedModel) -> None:
    """A pretrained folder may lack the MTP layer or the vision tower, which then start from the seed."""
    config, fresh = model.config, model.weights | model.biases
    if config.model.pretrained:
        folder = locate(config.model.pretrained)
        source = ReleasedFolder(folder, released.read_config(folder))
        source.fill({name: piece for name, piece in fresh.items() if name in source.shapes})
        fresh = {name: piece for name, piece in fresh.items() if name not in source.shapes}
    initialise(fresh, config.model, config.run.seed)
