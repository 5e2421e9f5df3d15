"""The routed experts' weight gradient as one grouped matmul, which adds its float32 accumulators to the running sum.

The copy engine (TMA) loads the operands, and adds the result to the sum in the cache, so a program never waits to read
the sum. Each element has one program that adds to it, so results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.kernels.launch_settings import DEFAULTS, Launch
from k3train.kernels.triton.matmuls import INTERPRETED, aligned, matmul

# A tile of an expert's matrix is [OUTPUTS, INPUTS], and is summed from ROWS rows at a time.
_SETTINGS = {"OUTPUTS": 128, "INPUTS": 256, "ROWS": 64, "num_warps": 8, "num_stages": 4}
# Float32 takes twice the shared memory, and is multiplied in registers.
_FLOAT32_SETTINGS = {"OUTPUTS": 64, "INPUTS": 64, "ROWS": 16, "num_warps": 4, "num_stages": 2}


def add_grouped_weight_gradient(
    total: Tensor, x: Tensor, d_y: Tensor, counts: Tensor, accumulate: bool, *, launch: Launch = DEFAULTS
) -> None:
    """See `reference.weight_gradient.add_grouped_weight_gradient`. Products are rounded only to the sum's dtype."""
    if not (len(x) and total.numel()):  # A descriptor cannot be empty.
        if not accumulate:
            total.zero_()
        return
    settings = {**_SETTINGS, **launch.get("product", {})} if x.element_size() == 2 else _FLOAT32_SETTINGS
    experts, outputs, inputs = total.shape
    target = aligned(total)
    _add_weight_gradient[triton.cdiv(inputs, settings["INPUTS"]), triton.cdiv(outputs, settings["OUTPUTS"]), experts](
        TensorDescriptor.from_tensor(target, [1, settings["OUTPUTS"], settings["INPUTS"]]),
        TensorDescriptor.from_tensor(aligned(x.detach()), [settings["ROWS"], settings["INPUTS"]]),
        TensorDescriptor.from_tensor(aligned(d_y.detach()), [settings["ROWS"], settings["OUTPUTS"]]),
        counts.cumsum(0, dtype=torch.int32),
        ACCUMULATE=accumulate,
        **settings,
    )
    if target is not total:
        total.copy_(target)


@triton.jit
def _add_weight_gradient(
    totals: tl.tensor_descriptor,
    xs: tl.tensor_descriptor,
    d_ys: tl.tensor_descriptor,
    ends: tl.tensor,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program computes one tile of one expert's matrix in `totals` [E, out, in].

    `xs` is [pairs, in] and `d_ys` is [pairs, out]. `ends` [E] is one past each expert's last row.
    """
    expert = tl.program_id(2)
    output = tl.program_id(1) * OUTPUTS
    column = tl.program_id(0) * INPUTS
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    end = tl.load(ends + expert)
    if ACCUMULATE and start == end:
        return
    rest = end - (end - start) % ROWS  # The first row that does not fill a step.
    product = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    # Those rows come first, while the accumulator takes no registers yet. Both operands are masked, since a NaN in the
    # next expert's rows would survive a product with zero.
    if rest < end:
        own = tl.arange(0, ROWS)[:, None] < end - rest
        d_y = d_ys.load([rest, output])
        x = xs.load([rest, column])
        product = matmul(tl.where(own, d_y, tl.zeros_like(d_y)).T, tl.where(own, x, tl.zeros_like(x)))
    for row in range(start, rest, ROWS):
        product = matmul(d_ys.load([row, output]).T, xs.load([row, column]), product)
    tile = product.to(totals.dtype).reshape(1, OUTPUTS, INPUTS)
    if not ACCUMULATE:
        totals.store([expert, output, column], tile)
    elif INTERPRETED:  # The interpreter cannot add through a descriptor.
        totals.store([expert, output, column], totals.load([expert, output, column]).to(tl.float32) + tile)
    else:
        totals.atomic_add([expert, output, column], tile)
