"""The vision tower, MoonViT-V2, and its projector, which turn images and videos into token embeddings.

An *item* is one image or video. Its *grid* (t, h, w) is t frames of h × w patches. Patches are ordered by item, frame,
row and column.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from k3train.config import VisionConfig
from k3train.config.parameters import MERGE, PATCH
from k3train.kernels.precision import widen
from k3train.kernels.reference.permute import inverse_permutation
from k3train.kernels.registry import ops
from k3train.model.injection import HasActivationPolicy, sublayer
from k3train.model.layers import Linear, RMSNorm, Weight

Grid = tuple[int, int, int]
# The norms' ε. It is PyTorch's default for float32, which the released tower keeps under bfloat16 too.
_EPS = 2.0**-23
_THETA = 10000.0  # The base of the rotary and the temporal position encodings.


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary position encoding to neighbouring pairs of channels."""
    a, b = widen(x).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).to(x.dtype)


class VisionBlock(nn.Module, HasActivationPolicy):
    """A pre-norm transformer block, whose attention is bidirectional within each item."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.norm0 = RMSNorm(width, _EPS)
        self.wqkv = Linear(width, 3 * config.qkv_hidden_size)
        self.wo = Linear(config.qkv_hidden_size, width)
        self.norm1 = RMSNorm(width, _EPS)
        self.fc0 = Linear(width, config.intermediate_size)
        self.fc1 = Linear(config.intermediate_size, width)

    @sublayer("vision")
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, batches: list[tuple[int, int]]) -> Tensor:
        """Transforms `x` [patches, width]. `batches` divides it into runs of (items, patches per item)."""
        q, k, v = self.wqkv(self.norm0(x)).unflatten(-1, (3, self.heads, -1)).unbind(1)
        sizes = [items * patches for items, patches in batches]
        runs = zip(
            batches, _rotate(q, cos, sin).split(sizes), _rotate(k, cos, sin).split(sizes), v.split(sizes), strict=True
        )
        attended = [
            F.scaled_dot_product_attention(*(y.unflatten(0, batch).transpose(1, 2) for y in qkv)).transpose(1, 2)
            for batch, *qkv in runs
        ]
        x = x + self.wo(torch.cat([y.flatten(0, 1).flatten(1) for y in attended]))
        return x + self.fc1(F.gelu(self.fc0(self.norm1(x)), approximate="tanh"))


@functools.lru_cache(maxsize=256)
def _resampling(source: int, target: int, device: torch.device) -> Tensor:
    """Returns linear interpolation along one axis as a matrix [target, source].

    Unlike `F.interpolate`, a matmul has a deterministic gradient on a GPU.
    """
    with torch.inference_mode(False):
        return F.interpolate(torch.eye(source, dtype=torch.float64)[None], target, mode="linear")[0].T.to(device)


class Vision(nn.Module, HasActivationPolicy):
    """The tower and the projector."""

    def __init__(self, config: VisionConfig, text_width: int) -> None:
        super().__init__()
        width = config.hidden_size
        merged = MERGE * MERGE * config.hidden_size
        self.head_dim = config.qkv_hidden_size // config.num_attention_heads
        self.patch_proj = Weight(width, 3, PATCH, PATCH)
        self.pos_emb = Weight(config.pos_emb_height, config.pos_emb_width, width)
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.num_hidden_layers))
        self.final_layernorm = RMSNorm(width, _EPS)
        self.merge_proj = Linear(merged, merged)
        self.text_proj = Linear(merged, text_width)
        self.post_norm = RMSNorm(text_width, config.projector_ln_eps)

    def forward(self, pixel_values: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Encodes the items' `pixel_values` [Σ t·h·w, 3, 14, 14] as embeddings [Σ h·w/4, d]."""
        with self.activations.stored_as("vision"):
            return self._encode(pixel_values, grids)

    def _encode(self, pixel_values: Tensor, grids: Sequence[Grid]) -> Tensor:
        weight = self.patch_proj.weight
        x = F.linear(pixel_values.to(weight.dtype).flatten(1), weight.flatten(1))

        # Items of one shape run as one batch.
        items_by_grid: dict[Grid, list[int]] = {}
        for index, grid in enumerate(grids):
            items_by_grid.setdefault(grid, []).append(index)
        order = [index for indices in items_by_grid.values() for index in indices]
        x = ops.permute(x, *_rows_in_order(order, [t * h * w for t, h, w in grids], x.device))
        batches = [(len(indices), t * h * w) for (t, h, w), indices in items_by_grid.items()]

        x = x + torch.cat([self._positions(grid).repeat(len(items), 1) for grid, items in items_by_grid.items()]).to(
            x.dtype
        )
        angles = torch.cat([self._angles(h, w).repeat(len(items) * t, 1) for (t, h, w), items in items_by_grid.items()])
        # The empty slice only serves to find the dtype: float32, or the weight's if that is wider.
        cos, sin = (y[:, None].to(x.device, widen(weight[:0]).dtype) for y in (angles.cos(), angles.sin()))
        for block in self.blocks:
            x = block(x, cos, sin, batches)

        runs = self.final_layernorm(x).split([items * patches for items, patches in batches])
        merged = torch.cat([_merge(run, grid) for run, grid in zip(runs, items_by_grid, strict=True)])
        features = self.post_norm(self.text_proj(F.gelu(self.merge_proj(merged))))
        sorting, unsorting = _rows_in_order(order, [h * w // MERGE**2 for _, h, w in grids], x.device)
        return ops.permute(features, unsorting, sorting)

    def _positions(self, grid: Grid) -> Tensor:
        """Returns an item's position embeddings [t·h·w, width]: the resized table, plus sinusoids for the frames."""
        frames, height, width = grid
        table = widen(self.pos_emb.weight)
        rows = _resampling(table.shape[0], height, table.device).to(table.dtype)
        columns = _resampling(table.shape[1], width, table.device).to(table.dtype)
        spatial = (columns @ (rows @ table.flatten(1)).unflatten(1, table.shape[1:])).flatten(0, 1)
        if frames == 1:
            return spatial
        channels = table.shape[2]
        angles = torch.arange(frames)[:, None] * _THETA ** (-torch.arange(0, channels, 2).double() / channels)
        return (spatial + torch.cat([angles.sin(), angles.cos()], 1).to(table)[:, None]).flatten(0, 1)

    def _angles(self, height: int, width: int) -> Tensor:
        """Returns a frame's rotary angles [h·w, D/2]. Channel pairs rotate by column and by row alternately."""
        rates = _THETA ** (-torch.arange(0, self.head_dim, 4).double() / self.head_dim)
        patches = torch.arange(height * width)[:, None]
        return torch.stack([patches % width * rates, patches // width * rates], -1).flatten(1)


def _rows_in_order(order: list[int], sizes: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the permutation that puts runs of `sizes` rows in `order`, and its inverse."""
    runs = torch.arange(sum(sizes)).split(sizes)
    rows = torch.cat([runs[index] for index in order])
    return rows.to(device, non_blocking=True), inverse_permutation(rows).to(device, non_blocking=True)


def _merge(x: Tensor, grid: Grid) -> Tensor:
    """Averages the frames, and joins each 2 × 2 group of patches, row by row."""
    frames, height, width = grid
    x = x.view(-1, frames, height // MERGE, MERGE, width // MERGE, MERGE, x.shape[-1]).mean(1)
    return x.transpose(2, 3).flatten(3).flatten(0, 2)
