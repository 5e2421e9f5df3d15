"""The node-local tier as one rank sees it: its own node's folder, a peer for its copies, and who holds which shard."""

from __future__ import annotations

import functools
from collections import defaultdict
from contextlib import suppress
from dataclasses import astuple
from typing import Any

import torch.distributed as dist

from k3train.checkpoint.coordination import StoreScatter, fresh_prefix, to_first_rank
from k3train.checkpoint.peer_server import PeerAddress, PeerFile, ShardServer
from k3train.checkpoint.reader import Copies
from k3train.checkpoint.store.tiers import Tier
from k3train.rundir.reporter import RankReporter
from k3train.storage import Readable, StoragePath


def _directory(addresses: list[list[Any]]) -> dict[str, dict[str, Any]]:
    """Each node's depots, and its peer: half the job away, so that a rack or a switch does not take both copies."""
    depots = defaultdict(list)
    for address in addresses:
        depots[address[0]].append(address)
    nodes = list(depots)
    return {
        node: {"depots": depots[node], "peer": nodes[(index + len(nodes) // 2) % len(nodes)]}
        for index, node in enumerate(nodes)
    }


class LocalTier:
    """All ranks make it together. Each learns only of the nodes that it has to do with."""

    def __init__(self, link: RankReporter, local_dir: str) -> None:
        self._node = link.node
        self._rank = dist.get_rank()
        self._token = link.token
        self._folder = Tier.on_this_node(link.run, local_dir)
        depot = ShardServer(self._folder.root, link.node, link.address, link.token)
        directory = StoreScatter(fresh_prefix())
        directory.fill(_directory(to_first_rank(astuple(depot.address))))
        self._entry = functools.cache(directory.read)
        self._seat = self._entry(link.node)["depots"].index([*astuple(depot.address)])
        self._peer = self._entry(link.node)["peer"]
        self._entry(self._peer)

    def _relative(self, step: int, name: str) -> str:
        return f"{self._folder.at(step).folder.name}/{name}"

    def _on(self, node: str, step: int, name: str) -> PeerFile:
        depots = self._entry(node)["depots"]
        return PeerFile(PeerAddress(*depots[self._rank % len(depots)]), self._relative(step, name), self._token)

    def own(self, step: int, name: str) -> StoragePath:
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

    def drop(self, kept: int | None, before: int | None = None) -> None:
        """Every step `before` that one, but `kept`. With no such bound nothing is being written, so scraps go too."""
        for checkpoint in [] if self._seat else self._folder.folders():
            with suppress(OSError):
                if checkpoint.step != kept and (before is None or checkpoint.step < before):
                    checkpoint.folder.remove_tree()
                elif before is None:
                    checkpoint.folder.drop_partial_writes()
