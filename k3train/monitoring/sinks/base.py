"""The base class of metric sinks."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from k3train.errors import InputError


@dataclass(frozen=True)
class RunInfo:
    """Describes the run whose metrics a sink is about to receive."""

    name: str
    """The value of `run.name`."""
    id: str
    """The run's unique id. It stays the same across restarts, resumes and rollbacks."""
    dir: Path
    """The run directory."""
    config: dict[str, Any]
    """The config as nested plain values, with a marker in place of each private value."""
    branch: int = 0
    """The number of rollbacks so far. Each value should get a chart of its own, since its steps repeat others."""


class MetricSink(ABC):
    """Sends a run's metrics to another system. List a subclass in ``monitoring.sinks``.

    The constructor takes the sink's options. It is also called before the job is queued, to check them, so it should
    open nothing: do that in `start`.

    The calls are `start`, then `log` and `flush` any number of times, then `close`. They run in a process of their own
    and may block. If one raises, hangs or crashes, a new instance gets all steps since the last `flush` that returned.
    So no step is lost, but a step can arrive twice after a failure. A rollback also closes the sink and starts a new
    instance, so the steps of one instance only increase.
    """

    is_stored_on_flush: ClassVar[bool] = True
    """Set this to False if steps are safe only once `close` has returned. A failure then repeats all since `start`."""

    def start(self, run: RunInfo) -> None:  # noqa: B027
        """Opens files or connections. It is called once, before the first `log`."""

    @abstractmethod
    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Takes one step's metrics, under the names that MLflow has, such as ``loss/train``. A value may be NaN."""

    def flush(self) -> None:  # noqa: B027
        """Stores whatever `log` has buffered. It is called about once a second while steps arrive."""

    def close(self) -> None:  # noqa: B027
        """Releases what `start` opened. It is not called if the process is killed."""


def require_extra(extra: str, module: str) -> None:
    """Raises `InputError` unless `module`, which the k3train extra `extra` installs, is there. It imports nothing."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"the {extra} sink needs the package {module}. Install it: pip install 'k3train[{extra}]'")
