"""The gradient of the routed experts' input as one grouped matmul, which adds its result to a sum.

The copy engine (TMA) loads the operands and adds the result, so the product is never written out. A tile that reaches
past its expert's rows adds zeros to the next expert's, so results repeat bit for bit in any order.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.kernels.triton.matmuls import INTERPRETED, aligned, matmul

# A tile of the result is [ROWS, INPUTS], and is summed from OUTPUTS columns of `d_y` at a time.
_SETTINGS = {"ROWS": 128, "INPUTS": 256, "OUTPUTS": 64, "num_warps": 8, "num_stages": 4}
# Float32 takes twice the shared memory, and is multiplied in registers.
_FLOAT32_SETTINGS = {"ROWS": 64, "INPUTS": 64, "OUTPUTS": 16, "num_warps": 4, "num_stages": 2}


def add_grouped_input_gradient(total: Tensor, d_y: Tensor, weight: Tensor, counts: Tensor) -> None:
    """See `reference.input_gradient.add_grouped_input_gradient`."""
    if not len(total):  # A descriptor cannot be empty.
        return
    settings = _SETTINGS if total.element_size() == 2 else _FLOAT32_SETTINGS
    experts, outputs, inputs = weight.shape
    target = aligned(total)
    # The host does not know the counts, so it allows for an incomplete tile of each expert.
    row_tiles = len(total) // settings["ROWS"] + experts
    _add_input_gradient[(row_tiles * triton.cdiv(inputs, settings["INPUTS"]),)](
        TensorDescriptor.from_tensor(target, [settings["ROWS"], settings["INPUTS"]]),
        TensorDescriptor.from_tensor(aligned(d_y.detach()), [settings["ROWS"], settings["OUTPUTS"]]),
        TensorDescriptor.from_tensor(aligned(weight.detach()), [1, settings["OUTPUTS"], settings["INPUTS"]]),
        counts.contiguous(),
        experts,
        outputs,
        inputs,
        # The number of borrowed experts varies, and each value of this is compiled.
        EXPERTS=max(triton.next_power_of_2(experts), 32),
        **settings,
    )
    if target is not total:
        total.copy_(target)


@triton.jit(do_not_specialize=["experts"])
def _add_input_gradient(
    totals: tl.tensor_descriptor,
    d_ys: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    counts: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """One program adds one tile of one expert's rows to `totals` [pairs, in].

    `d_ys` is [pairs, out] and `weights` is [experts, out, in]. The tiles of rows are numbered expert by expert.
    """
    column_tiles = (inputs + INPUTS - 1) // INPUTS
    row_tile = tl.program_id(0) // column_tiles
    column = tl.program_id(0) % column_tiles * INPUTS
    index = tl.arange(0, EXPERTS)
    rows = tl.load(counts + index, index < experts, other=0).to(tl.int32)
    tiles = (rows + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= experts:
        return
    start = row_tile * ROWS + tl.sum(tl.where(is_earlier, rows - tiles * ROWS, 0))
    end = tl.sum(tl.where(index <= expert, rows, 0))
    product = tl.zeros((ROWS, INPUTS), tl.float32)
    for output in range(0, outputs, OUTPUTS):
        weight = weights.load([expert, output, column]).reshape(OUTPUTS, INPUTS)
        product = matmul(d_ys.load([start, output]), weight, product)
    tile = tl.where(tl.arange(0, ROWS)[:, None] < end - start, product, 0.0).to(totals.dtype)
    if INTERPRETED:  # The interpreter cannot add through a descriptor.
        totals.store([start, column], totals.load([start, column]).to(tl.float32) + tile)
    else:
        totals.atomic_add([start, column], tile)
