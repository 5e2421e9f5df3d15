"""Counts the conversations that a run leaves out because they are longer than its sequence length."""

from __future__ import annotations

from typing import Any, NamedTuple

from k3train.config import Config
from k3train.config.phases import key_of, phases_of
from k3train.data.chat.length_index import LengthIndex
from k3train.data.dataset import Dataset
from k3train.data.manifest import Manifest, training_tokens
from k3train.storage import StoragePath


class _Reading(NamedTuple):
    """One way in which a run reads a dataset."""

    use: str  # "training" or "validation".
    seq_len: int
    edge: int  # A token position. Training reads what lies before it, and validation what lies from it on.


def _readings(config: Config, path: str, manifest: Manifest) -> dict[_Reading, str]:
    """Returns the run's readings of a dataset whose sequence length is less than its longest conversation.

    Each maps to the config key that sets that sequence length, in the first training phase that has it.
    """
    assert manifest.chat
    edge = training_tokens(manifest, config.data.holdout)
    is_validation_source = any(source.path == path for source in config.data.validation)
    readings = {}
    for phase in reversed(phases_of(config)):
        if phase.seq_len >= manifest.chat.longest:
            continue
        key = key_of(config, phase, "seq_len")
        is_trained_on = any(source.path == path and source.weight != 0 for source in phase.sources)
        if is_trained_on:
            readings[_Reading("training", phase.seq_len, edge)] = key
        if is_validation_source:
            readings[_Reading("validation", phase.seq_len, 0)] = key
        elif is_trained_on and not config.data.counted_validation:
            readings[_Reading("validation", phase.seq_len, edge)] = key
    return readings


def too_long_warnings(config: Config, path: str, folder: StoragePath, manifest: Manifest) -> list[dict[str, Any]]:
    """Returns the details of a ``data_warning`` event for each use and length that leaves out conversations."""
    warnings = []
    for (use, seq_len, edge), key in sorted(_readings(config, path, manifest).items()):
        counts = LengthIndex(Dataset(folder), edge, after=use == "validation").counts
        total = sum(counts.values())
        too_long = sum(count for length, count in counts.items() if length > seq_len)
        if not too_long:
            continue
        reason = (
            f"{too_long:,} of the {total:,} conversations for {use} in {path} are longer than "
            f"{key}={seq_len}, and are left out, never cut. The longest has {max(counts):,} tokens"
        )
        details = {"use": use, "seq_len": seq_len, "conversations": total, "too_long": too_long}
        warnings.append({"dataset": path, "reason": reason, **details})
    return warnings
