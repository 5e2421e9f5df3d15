"""Finds data that a run would train on more than once, or both train and validate on."""

from __future__ import annotations

import functools
from collections import defaultdict

from k3train.config import Config
from k3train.config.fields import BUILTIN_PREFIX
from k3train.data.manifest import Manifest
from k3train.data.mixture import Finder, planned
from k3train.data.sources import find_dataset, named_sources
from k3train.data.state import DataState, SourceWeight
from k3train.storage import StoragePath

# The epochs from which a source counts as repeated. The built-in ones are small on purpose.
_REPEATED = 1.005
_BUILTIN_REPEATED = 2.0


def repeat_warnings(config: Config, past: DataState, step: int) -> list[str]:
    """For a run that stands at `step`, after `past`."""
    find = functools.cache(find_dataset)
    history = planned(config, past, step, find)
    return _repeated_sources(config, history, step, find) + _validation_on_training_data(config, history, find)


def _repeated_sources(config: Config, history: DataState, step: int, find: Finder) -> list[str]:
    last = config.train.steps
    before = history.tokens_read(step)
    after = history.tokens_read(last)
    paths = {find(path)[1].fingerprint: path for _, path in named_sources(config)}
    stretches: dict[str, list[tuple[SourceWeight, int]]] = defaultdict(list)
    for period in history.periods:
        for share in period.shares if period.first_step <= last else ():
            stretches[share.dataset].append((share, period.seq_len))
    warnings = []
    for fingerprint, path in paths.items():
        if after.get(fingerprint, 0) == before.get(fingerprint, 0):
            continue
        own = stretches[fingerprint]
        ends = [*(share.offset for share, _ in own[1:]), after[fingerprint]]
        epochs = sum(
            (end - share.offset) / _epoch_tokens(*find(path), share.tokens, seq_len)
            for (share, seq_len), end in zip(own, ends, strict=True)
            if end > share.offset
        )
        if epochs >= (_BUILTIN_REPEATED if path.startswith(BUILTIN_PREFIX) else _REPEATED):
            warnings.append(
                f"{path} is repeated: by step {last} the model will have had {round(epochs, 2):g} epochs of its "
                f"{own[-1][0].tokens:,} tokens. If that is not meant, add data, or lower train.steps or its weight"
            )
    return warnings


def _epoch_tokens(folder: StoragePath, manifest: Manifest, tokens: int, seq_len: int) -> int:
    """The positions in an epoch's rows. Conversations are padded, and those that are too long are left out."""
    if not manifest.chat:
        return tokens
    from k3train.data.chat.length_index import PackedOrder, Selection  # They cost a login node the import of numpy.
    from k3train.data.dataset import Dataset
    from k3train.data.sampler import SamplerPhase

    order = PackedOrder(Selection(Dataset(folder), tokens, after=False), [SamplerPhase(0, seq_len, 0)])
    return order.rows * seq_len or tokens


def _validation_on_training_data(config: Config, history: DataState, find: Finder) -> list[str]:
    trained_on = history.tokens_read(config.train.steps)
    return [
        f"data.validation has {source.path}, which is also training data, so val_loss cannot show overfitting. "
        "Name other data, or leave it out to validate on the held-out end of each source"
        for source in config.data.validation
        if config.train.eval_sequences and source.weight != 0 and trained_on.get(find(source.path)[1].fingerprint)
    ]
