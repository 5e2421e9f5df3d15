"""How the ranks tell each other about checkpoints: by a broadcast from rank 0, and by the store on the way to it."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
Receipt = dict[str, Any]
_SERIALS = itertools.count()
_RANKS_A_KEY = 256
_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.2
_LONGEST_TURN_PAUSE = 30.0


def from_first_rank(compute: Callable[[], T]) -> T:
    box: list[Any] = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def read_once(read: Callable[[], T]) -> T:
    """Has rank 0 read something for all ranks. A process that is in no group reads it itself."""
    return from_first_rank(read) if dist.is_initialized() else read()


def _store() -> Any:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def to_first_rank(value: object) -> list[Any]:
    """As JSON, and by the store: a gather by NCCL would leave rank 0 with GPU buffers for every other rank.

    Ranks share keys, so that rank 0 does not go to the store once for each.
    """
    store = _store()
    prefix = fresh_prefix()
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    first = rank - rank % _RANKS_A_KEY
    store.append(f"{prefix}/{first}/lines", json.dumps([rank, value]) + "\n")
    if store.add(f"{prefix}/{first}/count", 1) == min(_RANKS_A_KEY, ranks - first):
        store.set(f"{prefix}/{first}/full", "yes")
    lines = []
    for first in range(0, 0 if rank else ranks, _RANKS_A_KEY):
        store.get(f"{prefix}/{first}/full")
        lines += store.get(f"{prefix}/{first}/lines").splitlines()
        for key in ("lines", "count", "full"):
            store.delete_key(f"{prefix}/{first}/{key}")
    return [value for _, value in sorted(map(json.loads, lines), key=lambda pair: pair[0])]


def fresh_prefix() -> str:
    """All ranks call it together, from their main threads, and get the same."""
    return f"k3/{next(_SERIALS)}"


def is_first_to_claim(key: str) -> bool:
    return _store().add(key, 1) == 1


class StoreScatter:
    """Rank 0 leaves values here, and another rank fetches only those that concern it."""

    def __init__(self, prefix: str) -> None:
        self._store = _store()
        self._prefix = prefix

    def fill(self, values: Mapping[Any, object]) -> None:
        pairs = iter(values.items())
        while batch := list(itertools.islice(pairs, _RANKS_A_KEY)):
            self._store.multi_set([f"{self._prefix}/{key}" for key, _ in batch], [json.dumps(v) for _, v in batch])

    def read(self, key: object) -> Any:
        """Waits for it."""
        return json.loads(self._store.get(f"{self._prefix}/{key}"))

    def take(self, key: object) -> Any:
        value = self.read(key)
        self._store.delete_key(f"{self._prefix}/{key}")
        return value


class StoreGather:
    """Each rank's word on its part of one background task. Only rank 0 polls, and no call holds the store for long."""

    def __init__(self, tier: str, serial: int) -> None:
        self._store = _store()
        self._lines = f"k3/{tier}/{serial}/lines"
        self._count = f"k3/{tier}/{serial}/count"

    def post(self, receipt: Receipt) -> None:
        self._store.append(self._lines, json.dumps([dist.get_rank(), receipt]) + "\n")
        self._store.add(self._count, 1)

    def collect(self, on_wait: Callable[[], None] = lambda: None) -> dict[int, Receipt]:
        """Waits for all, and gives them by rank."""
        began = time.monotonic()
        while self._store.add(self._count, 0) < dist.get_world_size():
            on_wait()
            time.sleep(min(max((time.monotonic() - began) / 50, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        lines = self._store.get(self._lines).splitlines()
        for key in (self._lines, self._count):
            self._store.delete_key(key)
        return dict(sorted(map(json.loads, lines), key=lambda pair: pair[0]))


class Turns:
    """Lets the ranks that have a place in a queue work `at_once` at a time. After a failure, none begins."""

    def __init__(self, key: str, at_once: int) -> None:
        self._store = _store()
        self._key = key
        self._at_once = at_once

    def wait(self, place: int) -> bool:
        """Gives whether to work. The further back a rank is, the less often it asks the store."""
        began = time.monotonic()
        while (ended := self._store.add(self._key, 0)) >= 0:
            waves_ahead = (place - ended) // self._at_once
            if waves_ahead < 1:
                return True
            pause = min(max((time.monotonic() - began) / 50, _SHORTEST_PAUSE), 1.0)
            time.sleep(min(waves_ahead * pause, _LONGEST_TURN_PAUSE))
        return False

    def end(self, *, failed: bool) -> None:
        self._store.add(self._key, -dist.get_world_size() if failed else 1)

    def ended(self) -> int:
        """How many have had their turn. After a failure it is negative."""
        return self._store.add(self._key, 0)

    def forget(self) -> None:
        self._store.delete_key(self._key)


def first_of(receipts: dict[int, Receipt], field: str) -> str | None:
    """What the first rank says in `field`, with a count of the others that say something there."""
    if not (ranks := [rank for rank, receipt in receipts.items() if receipt.get(field)]):
        return None
    first = receipts[ranks[0]]
    more = f" (and {len(ranks) - 1} more)" if ranks[1:] else ""
    return f"rank {ranks[0]} on {first['node']}{more} {first[field]}"
