"""``k3 data show``: rebuilds the global batch of one step, or finds the rollouts that an RL run kept near it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

from k3train.checkpoint.store.tiers import newest_run_state
from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.data.batch import Batch, batch_hash
from k3train.data.inspect import row_contents
from k3train.data.loader import Loader
from k3train.data.open_datasets import OpenDatasets
from k3train.data.sampler import Span
from k3train.data.sources import named_sources
from k3train.data.state import DataState
from k3train.data.tokenizer import load_tokenizer
from k3train.data.zarr_io import BlockCache
from k3train.errors import InputError, K3Error
from k3train.orchestrator.pretrained_source import inherited_data_state
from k3train.rundir import RunDir
from k3train.rundir.events import Ready
from k3train.rundir.lease import attempt_folder
from k3train.rundir.model_stats import interval
from k3train.rundir.rollbacks import RollbackHistory, SkippedBatches
from k3train.rundir.samples import Samples, nearest_samples
from k3train.storage import locate


def sample_rollouts(run: RunDir, step: int, attempt: int | None) -> Samples:
    """Returns the sample rollouts that an RL run kept nearest to `step`. Raises `InputError` if it kept none."""
    config = run.config()
    if step > config.train.steps:
        raise InputError(f"--step {step} is beyond the last step of {run}, {config.train.steps}")
    if samples := nearest_samples(run, step, attempt):
        return samples
    who = f"attempt {attempt} of {run}" if attempt else str(run)
    when = f"some at one step in {interval(config.train.steps)}" if config.rl.samples else "none, with rl.samples=0"
    raise InputError(f"{who} has kept no rollouts. It keeps {when}.")


class PastBatch:
    """The global batch of one step, rebuilt from the datasets and checked against the hash in the metrics log.

    It is the batch that `attempt` had, by default the last attempt that ran the step. For a step that has not run yet,
    it is the batch that the step will have. `summary` has its sizes, sources and hash, and `rows` its contents.
    """

    def __init__(self, path: str, step: int, attempt: int | None) -> None:
        self._run = RunDir.open(path)
        self._step = step
        self._config = self._run.config()
        self._datasets = OpenDatasets(BlockCache(self._config.data.cache_mb << 20))
        rollbacks = RollbackHistory.of(self._run)
        record = self._metrics_record(attempt, rollbacks)
        if record is None and attempt is not None:
            raise InputError(f"attempt {attempt} of {path} did not run step {step}")
        if record is None and step > self._config.train.steps:
            raise InputError(f"--step {step} is beyond the last step of {path}, {self._config.train.steps}")
        failure: K3Error = K3Error(
            f"step {step} had the batch {record and record['batch_hash']}, which the run's checkpoints and datasets no "
            "longer give. Has a dataset been prepared again, or have the checkpoints been removed?"
        )
        attempt = record["attempt"] if record else None
        skipped = rollbacks.skipped_batches(record.get("branch", 0) if record else None)
        for build_state in self._candidate_states(attempt, skipped):
            try:
                self._data_state = build_state()
                self.summary: dict[str, Any] = self._summarize() | {"attempt": attempt}
            except InputError as error:
                failure = error
                continue
            if record is None or record["batch_hash"] == self.summary["batch_hash"]:
                return
        raise failure

    def _metrics_record(self, attempt: int | None, rollbacks: RollbackHistory) -> dict[str, Any] | None:
        """Returns the step's newest metrics record: of `attempt`, or else one that no rollback has undone."""
        for record in self._run.metrics.backward():
            if record.get("step") != self._step or "batch_hash" not in record:
                continue
            if record["attempt"] == attempt or (not attempt and rollbacks.contains(record)):
                return record
        return None

    def _candidate_states(
        self, attempt: int | None, skipped: list[SkippedBatches]
    ) -> Iterator[Callable[[], DataState]]:
        """Yields functions that each build a data state which may have produced the step, the likeliest first.

        A data state says which part of which dataset each step reads. The newest checkpoint's state covers the steps up
        to its own, and is advanced under the current config for later ones. If that gives another hash, the state is
        advanced from each step at which `attempt` started, under that attempt's config. `skipped` are the batches that
        rollbacks have left out.
        """
        run = self._run
        state = newest_run_state(run) or {"step": 0, "data": []}
        saved = DataState.from_json(state["data"], skipped)
        if not state["step"]:
            with suppress(InputError, OSError):
                saved = inherited_data_state(self._config)

        def advance(config: Config, step: int) -> DataState:
            with closing(Loader(config, DataState.from_json(saved.to_json(step), skipped), step)) as loader:
                return loader.history

        if state["step"] >= self._step:
            yield lambda: saved
        else:
            yield lambda: advance(self._config, state["step"])
        if not attempt:
            return
        file = locate(attempt_folder(run, attempt) / "config.json")
        if not file.is_file():
            return
        try:
            config = from_dict(file.read_json())
        except ValueError:  # The attempt's copy of its config is damaged.
            return
        for ready in run.events_of(Ready):
            if ready.attempt == attempt:
                yield functools.partial(advance, config, ready.step)

    def _summarize(self) -> dict[str, Any]:
        """Builds every row of the batch, and returns its hash, its sizes and the rows from each source."""
        phase = self._data_state.phase(self._step)
        # `phase.shares` are the mixture's sources, and each `source.dataset` is a fingerprint of the content. A dataset
        # may have moved, so look for those fingerprints at the recorded paths and then at the config's present ones.
        for path in [*(source.path for source in phase.shares), *(path for _, path in named_sources(self._config))]:
            if any(source.dataset not in self._datasets.by_fingerprint for source in phase.shares):
                with suppress(InputError, OSError):
                    self._datasets.open(path)
        if lost := [source.path for source in phase.shares if source.dataset not in self._datasets.by_fingerprint]:
            raise InputError(f"step {self._step} read the dataset {lost[0]}, which is gone or now holds other data")
        # The batch's hash is made of two sums: of the high and of the low 32 bits of each row's hash.
        hash_high = 0
        hash_low = 0
        targets = 0
        sources: Counter[str] = Counter()
        for number in range(phase.global_batch):
            row, fingerprint, _ = self._build_row(number)
            high, low = row.hash_terms(number)
            hash_high += high
            hash_low += low
            targets += int((row.targets >= 0).sum())
            sources[fingerprint] += 1
        return {
            "step": self._step,
            "batch_hash": batch_hash(hash_high, hash_low),
            "global_batch": phase.global_batch,
            "seq_len": phase.seq_len,
            "targets": targets,
            "sources": [
                {
                    "path": str(self._datasets.by_fingerprint[fingerprint].folder),
                    "fingerprint": fingerprint,
                    "rows": rows,
                }
                for fingerprint, rows in sources.most_common()
            ],
        }

    def _build_row(self, number: int) -> tuple[Batch, str, list[Span]]:
        """Returns one row as a batch of its own, its dataset's fingerprint, and the spans that it was read from."""
        dataset, spans, limit = self._datasets.row(self._data_state, self._step, number)
        row = Batch.empty(1, self._data_state.phase(self._step).seq_len)
        spans = list(spans)
        row.fill(0, dataset, spans, limit)
        return row, dataset.manifest.fingerprint, spans

    def rows(self, numbers: range) -> Iterator[dict[str, Any]]:
        """Yields the contents of the given rows, one at a time, since a batch may have a hundred million tokens."""
        tokenizer = load_tokenizer(self.summary["sources"][0]["path"])
        for number in numbers:
            row, fingerprint, spans = self._build_row(number)
            yield {"row": number} | row_contents(row, self._datasets.by_fingerprint[fingerprint], spans, tokenizer)
