"""Traces the next steps of some ranks with torch's profiler, when ``k3 profile`` asks for that."""

from __future__ import annotations

import gzip
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile, record_function

from k3train.checkpoint.coordination import broadcast_from_rank0, gather_to_rank0
from k3train.errors import InputError
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.rundir.events import Profiled, ProfileFailed
from k3train.rundir.profiles import REQUEST, ProfileRequest, read_profile_request, trace_file
from k3train.storage import locate

_MAX_ERRORS_IN_EVENT = 8


class ProfilerCallback(Callback):
    """Records the trace that a `ProfileRequest` asks for. A trace that fails is reported, and the run goes on."""

    def __init__(self, trainer: TrainerView) -> None:
        self._rank = trainer.rank
        self._reporter = trainer.reporter
        self._export_timeout = trainer.config.resilience.save_timeout_seconds
        # The overlapped schedule runs forward passes in a second thread. torch cannot pause a trace of all threads,
        # which RL does while it samples, so there that thread's kernels are traced without their operators.
        self._all_threads = trainer.config.parallel.schedule == "overlapped" and not trainer.config.rl.tasks
        self._request: ProfileRequest | None = None
        self._profiler: Any = None  # Only on the ranks that the request names.
        self._step_label = ExitStack()
        self._traced_steps: list[int] = []
        self._error: str | None = None

    @property
    def is_tracing(self) -> bool:
        """Whether any rank is being traced."""
        return self._request is not None

    def accept_request(self) -> None:
        """Takes the request from rank 0, unless a trace is under way: the request then waits. All ranks call it."""
        if self._request is None:
            self._request = broadcast_from_rank0(self._take_request)

    def pre_train(self, trainer: TrainerView) -> None:
        trainer.module.pause_profiler = self._paused

    def pre_step(self, trainer: TrainerView) -> None:
        if self._request is None:
            return
        if not self._traced_steps and self._rank in self._request.ranks:
            with self._catching_errors():
                activities = [ProfilerActivity.CPU]
                if trainer.device.type == "cuda":
                    activities.append(ProfilerActivity.CUDA)
                threads = _ExperimentalConfig(profile_all_threads=True) if self._all_threads else None
                profiler = profile(activities=activities, record_shapes=True, experimental_config=threads)
                profiler.start()
                self._profiler = profiler
        self._traced_steps.append(trainer.step)
        self._step_label.enter_context(record_function(f"step {trainer.step}"))

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        self._step_label.close()

    def post_record(self, trainer: TrainerView, metrics: Metrics) -> None:
        if self._request is not None and len(self._traced_steps) >= self._request.steps:
            self._finish_trace(self._request)

    def close(self) -> None:
        self._step_label.close()
        if self._request is not None and self._traced_steps:
            self._finish_trace(self._request)

    def _take_request(self) -> ProfileRequest | None:
        """Reads the request and deletes it at once, so that a trace which takes a rank down is not begun again."""
        try:
            try:
                return read_profile_request(self._reporter.run)
            finally:
                self._reporter.run.clear_request(REQUEST)
        except (OSError, InputError) as error:
            self._reporter.record(ProfileFailed(id=None, reason=str(error)))
            return None

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Leaves work out of the trace. It is for work that repeats what the trace has already."""
        self._set_collecting(False)
        yield
        self._set_collecting(True)

    def _set_collecting(self, enabled: bool) -> None:
        if self._profiler is not None:
            with self._catching_errors():
                self._profiler.toggle_collection_dynamic(enabled, self._profiler.activities)

    @contextmanager
    def _catching_errors(self) -> Iterator[None]:
        """Keeps any error of the profiler for the report, and silences its warnings."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            self._error = f"rank {self._rank} on {self._reporter.node}: {error}"

    def _finish_trace(self, request: ProfileRequest) -> None:
        """Exports each traced rank's file, and has rank 0 record the outcome."""
        first_step = self._traced_steps[0]
        self._reporter.set_deadline("main", f"the trace of step {first_step}", self._export_timeout)
        own_file = None
        if self._profiler is not None:
            with self._catching_errors():
                own_file = self._export(trace_file(first_step, self._rank))
        outcomes = gather_to_rank0([own_file, self._error])
        if self._rank == 0:
            files = [file for file, _ in outcomes if file]
            errors = [error for _, error in outcomes if error][:_MAX_ERRORS_IN_EVENT]
            if files:
                steps = len(self._traced_steps)
                self._reporter.record(Profiled(id=request.id, step=first_step, steps=steps, files=files, errors=errors))
            else:
                reason = errors[0] if errors else "the run has none of those ranks"
                self._reporter.record(ProfileFailed(id=request.id, reason=reason))
        # A barrier: the other ranks must not begin a step, with its shorter timeout, while some still export.
        broadcast_from_rank0(lambda: None)
        self._request = None
        self._profiler = None
        self._traced_steps = []
        self._error = None

    def _export(self, name: str) -> str:
        """Stops the profiler, and writes its trace, compressed, to the file `name` in the run directory."""
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(f"{folder}/trace.json")
            with (
                open(f"{folder}/trace.json", "rb") as source,
                locate(self._reporter.run.path / name).create() as stream,
                gzip.GzipFile(fileobj=stream, mode="wb", compresslevel=1) as compressed,
            ):
                shutil.copyfileobj(source, compressed)
        return name
