"""The ranks that run the cluster check, and their ways to work together."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist

from k3train.config import Config
from k3train.orchestrator.distributed import join
from k3train.rundir.cluster_check import CHECKUP, Finding
from k3train.rundir.events import Checked
from k3train.rundir.reporter import RankReporter


@dataclass
class CheckGroup:
    """One rank's handle on all `size` ranks of the check.

    Each part of the check gets a new process group, so that no communicator outlives its use.
    """

    config: Config
    device: torch.device
    store: dist.Store
    reporter: RankReporter
    rank: int
    size: int
    _meetings: int = 0  # The number of calls to `_fresh_store`, which gives each its own key prefix.

    @property
    def per_node(self) -> int:
        return self.size // self.config.slurm.nodes

    def _fresh_store(self) -> dist.Store:
        """Returns a view of the store whose keys no earlier call has used. All ranks call it together."""
        self._meetings += 1
        return dist.PrefixStore(f"{CHECKUP}/{self._meetings}", self.store)

    @contextmanager
    def together(self, activity: str) -> Iterator[None]:
        """Runs `activity` in a new process group of all ranks."""
        self.reporter.set_deadline("main", activity, self.config.resilience.hang_timeout_seconds)
        join(self.config, self.device, self._fresh_store(), self.rank, self.size)
        yield
        self.wait_for_all()
        dist.destroy_process_group()

    @contextmanager
    def alone(self, activity: str) -> Iterator[None]:
        """Runs `activity` in a process group of this rank only."""
        self.reporter.set_deadline("main", activity, self.config.resilience.hang_timeout_seconds)
        join(self.config, self.device, dist.HashStore(), 0, 1)
        yield
        dist.destroy_process_group()

    def wait_for_all(self) -> None:
        total = torch.zeros(1, device=self.device)
        dist.all_reduce(total)
        total.item()

    def share(self, value: Any) -> list[Any]:
        """All-gathers `value`. It goes through the key-value store, since the link under test may be faulty."""
        store: Any = self._fresh_store()  # torch's stubs lack `append`.
        store.append("values", json.dumps([self.rank, value]) + "\n")
        if store.add("count", 1) == self.size:
            store.set("full", "yes")
        store.wait(["full"])
        values = dict(map(json.loads, store.get("values").splitlines()))
        return [values[rank] for rank in range(self.size)]

    @property
    def me(self) -> str:
        """This rank and its node, for messages."""
        return f"rank {self.rank} on {self.reporter.node}"

    def report(self, finding: Finding) -> None:
        """Has rank 0 record the result of a check."""
        if self.rank == 0:
            self.reporter.record(Checked(**asdict(finding)))
