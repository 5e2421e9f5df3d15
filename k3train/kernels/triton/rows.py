"""Helpers for the memory-bound kernels, which treat a contiguous tensor as a matrix and work on tiles of it.

In those kernels the matrix has `count` rows of WIDTH values, and a tile is [ROWS, COLUMNS], both powers of two. `at`
holds a tile's offsets into the matrix, and `inside` masks those beyond its edges.
"""

import triton
import triton.language as tl
from torch import Tensor


def as_matrix(x: Tensor) -> Tensor:
    """Returns `x` [..., D] as [rows, D] with contiguous rows. Some columns of a wider matrix are not copied."""
    matrix = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def tile(width: int, elements: int, widest: int | None = None) -> tuple[int, int]:
    """Returns the rows and columns of a tile of about `elements`. It holds whole rows unless they exceed `widest`."""
    columns = triton.next_power_of_2(min(width, widest or width))
    return max(1, elements // columns), columns


@triton.jit
def rows_of(index: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns the row numbers [ROWS, 1] of tile `index`, in 64 bits."""
    return tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads as float32, with zeros where `mask` is false."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    """Returns σ(x) to about 21 bits in five instructions. `tl.sigmoid` takes eleven, which is slower than memory."""
    # 1 / (1 + e^−x), with e^−x as 2^(−x·log₂e) and the reciprocal as a squared rsqrt.
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root
