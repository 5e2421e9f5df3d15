"""Traces the next steps of some ranks with torch's profiler, when ``k3 profile`` asks."""

from __future__ import annotations

import gzip
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from k3train.checkpoint.coordination import from_first_rank, to_first_rank
from k3train.config import Config
from k3train.errors import InputError
from k3train.parallel.mesh import Mesh
from k3train.rundir.events import Profiled, ProfileFailed
from k3train.rundir.profiles import REQUEST, ProfileRequest, trace_file, wished_for
from k3train.rundir.reporter import RankReporter
from k3train.storage import locate


class ProfilerCallback:
    """All ranks call it together. A trace that fails is reported, and the run goes on."""

    def __init__(self, config: Config, mesh: Mesh, link: RankReporter) -> None:
        self._mesh = mesh
        self._link = link
        self._allowance = config.resilience.save_timeout_seconds
        self._wish: ProfileRequest | None = None
        self._profiler: Any = None
        self._steps: list[int] = []
        self._error: str | None = None

    @property
    def is_on(self) -> bool:
        return self._wish is not None

    def accept(self) -> None:
        """Rank 0 has seen a request. One that comes during a trace waits for its end."""
        if self._wish is None:
            self._wish = from_first_rank(self._take_request)

    def _take_request(self) -> ProfileRequest | None:
        """It is withdrawn at once, so that a trace which takes a rank down is not begun again."""
        try:
            try:
                return wished_for(self._link.run)
            finally:
                self._link.run.withdraw(REQUEST)
        except (OSError, InputError) as error:
            self._link.record(ProfileFailed(id=None, reason=str(error)))
            return None

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if self._wish is None:
            yield
            return
        if not self._steps and self._mesh.world.rank in self._wish.ranks:
            with self._attempting():
                on_gpu = [ProfilerActivity.CUDA] * (self._mesh.device.type == "cuda")
                profiler = profile(activities=[ProfilerActivity.CPU, *on_gpu], record_shapes=True)
                profiler.start()
                self._profiler = profiler
        self._steps.append(step)
        with record_function(f"step {step}"):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around work that repeats what the trace has already."""
        self._collect(wanted=False)
        yield
        self._collect(wanted=True)

    def _collect(self, *, wanted: bool) -> None:
        if self._profiler is not None:
            with self._attempting():
                self._profiler.toggle_collection_dynamic(wanted, self._profiler.activities)

    @contextmanager
    def _attempting(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            self._error = f"rank {self._mesh.world.rank} on {self._link.node}: {error}"

    def after_step(self, *, is_last: bool = False) -> None:
        wish = self._wish
        steps = self._steps
        link = self._link
        if wish is None or not steps or (len(steps) < wish.steps and not is_last):
            return
        link.expect("main", f"the trace of step {steps[0]}", self._allowance)
        file = None
        if self._profiler is not None:
            with self._attempting():
                file = self._export(trace_file(steps[0], self._mesh.world.rank))
        reports = to_first_rank([file, self._error])
        errors = [error for _, error in reports if error]
        if files := [file for file, _ in reports if file]:
            link.record(Profiled(id=wish.id, step=steps[0], steps=len(steps), files=files, errors=errors[:8]))
        elif reports:
            link.record(ProfileFailed(id=wish.id, reason=next(iter(errors), "the run has none of those ranks")))
        from_first_rank(lambda: None)  # The others must not begin a step, with its shorter allowance, meanwhile.
        self._wish = None
        self._profiler = None
        self._steps = []
        self._error = None

    def _export(self, name: str) -> str:
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(f"{folder}/trace.json")
            with (
                open(f"{folder}/trace.json", "rb") as source,
                locate(self._link.run.path / name).create() as stream,
                gzip.GzipFile(fileobj=stream, mode="wb", compresslevel=1) as packed,
            ):
                shutil.copyfileobj(source, packed)
        return name
