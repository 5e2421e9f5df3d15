"""Passes small messages about checkpoints between ranks: broadcast, gather, scatter, and a queue of turns.

Only the broadcast is a collective. The rest goes through the process group's key-value store, which background threads
can use while the main thread runs the step's collectives.
"""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, TypeVar

import torch.distributed as dist

T = TypeVar("T")
_PREFIX_NUMBERS = itertools.count()
_RANKS_PER_KEY = 256  # How many ranks share a key in a gather, or a request in a scatter.
_SHORTEST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.2
_LONGEST_TURN_POLL_SECONDS = 30.0


class Receipt(TypedDict, total=False):
    """What a rank tells rank 0 about its part of a save or an upload. Keys that do not apply are left out."""

    node: str
    error: str  # Why it failed, worded to follow "rank N on NODE".
    # For a save.
    entry: dict[str, Any]  # The size and checksum of its shard file, for the manifest.
    warning: str  # Why one of its two node-local copies could not be written.
    lost_mount: bool  # Whether the error looks as if its node had lost the shared file system.
    frees_snapshot: bool  # Whether the rest of the save no longer needs its snapshot.
    # For an upload.
    sent: list[str]  # The shard files that it has uploaded.
    damage: str  # Why a shard file failed its checksums.


def broadcast_from_rank0(compute: Callable[[], T]) -> T:
    """Calls `compute` on rank 0 alone, and returns its result on every rank. The result must be picklable."""
    objects: list[Any] = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(objects)
    return objects[0]


def read_once(read: Callable[[], T]) -> T:
    """Has rank 0 call `read` for all ranks. A process without a process group calls it itself."""
    return broadcast_from_rank0(read) if dist.is_initialized() else read()


def _store() -> Any:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def gather_to_rank0(value: object) -> list[Any]:
    """Gathers a JSON value from each rank. Returns them in rank order on rank 0, and [] on the others.

    It uses the store, since a gather by NCCL would leave rank 0 with GPU buffers for every other rank. Ranks share
    keys, so that rank 0 does not make one request for each.
    """
    store = _store()
    prefix = fresh_prefix()
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    # Each group of ranks appends to the keys of its first rank. The last one to arrive marks the group as full.
    first = rank - rank % _RANKS_PER_KEY
    store.append(f"{prefix}/{first}/lines", json.dumps([rank, value]) + "\n")
    if store.add(f"{prefix}/{first}/count", 1) == min(_RANKS_PER_KEY, ranks - first):
        store.set(f"{prefix}/{first}/full", "yes")
    if rank != 0:
        return []
    lines = []
    for first in range(0, ranks, _RANKS_PER_KEY):
        store.get(f"{prefix}/{first}/full")  # Blocks until all ranks of this key have written.
        lines += store.get(f"{prefix}/{first}/lines").splitlines()
        for key in ("lines", "count", "full"):
            store.delete_key(f"{prefix}/{first}/{key}")
    return list(_by_rank(lines).values())


def _by_rank(lines: list[bytes]) -> dict[int, Any]:
    """Parses JSON lines of [rank, value] into a dict in rank order."""
    return dict(sorted(map(json.loads, lines), key=lambda pair: pair[0]))


def _poll_seconds(began: float, longest: float) -> float:
    """Returns the time to sleep between polls: 2% of the wait so far, so that polling adds little to any wait."""
    return min(max((time.monotonic() - began) / 50, _SHORTEST_POLL_SECONDS), longest)


def fresh_prefix() -> str:
    """Returns an unused prefix for store keys. All ranks call it together from their main threads, and agree."""
    return f"k3/{next(_PREFIX_NUMBERS)}"


def is_first_to_claim(key: str) -> bool:
    """Returns True on exactly one of the ranks that call it with `key`."""
    return _store().add(key, 1) == 1


class StoreScatter:
    """Scatters JSON values through the store: rank 0 writes them all, and each rank fetches only what it needs."""

    def __init__(self, prefix: str) -> None:
        self._store = _store()
        self._prefix = prefix

    def fill(self, values: Mapping[Any, object]) -> None:
        pairs = iter(values.items())
        while batch := list(itertools.islice(pairs, _RANKS_PER_KEY)):
            self._store.multi_set([f"{self._prefix}/{key}" for key, _ in batch], [json.dumps(v) for _, v in batch])

    def read(self, key: object) -> Any:
        """Returns the value of `key`, waiting until rank 0 has written it."""
        return json.loads(self._store.get(f"{self._prefix}/{key}"))

    def take(self, key: object) -> Any:
        """Like `read`, and deletes the value from the store."""
        value = self.read(key)
        self._store.delete_key(f"{self._prefix}/{key}")
        return value


class StoreGather:
    """Gathers each rank's `Receipt` for one background task, which `tier` and `serial` identify.

    `serial` numbers the saves, or the uploads, since the ranks started. Only rank 0 polls. No call blocks in the store,
    so other threads can go on using it.
    """

    def __init__(self, tier: str, serial: int) -> None:
        self._store = _store()
        self._lines = f"k3/{tier}/{serial}/lines"
        self._count = f"k3/{tier}/{serial}/count"

    def post(self, receipt: Receipt) -> None:
        self._store.append(self._lines, json.dumps([dist.get_rank(), receipt]) + "\n")
        self._store.add(self._count, 1)

    def collect(self, on_wait: Callable[[], None] = lambda: None) -> dict[int, Receipt]:
        """Waits for every rank's receipt, and returns them by rank. `on_wait` is called at each poll."""
        began = time.monotonic()
        # Adding 0 reads the counter. Unlike `get`, it does not block while the key is missing.
        while self._store.add(self._count, 0) < dist.get_world_size():
            on_wait()
            time.sleep(_poll_seconds(began, _LONGEST_POLL_SECONDS))
        lines = self._store.get(self._lines).splitlines()
        for key in (self._lines, self._count):
            self._store.delete_key(key)
        return _by_rank(lines)


class TurnQueue:
    """Lets ranks work in the order of their places in a queue, at most `at_once` at a time.

    The store key counts the finished turns. A failure subtracts the world size, which makes the count negative, and
    then no further turn begins.
    """

    def __init__(self, key: str, at_once: int) -> None:
        self._store = _store()
        self._key = key
        self._at_once = at_once

    def wait(self, place: int) -> bool:
        """Waits for the turn of `place`, counted from 0. Returns False if a failure has cancelled it.

        The further back a rank is, the less often it polls the store.
        """
        began = time.monotonic()
        while True:
            finished = self.finished_turns()
            if finished < 0:
                return False
            # A wave is `at_once` turns. This many whole waves must end before this turn may begin.
            waves_ahead = (place - finished) // self._at_once
            if waves_ahead < 1:
                return True
            time.sleep(min(waves_ahead * _poll_seconds(began, 1.0), _LONGEST_TURN_POLL_SECONDS))

    def end(self, *, failed: bool) -> None:
        """Ends a turn. With `failed`, it cancels all turns that have not begun."""
        self._store.add(self._key, -dist.get_world_size() if failed else 1)

    def finished_turns(self) -> int:
        """Returns how many turns are over, or a negative number after a failure."""
        return self._store.add(self._key, 0)

    def delete(self) -> None:
        self._store.delete_key(self._key)


def summarize_receipts(receipts: dict[int, Receipt], field: Literal["error", "warning", "damage"]) -> str | None:
    """Returns the `field` of the lowest rank that has one, with a count of the other such ranks, or None."""
    ranks = [rank for rank, receipt in receipts.items() if receipt.get(field)]
    if not ranks:
        return None
    first = receipts[ranks[0]]
    more = f" (and {len(ranks) - 1} more)" if len(ranks) > 1 else ""
    return f"rank {ranks[0]} on {first['node']}{more} {first[field]}"
