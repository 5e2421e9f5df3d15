"""KDA forward and backward on one CPU thread, beside the matmul rate and beside transformers"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.measure import added_memory, report, side_by_side
from benchmarks.operators import matmul_rate, report_over_onednn
from k3train.kernels import kda
from k3train.orchestrator.distributed import keep_freed_memory

_HEADS = 4
_WIDTH = 128
_LENGTHS = (2048, 8192, 65536)


def both_passes(function: Callable[..., tuple[torch.Tensor, object]], length: int) -> Callable[[], object]:
    """Returns a callable that runs `function` forward and backward on `length` random tokens."""
    shape = 1, length, _HEADS, _WIDTH
    q, k = (F.normalize(torch.randn(shape), dim=-1) for _ in range(2))
    inputs = [x.requires_grad_() for x in (q, k, torch.randn(shape), -5 * torch.rand(shape), torch.rand(shape[:3]))]
    d_output = torch.randn(shape)
    return lambda: torch.autograd.grad(function(*inputs)[0], inputs, d_output)


def against_transformers(condition: str, target: str) -> None:
    """Reports our speedup over transformers' PyTorch KDA, if that is installed."""
    if find_spec("transformers"):
        from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

        their_pass, our_pass = (both_passes(function, _LENGTHS[0]) for function in (chunk_kimi_delta_attention, kda))
        theirs, *ours = side_by_side(their_pass, *[our_pass] * 5, rounds=2)
        report(f"speed over transformers' {theirs:.1f} s, {condition}", f"{theirs / min(ours):.0f}", target)


def main(_: Path) -> None:
    both_passes(kda, 64)()
    memory = {length: added_memory(both_passes(kda, length)) for length in _LENGTHS}
    against_transformers("as a library", "100")
    keep_freed_memory()
    against_transformers("both on the trainer's heap", "")
    rate = matmul_rate(torch.device("cpu"), torch.float32)
    times = dict(zip(_LENGTHS, side_by_side(*map(partial(both_passes, kda), _LENGTHS), rounds=3), strict=True))
    ours = times[_LENGTHS[0]]
    share = 18 * _WIDTH**2 * _HEADS * _LENGTHS[0] / ours / rate
    report(f"{1000 * ours:.0f} ms for {_LENGTHS[0]} tokens, over {rate / 1e9:.0f} GFLOP/s", f"{share:.0%}", "30%")
    report_over_onednn(share * rate, torch.device("cpu"), torch.float32)
    for length in _LENGTHS:
        each = f"{1e6 * times[length] / length:.0f} µs and {memory[length] / length / 1e3:.0f} kB"
        report(f"a token of {length}", each, "the same at each")
