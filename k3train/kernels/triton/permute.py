"""Token permutation to and from expert order. `reference.permute` explains the terms."""

import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.permute import PermuteFunction
from k3train.kernels.triton.rows import load_wide, rows_of, tile


def permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """See `reference.permute.permute`."""
    copies = len(order) // len(x) if len(x) else 1
    return PermuteFunction.apply(x, order, inverse, copies, _spread, _collect)


def combine(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """See `reference.permute.combine`."""
    return PermuteFunction.apply(x, order, inverse, copies, _collect, _spread)


def _spread(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    pairs = x.new_empty(len(inverse), *x.shape[1:])
    _move(x.contiguous(), pairs, inverse, copies, spread=True)
    return pairs


def _collect(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    tokens = x.new_empty(len(inverse) // copies, *x.shape[1:])
    _move(tokens, x.contiguous(), inverse, copies, spread=False)
    return tokens


def _move(tokens: Tensor, pairs: Tensor, inverse: Tensor, copies: int, *, spread: bool) -> None:
    """Launches `_move_rows`, which writes `pairs` if `spread`, and otherwise `tokens`."""
    if tokens.numel():
        width = tokens.shape[1:].numel()
        # A tile has 2048 elements, or 1024 if each goes to or comes from several rows, in at most 512 columns.
        rows, columns = tile(width, 2048 if copies == 1 else 1024, 512)
        grid = (triton.cdiv(len(tokens), rows) * triton.cdiv(width, columns),)
        _move_rows[grid](tokens, pairs, inverse.contiguous(), len(tokens), width, copies, spread, rows, columns)


@triton.jit
def _move_rows(
    tokens: tl.tensor,
    pairs: tl.tensor,
    inverse: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
    SPREAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program moves a tile [ROWS, COLUMNS] of `tokens` [count, WIDTH] to or from `pairs` [count·COPIES, WIDTH].

    With SPREAD it copies each token to its COPIES rows, which `inverse` lists. Otherwise it sums those rows into the
    token, in float32. Both directions go token by token, so each row is read or written once.
    """
    column_tiles = (WIDTH + COLUMNS - 1) // COLUMNS
    row = rows_of(tl.program_id(0) // column_tiles, ROWS)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    value = tl.load(tokens + row * WIDTH + column, inside) if SPREAD else tl.zeros((ROWS, COLUMNS), tl.float32)
    for copy in tl.static_range(COPIES):
        pair = pairs + tl.load(inverse + row * COPIES + copy, row < count, other=0).to(tl.int64) * WIDTH + column
        if SPREAD:
            tl.store(pair, value, inside)
        else:
            value += load_wide(pair, inside)
    if not SPREAD:
        tl.store(tokens + row * WIDTH + column, value, inside)
