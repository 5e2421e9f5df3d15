"""the rates that a step's time rests on, at K3's sizes: products, attention, KDA and the host link. It needs a GPU"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import report
from k3train import load_config
from k3train.config import ModelConfig
from k3train.kernels.documents import Documents
from k3train.kernels.pinning import pin
from k3train.kernels.reference.grouped_linear import grouped_linear, grouped_weight_gradient
from k3train.kernels.registry import load_backend
from k3train.orchestrator.kernel_candidates import device_name

_TOKENS = 8192
# A rank's experts and the rows of each, under even routing: at ep=16 and ep=32 in a pipeline, and at ep=64.
_EXPERT_SHAPES = ((56, 1170), (28, 2341), (14, 9362))
_SUSTAINED_SECONDS = 0.4
_COPIED_BYTES = 1 << 30


def _mean_seconds(work: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls


def sustained_seconds(work: Callable[[], object]) -> float:
    """Times one call among many. Under lasting load a GPU lowers its clock, which the best of a few calls hides."""
    work()  # It compiles.
    return _mean_seconds(work, calls=1 + int(_SUSTAINED_SECONDS / _mean_seconds(work, calls=2)))


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _report_rate(what: str, operations: float, seconds: float) -> None:
    report(what, f"{1000 * seconds:9.3f} ms, {operations / seconds / 1e12:4.0f} TFLOP/s")


def _time_passes(forward: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[float, float]:
    """Gives the seconds of the forward pass, and of the backward pass."""
    leaves = [x.requires_grad_() for x in inputs]
    output = forward(*leaves)
    backward = partial(torch.autograd.grad, output, leaves, torch.randn_like(output), retain_graph=True)
    return sustained_seconds(partial(forward, *leaves)), sustained_seconds(backward)


def dense_products(model: ModelConfig) -> None:
    inputs = model.hidden_size
    for outputs in (model.kda_num_heads * model.kda_head_dim, model.routed_expert_hidden_size):
        seconds = sustained_seconds(partial(torch.mm, _random(_TOKENS, inputs), _random(outputs, inputs).T))
        _report_rate(f"dense product, {_TOKENS} rows, {inputs} to {outputs}", 2 * _TOKENS * inputs * outputs, seconds)


def grouped_products(model: ModelConfig, experts: int, rows: int) -> None:
    inputs = model.routed_expert_hidden_size
    outputs = model.moe_intermediate_size
    x = _random(experts * rows, inputs).requires_grad_()
    d_y = _random(experts * rows, outputs)
    counts = torch.full((experts,), rows, device="cuda")
    forward = partial(grouped_linear, x, _random(experts, outputs, inputs), counts)
    products: dict[str, Callable[[], object]] = {
        f"grouped product, {experts} experts of {rows} rows, {inputs} to {outputs}": forward,
        "  the input's gradient": partial(torch.autograd.grad, forward(), x, d_y, retain_graph=True),
        "  the weight's gradient": partial(grouped_weight_gradient, x.detach(), d_y, counts),
    }
    for name, product in products.items():
        _report_rate(name, 2 * experts * rows * inputs * outputs, sustained_seconds(product))


def attention(model: ModelConfig, documents: Documents) -> None:
    """Times each pass. The backward pass counts as twice the forward, whatever it repeats."""
    heads = model.num_attention_heads
    key_width = model.qk_nope_head_dim + model.qk_rope_head_dim
    inputs = [_random(1, _TOKENS, heads, width) for width in (key_width, key_width, model.v_head_dim)]
    attend = partial(load_backend("attention", "triton")["causal_attention"], documents=documents)
    forward, backward = _time_passes(attend, inputs)
    operations = heads * (key_width + model.v_head_dim) * _TOKENS * (_TOKENS + 1)
    _report_rate(f"attention, {_TOKENS} tokens, {heads} heads: forward", operations, forward)
    _report_rate("  backward", 2 * operations, backward)


def kda(model: ModelConfig, documents: Documents, bytes_per_second: float) -> None:
    """Times each pass, beside the time that its inputs and outputs take to cross the memory once."""
    heads = model.kda_num_heads
    width = model.kda_head_dim
    inputs = [_random(1, _TOKENS, heads, width) for _ in ("q", "k", "v", "forget")]
    inputs += [_random(1, _TOKENS, heads), _random(heads, width).float(), _random(heads).float()]
    gated_kda = load_backend("kda", "triton")["gated_kda"]
    forward, backward = _time_passes(lambda *x: gated_kda(*x, model.gate_lower_bound, documents)[0], inputs)
    input_bytes = sum(x.nbytes for x in inputs)
    output_bytes = inputs[2].nbytes
    passes = {
        f"KDA, {_TOKENS} tokens, {heads} heads: forward": (forward, input_bytes + output_bytes),
        "  backward": (backward, 2 * input_bytes + output_bytes),
    }
    for name, (seconds, traffic) in passes.items():
        report(name, f"{1000 * seconds:9.3f} ms, {seconds * bytes_per_second / traffic:.1f} times its traffic's time")


def copy_rate(target: Tensor, source: Tensor) -> float:
    """Gives the bytes copied a second."""
    return source.nbytes / sustained_seconds(partial(target.copy_, source, non_blocking=True))


def main(_: Path) -> None:
    if not torch.cuda.is_available():
        report("not measured", "there is no GPU")
        return
    device = torch.device("cuda")
    report("on", device_name(device))
    on_host = torch.zeros(_COPIED_BYTES, dtype=torch.uint8)
    pin(on_host)
    on_device = on_host.to(device)
    report("pinned host memory to the GPU", f"{copy_rate(on_device, on_host) / 1e9:,.1f} GB/s")
    report("  and back", f"{copy_rate(on_host, on_device) / 1e9:,.1f} GB/s")
    bytes_per_second = 2 * copy_rate(torch.empty_like(on_device), on_device)
    report("the GPU's memory, read and written", f"{bytes_per_second / 1e9:,.0f} GB/s")

    model = load_config("tiny", ["model.preset=k3"]).model
    dense_products(model)
    for experts, rows in _EXPERT_SHAPES:
        grouped_products(model, experts, rows)
    documents = Documents.from_cu_seqlens(None, 1, _TOKENS, device)
    attention(model, documents)
    kda(model, documents, bytes_per_second)
