"""Warns before a start if a loss for each of many datasets would take much of the run's time."""

from __future__ import annotations

from k3train.config import Config
from k3train.config.phases import phases_of
from k3train.config.source_names import source_names
from k3train.data.manifest import training_tokens
from k3train.data.sources import find_dataset

_MANY_DATASETS = 5
_COSTLY_SHARE = 0.05
_FORWARD_SHARE = 1 / 3  # Of the operations that training spends on a sequence.


def validation_cost_warnings(config: Config) -> list[str]:
    """Returns a warning if the datasets' own samples are costly, and the config has not chosen their size."""
    train = config.train
    paths = source_names(config)
    if train.eval_source_sequences is not None or not train.eval_every_steps or len(paths) < _MANY_DATASETS:
        return []
    phase = phases_of(config)[0]
    whole = {source.path for source in config.data.validation}
    sequences = 0
    for path in paths:
        manifest = find_dataset(path)[1]
        tokens = manifest.tokens - (0 if path in whole else training_tokens(manifest, config.data.holdout))
        sequences += min(train.eval_sequences, -(-tokens // phase.seq_len))
    share = sequences * _FORWARD_SHARE / (train.eval_every_steps * phase.global_batch)
    if share < _COSTLY_SHARE:
        return []
    return [
        f"val_loss/NAME for {len(paths)} datasets takes {sequences:,} sequences in each validation, which adds about "
        f"{share:.0%} to the run's time. Set train.eval_source_sequences, the number for each dataset"
    ]
