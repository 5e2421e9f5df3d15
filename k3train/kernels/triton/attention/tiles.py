"""Tiles of [B, T, H, D] tensors, moved by tensor descriptors.

A descriptor addresses in 64 bits, reads zeros beyond a tensor's edge and writes nothing there. It also keeps
addresses out of the registers, which the accumulators all but fill.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ALIGNMENT = 16  # Bytes, for a descriptor's address and strides.
_NARROWEST = 16  # Channels, for a product of tiles.


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int
    stages: int

    def for_type(self, x: Tensor) -> Tiling:
        """Float32 takes twice the shared memory, and is multiplied in registers."""
        return self if x.element_size() == 2 else Tiling(32, 32, 8, 1)

    @property
    def options(self) -> dict[str, int]:
        compiler = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return {"QUERIES": self.queries, "KEYS": self.keys, **compiler}


def aligned_empty(like: Tensor, width: int) -> Tensor:
    """[B, T, H, `width`], laid out so that a descriptor can address it."""
    padding = -width % (_ALIGNMENT // like.element_size())
    x = like.new_empty(*like.shape[:-1], width + padding)
    return x[..., :width] if padding else x


def aligned(x: Tensor) -> Tensor:
    """`x` itself if a descriptor can address it, and otherwise a copy."""
    steps = [stride * x.element_size() for stride in x.stride()[:-1]]
    if x.stride(-1) == 1 and all(steps) and not any(place % _ALIGNMENT for place in (x.data_ptr(), *steps)):
        return x
    return aligned_empty(x, x.shape[-1]).copy_(x)


def whole(x: Tensor, tokens: int) -> TensorDescriptor:
    return _describe(x, tokens, x.shape[-1])


def halves(x: Tensor, tokens: int) -> tuple[TensorDescriptor, TensorDescriptor]:
    """The first channels and the rest. A tile's width is a power of two, so 192 goes as 128 + 64 rather than 256."""
    width = max(_NARROWEST, triton.next_power_of_2(x.shape[-1]) // 2)
    return _describe(x, tokens, width), _describe(x, tokens, x.shape[-1] - width)


def _describe(x: Tensor, tokens: int, width: int) -> TensorDescriptor:
    block = [1, 1, tokens, triton.next_power_of_2(max(_NARROWEST, width))]
    return TensorDescriptor.from_tensor(x.detach().transpose(1, 2), block)


@triton.jit
def load(x: tl.tensor_descriptor, token: tl.tensor, channel: tl.constexpr) -> tl.tensor:
    """Axis 1 of every grid counts heads, and axis 2 rows."""
    tile = x.load([tl.program_id(2), tl.program_id(1), token, channel])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def load_halves(x: tl.tensor_descriptor, rest: tl.tensor_descriptor, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return load(x, token, 0), load(rest, token, x.block_shape[3])


@triton.jit
def store(x: tl.tensor_descriptor, token: tl.tensor, channel: tl.constexpr, tile: tl.tensor) -> None:
    tile = tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
    x.store([tl.program_id(2), tl.program_id(1), token, channel], tile)


@triton.jit
def zeros(tokens: tl.constexpr, x: tl.tensor_descriptor) -> tl.tensor:
    return tl.zeros([tokens, tl.constexpr(x.block_shape[3])], tl.float32)


@triton.jit
def head_start(length: tl.tensor) -> tl.tensor:
    """Where this program's row and head begin in a tensor [B, H, `length`]."""
    return (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * length


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """`total` + `a`·`b` in float32, with `a` rounded to the type of `b`."""
    if _INTERPRETED:  # Its products in bf16 are wrong.
        b = b.to(tl.float32)
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def visible_keys(
    first_keys: tl.tensor, queries: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first key that each query sees, and one past its last. Queries beyond the end repeat the last one's."""
    queries = tl.minimum(queries, query_count - 1)
    first = tl.load(first_keys + tl.program_id(2).to(tl.int64) * query_count + queries)
    return first, tl.minimum(queries + shift + 1, key_count)


@triton.jit
def hide(scores: tl.tensor, start: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """−∞ outside each row's columns from `first` up to `stop`, for a tile whose first column is `start`."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    return tl.where((columns >= (first - start)[:, None]) & (columns < (stop - start)[:, None]), scores, -float("inf"))
