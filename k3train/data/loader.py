"""A rank's rows of each step's batch, read ahead of the step, and of the validation set."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from k3train.config import Config
from k3train.config.phases import PhaseSettings
from k3train.config.schema import DataSource
from k3train.data.batch import Batch
from k3train.data.dataset import Dataset
from k3train.data.mixture import planned, shares_of
from k3train.data.open_datasets import OpenDatasets, Row
from k3train.data.sources import named_sources
from k3train.data.state import DataState, SourceWeight
from k3train.data.zarr_io import BlockCache
from k3train.errors import InputError
from k3train.storage import LocalPath
from k3train.storage.timeouts import in_background

_STEPS_AHEAD = 2
_REMOTE_READERS = 16


class Loader:
    """Reads as the data-parallel rank `rank` of `ranks`, from the step after `step` on, continuing `history`."""

    def __init__(self, config: Config, history: DataState, step: int, rank: int = 0, ranks: int = 1) -> None:
        self._config = config
        self._rank = rank
        self._ranks = ranks
        self._cache = BlockCache(config.data.cache_mb << 20)
        self.shelf = OpenDatasets(self._cache)
        self._step = step + 1
        self.history = planned(config, history, step, self.shelf.find)
        self.held_out = self.history.period(step + 1).shares  # The sources on whose held-out ends it validates.
        self._ahead: dict[int, Future[Batch]] = {}
        self._look: Future[None] | None = None
        self._looks = 0
        self._prefetcher = ThreadPoolExecutor(1, "k3-prefetch")
        self._readers = ThreadPoolExecutor(_REMOTE_READERS, "k3-read")

    def follow(self, history: DataState, step: int) -> None:
        """Continues another history from `step`, on the datasets that are open. It must come before any batch."""
        self.history = planned(self._config, history, step, self.shelf.find)

    def close(self) -> None:
        self._prefetcher.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def any_dataset(self) -> Dataset:
        """All have the same tokenizer. If the step has conversations, it is their largest source, with their style."""
        shares = sorted(self.history.period(self._step).shares, key=lambda share: -share.weight)
        datasets = [self.shelf.by_fingerprint[share.dataset] for share in shares]
        return next((dataset for dataset in datasets if dataset.manifest.tokenizer.chat), datasets[0])

    def _shares(self, sources: Sequence[DataSource]) -> tuple[SourceWeight, ...]:
        return shares_of(sources, self._config.data.holdout, self.shelf.find)

    def fingerprints(self) -> dict[str, str]:
        """Of every dataset that the config names, by its path. From here on, none can change unnoticed."""
        return {path: self.shelf.open(path).manifest.fingerprint for _, path in named_sources(self._config)}

    def keep_held_out(self, shares: Sequence[SourceWeight]) -> None:
        """Validates on the held-out ends of an earlier mixture, if all its datasets are still to be had."""
        known = self.shelf.by_fingerprint
        for share in shares:
            if share.dataset not in known:
                with suppress(InputError, FileNotFoundError, PermissionError):
                    self.shelf.open(share.path)
        if all(share.dataset in known for share in shares):
            self.held_out = tuple(replace(share, path=str(known[share.dataset].folder)) for share in shares)

    def rows(self, step: int) -> range:
        """This rank's rows of the global batch."""
        each = self.history.period(step).global_batch // self._ranks
        return range(self._rank * each, (self._rank + 1) * each)

    def batch(self, step: int) -> Batch:
        self._step = step
        for later in range(step, max(step, min(step + _STEPS_AHEAD, self._config.train.steps)) + 1):
            if later not in self._ahead:
                self._ahead[later] = self._prefetcher.submit(self._read, later)
        return self._ahead.pop(step).result()

    def _read(self, step: int) -> Batch:
        if self._rank == 0:
            self._look_at_one_source(step)
        rows = [self.shelf.row(self.history, step, row) for row in self.rows(step)]
        return self._pack(rows, len(rows), self.history.period(step).seq_len)

    def _look_at_one_source(self, step: int) -> None:
        """Notices a changed dataset even while all its reads come from the cache. No outage holds up the step."""
        if self._look and self._look.done():
            with suppress(OSError):
                self._look.result()
            self._look = None
        shares = self.history.period(step).shares
        guard = self.shelf.by_fingerprint[shares[self._looks % len(shares)].dataset].guard
        if guard and not self._look:
            self._look = in_background(guard.check_manifest)
            self._looks += 1

    def _pack(self, rows: Sequence[Row], count: int, seq_len: int) -> Batch:
        batch = Batch.empty(count, seq_len)
        local = all(isinstance(dataset.folder, LocalPath) for dataset, _, _ in rows)
        list((map if local else self._readers.map)(lambda index: batch.fill(index, *rows[index]), range(len(rows))))
        return batch

    def validation(self, stage: PhaseSettings, sequences: int | None, rows_at_once: int) -> Iterator[Batch]:
        """Up to `sequences` sequences, evenly spaced over ``data.validation`` or else over the ends of `held_out`.

        Every rank gets the same number of batches of `rows_at_once` rows, padded as needed.
        """
        held_out = not self._config.data.validation
        shares = self.held_out if held_out else self._shares(self._config.data.validation)
        total_weight = sum(share.weight for share in shares)
        regions = []
        total = 0
        for share in shares:
            dataset = self.shelf.by_fingerprint[share.dataset]
            region = self.shelf.region(dataset, share.tokens if held_out else 0, stage.seq_len)
            wanted = len(region) if sequences is None else max(1, round(sequences * share.weight / total_weight))
            regions.append((region, total, min(wanted, len(region))))
            total += regions[-1][-1]

        for first in range(0, total, rows_at_once * self._ranks):
            mine = first + self._rank * rows_at_once
            rows = [
                region.row(index, count)
                for region, before, count in regions
                for index in range(max(mine - before, 0), min(mine + rows_at_once - before, count))
            ]
            yield self._pack(rows, rows_at_once, stage.seq_len)
