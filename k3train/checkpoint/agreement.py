"""How the ranks tell each other about checkpoints: by a broadcast from rank 0, and by the store on the way to it."""

from __future__ import annotations

import itertools
import json
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
Receipt = dict[str, Any]
_GATHERS = itertools.count()
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.2


def from_first_rank(compute: Callable[[], T]) -> T:
    box: list[Any] = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def _store() -> Any:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def to_first_rank(value: object) -> list[Any]:
    """As JSON, and by the store: a gather by NCCL would leave rank 0 with GPU buffers for every other rank."""
    store, prefix = _store(), f"k3/gathered/{next(_GATHERS)}"
    if dist.get_rank():
        store.set(f"{prefix}/{dist.get_rank()}", json.dumps(value))
        return []
    values = [json.loads(json.dumps(value))]
    for rank in range(1, dist.get_world_size()):
        values.append(json.loads(store.get(f"{prefix}/{rank}")))
        store.delete_key(f"{prefix}/{rank}")
    return values


class Receipts:
    """Each rank's word on its part of one background task. Only rank 0 polls, and no call holds the store for long."""

    def __init__(self, tier: str, serial: int) -> None:
        self._store = _store()
        self._lines, self._count = f"k3/{tier}/{serial}/lines", f"k3/{tier}/{serial}/count"

    def post(self, receipt: Receipt) -> None:
        self._store.append(self._lines, json.dumps([dist.get_rank(), receipt]) + "\n")
        self._store.add(self._count, 1)

    def collect(self, seconds: float = math.inf) -> dict[int, Receipt]:
        """By rank: all, or those that have come after `seconds`."""
        began = time.monotonic()
        while (count := self._store.add(self._count, 0)) < dist.get_world_size():
            if (waited := time.monotonic() - began) > seconds:
                break
            time.sleep(min(max(waited / 50, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        lines = self._store.get(self._lines).splitlines() if count else []
        for key in (self._lines, self._count):
            self._store.delete_key(key)
        return dict(sorted(map(json.loads, lines), key=lambda pair: pair[0]))


def first_of(receipts: dict[int, Receipt], field: str) -> str | None:
    """What the first rank says in `field`, with a count of the others that say something there."""
    if not (ranks := [rank for rank, receipt in receipts.items() if receipt.get(field)]):
        return None
    first, more = receipts[ranks[0]], f" (and {len(ranks) - 1} more)" if ranks[1:] else ""
    return f"rank {ranks[0]} on {first['node']}{more} {first[field]}"
