"""What the attention kernels share: loading and storing tiles of [B, T, H, D] tensors through tensor descriptors.

A descriptor (TMA, on Hopper and later) addresses in 64 bits, reads zeros beyond a tensor's edge and writes nothing
there. It also keeps addresses out of the registers, which the accumulators nearly fill.

Every kernel's grid is (tiles of tokens, H, B), so the helpers here take the head and the row from the program's id.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)
_NARROWEST = 16  # The fewest channels that `tl.dot` takes.


@dataclass(frozen=True)
class Tiling:
    """A kernel's launch settings: the queries and keys in a tile, and Triton's `num_warps` and `num_stages`."""

    queries: int
    keys: int
    warps: int
    stages: int

    def for_type(self, x: Tensor) -> Tiling:
        """Returns this tiling for a 16-bit `x`, or a smaller one for float32.

        Float32 takes twice the shared memory, and is multiplied in registers.
        """
        return self if x.element_size() == 2 else Tiling(queries=32, keys=32, warps=8, stages=1)

    @property
    def options(self) -> dict[str, int]:
        """The keyword arguments for a launch."""
        compiler = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return {"QUERIES": self.queries, "KEYS": self.keys, **compiler}


def descriptor(x: Tensor, tokens: int) -> TensorDescriptor:
    """Returns a descriptor for tiles of `tokens` tokens and all channels of one head."""
    return _describe(x, tokens, x.shape[-1])


def split_descriptors(x: Tensor, tokens: int) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Returns two descriptors, for the first channels of a head and for the rest.

    A tile's width must be a power of two, so K3's 192 channels are loaded as 128 + 64 rather than padded to 256. The
    kernels call the two parts `q` and `q_rest`, or `k` and `k_rest`.
    """
    width = max(_NARROWEST, triton.next_power_of_2(x.shape[-1]) // 2)
    return _describe(x, tokens, width), _describe(x, tokens, x.shape[-1] - width)


def _describe(x: Tensor, tokens: int, width: int) -> TensorDescriptor:
    block = [1, 1, tokens, triton.next_power_of_2(max(_NARROWEST, width))]
    return TensorDescriptor.from_tensor(x.detach().transpose(1, 2), block)


@triton.jit
def load(x: tl.tensor_descriptor, token: tl.tensor, channel: tl.constexpr) -> tl.tensor:
    """Loads the tile [tokens, channels] that starts at `token` and `channel`, in this program's row and head."""
    tile = x.load([tl.program_id(2), tl.program_id(1), token, channel])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def load_split(x: tl.tensor_descriptor, rest: tl.tensor_descriptor, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads both parts of a tile, through the descriptors from `split_descriptors`."""
    return load(x, token, 0), load(rest, token, x.block_shape[3])


@triton.jit
def store(x: tl.tensor_descriptor, token: tl.tensor, channel: tl.constexpr, tile: tl.tensor) -> None:
    """Stores `tile` [tokens, channels] from `token` and `channel`, in this program's row and head."""
    tile = tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
    x.store([tl.program_id(2), tl.program_id(1), token, channel], tile)


@triton.jit
def zeros(tokens: tl.constexpr, x: tl.tensor_descriptor) -> tl.tensor:
    """Returns a float32 accumulator of `tokens` rows, as wide as a tile of `x`."""
    return tl.zeros([tokens, tl.constexpr(x.block_shape[3])], tl.float32)


@triton.jit
def head_start(length: tl.tensor) -> tl.tensor:
    """Returns the offset at which this program's row and head begin in a tensor [B, H, `length`]."""
    return (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * length


@triton.jit
def visible_keys(
    first_keys: tl.tensor, queries: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first key that each query sees, and one past its last. Padding repeats the last query's range."""
    queries = tl.minimum(queries, query_count - 1)
    first = tl.load(first_keys + tl.program_id(2).to(tl.int64) * query_count + queries)
    return first, tl.minimum(queries + shift + 1, key_count)


@triton.jit
def mask_scores(scores: tl.tensor, start: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Sets each row of `scores` to −∞ outside its columns [first, stop). The tile's first column is `start`."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    return tl.where((columns >= (first - start)[:, None]) & (columns < (stop - start)[:, None]), scores, -float("inf"))
