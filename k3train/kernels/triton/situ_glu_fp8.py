"""SiTU-GLU fused with the FP8 storage of its inputs, which are never read again or restored in 16 bits.

The kernels see each tensor as `count` FP8 blocks of COLUMNS values. A row of the input has BLOCKS_PER_ROW of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.kernels.reference.fp8 import BLOCK
from k3train.kernels.reference.situ_glu_fp8 import Caps, Compressed, SituGluToFP8
from k3train.kernels.triton.fp8 import load_fp8, store_fp8
from k3train.kernels.triton.rows import load_wide, row_sums, rows_of
from k3train.kernels.triton.situ_glu import activation, activation_gradients

_BLOCKS_PER_PROGRAM = 16


def situ_glu_to_fp8(gate: Tensor, up: Tensor, caps: Caps, weights: Tensor | None) -> tuple[Tensor, ...]:
    """See `reference.situ_glu_fp8.situ_glu_to_fp8`."""
    return SituGluToFP8.apply(_forward, _backward, gate, up, caps, weights)


def situ_glu_from_fp8(compressed: Compressed, caps: Caps, weights: Tensor | None) -> Tensor:
    """See `reference.situ_glu_fp8.situ_glu_from_fp8`."""
    values, scales = compressed[:2]
    y = scales.new_empty(values.shape)
    _launch(_situ_from_fp8, compressed, caps, weights, y)
    return y


def _forward(gate: Tensor, up: Tensor, caps: Caps, weights: Tensor | None) -> tuple[Tensor, Compressed]:
    compressed = []
    for x in (gate, up):
        compressed += [x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.numel() // BLOCK, 1)]
    y = gate.new_empty(gate.shape)
    _launch(_situ_to_fp8, compressed, caps, weights, gate.contiguous(), up.contiguous(), y)
    return y, compressed


def _backward(
    compressed: Compressed, caps: Caps, weights: Tensor | None, d_y: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    d_gate = d_y.new_empty(d_y.shape)
    d_up = d_y.new_empty(d_y.shape)
    terms = None if weights is None else weights.new_empty(*weights.shape, d_y.shape[-1] // BLOCK)
    _launch(_situ_backward_from_fp8, compressed, caps, weights, d_y.contiguous(), d_gate, d_up, terms)
    return d_gate, d_up, None if terms is None else terms.sum(-1)


def _launch(
    kernel: triton.JITFunction, compressed: Compressed, caps: Caps, weights: Tensor | None, *tensors: Tensor | None
) -> None:
    gate_values, gate_scales, up_values, up_scales = compressed
    count = len(gate_scales)
    kernel[(triton.cdiv(count, _BLOCKS_PER_PROGRAM),)](
        gate_values.view(torch.int8),
        gate_scales,
        up_values.view(torch.int8),
        up_scales,
        None if weights is None else weights.contiguous(),
        *tensors,
        count,
        *map(float, caps),
        gate_values.shape[-1] // BLOCK,
        _BLOCKS_PER_PROGRAM,
        BLOCK,
    )


@triton.jit
def _situ_to_fp8(
    gate_values: tl.tensor,
    gate_scales: tl.tensor,
    up_values: tl.tensor,
    up_scales: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    BLOCKS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes ROWS blocks of `y`, and compresses those of `gates` and `ups`."""
    block = rows_of(tl.program_id(0), ROWS)
    at = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = block < count
    weight = 1.0 if weights is None else load_wide(weights + block // BLOCKS_PER_ROW, inside)
    gate = load_wide(gates + at, inside)
    up = load_wide(ups + at, inside)
    tl.store(y + at, activation(gate, up, weight, GATE_CAP, UP_CAP), inside)
    store_fp8(gate_values + at, gate_scales + block, gate, inside)
    store_fp8(up_values + at, up_scales + block, up, inside)


@triton.jit
def _situ_from_fp8(
    gate_values: tl.tensor,
    gate_scales: tl.tensor,
    up_values: tl.tensor,
    up_scales: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    BLOCKS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes ROWS blocks of `y` from the compressed inputs."""
    block = rows_of(tl.program_id(0), ROWS)
    at = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = block < count
    weight = 1.0 if weights is None else load_wide(weights + block // BLOCKS_PER_ROW, inside)
    gate = load_fp8(gate_values + at, gate_scales + block, inside)
    up = load_fp8(up_values + at, up_scales + block, inside)
    tl.store(y + at, activation(gate, up, weight, GATE_CAP, UP_CAP), inside)


@triton.jit
def _situ_backward_from_fp8(
    gate_values: tl.tensor,
    gate_scales: tl.tensor,
    up_values: tl.tensor,
    up_scales: tl.tensor,
    weights: tl.tensor,
    d_y: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    d_weight_terms: tl.tensor,
    count: tl.tensor,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    BLOCKS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program computes ROWS blocks of `d_gates` and `d_ups`, and each one's term of its weight's gradient."""
    block = rows_of(tl.program_id(0), ROWS)
    at = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = block < count
    weight = 1.0 if weights is None else load_wide(weights + block // BLOCKS_PER_ROW, inside)
    gate = load_fp8(gate_values + at, gate_scales + block, inside)
    up = load_fp8(up_values + at, up_scales + block, inside)
    d_gate, d_up, d_weight = activation_gradients(gate, up, weight, load_wide(d_y + at, inside), GATE_CAP, UP_CAP)
    tl.store(d_gates + at, d_gate, inside)
    tl.store(d_ups + at, d_up, inside)
    if weights is not None:
        tl.store(d_weight_terms + block, row_sums(d_weight) * (GATE_CAP * UP_CAP), inside)
