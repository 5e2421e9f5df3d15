"""Turns a parameter's spec into placements on the mesh, and those into the slice of it that each rank holds.

A parameter is divided twice: by tensor or expert parallelism, as `k3train.config.parameters` says, and then by FSDP.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from k3train.config.parameters import ParameterSpec, Split
from k3train.parallel.mesh import Mesh


@dataclass(frozen=True)
class Placement:
    """Divides a tensor's dimension `dim` into `parts` along a mesh axis. With one part, the axis replicates it."""

    dim: int
    axis: str  # A key of `Mesh.places`.
    parts: int


class Placements(NamedTuple):
    """A parameter's two placements, in the order in which they apply."""

    model_parallel: Placement
    fsdp: Placement


def placements_of(spec: ParameterSpec, mesh: Mesh) -> Placements:
    """Returns how a parameter is divided: first by expert or tensor parallelism, and then by FSDP."""
    if spec.is_expert_stack:
        experts, rows, _ = spec.shape
        shards = mesh.expert_shards.size(mesh.expert_shards.ndim - 1)
        # Shards of whole experts spare Muon all communication. If a rank's experts do not divide evenly, FSDP shards
        # the rows of each expert, provided that those do.
        experts_divide = experts // mesh.ep.size % shards == 0
        fsdp_dim = 1 if not experts_divide and rows % shards == 0 else 0
        return Placements(Placement(0, "ep", mesh.ep.size), Placement(fsdp_dim, "expert", shards))
    tp_dim = 1 if spec.split is Split.INPUTS else 0
    tp_parts = 1 if spec.split is Split.NONE else mesh.tp.size
    shards = mesh.dense_shards.size(mesh.dense_shards.ndim - 1)
    return Placements(Placement(tp_dim, "tp", tp_parts), Placement(0, "dense", shards))


@functools.lru_cache(maxsize=256)
def slices_of(shape: tuple[int, ...], placements: Placements, mesh: Mesh) -> np.ndarray:
    """Returns a tensor's slice on each rank of the pipeline stage, as [ranks, dimensions, 2]: starts and stops.

    Sizes that do not divide are rounded as by `torch.chunk`, so the last ranks may have short or empty slices.
    """
    start = np.zeros((mesh.stage.size, len(shape)), np.int64)
    stop = start + shape
    for placement in placements:
        dim = placement.dim
        first = start[:, dim].copy()
        last = stop[:, dim].copy()
        part_size = -(-(last - first) // placement.parts)
        start[:, dim] = np.minimum(first + part_size * (mesh.places[placement.axis] % placement.parts), last)
        stop[:, dim] = np.minimum(start[:, dim] + part_size, last)
    return np.stack([start, stop], -1)


@functools.lru_cache(maxsize=256)
def is_first_holder(shape: tuple[int, ...], placements: Placements, mesh: Mesh) -> bool:
    """Returns whether this rank is the lowest of the stage's ranks that hold its slice."""
    slices = slices_of(shape, placements, mesh)
    rank = mesh.stage.rank
    return not (slices[:rank] == slices[rank]).all((1, 2)).any()


def gathered_size(spec: ParameterSpec, mesh: Mesh) -> int:
    """Returns the number of values that FSDP gathers on a rank for this parameter, with its padding."""
    model_parallel, fsdp = placements_of(spec, mesh)
    shape = list(spec.shape)
    shape[model_parallel.dim] //= model_parallel.parts
    shape[fsdp.dim] += -shape[fsdp.dim] % fsdp.parts
    return math.prod(shape)
