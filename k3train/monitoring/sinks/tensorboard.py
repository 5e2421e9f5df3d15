"""The built-in sink that writes TensorBoard event files."""

from __future__ import annotations

import os
import re
import socket
import time
from pathlib import Path
from typing import Any

from k3train.monitoring.sinks.base import MetricSink, RunInfo, require_extra


class TensorBoardSink(MetricSink):
    """Writes scalars under `dir`, which is relative to the run directory unless it is absolute.

    The run gets a folder there, and each rollback another, so several runs can share one `dir`.
    """

    def __init__(self, dir: str = "tensorboard") -> None:
        require_extra("tensorboard", "tensorboard")
        self._root = Path(dir).expanduser()
        self._has_logged = False

    def start(self, run: RunInfo) -> None:
        # TensorBoard's EventFileWriter writes from a thread, and its flush() hangs once that has met a full disk.
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        name = re.sub(r"[^\w.-]", "_", run.name)[:100]
        suffix = f"-rollback-{run.branch}" if run.branch else ""
        folder = run.dir / self._root / f"{name}-{run.id[:8]}{suffix}"
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        file = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._writer = RecordWriter(file.open("xb"))
        self._write(file_version="brain.Event:2")  # The header with which an event file begins.

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if not self._has_logged:
            # Marks a restart: TensorBoard then drops what earlier files have from this step on, so none shows twice.
            self._write(step=step, session_log={"status": "START"})
            self._has_logged = True
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write(step=step, summary={"value": values})

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
