"""Which ranks hold rollouts, and how their figures reach all ranks.

One rank of each data-parallel replica is its *holder*. It alone keeps rollouts, and talks to the environments, the
engines and the judge. The holders are one ``mesh.dp`` group, which includes rank 0. The other ranks run the same code
with no rollouts, and learn the totals because those are summed over the whole job.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.environments.pool import EnvironmentPool


def is_holder(mesh: Mesh) -> bool:
    return mesh.sequence.rank == 0 and mesh.pp.rank == 0


def total(mesh: Mesh, values: np.ndarray) -> np.ndarray:
    """Sums an array over all ranks. An element is exact if it is nonzero on only one rank."""
    return mesh.world.all_reduce(torch.from_numpy(values).to(mesh.device)).cpu().numpy()


def of_each_holder(mesh: Mesh, own: Sequence[int]) -> np.ndarray:
    """Returns [dp, values]: every holder's `own` values, on all ranks."""
    table = np.zeros((mesh.dp.size, len(own)), np.int64)
    if is_holder(mesh):
        table[mesh.dp.rank] = own
    return total(mesh, table)


def from_rank_zero(mesh: Mesh, value: Any) -> Any:
    """Returns rank 0's JSON `value` on all ranks."""
    data = json.dumps(value).encode() if mesh.world.rank == 0 else b""
    (size,) = total(mesh, np.array([len(data)]))
    return json.loads(total(mesh, np.frombuffer(bytearray(data or int(size)), np.uint8)).tobytes())


def open_environments(config: Config, mesh: Mesh) -> tuple[EnvironmentPool | None, list[int]]:
    """Starts a holder's environments. Returns them, or None on another rank, and each task's number of problems."""
    settings = config.rl
    # An environment acts on what the model writes, and the engines' key would let it replace their weights.
    hidden = [settings.engine.key_variable] if settings.engine.urls else []
    pool = None
    if is_holder(mesh):
        pool = EnvironmentPool(settings.tasks, settings.workers, settings.call_timeout_seconds, hidden)
    sizes = pool.sizes if pool else []
    return pool, sizes if mesh.dp.size == mesh.world.size else from_rank_zero(mesh, sizes)
