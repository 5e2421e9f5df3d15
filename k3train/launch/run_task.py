"""One start of the ranks for something other than training: no lease, no run directory and no restart."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.errors import EXIT_FAILED, InputError, K3Error
from k3train.launch.common.rpc import Message, event_in
from k3train.launch.common.subprocesses import on_stop_signal
from k3train.launch.job_environment import AddressFile, JobEnvironment
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_pool import NodePool
from k3train.launch.supervisor.restart_policy import root_cause
from k3train.monitoring.event_text import event_line
from k3train.monitoring.format import printable
from k3train.rundir.events import Answered, Evaluated, KernelFailed, Progressed


def run_once(
    config: Config,
    placement: JobEnvironment,
    task: dict[str, Any],
    on_answers: Callable[[Answered | Progressed], None] = lambda _: None,
) -> dict[str, Any]:
    """Gives rank 0's result."""
    logs = Path(tempfile.mkdtemp(prefix="k3-eval-"))
    board = AddressFile(placement, Path.cwd())
    heard: set[str | None] = set()
    result: dict[str, Any] = {}

    def hear(news: Message) -> None:
        heard.add(news.get("type"))
        event = event_in(news)
        if isinstance(event, KernelFailed):
            print(printable(str(event_line(event))), file=sys.stderr, flush=True)
        elif isinstance(event, Answered | Progressed):
            on_answers(event)
        elif isinstance(event, Evaluated):
            result.update(event.result)

    fleet = NodePool(config, LocalLauncher(placement), logs, hear)
    status = None

    def signalled() -> bool:
        return "signal" in heard

    try:
        board.post(fleet.invitation)
        with on_stop_signal(lambda _: heard.add("signal")):
            if not (faults := fleet.gather(signalled)) and not signalled():
                status = fleet.run(0, logs, signalled, task)
                faults = [] if status is not None else fleet.gather(signalled)
    finally:
        board.remove()
        fleet.close(EXIT_FAILED if status is None else status)
    if status is None:
        cause = root_cause(faults) if faults else None
        if cause and "K3Error" in cause.types:
            raise (InputError if "InputError" in cause.types else K3Error)(str(cause))
        raise K3Error(f"{cause or 'it was stopped by a signal'}. The logs are in {logs}")
    shutil.rmtree(logs)
    return result
