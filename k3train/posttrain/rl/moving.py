"""Sends rollouts to the ranks that judge them or train on them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.rollout import Rollout

_SIZE_BYTES = 4


def send_rollouts(mesh: Mesh, leaving: Iterable[tuple[int, Rollout]]) -> list[Rollout]:
    """Each goes with the rank that gets it. Gives those for this rank, in the order of their prompts and answers."""
    ranks, here = mesh.dp, list[Rollout]()
    parcels = [bytearray() for _ in range(ranks.size)]
    for rank, rollout in leaving:
        if rank == ranks.rank:
            here.append(rollout)
        else:
            data = rollout.to_bytes()
            parcels[rank] += len(data).to_bytes(_SIZE_BYTES, "little") + data
    if ranks.size > 1:
        send, ones = list(map(len, parcels)), [1] * ranks.size
        sizes, wait = ranks.begin_all_to_all(torch.tensor(send, device=mesh.device), ones, ones)
        wait()
        outgoing = torch.from_numpy(np.frombuffer(bytearray().join(parcels), np.uint8)).to(mesh.device)
        incoming, wait = ranks.begin_all_to_all(outgoing, send, sizes.tolist())
        wait()
        data, start = incoming.cpu().numpy().tobytes(), _SIZE_BYTES
        while start < len(data):
            stop = start + int.from_bytes(data[start - _SIZE_BYTES : start], "little")
            here.append(Rollout.from_bytes(data[start:stop]))
            start = stop + _SIZE_BYTES
    return sorted(here, key=lambda rollout: (rollout.draw.serial, rollout.answer))
