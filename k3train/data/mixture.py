"""The mixture of datasets that a config gives each step. It needs only their manifests."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from k3train.config import Config
from k3train.config.phases import stage_at, stages_of
from k3train.config.schema import DataSource
from k3train.data.manifest import Manifest, training_tokens
from k3train.data.state import DataState, MixturePhase, SourceWeight
from k3train.storage import StoragePath

# Gives a dataset's folder and manifest, from its path in the config.
Finder = Callable[[str], tuple[StoragePath, Manifest]]


def shares_of(sources: Sequence[DataSource], holdout: float, find: Finder) -> tuple[SourceWeight, ...]:
    """Without any weights, sources mix by size. Copies of one dataset count as one source."""
    by_size = all(source.weight is None for source in sources)
    shares: dict[str, SourceWeight] = {}
    for source in sources:
        folder, manifest = find(source.path)
        default = manifest.tokens if by_size else 1.0
        copy = shares.get(manifest.fingerprint)
        weight = (copy.weight if copy else 0.0) + (default if source.weight is None else source.weight)
        tokens = training_tokens(manifest, holdout)
        shares[manifest.fingerprint] = SourceWeight(manifest.fingerprint, tokens, weight, str(folder))
    return tuple(share for share in shares.values() if share.weight > 0)


def planned(config: Config, history: DataState, step: int, find: Finder) -> DataState:
    """The `history` of a run that stands at `step`, continued by the stages that it has yet to go through."""
    for stage in stages_of(config)[stage_at(config, step + 1).index :]:
        first_step = max(stage.first_step, step + 1)
        shares = shares_of(stage.sources, config.data.holdout, find)
        history = history.continued(
            MixturePhase(first_step, stage.seq_len, stage.global_batch, config.run.seed, shares)
        )
    return history
