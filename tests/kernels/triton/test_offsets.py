"""Every kernel on tensors of more than 2³¹ elements, where a 32-bit offset would wrap.

Memory that is never touched costs nothing. So the interpreter runs only a launch's last programs, and the last row of
a huge batch must come out as it does alone, and so must its gradients.
"""

import builtins
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from k3train.kernels.documents import Documents
from k3train.kernels.reference.quantize import E2M1
from k3train.kernels.registry import load_backend

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this needs the interpreter")
ROW = 1, 64, 1, 128
ROWS = 2**31 // (64 * 128) + 64
DOCUMENT = Documents(torch.arange(64)[None], torch.device("cpu"))


def kda(functions, q, k, v, forget):
    write = torch.zeros(()).expand(q.shape[:3])
    return functions["gated_kda"](q, k, v, forget, write, torch.zeros(1, 128), torch.zeros(1), -5.0, None)


def attention(functions, *qkv):
    """The rows are passed as heads."""
    return [functions["causal_attention"](*(x.transpose(0, 2) for x in qkv), DOCUMENT).transpose(0, 2)]


def convolution(functions, x):
    return [functions["short_convolution"](x.flatten(2), torch.linspace(-1, 1, 512).view(128, 4), DOCUMENT)]


def gated_norm(functions, x, gate):
    return [functions["gated_rms_norm"](x, torch.ones(128), gate, 1e-5)]


def rms_norm(functions, x):
    return [functions["rms_norm"](x, torch.ones(128, dtype=x.dtype), 1e-5)]


def fp8(functions, x):
    return [functions["from_fp8"](*functions["to_fp8"](x.detach().flatten()), x.numel()).view(x.shape)]


def situ_glu(functions, gate, up):
    return [functions["situ_glu"](gate.flatten(1), up.flatten(1), 4.0, 25.0, torch.full([len(gate)], 0.5))]


def residuals(functions, *sources):
    return [functions["mix_and_norm"]([x.flatten(1) for x in sources], torch.ones(8192) / 99, torch.ones(8192), 1e-5)]


def permute(functions, x):
    """Its backward pass is `combine`."""
    order = torch.arange(2 * len(x)) ^ 1
    return [functions["permute"](x.flatten(1), order, order).view(len(x), -1)]


def router(functions, scores):
    return [functions["choose_experts"](scores.view(-1, 128), torch.zeros(128), 2, None, None).view(len(scores), -1)]


def quantize(functions, x):
    return [functions["round_to_mx"](x, E2M1)]


def loss(functions, logits):
    from k3train.kernels.triton.loss import _FusedLogits

    chunk = _FusedLogits(logits.detach().flatten(1), torch.full([len(logits)], 8000))
    summary = chunk.summary()
    return [summary, chunk.into_gradient(summary[:, 0], torch.ones(len(logits)))]


class Call(NamedTuple):
    run: Callable  # Takes the backend's functions and the inputs, and returns a list of outputs.
    inputs: int  # How many tensors it takes.
    programs: int  # How many programs of a launch the last row needs.


CALLS = {
    "kda": Call(kda, inputs=4, programs=1),
    "attention": Call(attention, inputs=3, programs=1),
    "convolution": Call(convolution, inputs=1, programs=1),
    "gated_norm": Call(gated_norm, inputs=2, programs=4),
    "rms_norm": Call(rms_norm, inputs=1, programs=4),
    "fp8": Call(fp8, inputs=1, programs=2),
    "situ_glu": Call(situ_glu, inputs=2, programs=1),
    "residuals": Call(residuals, inputs=2, programs=1),
    "permute": Call(permute, inputs=1, programs=16),
    "router": Call(router, inputs=1, programs=8),
    "quantise": Call(quantize, inputs=1, programs=2),
    "loss": Call(loss, inputs=1, programs=1),
}


def last_rows(operator, rows):
    """Runs the operator on a batch in which only the last row is set. Returns that row of each result and gradient."""
    generator = torch.Generator().manual_seed(0)

    def filled(x):
        x[-1] = torch.randn(x.shape[1:], generator=generator)
        return x

    call = CALLS[operator]
    inputs = [filled(torch.empty(rows, *ROW[1:], dtype=torch.bfloat16)).requires_grad_() for _ in range(call.inputs)]
    outputs = list(call.run(load_backend(operator, "triton"), *inputs))
    if outputs[0].requires_grad:
        outputs += torch.autograd.grad(outputs, inputs, [filled(torch.empty_like(y)) for y in outputs])
    return [y.detach()[-1].clone() for y in outputs]


@pytest.mark.parametrize("operator", CALLS)
def test_the_last_row_is_as_it_is_alone(operator, monkeypatch):
    def last_programs(*bounds):
        every = builtins.range(*bounds)
        return every[-CALLS[operator].programs :] if len(every) > 4096 else every

    monkeypatch.setattr(interpreter, "range", last_programs, raising=False)
    # The programs of this backward pass loop over the rows.
    monkeypatch.setattr("k3train.kernels.triton.attn_res.range", last_programs, raising=False)
    monkeypatch.setattr("k3train.kernels.triton.attn_res._PROGRAMS", 1)
    monkeypatch.setattr("k3train.kernels.triton.kda._MULTIPROCESSORS", 0)  # The row alone gets the same tiles.
    try:
        in_the_batch = last_rows(operator, ROWS)
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        pytest.skip("this machine does not overcommit enough memory")
    for index, (ours, alone) in enumerate(zip(in_the_batch, last_rows(operator, 1), strict=True)):
        assert alone.any() and torch.equal(ours, alone), index
