"""How each parameter is cut over the ranks of its stage, and so which box of it any rank holds."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

import numpy as np

from k3train.model.hf.names import is_expert_stack
from k3train.parallel.mesh import Mesh

# Tensor parallelism cuts these by output row: whole heads, FFN channels, or the vocabulary.
_BY_ROW = re.compile(
    r"(embed_tokens|lm_head|\.(q|k|v|g|b|f_b|q_b|kv_b|gate|up)_proj|_conv1d)\.weight$|\.(A_log|dt_bias)$"
)
_BY_COLUMN = re.compile(r"\.(o|down)_proj\.weight$")


@dataclass(frozen=True)
class Placement:
    dim: int
    axis: str  # A key of `Mesh.places`.
    parts: int


def cuts_of(name: str, shape: tuple[int, ...], mesh: Mesh) -> tuple[Placement, Placement]:
    """The model-parallel cut, and FSDP's cut of what that leaves."""
    if is_expert_stack(name):
        shards = mesh.expert_shards.size(mesh.expert_shards.ndim - 1)
        # Whole experts spare Muon all traffic. Where they do not go round, FSDP can cut rows if those divide.
        dim = 1 if shape[0] // mesh.ep.size % shards and shape[1] % shards == 0 else 0
        return Placement(0, "ep", mesh.ep.size), Placement(dim, "expert", shards)
    by_column = bool(_BY_COLUMN.search(name))
    tensor = Placement(int(by_column), "tp", mesh.tp.size if by_column or _BY_ROW.search(name) else 1)
    return tensor, Placement(0, "dense", mesh.dense_shards.size(mesh.dense_shards.ndim - 1))


@functools.lru_cache(maxsize=256)
def boxes_of(shape: tuple[int, ...], cuts: tuple[Placement, ...], mesh: Mesh) -> np.ndarray:
    """[ranks of the stage, dimensions, 2]: the start and stop of each rank's box. Cuts round as `torch.chunk` does."""
    start = np.zeros((mesh.stage.size, len(shape)), np.int64)
    stop = start + shape
    for cut in cuts:
        first = start[:, cut.dim].copy()
        last = stop[:, cut.dim].copy()
        each = -(-(last - first) // cut.parts)
        start[:, cut.dim] = np.minimum(first + each * (mesh.places[cut.axis] % cut.parts), last)
        stop[:, cut.dim] = np.minimum(start[:, cut.dim] + each, last)
    return np.stack([start, stop], -1)


@functools.lru_cache(maxsize=256)
def is_first_holder(shape: tuple[int, ...], cuts: tuple[Placement, ...], mesh: Mesh) -> bool:
    """Whether no lower rank of the stage has this rank's box."""
    boxes = boxes_of(shape, cuts, mesh)
    me = mesh.stage.rank
    return not (boxes[:me] == boxes[me]).all((1, 2)).any()
