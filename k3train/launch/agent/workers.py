"""The agent's side of one node's ranks: it forks them, watches their deadlines, collects stacks and kills them.

Hangs are found by *deadlines*. Before each piece of work, a rank's thread tells the agent what it is about to do and
how long that may take. If no new deadline has come by then, the agent reports a fault.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from k3train.config import Config
from k3train.config.secrets import redact
from k3train.errors import EXIT_STOPPED
from k3train.launch.agent.context import NodeContext
from k3train.launch.agent.dedup_log import DedupLog
from k3train.launch.agent.error_messages import reasons_for_abort, with_failed_assertion
from k3train.launch.agent.error_pipe import ErrorPipe
from k3train.launch.agent.worker import STACK_SIGNAL, AgentReporter, RankFunction, run_worker
from k3train.launch.common.compile_caches import clear_caches
from k3train.launch.common.faults import FailureKind, Fault, Symptom, classify, root_cause
from k3train.launch.common.messages import (
    DumpDone,
    DumpPart,
    DumpRankStack,
    FaultReport,
    LogText,
    RankCollectives,
    RankGpuState,
    RankStack,
    RpcMessage,
    SetDeadline,
)
from k3train.launch.common.rpc import Connection, SuspendAwareClock, readable
from k3train.launch.common.stacks import SILENT, STOPPED, STUCK_GPU, GpuState, Stack, merged
from k3train.launch.common.subprocesses import signals_held

Part = TypeVar("Part", bound=DumpPart)
_STACK_SECONDS = 3.0  # For a rank to send its stack.
_RECORD_SECONDS = 8.0  # For it to send its GPU's state and its flight recorder too.
_QUIET_SECONDS = 0.1  # One wait for output. A stack from faulthandler is complete after this much silence.
_DEATH_SECONDS = 120.0  # For a rank to end after SIGKILL.
_STOPPED_CHECK_SECONDS = 0.5
_PIPE_BYTES = 1 << 16
# An error raised in Triton or torch.compile may come from a damaged file in their caches, unless it is of these kinds.
_NOT_OF_CACHES = (FailureKind.GPU, FailureKind.OUT_OF_MEMORY)


class _Deadline(NamedTuple):
    """A thread's deadline. It counts as hung in `activity` if it sets no new one within `seconds` of `since`."""

    activity: str
    seconds: float
    since: float


class DumpedStacks(NamedTuple):
    """The result of `LocalWorkers.dump_stacks`."""

    stacks: list[Stack]
    progress: dict[int, dict[str, Any]]  # By rank: the progress of its collectives, and its GPU's state.
    faults: list[Fault]  # Those that were reported or found meanwhile.


@dataclass(eq=False)
class _Rank:
    """One forked rank, and what it has told its agent."""

    number: int
    process: Any
    connection: Connection
    stack_pipe: int  # Where faulthandler writes the rank's stack.
    errors: ErrorPipe
    deadlines: dict[str, _Deadline]  # By thread.
    dump_parts: dict[type[DumpPart], DumpPart] = field(default_factory=dict)  # The latest of each kind.
    stopped_since: float | None = None
    has_exited: bool = False
    has_fault: bool = False  # Once a fault is reported, its exit or a missed deadline is not reported as another.

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped the process."""
        with suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def answer(self, kind: type[Part], serial: int) -> Part | None:
        """Returns the part `kind` of the rank's answer to the stack request numbered `serial`, if it has come."""
        part = self.dump_parts.get(kind)
        return part if isinstance(part, kind) and part.serial == serial else None

    def owes(self, kind: type[DumpPart], serial: int) -> bool:
        """Whether that part of its answer has not come, and still can."""
        return self.answer(kind, serial) is None and not self.connection.closed

    def gpu_state(self, serial: int) -> GpuState:
        stack = self.answer(RankStack, serial)
        if stack is None or not stack.has_gpu:
            return GpuState.UNKNOWN
        gpu = self.answer(RankGpuState, serial)
        return GpuState(gpu.state) if gpu else GpuState.UNRESPONSIVE

    @property
    def activity(self) -> str:
        """What its main thread is doing, such as ``step 3``."""
        return self.deadlines["main"].activity


class LocalWorkers:
    """One node's ranks, for one attempt or one check. Each is forked here and runs `function`.

    They are numbered from `first_rank`. Without a `logs` folder, they write to the agent's own output.
    """

    def __init__(
        self,
        config: Config,
        context: NodeContext,
        function: RankFunction,
        first_rank: int,
        attempt: int,
        logs: str | None,
    ) -> None:
        self._settings = config.resilience
        self._context = context
        self._clock = SuspendAwareClock()
        self._stopped_checked_at = 0.0
        self._log_file = None if logs is None else Path(logs, f"{socket.gethostname()}.log")
        self._log = DedupLog(self._log_file)
        self._ranks: list[_Rank] = []
        self._caches_may_be_damaged = False
        with signals_held():
            for index in range(context.ranks):
                agent_end, rank_end = socket.socketpair()
                reporter = AgentReporter(config, context, attempt, Connection(rank_end), first_rank + index, index)
                self._ranks.append(self._fork(function, reporter, Connection(agent_end)))

    def _fork(self, function: RankFunction, reporter: AgentReporter, connection: Connection) -> _Rank:
        stack_pipe, stack_writing_end = os.pipe()
        errors = ErrorPipe(self._log_file)
        arguments = function, reporter, os.getpid(), stack_writing_end, errors.writing_end, self._log_file
        process = multiprocessing.get_context("fork").Process(target=run_worker, args=arguments)
        process.start()
        reporter.agent.close()
        os.close(stack_writing_end)
        os.close(errors.writing_end)
        deadlines = {"main": _Deadline("its start", self._settings.start_timeout_seconds, self._clock())}
        return _Rank(reporter.rank, process, connection, stack_pipe, errors, deadlines)

    def _living(self) -> list[_Rank]:
        return [rank for rank in self._ranks if not rank.has_exited]

    def sources(self) -> list[Any]:
        """Returns what to wait on with `readable`: the ranks' connections, standard errors and exits."""
        return [source for rank in self._living() for source in (rank.connection, rank.errors, rank.process.sentinel)]

    def send(self, message: RpcMessage) -> None:
        for rank in self._living():
            rank.connection.send(message)

    def signal(self, number: int) -> None:
        for rank in self._living():
            os.kill(rank.process.pid, number)

    def status(self) -> int | None:
        """Returns 0 or `EXIT_STOPPED` once every rank has exited with that status, and otherwise None."""
        statuses = {rank.process.exitcode if rank.has_exited else None for rank in self._ranks}
        return statuses.pop() if statuses in ({0}, {EXIT_STOPPED}) else None

    def _blame(self, rank: _Rank, seen: Symptom, message: str) -> Fault:
        rank.has_fault = True
        return Fault(seen, message, self._context.node, rank.number, time.time())

    def poll(self) -> list[Fault]:
        """Handles the ranks' messages, checks their exits and deadlines, and returns the faults that are new."""
        faults = []
        now = self._clock()
        checks_stopped = now - self._stopped_checked_at > _STOPPED_CHECK_SECONDS
        if checks_stopped:
            self._stopped_checked_at = now
        for rank in self._living():
            status = rank.process.exitcode
            faults += self._receive(rank, now)
            rank.has_exited = status is not None
            if checks_stopped:
                rank.stopped_since = (rank.stopped_since or now) if rank.is_stopped() else None
            if rank.has_fault:
                continue
            if status is None:
                faults += self._check_deadlines(rank, now)
            elif status not in (0, EXIT_STOPPED):
                faults.append(self._blame(rank, Symptom.KILLED, _describe_death(rank, status)))
        return faults

    def _receive(self, rank: _Rank, now: float) -> list[Fault]:
        """Handles all that a rank has sent, and returns its faults. What is for the supervisor is passed on."""
        faults = []
        rank.errors.forward()
        while messages := rank.connection.receive():
            for message in messages:
                match message:
                    case FaultReport(fault):
                        rank.has_fault = True
                        if fault.in_compiler and classify(fault) not in _NOT_OF_CACHES:
                            self._caches_may_be_damaged = True
                        faults.append(replace(fault, message=with_failed_assertion(fault.message, rank.errors.tail())))
                    case LogText(text):
                        self._log.add(rank.number, text)
                    case DumpPart():
                        rank.dump_parts[type(message)] = message
                    case SetDeadline(thread, activity, seconds):
                        if seconds is None:
                            rank.deadlines.pop(thread, None)
                        else:
                            rank.deadlines[thread] = _Deadline(activity, seconds, now)
                    case _:
                        self._context.supervisor.send(message)
        return faults

    def _check_deadlines(self, rank: _Rank, now: float) -> list[Fault]:
        """Returns a fault if the rank has been stopped for too long, or one of its threads is past its deadline."""
        if rank.stopped_since and now - rank.stopped_since > self._settings.hang_timeout_seconds:
            return [self._blame(rank, Symptom.FROZEN, f"{STOPPED}, in {rank.activity}")]
        for thread, (activity, seconds, since) in rank.deadlines.items():
            if now - since > seconds:
                seen = Symptom.OVERDUE if thread == "main" else Symptom.FROZEN
                return [self._blame(rank, seen, f"made no progress for {seconds:g} s, in {activity}")]
        return []

    def dump_stacks(self, serial: int, folder: str | None) -> DumpedStacks:
        """Collects each rank's stack, and the progress of its collectives and its GPU.

        `folder` is given after a hang. The ranks then save their flight recorders in it, and a rank that is stopped,
        does not answer or has a GPU error gets a fault.
        """
        ranks = self._living()
        began = time.monotonic()
        stopped = [rank for rank in ranks if rank.is_stopped()]
        awake = [rank for rank in ranks if rank not in stopped]
        for rank in awake:
            rank.connection.send(DumpRankStack(serial, folder, self._settings.hang_timeout_seconds))
        faults = self._await_part(awake, RankStack, serial, began + _STACK_SECONDS)
        silent = [rank for rank in awake if rank.owes(RankStack, serial)]
        by_signal = self._dump_by_signal(silent, stopped if folder else [])
        answering = [rank for rank in awake if rank not in silent]
        faults += self._await_part(answering, DumpDone, serial, began + _RECORD_SECONDS)

        stacks = []
        progress = {}
        node = self._context.node
        for rank in ranks:
            if rank.connection.closed:
                continue
            answer = rank.answer(RankStack, serial)
            text = answer.text if answer else by_signal.get(rank.stack_pipe, "")
            gpu_state = rank.gpu_state(serial)
            condition = _condition(rank in stopped, text, gpu_state)
            state = f" {condition}, in {rank.activity}" if condition else f", in {rank.activity}"
            stacks.append(Stack([rank.number], node, state, text, [node], waits=answer is not None and answer.waits))
            collectives = rank.answer(RankCollectives, serial)
            progress[rank.number] = collectives.progress if collectives else {"begun": {}, "open": None}
            progress[rank.number]["gpu"] = gpu_state
            if folder and condition in (STOPPED, SILENT):
                faults.append(self._blame(rank, Symptom.FROZEN, state.strip()))
            gpu = rank.answer(RankGpuState, serial)
            if folder and gpu and gpu.error:
                message = f"hung in {rank.activity}, and its GPU reports {gpu.error}"
                faults.append(self._blame(rank, Symptom.RAISED, message))
        return DumpedStacks(merged(stacks), progress, faults)

    def _await_part(self, ranks: list[_Rank], kind: type[DumpPart], serial: int, deadline: float) -> list[Fault]:
        """Waits until each rank has sent that part of its answer. Returns the faults that came meanwhile."""
        faults = []
        while ranks := [rank for rank in ranks if rank.owes(kind, serial)]:
            if time.monotonic() > deadline:
                break
            readable([rank.connection for rank in ranks], _QUIET_SECONDS)
            for rank in ranks:
                faults += self._receive(rank, self._clock())
            self._context.supervisor.heartbeat()
        return faults

    def _dump_by_signal(self, silent: list[_Rank], stopped: list[_Rank]) -> dict[int, str]:
        """Has faulthandler, which needs no GIL, print the stacks of ranks that cannot answer. Returns them by pipe.

        A `stopped` rank is continued for as long as that takes.
        """
        texts = {rank.stack_pipe: b"" for rank in silent + stopped}
        deadline = time.monotonic() + _STACK_SECONDS
        for rank in silent + stopped:
            os.kill(rank.process.pid, STACK_SIGNAL)
        for rank in stopped:
            os.kill(rank.process.pid, signal.SIGCONT)
        open_pipes = set(texts)
        while open_pipes:
            ready = readable(open_pipes, _QUIET_SECONDS)
            if not ready and all(texts[pipe] for pipe in open_pipes):
                break
            for pipe in ready:
                data = os.read(pipe, _PIPE_BYTES)
                texts[pipe] += data
                if not data:
                    open_pipes.remove(pipe)
            self._context.supervisor.heartbeat()
            if time.monotonic() > deadline:
                break
        for rank in stopped:
            os.kill(rank.process.pid, signal.SIGSTOP)
        return {pipe: text.decode(errors="replace") for pipe, text in texts.items()}

    def stop(self) -> list[Fault]:
        """Kills the ranks and waits for them to end.

        Returns a fault if one does not. It is then stuck in a driver and still holds its GPU, so the node is unfit.
        """
        self.signal(signal.SIGKILL)
        deadline = time.monotonic() + _DEATH_SECONDS
        while alive := [rank for rank in self._ranks if rank.process.exitcode is None]:
            if time.monotonic() >= deadline:
                break
            alive[0].process.join(0.5)
            self._context.supervisor.heartbeat()
        for rank in self._ranks:
            self._receive(rank, 0)
            rank.connection.close()
            rank.errors.close()
            os.close(rank.stack_pipe)
        self._log.flush()
        if self._caches_may_be_damaged:
            clear_caches(self._context.compile_caches)
        if alive:
            return [Fault(Symptom.UNFIT, "has a rank that SIGKILL does not end", self._context.node, None, time.time())]
        return []


def _condition(is_stopped: bool, stack: str, gpu_state: GpuState) -> str:
    """Returns the words for what is visibly wrong with a rank, or an empty string."""
    if is_stopped:
        return STOPPED
    if not stack:
        return SILENT
    return STUCK_GPU if gpu_state == GpuState.STUCK else ""


def _describe_death(rank: _Rank, status: int) -> str:
    """Says how a rank ended that had no time to report it, from its exit status and its standard error.

    Each process group has an NCCL watchdog that may have printed a reason. The likeliest root cause among them counts.
    """
    errors = rank.errors.tail()
    reasons = [] if status == -signal.SIGKILL else reasons_for_abort(errors)
    if reasons:
        cause = root_cause([Fault(Symptom.KILLED, reason) for reason in reasons])
        return with_failed_assertion(redact(cause.message), errors)
    if status > 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name
    return f"was killed by {name}" + (" (out of memory, or by hand)" if name == "SIGKILL" else "")
