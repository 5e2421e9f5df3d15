"""Reads the documents of Megatron's indexed datasets: a ``.bin`` file with its ``.idx``."""

from __future__ import annotations

import itertools
import os
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from k3train.data.prepare.files.inputs import megatron_pair
from k3train.data.prepare.files.reading import FileReading
from k3train.data.prepare.parsing.documents import Document
from k3train.data.prepare.records import Record
from k3train.errors import InputError
from k3train.storage import LocalPath


def megatron_records(_: IO[bytes], reading: FileReading) -> Iterator[Record]:
    """Yields a record for each document, which megatron-core reads from the files' paths."""
    data, index = megatron_pair(reading.file.location)
    if not isinstance(data, LocalPath):
        raise InputError(f"{data}: Megatron's files are read from a file system only. Copy them there first.")
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    prefix = data.path.removesuffix(".bin")
    links = None
    if f"{prefix}.idx" != index.path:  # megatron-core knows only the lower-case endings.
        links = tempfile.TemporaryDirectory()
        prefix = f"{links.name}/data"
        os.symlink(data.path, f"{prefix}.bin")
        os.symlink(index.path, f"{prefix}.idx")
    try:
        # Without mmap, memory use stays flat, and no array is a view of a file that may be closed.
        dataset = IndexedDataset(prefix, mmap=False)
        item_bytes = np.dtype(dataset.index.dtype).itemsize
        expected = int(dataset.sequence_lengths.sum(dtype=np.int64)) * item_bytes
    except Exception as error:  # It checks the format with assert and struct.
        raise InputError(f"{index} is not a readable Megatron index: {error!r}") from None
    if expected != reading.file.size:
        raise InputError(f"{data} has {reading.file.size} bytes, but {index.name} describes {expected}")

    read = 0
    reading.position = lambda: read
    for number, (first, last) in enumerate(itertools.pairwise(map(int, dataset.document_indices)), 1):
        size = int(dataset.sequence_lengths[first:last].sum(dtype=np.int64)) * item_bytes
        read += size
        yield Record(f", document {number}", size, partial(_document, dataset, first, last, links))


def _document(dataset: Any, first: int, last: int, _links: object) -> Document:
    """Joins a document's sequences. `_links` keeps any temporary folder of links alive until the last is read."""
    return Document([np.concatenate(dataset[first:last]).astype(np.int64)] if last > first else [])
