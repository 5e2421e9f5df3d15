"""The supervisor's checks that compare nodes: which paths each node sees, and which other nodes it reaches.

They tell a node that has lost a mount or a link from a fault of the whole job. `agent.node_checks` is the nodes' side.
"""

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
from k3train.launch.common.faults import FailureKind, Fault, Symptom, classify, root_cause
from k3train.launch.common.messages import CheckLink, CheckStorage
from k3train.launch.supervisor.link_search import LinkDiagnosis, Pair, find_bad_links
from k3train.launch.supervisor.local_launcher import LocalLauncher
from k3train.launch.supervisor.node_pool import NodePool
from k3train.rundir import RunDir, identity
from k3train.rundir.events import Event, LinkFailed, NodeAwaited

# The kinds of fault that a lost mount can cause, and those that a failed network link (a *cut*) can.
_LIKE_A_LOST_MOUNT = (FailureKind.BAD_INPUT, FailureKind.CRASH, FailureKind.STORAGE, FailureKind.STORAGE_OUTAGE)
_LIKE_A_CUT = (FailureKind.NETWORK, FailureKind.HANG)
_ROUNDS_AFTER_A_FAULT = 3  # In a round, the nodes are split into pairs and each pair runs an all-reduce.
_MOST_MISSING_FILES = 8
_RECHECK_SECONDS = 2.0


class _StorageResult(Enum):
    """What a check of the nodes' storage has shown."""

    NODES_AT_FAULT = auto()
    BACK = auto()  # Something was missing, and every node sees it now.
    INCONCLUSIVE = auto()


def needed_paths(config: Config) -> list[str]:
    """Returns the absolute paths that the ranks read. If a path is missing on every node, no node is blamed for it."""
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
    """Runs the checks between attempts, and takes the nodes that fail them out of the pool.

    `record` writes an event. Once `give_up` is true, the checks stop waiting.
    """

    def __init__(
        self,
        config: Config,
        launcher: LocalLauncher,
        pool: NodePool,
        record: Callable[[Event], None],
        give_up: Callable[[], bool],
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._pool = pool
        self._record = record
        self._give_up = give_up
        self._next_round = 0

    def before_first_start(self) -> list[Fault]:
        """Checks all nodes' storage and links, and returns a fault for each node that has failed."""
        if len(self._launcher.names) > 1 and self._config.resilience.preflight:
            self._check_storage([])
            # With an odd number of nodes, one sits out each round.
            self._check_links(1 + len(self._pool.ready()) % 2, wait=not self._pool.is_submitted)
        return self._pool.take_faults()

    def after(self, faults: list[Fault]) -> list[Fault]:
        """Runs the checks that an attempt's faults call for, and returns the faults as the checks explain them.

        A node that fails gets a fault of its own. Faults that its lost mount accounts for are dropped.
        """
        doubtful = [fault for fault in faults if classify(fault) in _LIKE_A_LOST_MOUNT]
        # Any other file, such as one in a compiler's cache, need not be on every node.
        shared = [self._config.run.dir, *needed_paths(self._config)] if doubtful else []
        missed = [f.missing for f in doubtful if f.missing and any(map(Path(f.missing).is_relative_to, shared))]
        missed = list(dict.fromkeys(missed))[:_MOST_MISSING_FILES]
        if missed or (doubtful and len(self._launcher.names) > 1):
            result = self._check_storage(missed)
            if result == _StorageResult.NODES_AT_FAULT:  # A dropped fault that had another cause will come again.
                faults = [fault for fault in faults if fault not in doubtful]
            elif result == _StorageResult.BACK:
                faults = [_as_storage_fault(fault) if fault in doubtful else fault for fault in faults]
        if faults and classify(root_cause(faults)) in _LIKE_A_CUT and self._config.resilience.preflight:
            self._check_links(_ROUNDS_AFTER_A_FAULT, wait=True)
        return faults + self._pool.take_faults()

    def _check_storage(self, missed: Sequence[str]) -> _StorageResult:
        """Rejects each node that lacks a path which half or more see, once its mount has had time to come back.

        `missed` are the files that ranks have just failed to find.
        """
        paths = list(dict.fromkeys([*needed_paths(self._config), *missed]))
        timeout = self._config.resilience.lost_mount_seconds if len(self._launcher.names) > 1 else 0
        deadline = time.monotonic() + timeout
        was_missed = bool(missed)
        while True:
            check = CheckStorage(paths)
            answers = self._pool.check(dict.fromkeys(self._pool.ready(), check), self._give_up)
            lacking: dict[str, list[str]] = {path: [] for path in paths}  # The nodes that do not see each path.
            for name, answer in answers.items():
                for path in paths if answer.missing_paths is None else answer.missing_paths:
                    lacking[path].append(name)
            outliers = {
                name: path for path in paths for name in lacking[path] if 2 * len(lacking[path]) <= len(answers)
            }
            if not answers or self._give_up():
                return _StorageResult.INCONCLUSIVE
            if not (outliers or any(lacking[path] for path in missed)):
                return _StorageResult.BACK if was_missed else _StorageResult.INCONCLUSIVE
            if time.monotonic() >= deadline:
                break
            was_missed = True
            self._wait_to_recheck()
        for name, path in outliers.items():
            self._pool.reject(name, f"does not see {path}, which other nodes do. It may have lost a mount")
        return _StorageResult.NODES_AT_FAULT if outliers else _StorageResult.INCONCLUSIVE

    def _wait_to_recheck(self) -> None:
        deadline = time.monotonic() + _RECHECK_SECONDS
        while time.monotonic() < deadline:
            self._pool.poll()

    def _check_links(self, rounds: int, *, wait: bool) -> None:
        """Tests `rounds` rounds of pairs, and rejects the nodes at fault.

        With `wait`, a cut that no spare makes up for gets time to heal.
        """
        pool = self._pool
        if self._launcher.private:
            return
        deadline = time.monotonic() + (pool.link_timeout if wait else 0)
        numbers = range(self._next_round, self._next_round + rounds)
        self._next_round += rounds
        diagnosis = self._find_bad_links(numbers)
        if wait and self._holds_up_the_job(diagnosis):
            node = some(diagnosis.bad) or "the network"
            self._record(NodeAwaited(node=node, reason="fails the check between nodes", seconds=pool.link_timeout))
        while self._holds_up_the_job(diagnosis) and time.monotonic() < deadline and not self._give_up():
            self._wait_to_recheck()
            diagnosis = self._find_bad_links(numbers)
        if self._give_up():
            return
        for node, peers in diagnosis.bad.items():
            self._record(LinkFailed(node=node, peers=peers))
            pool.reject(node, f"cannot exchange data with {some(peers)}. Its link may be down")

    def _holds_up_the_job(self, diagnosis: LinkDiagnosis) -> bool:
        return not diagnosis.has_passed and (diagnosis.is_general or len(diagnosis.bad) > self._pool.spares)

    def _find_bad_links(self, rounds: range) -> LinkDiagnosis:
        names = self._pool.ready()
        if len(names) < 2:
            return LinkDiagnosis({})
        doubted: set[str] = set()
        # Of two nodes that nothing told apart, the wrong one may have been excluded. The other is doubted from then on.
        with suppress(OSError):
            failures = RunDir(self._config.run.dir).events_of(LinkFailed)
            doubted = {failure.peers[0] for failure in failures if len(failure.peers) == 1}
        # A round robin of n nodes has only n - 1 different rounds, or n if n is odd.
        return find_bad_links(names, rounds[: len(names) - 1 + len(names) % 2], self._try_pairs, doubted)

    def _try_pairs(self, pairs: Sequence[Pair]) -> list[Pair]:
        """Has all pairs run an all-reduce at once, and returns those that failed.

        A pair of which a node has been lost meanwhile has not failed: the pool deals with that node.
        """
        ready = set(self._pool.ready())
        checks = {
            name: CheckLink(slot, *self._pool.store_of(pair[0]))
            for pair in pairs
            if ready.issuperset(pair)
            for slot, name in enumerate(pair)
        }
        answers = self._pool.check(checks, self._give_up)
        answered = [pair for pair in pairs if all(name in answers for name in pair)]
        return [pair for pair in answered if not all(answers[name].passed for name in pair)]


def _as_storage_fault(fault: Fault) -> Fault:
    """Returns the fault, reworded as one of storage that was away for a moment."""
    message = f"did not find {fault.missing}, which is there now" if fault.missing else fault.message
    return replace(fault, seen=Symptom.RAISED, message=message, types=("OSError",))
