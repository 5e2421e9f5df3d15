"""The Triton gated RMSNorm against its formula in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.triton import norms
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import assert_matches, backward, meta


@pytest.mark.parametrize(
    ("shape", "scale", "dtype"),
    [
        ((2, 37, 4, 16), 1, torch.float32),
        ((43, 100), 1e-3, torch.float32),
        ((1, 128), 100, torch.float32),
        ((0, 16), 1, torch.float32),
        ((7, 3, 128), 1, torch.bfloat16),
    ],
)
def test_gated_rms_norm(shape, scale, dtype, device, monkeypatch):
    def formula(x, weight, gate):
        return weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gate.sigmoid()

    monkeypatch.setattr(norms, "_PROGRAMS", 2)
    torch.manual_seed(0)
    x, gate = (scale * torch.randn(2, *shape)).to(dtype)
    inputs = [x, torch.randn(shape[-1]), gate]
    assert_matches(lambda *inputs: norms.gated_rms_norm(*inputs, 1e-5), formula, inputs, device)


@pytest.mark.compiles
def test_it_fits_at_full_size():
    x = meta(1, 2**20, 96, 128)
    weight = meta(128, dtype=torch.float32)
    assert_fit(lambda: backward(norms.gated_rms_norm(x, weight, x, 1e-5)))
