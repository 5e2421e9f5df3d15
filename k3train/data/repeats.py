"""Warns of data that a run would train on more than once, or both train and validate on."""

from __future__ import annotations

import functools
from collections import defaultdict

from k3train.config import Config
from k3train.config.fields import BUILTIN_PREFIX
from k3train.data.manifest import Manifest
from k3train.data.mixture import Finder, plan_phases
from k3train.data.sources import find_dataset, named_sources
from k3train.data.state import DataState, SourceWeight
from k3train.storage import StoragePath

# The number of epochs from which a source counts as repeated. Built-in datasets get more, as they are small on purpose.
_REPEATED = 1.005
_BUILTIN_REPEATED = 2.0


def repeat_warnings(config: Config, past: DataState, step: int) -> list[str]:
    """Returns the warnings for a run that has finished `step` with the data state `past`."""
    find = functools.cache(find_dataset)
    state = plan_phases(config, past, step, find)
    return _repeated_sources(config, state, step, find) + _validation_on_training_data(config, state, find)


def _repeated_sources(config: Config, state: DataState, step: int, find: Finder) -> list[str]:
    """Warns of each source that is still to be read, and will have had more than an epoch by the last step."""
    last_step = config.train.steps
    read_now = state.tokens_read(step)
    read_at_end = state.tokens_read(last_step)
    paths = {find(path)[1].fingerprint: path for _, path in named_sources(config)}
    # For each dataset, its entry and the sequence length in each phase that reads it.
    uses: dict[str, list[tuple[SourceWeight, int]]] = defaultdict(list)
    for phase in state.phases:
        if phase.first_step <= last_step:
            for source in phase.shares:
                uses[source.dataset].append((source, phase.seq_len))
    warnings = []
    for fingerprint, path in paths.items():
        if read_at_end.get(fingerprint, 0) == read_now.get(fingerprint, 0):
            continue
        # A phase reads the dataset from its own offset up to the next phase's.
        ends = [*(source.offset for source, _ in uses[fingerprint][1:]), read_at_end[fingerprint]]
        epochs = sum(
            (end - source.offset) / epoch_tokens(*find(path), source.tokens, seq_len)
            for (source, seq_len), end in zip(uses[fingerprint], ends, strict=True)
            if end > source.offset
        )
        if epochs >= (_BUILTIN_REPEATED if path.startswith(BUILTIN_PREFIX) else _REPEATED):
            latest, _ = uses[fingerprint][-1]
            warnings.append(
                f"{path} is repeated: by step {last_step} the model will have had {round(epochs, 2):g} epochs of its "
                f"{latest.tokens:,} tokens. If that is not meant, add data, or lower train.steps or its weight"
            )
    return warnings


def epoch_tokens(folder: StoragePath, manifest: Manifest, tokens: int, seq_len: int) -> int:
    """Returns the tokens in one epoch of a dataset's first `tokens`.

    For conversations, that is the total length of the packed rows, with padding and without those that are too long.
    """
    if not manifest.chat:
        return tokens
    # Imported late, so that a login node loads NumPy only for conversations.
    from k3train.data.chat.length_index import LengthIndex, PackedSampler
    from k3train.data.dataset import Dataset
    from k3train.data.sampler import SamplerPhase

    sampler = PackedSampler(LengthIndex(Dataset(folder), tokens, after=False), [SamplerPhase(0, seq_len, 0)])
    return sampler.rows * seq_len or tokens


def _validation_on_training_data(config: Config, state: DataState, find: Finder) -> list[str]:
    trained_on = state.tokens_read(config.train.steps)
    return [
        f"data.validation has {source.path}, which is also training data, so its loss cannot show overfitting. "
        "Name other data, or leave it out to validate on the held-out end of each source"
        for source in config.data.validation
        if config.train.eval_sequences and trained_on.get(find(source.path)[1].fingerprint)
    ]
