"""causal attention at K3's widths, forward and backward, beside each of SDPA's fused kernels. It needs a GPU"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure import report
from k3train import load_config
from k3train.config import ModelConfig
from k3train.kernels.autoselect import best_seconds
from k3train.kernels.documents import Documents
from k3train.kernels.registry import load_backend
from k3train.orchestrator.kernel_candidates import device_name

_LENGTHS = (8192, 32768)
_ROUNDS = 5
_SDPA = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Runs one SDPA kernel. Unlike ours, it does not find the largest score.

    The flash kernel takes one width only, so its values are padded.
    """
    width = v.shape[-1]
    if backend == SDPBackend.FLASH_ATTENTION:
        v = F.pad(v, (0, q.shape[-1] - width))
    with sdpa_kernel(backend):
        output = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    return output.transpose(1, 2)[..., :width]


def compare(model: ModelConfig, length: int, device: torch.device) -> None:
    """Reports the speed of the Triton backend and of each SDPA kernel on one sequence of `length` tokens."""
    heads = model.num_attention_heads
    key_width = model.qk_nope_head_dim + model.qk_rope_head_dim
    random = partial(torch.randn, 1, length, heads, dtype=torch.bfloat16, device=device)
    inputs = [random(width).requires_grad_() for width in (key_width, key_width, model.v_head_dim)]
    d_output = random(model.v_head_dim)
    operations = 6 * heads * (key_width + model.v_head_dim) * length * (length + 1) / 2

    def both_passes(attend: Callable[..., Tensor]) -> float:
        return best_seconds(lambda: torch.autograd.grad(attend(*inputs), inputs, d_output), device, _ROUNDS)

    def speed(seconds: float) -> str:
        return f"{1000 * seconds:9.3f} ms, {operations / seconds / 1e12:4.0f} TFLOP/s"

    documents = Documents.from_cu_seqlens(None, 1, length, device)
    peak = torch.full((heads,), -torch.inf, device=device)
    ours = both_passes(partial(load_backend("attention", "triton")["causal_attention"], documents=documents, peak=peak))
    report(f"{length} tokens, {heads} heads: triton", speed(ours))
    for name, backend in _SDPA.items():
        try:
            theirs = both_passes(partial(_sdpa, backend))
        except RuntimeError as error:  # Which widths a kernel takes depends on the card and on torch's version.
            report(f"  SDPA, {name}", f"does not run: {str(error).splitlines()[0]}")
        else:
            report(f"  SDPA, {name}", f"{speed(theirs)}; triton's speed over it is {theirs / ours:.2f}")


def main(_: Path) -> None:
    if not torch.cuda.is_available():
        report("not measured", "there is no GPU")
        return
    device = torch.device("cuda")
    report("on", device_name(device))
    for length in _LENGTHS:
        compare(load_config("tiny", ["model.preset=k3"]).model, length, device)
