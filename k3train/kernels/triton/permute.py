"""Token permutation to and from expert order. `reference.permute` explains the terms."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.permute import CollectFunction, PermuteFunction, RowMap, SpreadFunction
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


def spread(x: Tensor, row_map: RowMap, first_part: int | None = None) -> tuple[Tensor, ...]:
    """See `reference.permute.spread`."""
    return SpreadFunction.apply(row_map, _copy_rows, _sum_copies, first_part, x)


def collect(parts: Sequence[Tensor], row_map: RowMap) -> Tensor:
    """See `reference.permute.collect`."""
    return CollectFunction.apply(row_map, _copy_rows, _sum_copies, *parts)


def _copy_rows(x: Tensor, row_map: RowMap) -> Tensor:
    copies = x.new_empty(len(row_map.copies), x.shape[1])
    if len(copies):
        _move_mapped(x.contiguous(), [copies], row_map, spread=True)
    return copies


def _sum_copies(parts: Sequence[Tensor], row_map: RowMap) -> Tensor:
    shape = len(row_map.starts) - 1, parts[0].shape[1]
    if not len(row_map.copies):
        return parts[0].new_zeros(shape)
    sums = parts[0].new_empty(shape)
    _move_mapped(sums, [part.contiguous() for part in parts if len(part)], row_map, spread=False)
    return sums


def _move_mapped(x: Tensor, parts: Sequence[Tensor], row_map: RowMap, *, spread: bool) -> None:
    """Launches `_move_mapped_rows`, which writes `parts` if `spread`, and otherwise `x`."""
    count, width = x.shape
    rows, columns = tile(width, 1024, 512)
    grid = (triton.cdiv(count, rows) * triton.cdiv(width, columns),)
    first = parts[0]
    second = parts[1] if len(parts) > 1 else None
    _move_mapped_rows[grid](
        x, first, second, row_map.copies, row_map.starts, count, len(first), width, spread, rows, columns
    )


# The two counts follow the routing, so a kernel that is specialized on them would be compiled again and again.
@triton.jit(do_not_specialize=["count", "first_count"])
def _move_mapped_rows(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    copies: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    first_count: tl.tensor,
    WIDTH: tl.constexpr,
    SPREAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program moves a tile [ROWS, COLUMNS] of `x` [count, WIDTH] to or from its copies, as `_move_rows` does.

    The copies are the `first_count` rows of `first`, and then those of `second` unless that is None.
    """
    column_tiles = (WIDTH + COLUMNS - 1) // COLUMNS
    row = rows_of(tl.program_id(0) // column_tiles, ROWS)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    start = tl.load(starts + row, row < count, other=0)
    own_copies = tl.load(starts + row + 1, row < count, other=0) - start
    value = tl.load(x + row * WIDTH + column, inside) if SPREAD else tl.zeros((ROWS, COLUMNS), tl.float32)
    most_copies = tl.max(own_copies)
    index = 0
    while index < most_copies:
        exists = index < own_copies
        copy = tl.load(copies + start + index, exists, other=0).to(tl.int64)
        at = copy * WIDTH + column
        if SPREAD:
            tl.store(first + at, value, inside & exists)
        elif second is None:
            value += load_wide(first + at, inside & exists)
        else:
            value += load_wide(first + at, inside & exists & (copy < first_count))
            value += load_wide(second + (copy - first_count) * WIDTH + column, inside & exists & (copy >= first_count))
        index += 1
    if not SPREAD:
        tl.store(x + row * WIDTH + column, value, inside)
