"""A rank's rows of each step's batch, read ahead of the step, and of the validation set."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from k3train.config import Config
from k3train.config.schema import Source
from k3train.config.stages import StageSettings, stage_at, stages_of
from k3train.data.arrays import BlockCache
from k3train.data.batch import Batch
from k3train.data.dataset import Dataset
from k3train.data.history import History, Period, Share
from k3train.data.order import Span
from k3train.data.sources import prepared
from k3train.storage import LocalLocation

_MOST_HELD_OUT = 1 << 24
_STEPS_AHEAD = 2
_REMOTE_READERS = 16
Row = tuple[Dataset, Sequence[Span], int]


class Loader:
    """Reads as the data-parallel rank `rank` of `ranks`, from the step after `step` on, continuing `history`."""

    def __init__(self, config: Config, history: History, step: int, rank: int = 0, ranks: int = 1) -> None:
        self._config, self._rank, self._ranks = config, rank, ranks
        self._cache = BlockCache(config.data.cache_mb << 20)
        self._by_path: dict[str, Dataset] = {}
        self._by_fingerprint: dict[str, Dataset] = {}
        for stage in stages_of(config)[stage_at(config, step + 1).index :]:
            first_step = max(stage.first_step, step + 1)
            shares = self._shares(stage.sources)
            history = history.continued(Period(first_step, stage.seq_len, stage.global_batch, config.run.seed, shares))
        self.history = history
        self._ahead: dict[int, Future[Batch]] = {}
        self._prefetcher = ThreadPoolExecutor(1, "k3-prefetch")
        self._readers = ThreadPoolExecutor(_REMOTE_READERS, "k3-read")

    def close(self) -> None:
        self._prefetcher.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def any_dataset(self) -> Dataset:
        """All have the same tokenizer."""
        return next(iter(self._by_path.values()))

    def _open(self, path: str) -> Dataset:
        if path not in self._by_path:
            dataset = Dataset(prepared(path), self._cache)
            self._by_path[path] = self._by_fingerprint.setdefault(dataset.manifest.fingerprint, dataset)
        return self._by_path[path]

    def _training_tokens(self, dataset: Dataset) -> int:
        tokens = dataset.manifest.tokens
        return tokens - min(int(tokens * self._config.data.holdout), _MOST_HELD_OUT)

    def _shares(self, sources: Sequence[Source]) -> tuple[Share, ...]:
        """Without any weights, sources mix by size. Copies of one dataset count as one source."""
        by_size = all(source.weight is None for source in sources)
        weights: dict[Dataset, float] = {}
        for source in sources:
            dataset = self._open(source.path)
            default = dataset.manifest.tokens if by_size else 1.0
            weights[dataset] = weights.get(dataset, 0.0) + (default if source.weight is None else source.weight)
        return tuple(
            Share(dataset.manifest.fingerprint, self._training_tokens(dataset), weight, str(dataset.folder))
            for dataset, weight in weights.items()
            if weight > 0
        )

    def rows(self, step: int) -> range:
        """This rank's rows of the global batch."""
        each = self.history.period(step).global_batch // self._ranks
        return range(self._rank * each, (self._rank + 1) * each)

    def batch(self, step: int) -> Batch:
        for later in range(step, max(step, min(step + _STEPS_AHEAD, self._config.train.steps)) + 1):
            if later not in self._ahead:
                self._ahead[later] = self._prefetcher.submit(self._read, later)
        return self._ahead.pop(step).result()

    def _read(self, step: int) -> Batch:
        sequences = [self.history.sequence(step, row) for row in self.rows(step)]
        rows = [(self._by_fingerprint[share.dataset], spans, share.tokens) for share, spans in sequences]
        return self._pack(rows, len(rows), self.history.period(step).seq_len)

    def _pack(self, rows: Sequence[Row], count: int, seq_len: int) -> Batch:
        batch = Batch.empty(count, seq_len)
        local = all(isinstance(dataset.folder, LocalLocation) for dataset, _, _ in rows)
        list((map if local else self._readers.map)(lambda index: batch.fill(index, *rows[index]), range(len(rows))))
        return batch

    def validation(self, stage: StageSettings, sequences: int | None, rows_at_once: int) -> Iterator[Batch]:
        """Up to `sequences` sequences, evenly spaced over ``data.validation`` or else over the sources' held-out ends.

        Every rank gets the same number of batches of `rows_at_once` rows, padded as needed.
        """
        held_out = not self._config.data.validation
        shares = self._shares(self._config.data.validation or stage.sources)
        total_weight = sum(share.weight for share in shares)
        regions, total = [], 0
        for share in shares:
            dataset = self._by_fingerprint[share.dataset]
            windows = range(share.tokens if held_out else 0, dataset.manifest.tokens - 1, stage.seq_len)
            wanted = len(windows) if sequences is None else max(1, round(sequences * share.weight / total_weight))
            regions.append((dataset, windows, total, min(wanted, len(windows))))
            total += regions[-1][-1]

        for first in range(0, total, rows_at_once * self._ranks):
            mine = first + self._rank * rows_at_once
            rows: list[Row] = []
            for dataset, windows, before, count in regions:
                for index in range(max(mine - before, 0), min(mine + rows_at_once - before, count)):
                    start, limit = windows[index * len(windows) // count], dataset.manifest.tokens
                    rows.append((dataset, [(start, min(start + stage.seq_len, limit))], limit))
            yield self._pack(rows, rows_at_once, stage.seq_len)
