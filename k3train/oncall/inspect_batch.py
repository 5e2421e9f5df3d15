"""The global batch that a run had at a step, made again and checked against the journal's hash of it."""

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
from k3train.orchestrator.pretrained_source import inherited_history
from k3train.rundir import RunDir
from k3train.rundir.events import Ready
from k3train.rundir.lease import attempt_folder
from k3train.rundir.rollbacks import Gap, RollbackHistory
from k3train.storage import locate


class PastBatch:
    """As `attempt` had it, by default the last that ran the step. Of a step yet to come, as it will be."""

    def __init__(self, path: str, step: int, attempt: int | None) -> None:
        self._run = RunDir.open(path)
        self._step = step
        self._config = self._run.config()
        self._shelf = OpenDatasets(BlockCache(self._config.data.cache_mb << 20))
        lines = (line for line in self._run.metrics.backward() if line.get("step") == step and "batch_hash" in line)
        lineage = RollbackHistory.of(self._run)
        line = next((line for line in lines if attempt == line["attempt"] or (not attempt and lineage.has(line))), None)
        if line is None and attempt is not None:
            raise InputError(f"attempt {attempt} of {path} did not run step {step}")
        if line is None and step > self._config.train.steps:
            raise InputError(f"--step {step} is beyond the last step of {path}, {self._config.train.steps}")
        failure: K3Error = K3Error(
            f"step {step} had the batch {line and line['batch_hash']}, which the run's checkpoints and datasets no "
            "longer give. Has a dataset been prepared again, or have the checkpoints been removed?"
        )
        attempt = line["attempt"] if line else None
        for history in self._histories(attempt, lineage.gaps(line.get("branch", 0) if line else None)):
            try:
                self._history = history()
                self.summary: dict[str, Any] = self._summarise() | {"attempt": attempt}
            except InputError as error:
                failure = error
                continue
            if line is None or line["batch_hash"] == self.summary["batch_hash"]:
                return
        raise failure

    def _histories(self, attempt: int | None, gaps: list[Gap]) -> Iterator[Callable[[], DataState]]:
        """The newest checkpoint knows the steps up to its own. Others follow from an attempt's start and settings."""
        run = self._run
        state = newest_run_state(run) or {"step": 0, "data": []}
        saved = DataState.from_json(state["data"], gaps)
        if not state["step"]:
            with suppress(InputError, OSError):
                saved = inherited_history(self._config)

        def continued(config: Config, step: int) -> DataState:
            with closing(Loader(config, DataState.from_json(saved.to_json(step), gaps), step)) as loader:
                return loader.history

        if state["step"] >= self._step:
            yield lambda: saved
        else:
            yield lambda: continued(self._config, state["step"])
        starts = (ready for ready in run.events_of(Ready) if ready.attempt == attempt)
        if attempt and (file := locate(attempt_folder(run, attempt) / "config.json")).is_file():
            try:
                config = from_dict(file.read_json())
            except ValueError:  # The attempt's copy of its config is damaged.
                return
            for start in starts:
                yield functools.partial(continued, config, start.step)

    def _summarise(self) -> dict[str, Any]:
        period = self._history.period(self._step)
        # A dataset may have moved since, to where the config now has it.
        for path in [*(share.path for share in period.shares), *(path for _, path in named_sources(self._config))]:
            if any(share.dataset not in self._shelf.by_fingerprint for share in period.shares):
                with suppress(InputError, OSError):
                    self._shelf.open(path)
        if lost := [share.path for share in period.shares if share.dataset not in self._shelf.by_fingerprint]:
            raise InputError(f"step {self._step} read the dataset {lost[0]}, which is gone or now holds other data")
        high = low = targets = 0
        sources: Counter[str] = Counter()
        for number in range(period.global_batch):
            row, fingerprint, _ = self._row(number)
            terms = row.hash_terms(number)
            high = high + terms[0]
            low = low + terms[1]
            targets = targets + int((row.targets >= 0).sum())
            sources[fingerprint] += 1
        return {
            "step": self._step,
            "batch_hash": batch_hash(high, low),
            "global_batch": period.global_batch,
            "seq_len": period.seq_len,
            "targets": targets,
            "sources": [
                {"path": str(self._shelf.by_fingerprint[fingerprint].folder), "fingerprint": fingerprint, "rows": rows}
                for fingerprint, rows in sources.most_common()
            ],
        }

    def _row(self, number: int) -> tuple[Batch, str, list[Span]]:
        dataset, spans, limit = self._shelf.row(self._history, self._step, number)
        row = Batch.empty(1, self._history.period(self._step).seq_len)
        spans = list(spans)
        row.fill(0, dataset, spans, limit)
        return row, dataset.manifest.fingerprint, spans

    def rows(self, numbers: range) -> Iterator[dict[str, Any]]:
        """One at a time, since a batch may have a hundred million tokens."""
        tokenizer = load_tokenizer(self.summary["sources"][0]["path"])
        for number in numbers:
            row, fingerprint, spans = self._row(number)
            yield {"row": number} | row_contents(row, self._shelf.by_fingerprint[fingerprint], spans, tokenizer)
