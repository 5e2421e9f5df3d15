"""The node-local checkpoint tier, as one rank sees it.

Each shard file is kept on its rank's node and on one peer node. Every rank runs a `ShardServer`, through which other
nodes store and fetch files. The manifest is in the run directory: see `Tier.local`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

import torch.distributed as dist

from k3train.checkpoint.coordination import StoreScatter, fresh_prefix, gather_to_rank0
from k3train.checkpoint.peer_server import PeerAddress, PeerFile, ShardServer
from k3train.checkpoint.reader import Copies
from k3train.checkpoint.store import retention
from k3train.checkpoint.store.tiers import LOCAL, Tier
from k3train.rundir.events import PruneFailed
from k3train.rundir.reporter import RankReporter
from k3train.storage import Readable, StoragePath


class _NodeEntry(TypedDict):
    """What rank 0 publishes about one node."""

    servers: list[dict[str, Any]]  # The `PeerAddress` of each of its ranks' servers.
    peer: str  # The node that holds the second copy of its shard files.


def _node_directory(addresses: list[dict[str, Any]]) -> dict[str, _NodeEntry]:
    """Groups the servers by node, and gives each node a peer half the job away.

    At that distance, the loss of one rack or switch does not take both copies.
    """
    servers = defaultdict(list)
    for address in addresses:
        servers[address["node"]].append(address)
    nodes = list(servers)
    return {
        node: _NodeEntry(servers=servers[node], peer=nodes[(index + len(nodes) // 2) % len(nodes)])
        for index, node in enumerate(nodes)
    }


class LocalTier:
    """Finds the copies of node-local shard files, and prunes this node's.

    All ranks construct it together. Each looks up only the nodes that it needs, so its cost does not grow with the job.
    """

    def __init__(self, reporter: RankReporter, local_dir: str) -> None:
        self._reporter = reporter
        self._has_failed_to_prune = False  # A node reports that once in an attempt.
        self._node = reporter.node
        self._rank = dist.get_rank()
        self._token = reporter.token
        self._folder = Tier.on_this_node(reporter.run, local_dir)
        server = ShardServer(self._folder.root, reporter.node, reporter.address, reporter.token)
        directory = StoreScatter(fresh_prefix())
        directory.fill(_node_directory(gather_to_rank0(asdict(server.address))))
        self._node_entry: Callable[[str], _NodeEntry] = functools.cache(directory.read)
        own_entry = self._node_entry(self._node)
        self._is_first_on_node = own_entry["servers"][0] == asdict(server.address)
        self._peer = own_entry["peer"]
        self._node_entry(self._peer)  # Cached now, so that no save has to ask the store.

    def _relative(self, step: int, name: str) -> str:
        return f"{self._folder.at(step).folder.name}/{name}"

    def _file_on(self, node: str, step: int, name: str) -> PeerFile:
        """Returns a shard file on another node. The ranks spread their requests over that node's servers."""
        servers = self._node_entry(node)["servers"]
        return PeerFile(PeerAddress(**servers[self._rank % len(servers)]), self._relative(step, name), self._token)

    def own_file(self, step: int, name: str) -> StoragePath:
        """Returns the path of a shard file on this node."""
        return self._folder.at(step).folder / name

    def peer_files(self, step: int, name: str) -> list[PeerFile]:
        """Returns the shard file's copy on the peer node, or [] in a job of one node."""
        return [] if self._peer == self._node else [self._file_on(self._peer, step, name)]

    def holdings(self) -> dict[str, list[str]]:
        """Returns the files in each checkpoint folder on this node. Only a node's first rank lists them."""
        if self._is_first_on_node:
            with suppress(OSError):
                return {saved.folder.name: saved.folder.names() for saved in self._folder.folders()}
        return {}

    def copies(self, step: int, holders: dict[str, list[str]]) -> Copies:
        """Returns a function that lists a shard file's copies, this node's first.

        `holders` maps the name of each shard file to the nodes that have it.
        """

        def copies_of(name: str) -> list[Readable]:
            nodes = sorted(holders.get(name, ()), key=lambda node: node != self._node)
            return [
                self.own_file(step, name) if node == self._node else self._file_on(node, step, name) for node in nodes
            ]

        return copies_of

    def prune(self, kept: int | None, before: int | None = None) -> None:
        """Deletes this node's checkpoint folders of steps below `before`, except that of step `kept`.

        Only a node's first rank acts. Leave out `before` only while nothing is being written: then all steps but `kept`
        are deleted, and so are the temporary files in that one's folder.
        """
        if not self._is_first_on_node:
            return
        for checkpoint in self._folder.folders():
            if checkpoint.step != kept and (before is None or checkpoint.step < before):
                error = retention.remove_folder(Path(checkpoint.folder.path))
                if error and not self._has_failed_to_prune:
                    self._has_failed_to_prune = True
                    reason = f"on {self._node}, {retention.describe_failure(checkpoint.folder, error)}"
                    self._reporter.record(PruneFailed(tier=LOCAL, reason=reason))
            elif before is None:
                with suppress(OSError):
                    checkpoint.folder.drop_partial_writes()
