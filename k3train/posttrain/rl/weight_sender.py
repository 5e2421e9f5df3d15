"""Gives the trainer's weights to the engines, through the shared file system, and probes the result."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from k3train.checkpoint.coordination import gather_to_rank0
from k3train.checkpoint.serving_files import ServingFiles
from k3train.data.manifest import TokenizerInfo
from k3train.errors import K3Error
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.engines.client import EngineClient
from k3train.posttrain.engines.probe import Probe, Tokens
from k3train.posttrain.engines.protocol import GenerateReply
from k3train.posttrain.engines.update import Update
from k3train.posttrain.engines.weight_folders import WeightFolders
from k3train.posttrain.rl.holders import from_rank_zero, total
from k3train.posttrain.rl.log_probs import sequence_log_probs
from k3train.posttrain.rl.served_adapters import write_adapters
from k3train.posttrain.rl.served_weights import ServedWeights
from k3train.rundir.reporter import RankReporter
from k3train.storage import locate
from k3train.storage.timeouts import in_background

T = TypeVar("T")
_POLL_SECONDS = 0.5
_LAST_REMOVAL_SECONDS = 10.0  # How long `close` waits for the last version's folder to go.


class WeightSender:
    """Updates replicas with the weights of `model`, or under LoRA with its adapters.

    All ranks call `prepare` and `send` together. `model_name` is what a request has to name as its model.
    """

    def __init__(
        self, model: ParallelModel, client: EngineClient, reporter: RankReporter, heartbeat: Callable[[], None]
    ) -> None:
        self._model = model
        self._mesh = model.mesh
        self._settings = model.config.rl.engine
        self._is_first = model.mesh.world.rank == 0
        self._client = client
        self._run = reporter.run
        self._heartbeat = heartbeat
        self._folders = WeightFolders(model.config, reporter.run.path)
        self._probe = Probe(model.config)
        self._is_prepared = bool(self._settings.urls)
        self._written: Path | None = None  # The newest version's folder.
        self._superseded: Path | None = None  # The one before it, until the replicas have left it. Only rank 0 has it.
        self._is_loading = False
        self._metrics: dict[str, float] = {}
        self.model_name: str | None = None

    @functools.cached_property
    def _weights(self) -> ServedWeights:
        return ServedWeights(self._model)

    def prepare(self, tokenizer: TokenizerInfo) -> None:
        """Writes the folder on which the job's own engines start, unless they have one."""
        if self._is_prepared:
            return
        self._is_prepared = True
        folder = self._folders.own_start_folder

        def is_needed() -> bool:
            if self._folders.start_folder():
                return False
            self._folders.remove([folder])  # An earlier attempt may have begun it, in another layout.
            return True

        def write_serving_files() -> dict[str, Any]:
            serving = ServingFiles(self._model.config.model.without_mtp, tokenizer, locate(self._run.model_files))
            for name, data in serving.files.items():
                locate(folder / name).write_bytes(data)
            return serving.first_config

        is_missing = from_rank_zero(self._mesh, self._on_first_rank(is_needed).result())
        if is_missing and (fault := self._write_weights(folder, write_serving_files)):
            raise OSError(fault)

    def send(self, urls: Sequence[str], version: str) -> dict[str, str]:
        """Updates the replicas at `urls`, and labels them `version`. On rank 0, returns why each that failed did.

        Raises `K3Error` on all ranks if the probe finds a mismatch.
        """
        folder = self._folders.root / version
        if folder != self._written and (fault := self._write_version(folder)):
            return dict.fromkeys(urls, fault)
        self.model_name = version if self._model.config.lora else None
        update = Update(self._client, self._settings, urls, version)

        def load_and_sample() -> dict[str, list[GenerateReply]]:
            update.load(folder, self.model_name)
            return update.sample(lambda: self._probe.requests(self.model_name))

        self._is_loading = True
        replies = self._on_first_rank(load_and_sample).result() or {}
        self._is_loading = False
        self._compare(replies)
        self._on_first_rank(update.confirm).result()
        if self._is_first and self._superseded:
            in_background(functools.partial(self._folders.remove, [self._superseded]))
            self._superseded = None
        return update.failures

    def _write_version(self, folder: Path) -> str:
        """Writes the current weights or adapters. Returns why that failed, or ""."""
        start_time = time.perf_counter()

        def remove_leftovers() -> None:
            self._superseded = self._written or self._folders.newest_version()
            self._folders.remove(each for each in self._folders.versions() if each != self._superseded)

        fault = self._fault_of(self._on_first_rank(remove_leftovers).result)
        if not fault and self._model.config.lora:
            fault = self._fault_of(lambda: write_adapters(self._model, folder, self._heartbeat))
        elif not fault:
            fault = self._write_weights(folder, dict)
        if not fault:
            self._written = folder
        seconds = time.perf_counter() - start_time
        self._metrics["engine_write_seconds"] = self._metrics.get("engine_write_seconds", 0.0) + seconds
        return fault

    def _write_weights(self, folder: Path, write_other_files: Callable[[], dict[str, Any]]) -> str:
        """Writes the whole model. `write_other_files` returns the settings that ``config.json`` is to keep."""
        weights = self._weights
        share = weights.collect(self._heartbeat)
        fault = self._fault_of(self._on_all_ranks(lambda: share.write(folder)).result)
        if not fault:
            fault = self._fault_of(self._on_first_rank(lambda: weights.finish(folder, write_other_files())).result)
        weights.note_outcome(None if fault else folder)
        return fault

    def _fault_of(self, write: Callable[[], object]) -> str:
        """Returns on all ranks why any rank's `write` has failed, or ""."""
        reason = ""
        try:
            write()
        except OSError as error:
            reason = f"rank {self._mesh.world.rank} could not write in {self._folders.root}: {error.strerror or error}"
        (failed,) = total(self._mesh, np.array([int(bool(reason))]))
        return from_rank_zero(self._mesh, next(filter(None, gather_to_rank0(reason)), "")) if failed else ""

    def _compare(self, replies: dict[str, list[GenerateReply]]) -> None:
        """Has the trainer score the replicas' sequences, and raises `K3Error` on all ranks for a mismatch."""
        probe = self._probe
        wanted: dict[float, set[Tokens]] = {}
        for own in replies.values():
            wanted.setdefault(probe.temperature(own), set()).update(probe.sequences(own))
        scores = {}
        for temperature, sequences in from_rank_zero(self._mesh, [(key, sorted(wanted[key])) for key in wanted]):
            values = sequence_log_probs(self._model, sequences, temperature, self._heartbeat)
            scores[temperature] = dict(zip(map(tuple, sequences), values, strict=True))
        mismatch = None
        try:
            for url, own in replies.items():
                gap = probe.check(url, own, scores[probe.temperature(own)])
                self._metrics["engine_probe_gap"] = max(self._metrics.get("engine_probe_gap", 0.0), gap)
        except K3Error as error:
            mismatch = str(error)
        if mismatch := from_rank_zero(self._mesh, mismatch):
            raise K3Error(mismatch)

    def _on_first_rank(self, work: Callable[[], T]) -> Future[T | None]:
        return self._on_all_ranks(lambda: work() if self._is_first else None)

    def _on_all_ranks(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` in a thread, and returns once it has ended on all ranks.

        It may take longer than a collective may wait, so the ranks poll. The heartbeats end after twice
        ``rl.engine.wait_seconds``, so that the supervisor sees a file system that hangs.
        """
        future = in_background(work)
        deadline = time.monotonic() + 2 * self._settings.wait_seconds
        while total(self._mesh, np.array([len(wait([future], _POLL_SECONDS).not_done)]))[0]:
            if time.monotonic() < deadline:
                self._heartbeat()
        return future

    def take_metrics(self) -> dict[str, float]:
        metrics = self._metrics
        self._metrics = {}
        return metrics

    def close(self) -> None:
        """Removes the versions' folders, unless an engine may be reading one. The next attempt then does."""
        if self._is_first and not self._is_loading:
            wait([in_background(self._folders.remove_versions)], _LAST_REMOVAL_SECONDS)
