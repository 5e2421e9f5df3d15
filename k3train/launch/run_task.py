"""Starts the ranks once for an evaluation. Unlike training, this takes no run directory and never restarts them.

The engines of ``rl.engine.replicas`` are started beside them, on this machine.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.engine_layout import started_replicas
from k3train.errors import EXIT_FAILED, InputError, K3Error
from k3train.launch.common.faults import root_cause
from k3train.launch.common.messages import EventReport, RpcMessage, StopSignal, Task
from k3train.launch.common.subprocesses import on_stop_signal
from k3train.launch.engines.checks import check_on_this_machine
from k3train.launch.engines.pool import EnginePool
from k3train.launch.job_environment import AddressFile, JobEnvironment
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_pool import NodePool
from k3train.monitoring.event_text import event_line
from k3train.monitoring.format import printable
from k3train.rundir.events import Answered, Evaluated, Evaluating, Event, KernelFailed, Progressed


def run_once(
    config: Config,
    job_env: JobEnvironment,
    task: Task,
    on_event: Callable[[Answered | Progressed | Evaluating], None] = lambda _: None,
    *,
    launcher: LocalLauncher | None = None,
    logs: Path | None = None,
) -> dict[str, Any]:
    """Runs `task` on new ranks, and returns rank 0's result. `on_event` gets the answers and the progress as they come.

    The ranks' output goes to the folder `logs`. By default that is a temporary one, which is kept only if they fail.
    """
    weights_dir = None
    if started_replicas(config):
        check_on_this_machine(config, job_env.ranks_on_node)
        # A folder of its own, since the run's may be in use. Other nodes' ranks share only the working directory.
        parent = config.rl.engine.weights_dir or (None if job_env.stays_on_this_machine() else Path.cwd())
        weights_dir = tempfile.mkdtemp(prefix="k3-weights-", dir=parent)
        config = config.replace(rl={"engine": config.rl.engine.model_copy(update={"weights_dir": weights_dir})})
    is_temporary = logs is None
    logs = logs or Path(tempfile.mkdtemp(prefix="k3-eval-"))
    address_file = AddressFile(job_env, Path.cwd())
    signals: list[int] = []
    result: dict[str, Any] = {}

    def on_message(node: str, message: RpcMessage) -> None:
        if isinstance(message, StopSignal):
            signals.append(message.number)
        event = message.event() if isinstance(message, EventReport) else None
        if isinstance(event, KernelFailed):
            print(printable(str(event_line(event))), file=sys.stderr, flush=True)
        elif isinstance(event, Answered | Progressed | Evaluating):
            on_event(event)
        elif isinstance(event, Evaluated):
            result.update(event.result)

    def on_engine_event(event: Event) -> None:
        print(printable(str(event_line(event))), file=sys.stderr, flush=True)

    launcher = launcher or LocalLauncher(job_env)
    pool = NodePool(config, launcher, logs, on_message, lambda: engines.poll())
    engines = EnginePool(config, launcher, pool, logs, on_engine_event)
    status = None

    def signalled() -> bool:
        return bool(signals)

    try:
        address_file.write(pool.address)
        with on_stop_signal(signals.append):
            faults = pool.gather(signalled)
            if not faults and not signalled():
                status = pool.run(task, 0, logs, signalled, recheck=False)
                faults = [] if status is not None else pool.gather(signalled)
    finally:
        address_file.remove()
        engines.close()
        pool.close(EXIT_FAILED if status is None else status)
        if weights_dir:
            shutil.rmtree(weights_dir, ignore_errors=True)
    if status is None:
        cause = root_cause(faults) if faults else None
        if cause and "K3Error" in cause.types:
            error_class = InputError if "InputError" in cause.types else K3Error
            raise error_class(str(cause))
        raise K3Error(f"{cause or 'it was stopped by a signal'}. The logs are in {logs}")
    if is_temporary:
        shutil.rmtree(logs)
    return result
