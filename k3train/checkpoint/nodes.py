"""The node-local tier as one rank sees it: its own node's folder, a peer for its copies, and who holds which shard."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from k3train.checkpoint.depot import Address, Depot, PeerFile
from k3train.checkpoint.reader import Copies
from k3train.rundir.checkpoints import Tier
from k3train.rundir.link import Link
from k3train.storage import Location, Readable


class NodeTier:
    """All ranks make it together."""

    def __init__(self, link: Link, local_dir: str) -> None:
        self._node, self._rank = link.node, dist.get_rank()
        self._folder = Tier.on_this_node(link.run, local_dir)
        depot = Depot(self._folder.root, link.node, link.address)
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, depot.address)
        self._depots: dict[str, list[Address]] = defaultdict(list)
        for address in everyone:
            self._depots[address.node].append(address)
        self._seat = self._depots[link.node].index(depot.address)
        # Half the job away, so that the loss of a rack or a switch does not take both copies.
        nodes = list(self._depots)
        self._peer = nodes[(nodes.index(link.node) + len(nodes) // 2) % len(nodes)]

    def _relative(self, step: int, name: str) -> str:
        return f"{self._folder.at(step).folder.name}/{name}"

    def _on(self, node: str, step: int, name: str) -> PeerFile:
        depots = self._depots[node]
        return PeerFile(depots[self._rank % len(depots)], self._relative(step, name))

    def own(self, step: int, name: str) -> Location:
        return self._folder.at(step).folder / name

    def peers(self, step: int, name: str) -> list[PeerFile]:
        return [] if self._peer == self._node else [self._on(self._peer, step, name)]

    def holdings(self) -> dict[str, list[str]]:
        """The shards in each folder on this node. One rank answers for the node."""
        with suppress(OSError):
            return {} if self._seat else {c.folder.name: c.folder.names() for c in self._folder.folders()}
        return {}

    def copies(self, step: int, holders: dict[str, list[str]]) -> Copies:
        """`holders` are the nodes that have each shard. This node's own copy comes first."""

        def of(name: str) -> list[Readable]:
            nodes = sorted(holders.get(name, ()), key=lambda node: node != self._node)
            return [self.own(step, name) if node == self._node else self._on(node, step, name) for node in nodes]

        return of

    def drop_before(self, step: int, kept: int) -> None:
        for checkpoint in [] if self._seat else self._folder.folders():
            if kept != checkpoint.step < step:
                with suppress(OSError):
                    checkpoint.folder.remove_tree()

    def keep_only(self, step: int | None) -> None:
        """At a resume, before any rank writes: nothing else here will be read again, and it takes up room."""
        if not self._seat:
            for checkpoint in self._folder.folders():
                with suppress(OSError):
                    if checkpoint.step == step:
                        checkpoint.folder.drop_partial_writes()
                    else:
                        checkpoint.folder.remove_tree()
