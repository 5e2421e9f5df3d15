"""The life of a forked rank: its log, its signals, its line to the agent, and its last words."""

from __future__ import annotations

import faulthandler
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from k3train.config import Config
from k3train.config.secrets import redact
from k3train.errors import EXIT_FAILED, K3Error
from k3train.kernels.trial_errors import error_chain, modules_in
from k3train.launch.agent.error_messages import summary_of
from k3train.launch.agent.main import NodeContext
from k3train.launch.agent.stack_reporter import post_witness
from k3train.launch.common.rpc import Connection
from k3train.launch.common.subprocesses import STOP_SIGNALS, die_with, leave
from k3train.launch.supervisor.restart_policy import Fault, Symptom
from k3train.rundir import RunDir
from k3train.rundir.events import Event, as_entry
from k3train.rundir.reporter import RankReporter

STACK_SIGNAL = signal.SIGURG  # Harmless to a rank that is not ready for it yet.


class AgentReporter(RankReporter):
    """Events go to the supervisor, so that the journal has one writing host."""

    def __init__(
        self, config: Config, seat: NodeContext, attempt: int, agent: Connection, rank: int, index: int
    ) -> None:
        super().__init__(RunDir(config.run.dir), attempt)
        self.seat = seat
        self.agent = agent
        self.rank = rank
        self.index = index
        self.node = seat.node
        self.address = seat.address
        self.token = seat.token
        self.requeues = seat.requeues

    @property
    def local_rank(self) -> int:
        return self.seat.first_local_rank + self.index

    def signalled(self) -> bool:
        """The agent's handler came with the fork, and only notes a signal. The ranks agree on it after a step."""
        return bool(self.seat.signals)

    def record(self, event: Event) -> None:
        self.agent.send("event", event=as_entry(replace(event, attempt=self.attempt)))

    def log(self, text: str) -> None:
        self.agent.send("log", text=redact(text))

    def expect(self, thread: str, activity: str, seconds: float | None) -> None:
        self.agent.send("expect", thread=thread, activity=activity, seconds=seconds)


Task = Callable[[AgentReporter], int]


def live(task: Task, link: AgentReporter, agent: int, stack: int, errors: int, log: Path | None) -> None:
    die_with(agent)
    link.seat.supervisor.close()
    faulthandler.register(STACK_SIGNAL, stack)
    if log:
        with suppress(OSError), open(log, "ab") as stream:  # On a full disk, it shares the agent's output.
            os.dup2(stream.fileno(), 1)
    os.dup2(errors, 2)
    os.close(errors)
    faulthandler.enable()
    warnings.showwarning = lambda text, kind, file, line, *_: link.log(f"{file}:{line}: {kind.__name__}: {text}")
    post_witness(link.agent, link.rank)  # It keeps the stop signals blocked.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        status = task(link)
    except Exception as error:
        status = EXIT_FAILED
        explained = isinstance(error, K3Error)
        message = str(error) if explained else f"raised {type(error).__name__}: {summary_of(str(error))}"
        types = [kind.__name__ for kind in type(error).__mro__]
        # The traceback first: the agent ends this process as soon as the supervisor has heard.
        fault = Fault(Symptom.RAISED, redact(message), link.node, link.rank, time.time(), types)
        fault = replace(fault, in_compiler=_is_from_compiler(error), missing=_missing_file(error))
        if log or not explained:
            link.log(message if explained else traceback.format_exc())
        link.agent.send("fault", fault=asdict(fault))
    leave(status)


def _missing_file(error: Exception) -> str | None:
    """The path, if the error is that a file on a file system was not found."""
    path = error.filename if isinstance(error, FileNotFoundError) else getattr(error, "missing", None)
    return str(path) if str(path).startswith("/") else None


def _is_from_compiler(error: Exception) -> bool:
    modules = (module for link in error_chain(error) for module in modules_in(link))
    return any(module.startswith(("triton.", "torch._inductor.")) for module in modules)
