"""The ranks of a check. They meet afresh for each part of it, so that no communicator outlives its use."""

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
    config: Config
    device: torch.device
    store: dist.Store
    link: RankReporter
    rank: int
    size: int
    _meetings: int = 0

    @property
    def per_node(self) -> int:
        return self.size // self.config.slurm.nodes

    def _fresh_store(self) -> dist.Store:
        self._meetings += 1
        return dist.PrefixStore(f"{CHECKUP}/{self._meetings}", self.store)

    @contextmanager
    def together(self, activity: str) -> Iterator[None]:
        self.link.expect("main", activity, self.config.resilience.hang_timeout_seconds)
        join(self.config, self.device, self._fresh_store(), self.rank, self.size)
        yield
        self.wait_for_all()
        dist.destroy_process_group()

    @contextmanager
    def alone(self, activity: str) -> Iterator[None]:
        self.link.expect("main", activity, self.config.resilience.hang_timeout_seconds)
        join(self.config, self.device, dist.HashStore(), 0, 1)
        yield
        dist.destroy_process_group()

    def wait_for_all(self) -> None:
        total = torch.zeros(1, device=self.device)
        dist.all_reduce(total)
        total.item()

    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`. They go through the store: a verdict must not travel by the link that it is about."""
        store: Any = self._fresh_store()  # torch's stubs lack `append`.
        store.append("values", json.dumps([self.rank, value]) + "\n")
        if store.add("count", 1) == self.size:
            store.set("full", "yes")
        store.wait(["full"])
        values = dict(map(json.loads, store.get("values").splitlines()))
        return [values[rank] for rank in range(self.size)]

    @property
    def me(self) -> str:
        return f"rank {self.rank} on {self.link.node}"

    def report(self, finding: Finding) -> None:
        if self.rank == 0:
            self.link.record(Checked(**asdict(finding)))
