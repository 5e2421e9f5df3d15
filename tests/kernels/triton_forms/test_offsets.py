"""Tensors of more than 2³¹ elements, where a 32-bit offset would wrap.

Memory that is never touched costs nothing. So the interpreter runs only a launch's last programs, and the last row of
a huge batch must come out as it does alone.
"""

import builtins

import pytest
import torch

from k3train.kernels.documents import Documents
from k3train.kernels.operators import form

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this needs the interpreter")
ROW = 1, 64, 1, 128
ROWS = 2**31 // (64 * 128) + 64


def kda(forms, q, k, v, forget):
    write = torch.zeros(()).expand(q.shape[:3])
    return forms["gated_kda"](q, k, v, forget, write, torch.zeros(1, 128), torch.zeros(1), -5.0, None)[0]


def convolution(forms, x):
    documents = Documents(torch.arange(64)[None], x.device)
    return forms["short_convolution"](x.flatten(2), torch.linspace(-1, 1, 512).view(128, 4), documents)


def gated_norm(forms, x, gate):
    return forms["gated_rms_norm"](x, torch.ones(128), gate, 1e-5)


def situ_glu(forms, gate, up):
    return forms["situ_glu"](gate.flatten(1), up.flatten(1), 4.0, 25.0)


def residuals(forms, *sources):
    return forms["mix_and_norm"]([x.flatten(1) for x in sources], torch.ones(8192) / 99, torch.ones(8192), 1e-5)


CALLS = {kda: 4, convolution: 1, gated_norm: 2, situ_glu: 2, residuals: 2}


def last_programs(*bounds):
    every = builtins.range(*bounds)
    return every[-4:] if len(every) > 4096 else every


@pytest.mark.parametrize("call", CALLS)
def test_the_last_row_is_as_it_is_alone(call, monkeypatch):
    monkeypatch.setattr(interpreter, "range", last_programs, raising=False)
    forms, alone = form(call.__name__, "triton"), [torch.randn(ROW).bfloat16() for _ in range(CALLS[call])]
    try:
        huge = [torch.empty(ROWS, *ROW[1:], dtype=torch.bfloat16) for _ in alone]
    except RuntimeError:
        pytest.skip("this machine gives no memory on credit")
    for batch, row in zip(huge, alone, strict=True):
        batch[-1] = row[0]
    assert huge[0][:-1].numel() > 2**31
    assert torch.equal(call(forms, *huge)[-1], call(forms, *alone)[0])
