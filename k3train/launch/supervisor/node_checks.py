"""The checks in which a supervisor compares its nodes: what storage each sees, and which others each reaches."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from k3train.config import Config
from k3train.data.sources import named_sources
from k3train.errors import some
from k3train.launch.supervisor.link_search import LinkDiagnosis, Pair, find_bad_links
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_pool import NodePool
from k3train.launch.supervisor.restart_policy import FailureKind, Fault, Symptom, classify, root_cause
from k3train.rundir import RunDir, identity
from k3train.rundir.events import Event, LinkFailed, NodeAwaited

# The faults that a lost mount can pass for, and those that a cut link can.
_LIKE_A_LOST_MOUNT = (FailureKind.BAD_INPUT, FailureKind.CRASH, FailureKind.STORAGE, FailureKind.STORAGE_OUTAGE)
_LIKE_A_CUT = (FailureKind.NETWORK, FailureKind.HANG)
_ROUNDS_AFTER_A_FAULT = 3
_MOST_MISSING_FILES = 8
_RECHECK_SECONDS = 2.0


class _Look(Enum):
    """What the nodes' look at their storage has shown."""

    NODES_AT_FAULT = auto()
    BACK = auto()  # Something was missing, and every node sees it now.
    NO_NEWS = auto()


def needed_paths(config: Config) -> list[str]:
    """The files and folders that the ranks read. One that no node has, such as a model's name, blames none."""
    paths = [
        f"{config.run.dir}/{identity.FILE}",
        *(path for _, path in named_sources(config)),
        *(task.path for task in config.rl.tasks),
        *(teacher.path for teacher in config.distill.teachers),
        config.model.pretrained,
        config.rl.tokenizer,
    ]
    return list(dict.fromkeys(path for path in paths if path and path.startswith("/")))


class NodeChecks:
    """Runs while no rank does. It takes the nodes that fail out of the fleet."""

    def __init__(
        self,
        config: Config,
        hosts: LocalLauncher,
        fleet: NodePool,
        record: Callable[[Event], None],
        give_up: Callable[[], bool],
    ) -> None:
        self._config = config
        self._hosts = hosts
        self._fleet = fleet
        self._record = record
        self._give_up = give_up
        self._next_round = 0

    def before_first_start(self) -> list[Fault]:
        """Gives a fault for each node that has failed."""
        if len(self._hosts.names) > 1 and self._config.resilience.preflight:
            self._check_storage([])
            # With an odd number of nodes, one sits out each round.
            self._check_links(1 + len(self._fleet.ready()) % 2, wait=not self._fleet.is_submitted)
        return self._fleet.take_faults()

    def after(self, faults: list[Fault]) -> list[Fault]:
        """Gives the faults as the checks explain them, with one for each node that has failed."""
        doubtful = [fault for fault in faults if classify(fault) in _LIKE_A_LOST_MOUNT]
        # Any other file, such as one in a compiler's cache, need not be on every node.
        shared = [self._config.run.dir, *needed_paths(self._config)] if doubtful else []
        missed = [f.missing for f in doubtful if f.missing and any(map(Path(f.missing).is_relative_to, shared))]
        missed = list(dict.fromkeys(missed))[:_MOST_MISSING_FILES]
        if missed or (doubtful and len(self._hosts.names) > 1):
            look = self._check_storage(missed)
            if look == _Look.NODES_AT_FAULT:  # A mistake that has nothing to do with the mount will come again.
                faults = [fault for fault in faults if fault not in doubtful]
            elif look == _Look.BACK:
                faults = [_as_passing(fault) if fault in doubtful else fault for fault in faults]
        if faults and classify(root_cause(faults)) in _LIKE_A_CUT and self._config.resilience.preflight:
            self._check_links(_ROUNDS_AFTER_A_FAULT, wait=True)
        return faults + self._fleet.take_faults()

    def _check_storage(self, missed: Sequence[str]) -> _Look:
        """Rejects each node that lacks a path which half or more see, once its mount has had time to come back."""
        paths = list(dict.fromkeys([*needed_paths(self._config), *missed]))
        patience = self._config.resilience.lost_mount_seconds if len(self._hosts.names) > 1 else 0
        deadline = time.monotonic() + patience
        was_missed = bool(missed)
        while True:
            answers = self._fleet.check({name: {"paths": paths} for name in self._fleet.ready()}, self._give_up)
            lacking = {path: [n for n in answers if path in answers[n].get("unseen", paths)] for path in paths}
            odd = {name: path for path in paths for name in lacking[path] if 2 * len(lacking[path]) <= len(answers)}
            if not answers or self._give_up():
                return _Look.NO_NEWS
            if not (odd or any(lacking[path] for path in missed)):
                return _Look.BACK if was_missed else _Look.NO_NEWS
            if time.monotonic() >= deadline:
                break
            was_missed = True
            self._pause()
        for name, path in odd.items():
            self._fleet.reject(name, f"does not see {path}, which other nodes do. It may have lost a mount")
        return _Look.NODES_AT_FAULT if odd else _Look.NO_NEWS

    def _pause(self) -> None:
        deadline = time.monotonic() + _RECHECK_SECONDS
        while time.monotonic() < deadline:
            self._fleet.poll()

    def _check_links(self, rounds: int, *, wait: bool) -> None:
        """With `wait`, a cut that no spare makes up for gets time to heal."""
        fleet = self._fleet
        if self._hosts.private:
            return
        deadline = time.monotonic() + (fleet.link_timeout if wait else 0)
        numbers = range(self._next_round, self._next_round + rounds)
        self._next_round += rounds
        verdict = self._find_bad_links(numbers)
        if wait and self._holds_up_the_job(verdict):
            node = some(verdict.bad) or "the network"
            self._record(NodeAwaited(node=node, reason="fails the check between nodes", seconds=fleet.link_timeout))
        while self._holds_up_the_job(verdict) and time.monotonic() < deadline and not self._give_up():
            self._pause()
            verdict = self._find_bad_links(numbers)
        for node, peers in verdict.bad.items() if not self._give_up() else ():
            self._record(LinkFailed(node=node, peers=peers))
            fleet.reject(node, f"cannot exchange data with {some(peers)}. Its link may be down")

    def _holds_up_the_job(self, verdict: LinkDiagnosis) -> bool:
        return not verdict.has_passed and (verdict.is_general or len(verdict.bad) > self._fleet.spares)

    def _find_bad_links(self, rounds: range) -> LinkDiagnosis:
        names = self._fleet.ready()
        if len(names) < 2:
            return LinkDiagnosis({})
        doubted: set[str] = set()
        with suppress(OSError):  # Of two nodes that nothing told apart, the wrong one may have been excluded.
            failures = RunDir(self._config.run.dir).events_of(LinkFailed)
            doubted = {failure.peers[0] for failure in failures if len(failure.peers) == 1}
        return find_bad_links(names, rounds[: len(names) - 1 + len(names) % 2], self._try_pairs, doubted)

    def _try_pairs(self, pairs: Sequence[Pair]) -> list[Pair]:
        """A pair of which a node has been lost meanwhile has not failed: that node is dealt with already."""
        ready = set(self._fleet.ready())
        orders = {
            name: {"slot": slot, "store": self._fleet.store_of(pair[0])}
            for pair in pairs
            if ready.issuperset(pair)
            for slot, name in enumerate(pair)
        }
        answers = self._fleet.check(orders, self._give_up)
        whole = [pair for pair in pairs if all(name in answers for name in pair)]
        return [pair for pair in whole if not all(answers[name]["passed"] for name in pair)]


def _as_passing(fault: Fault) -> Fault:
    """The fault as one of storage that was away for a moment."""
    message = f"did not find {fault.missing}, which is there now" if fault.missing else fault.message
    return replace(fault, seen=Symptom.RAISED, message=message, types=("OSError",))
