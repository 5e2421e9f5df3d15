"""The Triton AttnRes kernels against their formula in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.triton import attn_res
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import assert_matches, backward, meta


@pytest.mark.parametrize(
    ("shape", "count", "query_scale", "eps", "dtype"),
    [
        ((2, 67, 64), 4, 0.1, 1e-5, torch.float32),
        ((3, 7168), 9, 0.01, 1e-5, torch.float32),
        ((21, 37), 3, 10, 1e-5, torch.float32),
        ((1, 5), 2, 0, 0.5, torch.float32),
        ((0, 64), 2, 1, 1e-5, torch.float32),
        ((2, 5, 96), 3, 0.1, 1e-5, torch.bfloat16),
    ],
)
def test_mix_and_norm(shape, count, query_scale, eps, dtype, device, monkeypatch):
    def normal(x):
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()

    def formula(*inputs):
        sources = torch.stack(inputs[:-2])
        query, weight = inputs[-2:]
        return weight * normal(((normal(sources) @ query).softmax(0)[..., None] * sources).sum(0))

    monkeypatch.setattr(attn_res, "_PROGRAMS", 2)
    torch.manual_seed(0)
    sources = [(0.5 * (index + 1) * torch.randn(shape)).to(dtype) for index in range(count)]
    inputs = [*sources, query_scale * torch.randn(shape[-1]), torch.randn(shape[-1]).to(dtype)]
    assert_matches(lambda *x: attn_res.mix_and_norm(x[:-2], *x[-2:], eps), formula, inputs, device)


@pytest.mark.compiles
@pytest.mark.parametrize("count", [2, 9])
def test_it_fits_at_full_size(count):
    sources = [meta(1, 2**20, 7168) for _ in range(count)]
    query = meta(7168, dtype=torch.float32)
    assert_fit(lambda: backward(attn_res.mix_and_norm(sources, query, meta(7168), 1e-5)))
