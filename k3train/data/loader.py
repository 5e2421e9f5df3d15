"""The data loader: prefetches one rank's rows of each global batch, and reads validation batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from k3train.config import Config
from k3train.config.phases import PhaseSettings
from k3train.data.batch import Batch
from k3train.data.dataset import Dataset
from k3train.data.mixture import plan_phases
from k3train.data.open_datasets import OpenDatasets, Row
from k3train.data.sources import named_sources
from k3train.data.state import DataState, SourceWeight
from k3train.data.validation import ValidationPlan
from k3train.data.zarr_io import BlockCache
from k3train.errors import InputError
from k3train.storage import LocalPath
from k3train.storage.timeouts import in_background

_STEPS_AHEAD = 2
_REMOTE_READERS = 16


class Loader:
    """Reads the batches of the data-parallel rank `rank` of `ranks`, from the step after `step` on.

    `history` is the data state that the run's checkpoint stored, or an empty one for a new run. The loader extends it
    by the config's remaining training phases.
    """

    def __init__(self, config: Config, history: DataState, step: int, rank: int = 0, ranks: int = 1) -> None:
        self._config = config
        self._rank = rank
        self._ranks = ranks
        self._cache = BlockCache(config.data.cache_mb << 20)
        self.open_datasets = OpenDatasets(self._cache)
        self._step = step + 1
        self.history = plan_phases(config, history, step, self.open_datasets.find)
        # The sources to validate on. The last tokens of each source are held out of training for that.
        self.held_out = self.history.phase(step + 1).shares
        self._prefetched: dict[int, Future[Batch]] = {}
        self._manifest_check: Future[None] | None = None
        self._manifest_checks = 0
        self._prefetcher = ThreadPoolExecutor(1, "k3-prefetch")
        self._readers = ThreadPoolExecutor(_REMOTE_READERS, "k3-read")

    def follow(self, history: DataState, step: int) -> None:
        """Replaces the data state by the `history` of a run that has finished `step`, and keeps the datasets open.

        Call it before the first `batch`.
        """
        self.history = plan_phases(self._config, history, step, self.open_datasets.find)

    def close(self) -> None:
        self._prefetcher.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def tokenizer_dataset(self) -> Dataset:
        """Returns a dataset of the current step from which to take the tokenizer, which all its datasets share.

        If the step has sources in the chat format, it is the one with the largest weight, which also gives the chat
        style.
        """
        sources = sorted(self.history.phase(self._step).shares, key=lambda source: -source.weight)
        datasets = [self.open_datasets.by_fingerprint[source.dataset] for source in sources]
        return next((dataset for dataset in datasets if dataset.manifest.tokenizer.chat), datasets[0])

    def fingerprints(self) -> dict[str, str]:
        """Opens every dataset that the config names, and returns the fingerprints by path.

        From here on, none of them can change unnoticed.
        """
        return {path: self.open_datasets.open(path).manifest.fingerprint for _, path in named_sources(self._config)}

    def keep_held_out(self, sources: Sequence[SourceWeight]) -> None:
        """Keeps validating on the held-out tokens of an earlier mixture's `sources`, if all can still be opened."""
        known = self.open_datasets.by_fingerprint
        for source in sources:
            if source.dataset not in known:
                with suppress(InputError, FileNotFoundError, PermissionError):
                    self.open_datasets.open(source.path)
        if all(source.dataset in known for source in sources):
            self.held_out = tuple(replace(source, path=str(known[source.dataset].folder)) for source in sources)

    def rows(self, step: int) -> range:
        """Returns which rows of the step's global batch are this rank's."""
        per_rank = self.history.phase(step).global_batch // self._ranks
        return range(self._rank * per_rank, (self._rank + 1) * per_rank)

    def batch(self, step: int) -> Batch:
        """Returns this rank's rows of a step, and starts to prefetch those of the next steps."""
        self._step = step
        last_prefetched = max(step, min(step + _STEPS_AHEAD, self._config.train.steps))
        for later in range(step, last_prefetched + 1):
            if later not in self._prefetched:
                self._prefetched[later] = self._prefetcher.submit(self._read, later)
        return self._prefetched.pop(step).result()

    def _read(self, step: int) -> Batch:
        if self._rank == 0:
            self._check_next_source(step)
        rows = [self.open_datasets.row(self.history, step, row) for row in self.rows(step)]
        return self._pack(rows, len(rows), self.history.phase(step).seq_len)

    def _check_next_source(self, step: int) -> None:
        """Checks the manifest of one source, each in turn, and raises if the previous check found a change.

        This notices a changed dataset even while all its reads come from the cache. The check runs in the background
        and ignores I/O errors, so that a storage outage does not hold up the step.
        """
        if self._manifest_check and self._manifest_check.done():
            with suppress(OSError):
                self._manifest_check.result()
            self._manifest_check = None
        sources = self.history.phase(step).shares
        guard = self.open_datasets.by_fingerprint[sources[self._manifest_checks % len(sources)].dataset].guard
        if guard and not self._manifest_check:
            self._manifest_check = in_background(guard.check_manifest)
            self._manifest_checks += 1

    def _pack(self, rows: Sequence[Row], count: int, seq_len: int) -> Batch:
        """Reads `rows` into a batch of `count` rows, of which the rest is padding. Remote rows are read in parallel."""
        batch = Batch.empty(count, seq_len)

        def fill(index: int) -> None:
            row = rows[index]
            batch.fill(index, row.dataset, row.spans, row.limit)

        if all(isinstance(row.dataset.folder, LocalPath) for row in rows):
            for index in range(len(rows)):
                fill(index)
        else:
            list(self._readers.map(fill, range(len(rows))))
        return batch

    def validation(self, phase: PhaseSettings, sequences: int | None, rows_at_once: int) -> Iterator[Batch]:
        """Yields this rank's batches of the up to `sequences` sequences of ``val_loss``, or of all for None."""
        plan = ValidationPlan(self._config, self.open_datasets, self.held_out, {}, phase.seq_len, sequences)
        return (sampled.batch for sampled in plan.batches(self._rank, self._ranks, rows_at_once))
