"""What the kernels that multiply tiles loaded through tensor descriptors share: aligned tensors, and the product."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ALIGNMENT = 16  # Bytes, for a descriptor's address and strides.


def aligned_empty(like: Tensor, width: int) -> Tensor:
    """Allocates [..., `width`] with the leading sizes of `like`, in a layout that a descriptor can address."""
    padding = -width % (_ALIGNMENT // like.element_size())
    x = like.new_empty(*like.shape[:-1], width + padding)
    return x[..., :width] if padding else x


def aligned(x: Tensor) -> Tensor:
    """Returns `x` itself if a descriptor can address it, and otherwise a copy."""
    steps = [stride * x.element_size() for stride in x.stride()[:-1]]
    has_plain_strides = x.stride(-1) == 1 and all(steps)
    if has_plain_strides and not any(place % _ALIGNMENT for place in (x.data_ptr(), *steps)):
        return x
    return aligned_empty(x, x.shape[-1]).copy_(x)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """Returns `total` + `a`·`b` in float32, with `a` first rounded to the dtype of `b`."""
    if INTERPRETED:  # The interpreter's bf16 matmuls are wrong.
        b = b.to(tl.float32)
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
