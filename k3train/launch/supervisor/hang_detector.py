"""Collects the stacks of all ranks: after a hang, during a stall, and when ``k3 stacks`` asks for them.

In a *hang*, a rank has missed its deadline, and the ranks are about to be killed. A *stall* is only a step that takes
unusually long, and ends nothing.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from k3train.config import Config
from k3train.launch.common import stack_dump
from k3train.launch.common.faults import Fault, Symptom, root_cause
from k3train.launch.common.messages import DumpStacks, NodeStacks
from k3train.launch.common.stack_dump import StackDump
from k3train.launch.supervisor.attempts import Attempts
from k3train.launch.supervisor.node_pool import NodePool
from k3train.rundir import RunDir
from k3train.rundir.events import StacksSaved

_ANSWER_SECONDS = 15.0  # For the nodes to send their stacks.
# A step is a stall once it has taken this many seconds, and this many times as long as the step before.
_STALL_SECONDS = 30.0
_STALL_STEPS = 5


class StallDetector:
    """Notices that the metrics log has stopped growing, after `longest` seconds at the latest.

    The stacks are then saved unasked, so that someone who may not write in the run directory has them before the
    restart.
    """

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._attempt = 0
        self._size = 0
        self._grew_at = 0.0
        self._deadline = math.inf

    def has_stalled(self, attempt: int, size: int) -> bool:
        """Takes the current size of the metrics log, and returns True once for each stall."""
        now = time.monotonic()
        if attempt != self._attempt:
            self._attempt = attempt
            self._size = size
            self._grew_at = now
            self._deadline = math.inf
        elif size != self._size:
            timeout = min(max(_STALL_SECONDS, _STALL_STEPS * (now - self._grew_at)), self._longest)
            self._size = size
            self._grew_at = now
            self._deadline = now + timeout
        elif now > self._deadline:
            self._deadline = math.inf
            return True
        return False


class HangDetector:
    """Asks the working nodes for their ranks' stacks, saves them, and after a hang names the rank at fault.

    The agents themselves notice that a rank is past its deadline. Only the stacks of all ranks tell who waits for whom.
    """

    def __init__(self, config: Config, pool: NodePool, attempts: Attempts) -> None:
        self._run = RunDir(config.run.dir)
        self._pool = pool
        self._attempts = attempts
        self._stalls = StallDetector(config.resilience.hang_timeout_seconds / 2)
        # The dump that is under way:
        self._serial = 0
        self._deadline = 0.0
        self._files: set[str] = set()  # The names under which it will be saved. Empty if none is under way.
        self._awaited: set[str] = set()  # The nodes that have not answered.
        self._answers: list[NodeStacks] = []

    def request_dump(self, file: str) -> None:
        """Starts a dump that will be saved as `file`. Unless it is for a hang, it shares one that is under way."""
        is_hang = file == stack_dump.HANG
        is_under_way = bool(self._files)
        self._files.add(file)
        if is_under_way and not is_hang:
            return
        self._serial += 1
        self._answers = []
        self._deadline = time.monotonic() + _ANSWER_SECONDS
        folder = str(self._run.attempt_logs(self._attempts.number) / stack_dump.FLIGHT) if is_hang else None
        self._awaited = set(self._pool.send_to_workers(DumpStacks(self._serial, folder)))

    def check_for_stall(self, metrics_size: int) -> None:
        """Starts a dump if the metrics log, whose size this is, has stopped growing while the ranks train."""
        if self._stalls.has_stalled(self._attempts.number, metrics_size) and self._pool.is_training:
            self.request_dump(stack_dump.STALL)

    def add_answer(self, node: str, answer: NodeStacks) -> None:
        if answer.serial == self._serial:
            self._awaited.discard(node)
            self._answers.append(answer)

    def poll(self) -> None:
        """Saves the dump under way once it is complete or overdue. `examine_hang` saves its own."""
        if self._files and stack_dump.HANG not in self._files and not self._is_waiting():
            self._finish_dump()

    def examine_hang(self, faults: Sequence[Fault]) -> list[Fault]:
        """Dumps the stacks, and returns a fault for the rank that the others wait for, if they show one.

        The first rank to miss its deadline has often only waited. Call this before any rank is killed, since that
        would release its peers.
        """
        self.request_dump(stack_dump.HANG)
        while self._is_waiting():
            self._pool.poll()
        stuck = [fault.rank for fault in faults if fault.seen == Symptom.FROZEN and fault.rank is not None]
        dump = self._finish_dump(stuck)
        first = root_cause(faults)
        if first.seen != Symptom.OVERDUE or not dump.suspects:
            return []
        node_of = {rank: node for stack in dump.stacks for rank, node in zip(stack.ranks, stack.nodes, strict=True)}
        rank, *others = dump.suspects
        # What holds up ranks on several nodes at once is not a node's fault.
        is_one_node = all(node_of[other] == node_of[rank] for other in others)
        seen = Symptom.FROZEN if is_one_node else Symptom.OVERDUE
        state = next(stack.state for stack in dump.stacks if rank in stack.ranks)
        # Keeps "made no progress for N s", and replaces the overdue rank's activity with the suspect's.
        message = first.message.partition(", in ")[0] + state
        if others:
            message += f", like {len(others)} more"
        # `root_cause` breaks ties by time. As FROZEN, this fault beats the overdue ranks anyway, and a late time lets a
        # rank that an agent found frozen beat it. As OVERDUE, it needs the earliest time to beat the overdue ranks.
        when = time.time() if is_one_node else 0.0
        return [Fault(seen, f"{message}, and the others waited", node_of[rank], rank, when)]

    def _is_waiting(self) -> bool:
        return bool(self._awaited) and time.monotonic() < self._deadline

    def _finish_dump(self, stuck: Sequence[int] = ()) -> StackDump:
        """Merges the answers so far, and saves them. `stuck` are the ranks that their agents have found frozen."""
        files = self._files
        is_hang = stack_dump.HANG in files
        stacks = [stack for answer in self._answers for stack in answer.stacks]
        progress = {rank: own for answer in self._answers for rank, own in answer.progress.items()}
        dump = StackDump.of(time.time(), self._attempts.number, is_hang, stacks, progress, stuck)
        dump = replace(dump, unanswered=sorted(self._awaited))
        self._files = set()
        self._answers = []
        if not dump.stacks:
            files &= {stack_dump.ASKED}  # Only a person who waits for an answer needs an empty one.
        logs = self._run.attempt_logs(dump.attempt)
        with suppress(OSError):
            for name in files:
                dump.save(logs, name)
            if dump.stacks and is_hang:
                file = (logs / stack_dump.TEXT).relative_to(self._run.path)
                ranks = sum(len(stack.ranks) for stack in dump.stacks)
                self._attempts.record(StacksSaved(file=str(file), ranks=ranks))
        return dump
