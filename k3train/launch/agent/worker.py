"""The main function of a forked rank: sets up its log and signals, runs its work, and reports an exception."""

from __future__ import annotations

import faulthandler
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from k3train.config import Config
from k3train.config.secrets import redact
from k3train.errors import EXIT_FAILED, K3Error
from k3train.kernels.trial_errors import error_chain, modules_in
from k3train.launch.agent.context import NodeContext
from k3train.launch.agent.error_messages import summary_of
from k3train.launch.agent.stack_reporter import start_stack_reporter
from k3train.launch.common.faults import Fault, Symptom
from k3train.launch.common.messages import EventReport, FaultReport, LogText, SetDeadline
from k3train.launch.common.rpc import Connection
from k3train.launch.common.subprocesses import die_with, leave
from k3train.rundir import RunDir
from k3train.rundir.events import Event, as_entry
from k3train.rundir.reporter import RankReporter
from k3train.signals import STOP_SIGNALS

# Has faulthandler print the rank's stacks. It is ignored by default, so it is harmless to a rank with no handler yet.
STACK_SIGNAL = signal.SIGURG


class AgentReporter(RankReporter):
    """Sends a rank's events, log text and deadlines to its agent.

    Events go on to the supervisor, so that only one host writes the event log. `rank` is the global rank, and `index`
    its position among this agent's ranks.
    """

    def __init__(
        self, config: Config, context: NodeContext, attempt: int, agent: Connection, rank: int, index: int
    ) -> None:
        super().__init__(RunDir(config.run.dir), attempt)
        self.context = context
        self.agent = agent
        self.rank = rank
        self.index = index
        self.node = context.node
        self.address = context.address
        self.token = context.token
        self.requeues = context.requeues

    @property
    def local_rank(self) -> int:
        return self.context.first_local_rank + self.index

    def signalled(self) -> bool:
        """Whether this rank has had a stop signal.

        The handler is inherited from the agent, and only notes the signal. After a step, the ranks agree among
        themselves whether to stop.
        """
        return bool(self.context.signals)

    def record(self, event: Event) -> None:
        self.agent.send(EventReport(as_entry(replace(event, attempt=self.attempt))))

    def log(self, text: str) -> None:
        self.agent.send(LogText(redact(text)))

    def set_deadline(self, thread: str, activity: str, seconds: float | None) -> None:
        self.agent.send(SetDeadline(thread, activity, seconds))


RankFunction = Callable[[AgentReporter], int]  # A rank's work. It returns the exit status.


def run_worker(
    function: RankFunction, reporter: AgentReporter, agent_pid: int, stack_pipe: int, error_pipe: int, log: Path | None
) -> None:
    """Runs `function` in a rank that has just been forked, and exits the process.

    `stack_pipe` is where faulthandler writes at `STACK_SIGNAL`, and `error_pipe` becomes the standard error.
    """
    die_with(agent_pid)
    reporter.context.supervisor.close()  # This is only the rank's inherited copy of the agent's connection.
    faulthandler.register(STACK_SIGNAL, stack_pipe)
    if log:
        with suppress(OSError), open(log, "ab") as stream:  # On a full disk, it shares the agent's output.
            os.dup2(stream.fileno(), 1)
    os.dup2(error_pipe, 2)
    os.close(error_pipe)
    faulthandler.enable()
    warnings.showwarning = lambda text, kind, file, line, *_: reporter.log(f"{file}:{line}: {kind.__name__}: {text}")
    # The thread is started first, so that it keeps the stop signals blocked.
    start_stack_reporter(reporter.agent, reporter.rank)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        status = function(reporter)
    except Exception as error:
        status = EXIT_FAILED
        is_k3_error = isinstance(error, K3Error)
        message = str(error) if is_k3_error else f"raised {type(error).__name__}: {summary_of(str(error))}"
        types = [kind.__name__ for kind in type(error).__mro__]
        fault = Fault(Symptom.RAISED, redact(message), reporter.node, reporter.rank, time.time(), types)
        fault = replace(fault, in_compiler=_is_from_compiler(error), missing=_missing_file(error))
        # The traceback is sent before the fault, because the agent kills this process once the supervisor has heard.
        if log or not is_k3_error:
            reporter.log(message if is_k3_error else traceback.format_exc())
        reporter.agent.send(FaultReport(fault))
    leave(status)


def _missing_file(error: Exception) -> str | None:
    """Returns the absolute path of the file that was not found, if that is what the error says."""
    path = error.filename if isinstance(error, FileNotFoundError) else getattr(error, "missing", None)
    return str(path) if str(path).startswith("/") else None


def _is_from_compiler(error: Exception) -> bool:
    modules = (module for cause in error_chain(error) for module in modules_in(cause))
    return any(module.startswith(("triton.", "torch._inductor.")) for module in modules)
