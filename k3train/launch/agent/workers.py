"""The ranks of one node, as their agent sees them: it forks them, hears of their progress, and ends them."""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from k3train.config import Config
from k3train.config.secrets import redact
from k3train.errors import EXIT_STOPPED
from k3train.launch.agent.dedup_log import DedupLog
from k3train.launch.agent.error_messages import reasons_for_abort, with_failed_assertion
from k3train.launch.agent.error_pipe import ErrorPipe
from k3train.launch.agent.main import NodeContext
from k3train.launch.agent.worker import STACK_SIGNAL, AgentReporter, Task, live
from k3train.launch.common.compile_caches import clear_caches
from k3train.launch.common.rpc import Connection, Message, SuspendAwareClock, readable
from k3train.launch.common.stacks import SILENT, STOPPED, STUCK_GPU, GpuState, Stack, merged
from k3train.launch.common.subprocesses import signals_held
from k3train.launch.supervisor.restart_policy import FailureKind, Fault, Symptom, classify, root_cause

_STACK_SECONDS = 3.0
_RECORD_SECONDS = 8.0
_QUIET_SECONDS = 0.1
_DEATH_SECONDS = 120.0
_PIPE_BYTES = 1 << 16
_NOT_OF_CACHES = (
    FailureKind.GPU,
    FailureKind.OUT_OF_MEMORY,
)  # Any other error in a compiler may come of a damaged file.


@dataclass(eq=False)
class _Rank:
    number: int
    process: Any
    channel: Connection
    stack: int  # The pipe that its stack comes through.
    errors: ErrorPipe
    awaited: dict[str, tuple[str, float, float]] = field(default_factory=dict)  # By thread: activity, allowance, since.
    testimony: dict[str, Message] = field(default_factory=dict)  # Its witness's last message of each type.
    stopped_since: float | None = None
    ended: bool = False
    blamed: bool = False

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def has_said(self, type: str, serial: int) -> bool:
        return self.testimony.get(type, {}).get("serial") == serial

    def answer(self, type: str, serial: int) -> Message:
        """Its message of that type for the question `serial`, or an empty one."""
        return self.testimony[type] if self.has_said(type, serial) else {}

    def gpu_state(self, serial: int) -> GpuState:
        if not self.answer("stack", serial).get("has_gpu"):
            return GpuState.UNKNOWN
        return GpuState(self.answer("gpu", serial).get("state", GpuState.UNRESPONSIVE))

    @property
    def activity(self) -> str:
        return self.awaited["main"][0]


class LocalWorkers:
    def __init__(
        self, config: Config, seat: NodeContext, task: Task, first_rank: int, attempt: int, logs: str | None
    ) -> None:
        self._settings = config.resilience
        self._seat = seat
        self._clock = SuspendAwareClock()
        self._looked_at = 0.0
        self._log = None if logs is None else Path(logs, f"{socket.gethostname()}.log")
        self._echoes = DedupLog(self._log)
        self._ranks: list[_Rank] = []
        self._doubts_caches = False
        with signals_held():
            for index in range(seat.ranks):
                (ours, theirs) = socket.socketpair()
                (stack, stack_end) = os.pipe()
                link = AgentReporter(config, seat, attempt, Connection(theirs), first_rank + index, index)
                errors = ErrorPipe(self._log)
                arguments = task, link, os.getpid(), stack_end, errors.writing_end, self._log
                process = multiprocessing.get_context("fork").Process(target=live, args=arguments)
                process.start()
                theirs.close()
                os.close(stack_end)
                os.close(errors.writing_end)
                awaited = {"main": ("its start", self._settings.start_timeout_seconds, self._clock())}
                self._ranks.append(_Rank(link.rank, process, Connection(ours), stack, errors, awaited))

    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self._ranks]

    def _living(self) -> list[_Rank]:
        return [rank for rank in self._ranks if not rank.ended]

    def sources(self) -> list[Any]:
        return [source for rank in self._living() for source in (rank.channel, rank.errors, rank.process.sentinel)]

    def signal(self, number: int) -> None:
        for rank in self._living():
            os.kill(rank.process.pid, number)

    def status(self) -> int | None:
        """0 or 75, once all have left by themselves with that."""
        statuses = {rank.process.exitcode if rank.ended else None for rank in self._ranks}
        return statuses.pop() if statuses in ({0}, {EXIT_STOPPED}) else None

    def _blame(self, rank: _Rank, seen: Symptom, message: str) -> Fault:
        rank.blamed = True
        return Fault(seen, message, self._seat.node, rank.number, time.time())

    def poll(self) -> list[Fault]:
        """Passes events on to the supervisor, and gives the faults that are new."""
        faults = []
        now = self._clock()
        look = now - self._looked_at > 0.5
        self._looked_at = now if look else self._looked_at
        for rank in self._living():
            status = rank.process.exitcode
            faults += self._listen(rank, now)
            rank.ended = status is not None
            if look:
                rank.stopped_since = (rank.stopped_since or now) if rank.is_stopped() else None
            if rank.blamed:
                continue
            if status is None:
                faults += self._lateness(rank, now)
            elif status not in (0, EXIT_STOPPED):
                faults.append(self._blame(rank, Symptom.KILLED, _death(rank, status)))
        return faults

    def _listen(self, rank: _Rank, now: float) -> list[Fault]:
        faults = []
        rank.errors.forward()
        while messages := rank.channel.receive():
            for message in messages:
                if message["type"] == "fault":
                    rank.blamed = True
                    fault = Fault(**message["fault"])
                    self._doubts_caches |= fault.in_compiler and classify(fault) not in _NOT_OF_CACHES
                    faults.append(replace(fault, message=with_failed_assertion(fault.message, rank.errors.tail())))
                elif message["type"] == "log":
                    self._echoes.hear(rank.number, message["text"])
                elif message["type"] in ("stack", "gpu", "progress", "stack_end"):
                    rank.testimony[message["type"]] = message
                elif message["type"] != "expect":
                    self._seat.supervisor.send(**message)
                elif message["seconds"] is None:
                    rank.awaited.pop(message["thread"], None)
                else:
                    rank.awaited[message["thread"]] = message["activity"], message["seconds"], now
        return faults

    def _lateness(self, rank: _Rank, now: float) -> list[Fault]:
        if rank.stopped_since and now - rank.stopped_since > self._settings.hang_timeout_seconds:
            return [self._blame(rank, Symptom.FROZEN, f"{STOPPED}, in {rank.activity}")]
        for thread, (activity, seconds, since) in rank.awaited.items():
            if now - since > seconds:
                seen = Symptom.OVERDUE if thread == "main" else Symptom.FROZEN
                return [self._blame(rank, seen, f"made no progress for {seconds:g} s, in {activity}")]
        return []

    def stacks(self, serial: int, folder: str | None) -> tuple[list[Stack], dict[int, Any], list[Fault]]:
        """Each rank's stack and the progress of its collectives and its GPU, and the faults that came meanwhile.

        After a hang there is a `folder` for the flight recorders, and a rank that is stopped or silent is at fault.
        """
        ranks = self._living()
        began = time.monotonic()
        stopped = [rank for rank in ranks if rank.is_stopped()]
        awake = [rank for rank in ranks if rank not in stopped]
        for rank in awake:
            rank.channel.send(
                "look", serial=serial, folder=folder, hang_timeout_seconds=self._settings.hang_timeout_seconds
            )
        faults = self._await(awake, "stack", serial, began + _STACK_SECONDS)
        mute = [rank for rank in awake if not (rank.has_said("stack", serial) or rank.channel.closed)]
        dumps = self._dump(mute, stopped if folder else [])
        faults += self._await([r for r in awake if r not in mute], "stack_end", serial, began + _RECORD_SECONDS)
        stacks = []
        progress = dict[int, Any]()
        node = self._seat.node
        for rank in (rank for rank in ranks if not rank.channel.closed):
            said = rank.answer("stack", serial) or {"text": dumps.get(rank.stack, "")}
            gpu = rank.gpu_state(serial)
            frozen = STOPPED if rank in stopped else "" if said["text"] else SILENT
            condition = frozen or (STUCK_GPU if gpu == GpuState.STUCK else "")
            where = f"{f' {condition}' if condition else ''}, in {rank.activity}"
            stacks.append(Stack([rank.number], node, where, said["text"], [node], bool(said.get("waits"))))
            collectives = rank.answer("progress", serial).get("progress", {"begun": {}, "open": None})
            progress[rank.number] = collectives | {"gpu": gpu}
            if folder and frozen:
                faults.append(self._blame(rank, Symptom.FROZEN, where.strip()))
            if folder and (error := rank.answer("gpu", serial).get("error")):
                faults.append(
                    self._blame(rank, Symptom.RAISED, f"hung in {rank.activity}, and its GPU reports {error}")
                )
        return merged(stacks), progress, faults

    def _await(self, ranks: list[_Rank], type: str, serial: int, deadline: float) -> list[Fault]:
        faults = []
        while ranks := [rank for rank in ranks if not (rank.has_said(type, serial) or rank.channel.closed)]:
            if time.monotonic() > deadline:
                break
            readable([rank.channel for rank in ranks], _QUIET_SECONDS)
            faults += [fault for rank in ranks for fault in self._listen(rank, self._clock())]
            self._seat.supervisor.beat()
        return faults

    def _dump(self, mute: list[_Rank], stopped: list[_Rank]) -> dict[int, str]:
        """By pipe, from faulthandler, which needs no GIL. A `stopped` rank is woken for as long as that takes."""
        texts = {rank.stack: b"" for rank in mute + stopped}
        deadline = time.monotonic() + _STACK_SECONDS
        for rank in mute + stopped:
            os.kill(rank.process.pid, STACK_SIGNAL)
        for rank in stopped:
            os.kill(rank.process.pid, signal.SIGCONT)
        pipes = set(texts)
        while pipes and ((ready := readable(pipes, _QUIET_SECONDS)) or not all(texts[pipe] for pipe in pipes)):
            for pipe in ready:
                texts[pipe] += (data := os.read(pipe, _PIPE_BYTES))
                pipes -= set() if data else {pipe}
            self._seat.supervisor.beat()
            if time.monotonic() > deadline:
                break
        for rank in stopped:
            os.kill(rank.process.pid, signal.SIGSTOP)
        return {pipe: text.decode(errors="replace") for pipe, text in texts.items()}

    def stop(self) -> list[Fault]:
        """A rank that SIGKILL does not end is stuck in a driver, and still holds its GPU."""
        self.signal(signal.SIGKILL)
        deadline = time.monotonic() + _DEATH_SECONDS
        while (left := [r for r in self._ranks if r.process.exitcode is None]) and time.monotonic() < deadline:
            left[0].process.join(0.5)
            self._seat.supervisor.beat()
        for rank in self._ranks:
            self._listen(rank, 0)
            rank.channel.close()
            rank.errors.close()
            os.close(rank.stack)
        self._echoes.sum_up()
        if self._doubts_caches:
            clear_caches(self._seat.compile_caches)
        return [
            Fault(Symptom.UNFIT, "has a rank that SIGKILL does not end", self._seat.node, None, time.time())
        ] * bool(left)


def _death(rank: _Rank, status: int) -> str:
    """How a rank ended that had no time to report it. Each process group has a watchdog, and the gravest one counts."""
    errors = rank.errors.tail()
    if status != -signal.SIGKILL and (reasons := reasons_for_abort(errors)):
        gravest = root_cause([Fault(Symptom.KILLED, reason) for reason in reasons])
        return with_failed_assertion(redact(gravest.message), errors)
    if status > 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name
    return f"was killed by {name}" + (" (out of memory, or by hand)" if name == "SIGKILL" else "")
