"""A rank's part of ``k3 eval --tasks``: rank 0 runs the harness, and all ranks answer its requests together."""

from __future__ import annotations

import functools
import os
import signal
from typing import Any

from k3train.checkpoint.coordination import broadcast_from_rank0, read_once
from k3train.config import Config
from k3train.orchestrator.benchmarks.generation import Completion, generate
from k3train.orchestrator.benchmarks.likelihoods import log_likelihoods
from k3train.orchestrator.benchmarks.text import ModelText
from k3train.orchestrator.evaluation import load_model
from k3train.orchestrator.pretrained_source import read_pretrained
from k3train.orchestrator.validation_progress import CommandProgress
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.rundir.reporter import RankReporter


class _Answerer:
    """Answers the harness's requests. The weights are read at the first, so that a task's mistake shows before that."""

    def __init__(self, config: Config, mesh: Mesh, reporter: RankReporter, text: ModelText) -> None:
        self._config = config
        self._mesh = mesh
        self._reporter = reporter
        self._text = text
        self._show_progress = CommandProgress(reporter, mesh.world.rank == 0)

    @functools.cached_property
    def _model(self) -> ParallelModel:
        return load_model(self._config, self._mesh, self._reporter, None)

    def _progress(self, done: int, total: int, unit: str) -> None:
        self._reporter.set_deadline("main", "a batch", self._config.resilience.hang_timeout(warming_up=True))
        self._show_progress(done, total, unit)

    def answer(self, requests: list[Any]) -> list[Any]:
        """Returns the answers to a list of `Continuation`s or of `Completion`s. All ranks call it together."""
        self._reporter.set_deadline("main", "loading the model", self._config.resilience.start_timeout_seconds)
        answers: list[Any]
        with self._model.quantized(self._config.train.qat):
            if requests and isinstance(requests[0], Completion):
                answers = generate(self._model, self._text.tokenizer, requests, self._progress)
            else:
                answers = log_likelihoods(self._model, requests, self._progress)
        self._reporter.set_deadline("main", "the harness's own work", None)
        return answers


def run_benchmarks(config: Config, mesh: Mesh, reporter: RankReporter, samples: str | None) -> dict[str, Any]:
    """Scores ``model.pretrained``, and returns the result on rank 0. `samples` is a file for the answers."""
    text = ModelText(read_once(lambda: read_pretrained(str(config.model.pretrained))))
    answerer = _Answerer(config, mesh, reporter, text)
    reporter.set_deadline("main", "the harness's own work", None)
    if mesh.world.rank:
        while (requests := broadcast_from_rank0(lambda: None)) is not None:
            answerer.answer(requests)
        return {}

    # Otherwise the datasets library reports each load to its makers, even of a local file.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from k3train.orchestrator.benchmarks.harness import run_harness

    # The harness forks pools of workers, and ends them by SIGTERM, which a rank only takes note of.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    result = run_harness(config, text, lambda asked: answerer.answer(broadcast_from_rank0(lambda: asked)), samples)
    broadcast_from_rank0(lambda: None)
    return result
