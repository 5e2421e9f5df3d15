"""Chooses and reads the sequences on which a run validates.

``val_loss`` is measured on a *mixture*: ``data.validation``, or else the held-out ends of the run's first sources. Each
dataset also has a ``val_loss/NAME``, on a sample that depends on no weight, so that it can be compared between runs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from k3train.config import Config
from k3train.config.source_names import folder_names, source_names
from k3train.data.batch import Batch
from k3train.data.manifest import training_tokens
from k3train.data.mixture import source_weights
from k3train.data.open_datasets import OpenDatasets, ValidationSlice
from k3train.data.state import SourceWeight
from k3train.errors import InputError

_READERS = 16


@dataclass(frozen=True)
class NamedSet:
    """What one ``val_loss/NAME`` is measured on."""

    dataset: str  # Its fingerprint.
    is_held_out: bool  # Whether it is the held-out end of a source, rather than a whole dataset.
    path: str = field(compare=False)  # For messages only.


def named_sets(
    config: Config, fingerprints: Mapping[str, str], held_out: Sequence[SourceWeight], earlier_names: Mapping[str, str]
) -> dict[str, NamedSet]:
    """Returns, by name, each dataset of the config, and any that has left it and is still part of ``val_loss``.

    `fingerprints` are by path. `earlier_names` are by fingerprint: a dataset that has left keeps its name if it can.
    """
    whole = {source.path for source in config.data.validation}
    sets = {
        name: NamedSet(fingerprints.get(path, path), path not in whole, path)
        for path, name in source_names(config).items()
    }
    known = {named.dataset for named in sets.values()}
    for share in () if config.data.counted_validation else held_out:
        if share.dataset not in known:
            name = earlier_names.get(share.dataset)
            if name is None or name in sets:
                name = folder_names([share.path], taken=sets)[share.path]
            sets[name] = NamedSet(share.dataset, True, share.path)
    return sets


def source_sequences(config: Config, sequences: int | None) -> int | None:
    """Returns the size of each dataset's own sample, where the mixture's has `sequences`. None stands for all."""
    return sequences if config.train.eval_source_sequences is None else config.train.eval_source_sequences


class UnreadableDataset(InputError):
    """A dataset of the validation cannot be read. `dataset` is its fingerprint."""

    def __init__(self, dataset: str, error: InputError | OSError) -> None:
        super().__init__(str(error), missing=getattr(error, "missing", None))
        self.dataset = dataset


@contextmanager
def _reading(dataset: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise UnreadableDataset(dataset, error) from None


class Sample(NamedTuple):
    """`size` evenly spaced rows of one dataset."""

    dataset: str
    start: int
    size: int


class SampledBatch(NamedTuple):
    """A rank's batch of validation rows."""

    batch: Batch
    samples: list[int]  # For each row before the padding, the index of its sample.
    done: int  # The rows that all ranks together have had, with this batch.


class ValidationPlan:
    """The samples of one validation. Every rank makes the same plan.

    The mixture has about `sequences` rows, or all for None, and `source_sequences` gives those of each of `sets`.
    Whatever needs one of the datasets in `without` is left out.
    """

    def __init__(
        self,
        config: Config,
        datasets: OpenDatasets,
        held_out: Sequence[SourceWeight],
        sets: Mapping[str, NamedSet],
        seq_len: int,
        sequences: int | None,
        without: Collection[str] = (),
    ) -> None:
        self._datasets = datasets
        self._seq_len = seq_len
        self._slices: dict[tuple[str, int], ValidationSlice] = {}
        self.samples: list[Sample] = []
        self.mixture: list[int] = []  # The indices of the samples that make ``val_loss``. They come first.
        self.by_name: dict[str, int] = {}  # The index of each set's sample. A set without rows has none.

        holdout = config.data.holdout
        uses_held_out = not config.data.counted_validation
        sources = held_out if uses_held_out else source_weights(config.data.validation, holdout, datasets.find)
        total_weight = sum(source.weight for source in sources)
        if not any(source.dataset in without for source in sources):
            for source in sources:
                wanted = None if sequences is None else max(1, round(sequences * source.weight / total_weight))
                index = self._add(source.dataset, source.tokens if uses_held_out else 0, wanted)
                self.mixture += [] if index is None else [index]

        starts = {share.dataset: share.tokens for share in held_out}
        for name, named in sets.items():
            if named.dataset in without:
                continue
            start = starts.get(named.dataset, training_tokens(datasets.by_fingerprint[named.dataset].manifest, holdout))
            index = self._add(named.dataset, start if named.is_held_out else 0, source_sequences(config, sequences))
            if index is not None:
                self.by_name[name] = index

    @property
    def rows(self) -> int:
        return sum(sample.size for sample in self.samples)

    def _add(self, dataset: str, start: int, wanted: int | None) -> int | None:
        """Returns the index of a sample of up to `wanted` rows, or None without rows. Equal samples are read once."""
        if wanted == 0:
            return None
        if (dataset, start) not in self._slices:
            with _reading(dataset):
                opened = self._datasets.by_fingerprint[dataset]
                self._slices[dataset, start] = self._datasets.validation_slice(opened, start, self._seq_len)
        available = len(self._slices[dataset, start])
        if not available:
            return None
        sample = Sample(dataset, start, min(available, wanted or available))
        if sample not in self.samples:
            self.samples.append(sample)
        return self.samples.index(sample)

    def batches(self, rank: int, ranks: int, rows_at_once: int) -> Iterator[SampledBatch]:
        """Yields the batches of the data-parallel rank `rank`. All get the same number, padded to `rows_at_once` rows.

        The samples' rows follow one another, and the ranks take batches of them in turn. No other row shares a pass
        with the mixture's, so that not even the rounding of ``val_loss`` depends on the other sets.
        """
        done = 0
        with ThreadPoolExecutor(_READERS, "k3-validation") as readers:
            for indices in (self.mixture, range(len(self.mixture), len(self.samples))):
                total = sum(self.samples[index].size for index in indices)
                for first in range(0, total, rows_at_once * ranks):
                    rows = self._rows(indices, first + rank * rows_at_once, rows_at_once)
                    batch = Batch.empty(rows_at_once, self._seq_len)
                    list(readers.map(partial(self._fill, batch), range(len(rows)), rows))
                    done += min(rows_at_once * ranks, total - first)
                    yield SampledBatch(batch, [index for index, _ in rows], done)

    def _rows(self, indices: Sequence[int], first: int, count: int) -> list[tuple[int, int]]:
        """Returns up to `count` of these samples' rows from the `first` on, each as its sample and its place in it."""
        rows = []
        for index in indices:
            size = self.samples[index].size
            rows += [(index, place) for place in range(max(first, 0), min(first + count, size))]
            first -= size
        return rows

    def _fill(self, batch: Batch, batch_row: int, row: tuple[int, int]) -> None:
        index, place = row
        sample = self.samples[index]
        with _reading(sample.dataset):
            batch.fill(batch_row, *self._slices[sample.dataset, sample.start].row(place, sample.size))
