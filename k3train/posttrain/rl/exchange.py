"""Sends rollouts to the ranks that judge them or train on them.

A rollout travels in hops of 1, 2, 4, … ranks, one for each set bit of its distance. So a rank has two peers for each
bit, where an all-to-all would have NCCL keep a connection and GPU buffers for every other rank of the job.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.parallel.connections import doubling_hops
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.rollout import Rollout

_HEADER = struct.Struct("<II")  # A packet's distance and its number of bytes.


class _Packet(NamedTuple):
    distance: int  # From the rank that sent it to its destination, around the ring of ranks.
    data: bytes  # A serialized rollout.


def send_rollouts(mesh: Mesh, outgoing: Iterable[tuple[int, Rollout]]) -> list[Rollout]:
    """Sends each rollout to the rank that it is paired with. All ranks call it together.

    Returns the rollouts for this rank, ordered by prompt and answer.
    """
    ranks = mesh.dp
    received: list[Rollout] = []
    packets: list[_Packet] = []
    for rank, rollout in outgoing:
        if rank == ranks.rank:
            received.append(rollout)
        else:
            packets.append(_Packet((rank - ranks.rank) % ranks.size, rollout.to_bytes()))
    for hop in doubling_hops(ranks.size):
        leaving = _encode(packet for packet in packets if packet.distance & hop)
        packets = [packet for packet in packets if not packet.distance & hop]
        size = _shift(ranks, hop, torch.tensor([len(leaving)], device=mesh.device), 1)
        arrived = _shift(ranks, hop, torch.from_numpy(np.frombuffer(leaving, np.uint8)).to(mesh.device), int(size))
        packets += _decode(arrived.cpu().numpy().tobytes())
    received += [Rollout.from_bytes(packet.data) for packet in packets]
    return sorted(received, key=lambda rollout: (rollout.prompt_ref.serial, rollout.answer))


def _shift(ranks: Group, hop: int, sent: Tensor, size: int) -> Tensor:
    """Sends a tensor to the rank `hop` ahead, and returns the `size` values from the rank `hop` behind."""
    received = sent.new_empty(size)
    ranks.send_and_receive({(ranks.rank + hop) % ranks.size: sent}, {(ranks.rank - hop) % ranks.size: received})
    return received


def _encode(packets: Iterable[_Packet]) -> bytearray:
    return bytearray().join(_HEADER.pack(packet.distance, len(packet.data)) + packet.data for packet in packets)


def _decode(data: bytes) -> Iterator[_Packet]:
    position = 0
    while position < len(data):
        distance, size = _HEADER.unpack_from(data, position)
        start = position + _HEADER.size
        position = start + size
        yield _Packet(distance, data[start:position])
