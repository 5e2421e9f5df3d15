"""Takes nodes out of a running Slurm job: those that are slow, cannot save, or were excluded with ``k3 exclude``."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from k3train.launch.common.messages import SaveAndExit
from k3train.launch.supervisor.attempts import Attempts
from k3train.launch.supervisor.node_pool import NodePool
from k3train.rundir import RunDir, bad_nodes
from k3train.rundir.events import Event, NodeCannotSave, NodeExcluded, NodeReadmitted, SlowHostFound


class NodeReplacer:
    """Swaps unwanted nodes for spares. Only a job that k3train `submitted` has nodes to choose from.

    A swap loses no steps: the ranks save and exit, `retire_unwanted` drops the node, and the ranks start again.
    """

    def __init__(self, run: RunDir, pool: NodePool, attempts: Attempts, *, submitted: bool) -> None:
        self._run = run
        self._pool = pool
        self._attempts = attempts
        self._submitted = submitted
        self._exclusions: dict[str, dict[str, Any]] | None = None  # The records of ``k3 exclude``, once they are read.
        self._unwanted: dict[str, str] = {}  # The nodes that are to go when they can, with the reason.
        self._retired: set[str] = set()  # The nodes that have gone, and come back if their exclusion is undone.
        self.swap_reason: str | None = None  # Set while the ranks have been told to save and exit for a swap.

    def handle_event(self, event: Event) -> None:
        """Acts on a rank's report of a slow node, or of one that cannot save."""
        if not self._submitted:
            return
        if isinstance(event, SlowHostFound) and event.swap:
            self._replace_slow_node(event.node, f"it computed {event.ratio:.1f} times as long as the others")
        elif isinstance(event, NodeCannotSave) and self._pool.is_working(event.node):
            self._pool.expel(event.node, f"{event.reason}, while other nodes can. It may have lost a mount")

    def apply_exclusions(self, records: dict[str, dict[str, Any]]) -> None:
        """Takes the current records of ``k3 exclude``, by node, and acts on what has changed since the last call."""
        is_first = self._exclusions is None
        before = self._exclusions or {}
        self._exclusions = records
        for node in before.keys() - records.keys():
            self._unwanted.pop(node, None)
            if node in self._retired:
                self._retired.remove(node)
                self._pool.readmit(node)
            self._attempts.record(NodeReadmitted(node=node))
        changed = [node for node, record in records.items() if record != before.get(node)]
        # Spares come first, so that no working node is promised a spare that is to go too.
        for node in sorted(changed, key=self._pool.is_working):
            if self._pool.has(node) or not is_first:
                effect = self._exclude(node, records[node])
                self._attempts.record(NodeExcluded(node=node, reason=records[node]["reason"], effect=effect))

    def begin_swap(self) -> None:
        """Retires idle unwanted nodes. If one is working and a spare is ready, has the ranks save and exit."""
        pool = self._pool
        if not pool.is_training:
            return
        for node in list(self._unwanted):
            if not pool.has(node):
                del self._unwanted[node]
            elif not pool.is_working(node):
                self._retire(node)
        if self._unwanted and not self.swap_reason and pool.idle:
            node, reason = next(iter(self._unwanted.items()))
            self.swap_reason = f"{node} gave way to a spare: {reason}"
            pool.send_to_workers(SaveAndExit())

    def retire_unwanted(self) -> None:
        """Retires as many unwanted nodes as the job can spare. Call it before each start of the ranks."""
        self.swap_reason = None
        for node in list(self._unwanted):
            if self._pool.spares > 0:
                self._retire(node)

    def _has_free_spare(self) -> bool:
        """Whether there is a spare that no unwanted node has been promised."""
        return self._pool.idle > len(self._unwanted)

    def _replace_slow_node(self, node: str, reason: str) -> None:
        if self._pool.is_working(node) and node not in self._unwanted and self._has_free_spare():
            self._unwanted[node] = reason
            with suppress(OSError):
                bad_nodes.record_bad_node(self._run, node, reason)
            self._attempts.record(NodeExcluded(node=node, reason=reason, effect="swap"))

    def _exclude(self, node: str, record: dict[str, Any]) -> str:
        """Acts on one exclusion, and returns its `NodeExcluded.effect`, which ``k3 exclude`` shows.

        The job does not use the node ("absent"), or drops it: at once without a save ("now"), at once as it was idle
        ("spare"), before the ranks next start ("start"), after a save ("swap"), or once a spare is free ("later").
        """
        pool = self._pool
        self._unwanted.pop(node, None)
        if not pool.has(node):
            return "absent"
        if pool.is_working(node) and record.get("now"):
            self._retired.add(node)
            pool.expel(node, "was excluded, without a save")
            return "now"
        if not pool.is_training:
            effect = "start"
        elif pool.is_working(node):
            effect = "swap" if self._has_free_spare() else "later"
        else:
            self._retire(node)
            return "spare"
        self._unwanted[node] = record["reason"]
        return effect

    def _retire(self, node: str) -> None:
        self._unwanted.pop(node, None)
        self._retired.add(node)
        self._pool.retire(node)
