"""Metric sinks that tests name in a config, and readers for what the built-in sinks write."""

import json
import os
import signal
import struct
import threading
from pathlib import Path

from k3train.monitoring.sinks.base import MetricSink

RECORDING = "tests.support.sinks:RecordingSink"
REPOSITORY = Path(__file__).parents[2]


class RecordingSink(MetricSink):
    """Buffers steps, and appends them to `file` at each flush.

    With `fault`, it raises, hangs or crashes at `fault_step`: once, or each time if `always` is set.
    """

    def __init__(self, file: str, fault: str = "", fault_step: int = 0, always: bool = False, token: str = ""):
        self._file = Path(file)
        self._fault = fault
        self._fault_step = fault_step
        self._always = always
        self._token = token
        self._buffer = []

    def start(self, run):
        self._run = run

    def log(self, step, metrics):
        marker = self._file.with_suffix(".failed")
        if step == self._fault_step and (self._always or not marker.exists()):
            marker.write_text(str(os.getpid()))
            self._fail()
        run = self._run
        self._buffer.append(
            {"branch": run.branch, "step": step, "metrics": metrics, "id": run.id, "config": run.config}
        )

    def flush(self):
        with open(self._file, "a") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in self._buffer)
        self._buffer = []

    def _fail(self):
        print(f"logging in with {self._token}")
        if self._fault == "hang":
            threading.Event().wait()
        if self._fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ConnectionError(f"the server refused {self._token}")


class UploadingSink(RecordingSink):
    """Like W&B's, it has stored nothing until it is closed."""

    is_stored_on_flush = False

    def flush(self):
        pass

    def close(self):
        super().flush()


def sinks_setting(*sinks):
    """Returns the override that lists these sinks, each a name or a pair of a name and its options."""
    entries = [{"class": sink[0], "options": sink[1]} if isinstance(sink, tuple) else sink for sink in sinks]
    return f"monitoring.sinks={json.dumps(entries, default=str)}"


def recorded(file):
    """Returns the rows that a RecordingSink has flushed."""
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def tensorboard_chart(folder, tag):
    """Returns the steps and values that TensorBoard's own reader finds in the folder of one run."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder)).Reload().Tensors(tag)
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events]


def wandb_records(file):
    """Yields the records of an offline W&B run. The file has LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    block = 32768
    data = file.read_bytes()
    position = 7
    message = b""
    while position + 7 <= len(data):
        if block - position % block < 7:
            position += block - position % block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        message += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(message)
            message = b""
