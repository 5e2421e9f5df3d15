"""Sends rollouts, and other values, to the ranks that judge them or train on them.

A value travels in hops of …, 4, 2, 1 ranks, one for each set bit of its distance. So a rank has two peers for each
bit, where an all-to-all would have NCCL keep a connection and GPU buffers for every other rank of the job. A value for
several ranks is copied only where their ways part. The long hops come first, so the copies for neighbours part last.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from k3train.parallel.connections import doubling_hops
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.rollout import Rollout

T = TypeVar("T")
_PIECE_BYTES = 1 << 26  # The most that passes through a device's memory at a time.


class _Packet(NamedTuple):
    distances: list[int]  # From the rank that sent it to each of its destinations, around the ring of ranks.
    data: bytes


def send_rollouts(mesh: Mesh, outgoing: Iterable[tuple[int, Rollout]]) -> list[Rollout]:
    """Sends each rollout to the rank of the job that it is paired with. All ranks call it together.

    Returns the rollouts for this rank, ordered by prompt and answer.
    """
    received = send(mesh, (([rank], rollout) for rank, rollout in outgoing), Rollout.to_bytes, Rollout.from_bytes)
    return sorted(received, key=lambda rollout: (rollout.prompt_ref.serial, rollout.answer))


def send(
    mesh: Mesh,
    outgoing: Iterable[tuple[Sequence[int], T]],
    encode: Callable[[T], bytes] = pickle.dumps,
    decode: Callable[[bytes], T] = pickle.loads,
) -> list[T]:
    """Sends each value to the ranks of the job that it is paired with, and returns those for this rank.

    All ranks call it together. A value that stays on its rank is not copied.
    """
    world = mesh.world
    staying = []
    packets = []
    for ranks, value in outgoing:
        if world.rank in ranks:
            staying.append(value)
        if distances := [(rank - world.rank) % world.size for rank in ranks if rank != world.rank]:
            packets.append(_Packet(distances, encode(value)))
    for hop in reversed(doubling_hops(world.size)):
        leaving = _with_bit(packets, hop, hop)
        packets = _with_bit(packets, hop, 0) + pickle.loads(_shift(mesh, hop, pickle.dumps(leaving)))
    return staying + [decode(packet.data) for packet in packets]


def _with_bit(packets: Iterable[_Packet], mask: int, bit: int) -> list[_Packet]:
    """Returns the packets for those of their destinations whose distance has `bit` under `mask`."""
    narrowed = (_Packet([each for each in distances if each & mask == bit], data) for distances, data in packets)
    return [packet for packet in narrowed if packet.distances]


def _shift(mesh: Mesh, hop: int, data: bytes) -> bytes:
    """Sends `data` to the rank `hop` ahead, and returns the bytes from the rank `hop` behind."""
    world = mesh.world

    def exchange(sent: np.ndarray, count: int) -> np.ndarray:
        leaving = torch.tensor(sent, device=mesh.device)
        arriving = leaving.new_empty(count)
        world.send_and_receive({(world.rank + hop) % world.size: leaving}, {(world.rank - hop) % world.size: arriving})
        return arriving.cpu().numpy()

    size = int(exchange(np.array([len(data)]), 1)[0])
    values = np.frombuffer(data, np.uint8)
    return b"".join(
        exchange(values[start : start + _PIECE_BYTES], min(max(size - start, 0), _PIECE_BYTES)).data
        for start in range(0, max(size, len(data)), _PIECE_BYTES)
    )


def replica_ranks(mesh: Mesh, replica: int) -> np.ndarray:
    """Returns [pp, tp × cp]: the ranks of the job that train on the batch of one data-parallel replica."""
    return np.arange(mesh.world.size).reshape(mesh.pp.size, mesh.dp.size, mesh.sequence.size)[:, replica]
