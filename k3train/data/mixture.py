"""Turns the sources and training phases of a config into a `DataState`. It needs only the datasets' manifests."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from k3train.config import Config
from k3train.config.data import DataSource
from k3train.config.phases import segments_of
from k3train.data.manifest import Manifest, training_tokens
from k3train.data.state import DataState, MixturePhase, SourceWeight
from k3train.storage import StoragePath

# Gives a dataset's folder and manifest, from its path in the config.
Finder = Callable[[str], tuple[StoragePath, Manifest]]


def source_weights(sources: Sequence[DataSource], holdout: float, find: Finder) -> tuple[SourceWeight, ...]:
    """Resolves configured sources to datasets and weights, and drops those of weight 0.

    If no source has a weight, they mix in proportion to their sizes. Sources with the same content count as one, with
    the sum of their weights. `holdout` is the fraction of each dataset that is kept for validation.
    """
    by_size = all(source.weight is None for source in sources)
    resolved: dict[str, SourceWeight] = {}
    for source in sources:
        folder, manifest = find(source.path)
        default = manifest.tokens if by_size else 1.0
        copy = resolved.get(manifest.fingerprint)
        weight = (copy.weight if copy else 0.0) + (default if source.weight is None else source.weight)
        tokens = training_tokens(manifest, holdout)
        resolved[manifest.fingerprint] = SourceWeight(manifest.fingerprint, tokens, weight, str(folder))
    return tuple(source for source in resolved.values() if source.weight > 0)


def plan_phases(config: Config, state: DataState, step: int, find: Finder) -> DataState:
    """Returns the `state` of a run that has finished `step`, extended by the training phases that remain."""
    segments = segments_of(config)
    current = max(index for index, segment in enumerate(segments) if segment.first_step <= step + 1)
    for phase in segments[current:]:
        first_step = max(phase.first_step, step + 1)
        sources = source_weights(phase.sources, config.data.holdout, find)
        state = state.continued(MixturePhase(first_step, phase.seq_len, phase.global_batch, config.run.seed, sources))
    return state
