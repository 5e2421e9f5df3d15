"""Token permutation and SiTU-GLU, in both backends, against their formulas in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import experts as torch_backend
from k3train.kernels.triton import experts as triton_backend
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import assert_matches, backward, meta

both_backends = pytest.mark.parametrize("backend", [torch_backend, triton_backend], ids=["torch", "triton"])


@both_backends
@pytest.mark.parametrize(
    ("tokens", "copies", "width", "dtype"),
    [
        (37, 2, 32, torch.float32),
        (3, 3, 515, torch.float32),
        (9, 1, 7, torch.float32),
        (0, 2, 32, torch.float32),
        (5, 16, 24, torch.bfloat16),
    ],
)
def test_permute_and_combine(backend, tokens, copies, width, dtype, device):
    torch.manual_seed(0)
    order = torch.randperm(tokens * copies)
    indices = order.to(device), order.argsort().to(device)
    picks = torch.eye(tokens, dtype=torch.float64).repeat_interleave(copies, 0)[order]
    x = torch.randn(tokens, width).to(dtype)
    pairs = torch.randn(len(order), width).to(dtype)
    assert_matches(lambda x: backend.permute(x, *indices), lambda x: picks @ x, [x], device)
    assert_matches(lambda x: backend.combine(x, *indices, copies), lambda x: picks.T @ x, [pairs], device)


@both_backends
def test_combine_sums_in_float32(backend, device):
    order = torch.arange(3, device=device)
    pairs = torch.tensor([[512], [1], [-512]], dtype=torch.bfloat16, device=device)
    assert backend.combine(pairs, order, order, 3).item() == 1


@both_backends
@pytest.mark.parametrize(
    ("shape", "scale", "weighted", "dtype"),
    [
        ((67, 32), 1, True, torch.float32),
        ((3, 1027), 15, True, torch.float32),
        ((2, 5, 11), 1e-3, False, torch.float32),
        ((9, 128), 300, False, torch.float32),
        ((0, 32), 1, True, torch.float32),
        ((5, 48), 3, True, torch.bfloat16),
    ],
)
def test_situ_glu(backend, shape, scale, weighted, dtype, device):
    def formula(gate, up, weights=None):
        y = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
        return y * weights[:, None] if weighted else y

    torch.manual_seed(0)
    inputs = list((scale * torch.randn(2, *shape)).to(dtype))
    if weighted:
        inputs.append(torch.rand(shape[0]))
    assert_matches(lambda gate, up, *weights: backend.situ_glu(gate, up, 4, 25, *weights), formula, inputs, device)


@pytest.mark.compiles
def test_they_fit_at_full_size():
    def call():
        tokens = 2**20
        order = meta(16 * tokens, dtype=torch.long)
        pairs = triton_backend.permute(triton_backend.permute(meta(tokens, 3584), order, order), order, order)
        backward(triton_backend.combine(pairs, order, order, 16))
        weights = meta(len(order), dtype=torch.float32)
        backward(triton_backend.situ_glu(meta(len(order), 3072), meta(len(order), 3072), 4, 25, weights))
        backward(triton_backend.situ_glu(meta(1, tokens, 33792), meta(1, tokens, 33792), 4, 25))

    assert_fit(call)
