"""Tiles of rows, for the kernels whose speed is that of memory. They take contiguous tensors."""

import triton
import triton.language as tl


def tile(width: int, elements: int, widest: int | None = None) -> tuple[int, int]:
    """The rows and columns of a tile of about `elements`. It holds whole rows unless they exceed `widest`."""
    columns = triton.next_power_of_2(min(width, widest or width))
    return max(1, elements // columns), columns


@triton.jit
def rows_of(index: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The rows [ROWS, 1] of a tile, in 64 bits."""
    return tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    """σ(x) to about 21 bits in five instructions. `tl.sigmoid` takes eleven, and would be slower than memory."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root
