"""The Triton RMSNorm, plain and gated, against its formula in float64."""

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


def plain_formula(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


@pytest.mark.parametrize(
    ("shape", "scale", "dtype"),
    [((2, 37, 100), 1e-3, torch.float32), ((0, 16), 1, torch.float32), ((5, 3584), 30, torch.bfloat16)],
)
def test_rms_norm(shape, scale, dtype, device, monkeypatch):
    monkeypatch.setattr(norms, "_PROGRAMS", 2)
    torch.manual_seed(0)
    inputs = [(scale * torch.randn(shape)).to(dtype), torch.randn(shape[-1]).to(dtype)]
    assert_matches(lambda *inputs: norms.rms_norm(*inputs, 1e-5), plain_formula, inputs, device)


def test_some_columns_of_a_wider_matrix(device):
    torch.manual_seed(0)
    assert_matches(
        lambda x, weight: norms.rms_norm(x.contiguous()[..., 3:23], weight, 1e-5),
        lambda x, weight: plain_formula(x[..., 3:23], weight),
        [torch.randn(2, 5, 29), torch.randn(20)],
        device,
    )


@pytest.mark.compiles
@pytest.mark.parametrize("width", [512, 1536, 3584, 7168])
def test_the_plain_norm_fits_at_full_size(width):
    assert_fit(lambda: backward(norms.rms_norm(meta(2**20, width), meta(width), 1e-5)))


@pytest.mark.compiles
def test_it_fits_at_full_size():
    x = meta(1, 2**20, 96, 128)
    weight = meta(128, dtype=torch.float32)
    assert_fit(lambda: backward(norms.gated_rms_norm(x, weight, x, 1e-5)))
