"""What a supervisor does while the ranks run: it takes their stacks, and swaps a node that is no longer wanted."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from k3train.config import Config
from k3train.launch.common import stack_dump
from k3train.launch.common.rpc import Message, event_in
from k3train.launch.common.stack_dump import StackDump
from k3train.launch.common.stacks import Stack
from k3train.launch.supervisor.attempts import Attempts
from k3train.launch.supervisor.node_pool import NodePool
from k3train.launch.supervisor.restart_policy import Fault, Symptom, root_cause
from k3train.rundir import RunDir, bad_nodes
from k3train.rundir.events import NodeCannotSave, NodeExcluded, NodeReadmitted, SlowHostFound, StacksSaved
from k3train.storage.timeouts import in_background

_LOOK_SECONDS = 0.5
_ANSWER_SECONDS = 15.0
_STALL_SECONDS = 30.0
_STALL_STEPS = 5
Records = dict[str, dict[str, Any]]


class _Pulse:
    """Finds a stall by the journal's size, so that someone who cannot ask for stacks has them before the restart."""

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._attempt = 0
        self._size = 0
        self._grew_at = 0.0
        self._due = math.inf

    def has_stopped(self, attempt: int, size: int) -> bool:
        """Once for each stall."""
        now = time.monotonic()
        if attempt != self._attempt:
            self._attempt = attempt
            self._size = size
            self._grew_at = now
            self._due = math.inf
        elif size != self._size:
            patience = min(max(_STALL_SECONDS, _STALL_STEPS * (now - self._grew_at)), self._longest)
            self._size = size
            self._grew_at = now
            self._due = now + patience
        elif now > self._due:
            self._due = math.inf
            return True
        return False


class Desk:
    """Only a `submitted` job has nodes to choose from."""

    def __init__(self, config: Config, fleet: NodePool, attempts: Attempts, *, submitted: bool) -> None:
        self._run = RunDir(config.run.dir)
        self._fleet = fleet
        self._attempts = attempts
        self._submitted = submitted
        self._pulse = _Pulse(config.resilience.hang_timeout_seconds / 2)
        self._looked_at = time.monotonic()
        self._look: Future[tuple[bool, Records | None, int]] | None = None
        self._serial = 0
        self._deadline = 0.0
        self._files: set[str] = set()  # For the stacks that are being taken.
        self._awaited: set[str] = set()
        self._answers: list[Message] = []
        self._by_hand: Records | None = None
        self._leaving: dict[str, str] = {}  # With the reason.
        self._sent_away: set[str] = set()
        self._link_timeout = config.resilience.link_timeout_seconds
        self._look_began = time.monotonic()
        self._is_mounted = True
        self.stop_is_requested = False
        self.swap: str | None = None  # Why the ranks have been told to save and leave.

    def attend(self, message: Message) -> None:
        if message.get("type") == "stacks" and message["serial"] == self._serial:
            self._awaited.discard(message["name"])
            self._answers.append(message)
        elif isinstance(event := event_in(message), SlowHostFound) and event.swap:
            self._take_slow_host(event)
        elif isinstance(event, NodeCannotSave) and self._submitted and self._fleet.is_working(event.node):
            self._fleet.expel(event.node, f"{event.reason}, while other nodes can. It may have lost a mount")
        if self._files and stack_dump.HANG not in self._files and not self._is_waiting():
            self._conclude()
        if time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self._serve()

    def _is_waiting(self) -> bool:
        return bool(self._awaited) and time.monotonic() < self._deadline

    def _serve(self) -> None:
        """The look is beside the main thread, because stacks are wanted most when the file system hangs."""
        if self._look and self._look.done():
            look = self._look
            self._look = None
            with suppress(OSError):
                stacks, records, size = look.result()
                if stacks:
                    self._ask(stack_dump.ASKED)
                if self._pulse.has_stopped(self._attempts.number, size) and self._fleet.is_training:
                    self._ask(stack_dump.STALL)
                if records is not None:
                    self._take_exclusions(records)
        if self._look is None:
            self._look_began = time.monotonic()
            self._look = in_background(self._read_requests)
        # A hard mount blocks where another would fail. A busy file system does too, so that gets longer.
        if not self._is_mounted or time.monotonic() - self._look_began > self._link_timeout:
            self._fleet.tell_sentinels("unmounted")
        self._begin_swap()

    def _read_requests(self) -> tuple[bool, Records | None, int]:
        self._is_mounted = self._run.is_mounted()
        self._run.check_mounted()
        requests = self._run.requests()
        self.stop_is_requested = "stop" in requests
        names = {stack_dump.REQUEST, bad_nodes.REQUEST} & set(requests)
        for name in names:
            with suppress(OSError):  # A colleague's, who withdraws it.
                self._run.withdraw(name)
        read = self._submitted and (bad_nodes.REQUEST in names or self._by_hand is None)
        records = bad_nodes.excluded_by_hand(self._run) if read else None
        return stack_dump.REQUEST in names, records, self._run.metrics.size()

    def _ask(self, file: str) -> None:
        """Those who come while the nodes are being asked share the answer."""
        hang = file == stack_dump.HANG
        is_under_way = bool(self._files)
        self._files.add(file)
        if is_under_way and not hang:
            return
        self._serial = self._serial + 1
        self._answers = []
        self._deadline = time.monotonic() + _ANSWER_SECONDS
        folder = str(self._run.attempt_logs(self._attempts.number) / stack_dump.FLIGHT) if hang else None
        self._awaited = set(self._fleet.tell_workers("stacks", serial=self._serial, folder=folder))

    def _conclude(self, stuck: Sequence[int] = ()) -> StackDump:
        files = self._files
        hang = stack_dump.HANG in self._files
        stacks = (Stack(**stack) for answer in self._answers for stack in answer["stacks"])
        progress = {int(rank): own for answer in self._answers for rank, own in answer["progress"].items()}
        taken = StackDump.of(time.time(), self._attempts.number, hang, stacks, progress, stuck)
        taken, logs = replace(taken, unanswered=sorted(self._awaited)), self._run.attempt_logs(taken.attempt)
        self._files = set()
        self._answers = []
        with suppress(OSError):
            for name in files if taken.stacks else files & {stack_dump.ASKED}:
                taken.save(logs, name)
            if taken.stacks and hang:
                file = (logs / stack_dump.TEXT).relative_to(self._run.path)
                ranks = sum(len(s.ranks) for s in taken.stacks)
                self._attempts.record(StacksSaved(file=str(file), ranks=ranks))
        return taken

    def examine_hang(self, faults: Sequence[Fault]) -> list[Fault]:
        """Before any rank is ended, which would free its peers. The first rank to be overdue has often only waited."""
        self._ask(stack_dump.HANG)
        while self._is_waiting():
            self._fleet.poll()
        stuck = [fault.rank for fault in faults if fault.seen == Symptom.FROZEN and fault.rank is not None]
        taken = self._conclude(stuck)
        first = root_cause(faults)
        if first.seen != Symptom.OVERDUE or not taken.suspects:
            return []
        nodes = {rank: node for stack in taken.stacks for rank, node in zip(stack.ranks, stack.nodes, strict=True)}
        rank, *more = taken.suspects
        # What holds up ranks on several nodes at once is not a node's fault.
        seen = Symptom.FROZEN if all(nodes[other] == nodes[rank] for other in more) else Symptom.OVERDUE
        state = next(stack.state for stack in taken.stacks if rank in stack.ranks)
        message = f"{first.message.partition(', in ')[0]}{state}{f', like {len(more)} more' if more else ''}"
        # A fault that an agent has found by itself comes first.
        when = time.time() if seen == Symptom.FROZEN else 0.0
        return [Fault(seen, f"{message}, and the others waited", nodes[rank], rank, when)]

    def _free_spares(self) -> int:
        """Those that no node has been promised."""
        return self._fleet.idle - len(self._leaving)

    def _take_slow_host(self, event: SlowHostFound) -> None:
        node = event.node
        reason = f"it computed {event.ratio:.1f} times as long as the others"
        if self._submitted and self._fleet.is_working(node) and node not in self._leaving and self._free_spares() > 0:
            self._leaving[node] = reason
            with suppress(OSError):
                bad_nodes.record_bad_node(self._run, node, reason)
            self._attempts.record(NodeExcluded(node=node, reason=reason, effect="swap"))

    def _take_exclusions(self, records: Records) -> None:
        fleet = self._fleet
        before = self._by_hand or {}
        is_first = self._by_hand is None
        self._by_hand = records
        for node in before.keys() - records.keys():
            self._leaving.pop(node, None)
            if node in self._sent_away:
                self._sent_away.remove(node)
                fleet.readmit(node)
            self._attempts.record(NodeReadmitted(node=node))
        news = [node for node, record in records.items() if record != before.get(node)]
        for node in sorted(news, key=fleet.is_working):  # No node is promised a spare that is to go too.
            if fleet.has(node) or not is_first:
                effect = self._act_on(node, records[node])
                self._attempts.record(NodeExcluded(node=node, reason=records[node]["reason"], effect=effect))

    def _act_on(self, node: str, record: dict[str, Any]) -> str:
        self._leaving.pop(node, None)
        if not self._fleet.has(node):
            return "absent"
        if self._fleet.is_working(node) and record.get("now"):
            self._sent_away.add(node)
            self._fleet.expel(node, "was excluded, without a save")
            return "now"
        if self._fleet.is_training and not self._fleet.is_working(node):
            self._send_away(node)
            return "spare"
        effect = "start" if not self._fleet.is_training else "swap" if self._free_spares() > 0 else "later"
        self._leaving[node] = record["reason"]
        return effect

    def _send_away(self, node: str) -> None:
        self._leaving.pop(node, None)
        self._sent_away.add(node)
        self._fleet.retire(node)

    def _begin_swap(self) -> None:
        fleet = self._fleet
        for node in [node for node in self._leaving if fleet.is_training and not fleet.is_working(node)]:
            self._send_away(node) if fleet.has(node) else self._leaving.pop(node)
        if self._leaving and not self.swap and fleet.is_training and fleet.idle:
            node, reason = next(iter(self._leaving.items()))
            self.swap = f"{node} gave way to a spare: {reason}"
            fleet.tell_workers("leave")

    def make_way(self) -> None:
        """Before each start of the ranks, whatever ended the last. No node goes that the job cannot do without."""
        self.swap = None
        for node in list(self._leaving):
            if self._fleet.spares > 0:
                self._send_away(node)
