"""Sends rollouts to the ranks that judge them or train on them.

A parcel goes in hops of 1, 2, 4, … ranks, by the bits of its distance. So a rank has two peers for each bit, where an
all-to-all would have NCCL keep a connection and GPU buffers for every other rank of the job.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from k3train.parallel.connections import doubling_hops
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.rollout import Rollout

_LABEL = struct.Struct("<II")  # A parcel's distance and size.


def send_rollouts(mesh: Mesh, leaving: Iterable[tuple[int, Rollout]]) -> list[Rollout]:
    """Each goes with the rank that gets it. Gives those for this rank, in the order of their prompts and answers."""
    ranks = mesh.dp
    here = list[Rollout]()
    parcels = list[tuple[int, bytes]]()
    for rank, rollout in leaving:
        if rank == ranks.rank:
            here.append(rollout)
        else:
            parcels.append(((rank - ranks.rank) % ranks.size, rollout.to_bytes()))
    for hop in doubling_hops(ranks.size):
        going = bytearray().join(_LABEL.pack(way, len(data)) + data for way, data in parcels if way & hop)
        size = _pass_on(ranks, hop, torch.tensor([len(going)], device=mesh.device), 1)
        come = _pass_on(ranks, hop, torch.from_numpy(np.frombuffer(going, np.uint8)).to(mesh.device), int(size))
        parcels = [*(parcel for parcel in parcels if not parcel[0] & hop), *_parcels_in(come.cpu().numpy().tobytes())]
    here += [Rollout.from_bytes(data) for _, data in parcels]
    return sorted(here, key=lambda rollout: (rollout.draw.serial, rollout.answer))


def _pass_on(ranks: Group, hop: int, going: Tensor, size: int) -> Tensor:
    """Gives the `size` values from the rank that is `hop` behind."""
    coming = going.new_empty(size)
    ranks.send_and_receive({(ranks.rank + hop) % ranks.size: going}, {(ranks.rank - hop) % ranks.size: coming})
    return coming


def _parcels_in(data: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while end < len(data):
        (way, size) = _LABEL.unpack_from(data, end)
        start = end + _LABEL.size
        yield way, data[start : (end := start + size)]
