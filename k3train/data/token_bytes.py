"""Counts the UTF-8 bytes of text that each token stands for, which turn a loss into bits per byte."""

from __future__ import annotations

import numpy as np

from k3train.data.dataset import Dataset
from k3train.data.manifest import BYTES, TOKENIZER_FOLDER
from k3train.data.tokenizer import load_tokenizer


def token_bytes(dataset: Dataset, vocab_size: int) -> np.ndarray | None:
    """Returns the bytes of each of a model's `vocab_size` ids under the dataset's tokenizer, or None if unknown.

    An id that is not text, such as a special token's, has 0.
    """
    info = dataset.manifest.tokenizer
    name = "bytes" if info.fingerprint == BYTES.fingerprint else str(dataset.folder / TOKENIZER_FOLDER)
    try:
        counts = load_tokenizer(name, stored=info).byte_counts()
    except Exception:  # Training needs neither the tokenizer's files nor its library, which raises plain Exception.
        return None
    if counts is None:
        return None
    table = np.zeros(max(vocab_size, len(counts)), np.int32)
    table[: len(counts)] = counts
    return table
