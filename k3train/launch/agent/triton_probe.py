"""A minimal Triton kernel for the preflight. Launching it needs all that Triton needs of a node."""

import torch
import triton
import triton.language as tl

_COUNT = 128


@triton.jit
def _double(source: tl.tensor, target: tl.tensor, COUNT: tl.constexpr) -> None:
    offsets = tl.arange(0, COUNT)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


def gives_right_result(device: torch.device) -> bool:
    source = torch.arange(1, _COUNT + 1, dtype=torch.int32, device=device)
    target = torch.zeros_like(source)
    _double[(1,)](source, target, COUNT=_COUNT)
    return target.tolist() == list(range(2, 2 * _COUNT + 1, 2))
