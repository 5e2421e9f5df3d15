"""Token permutation, in both backends, against its formula in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import permute as torch_backend
from k3train.kernels.triton import permute as triton_backend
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


@pytest.mark.compiles
def test_they_fit_at_full_size():
    def call():
        tokens = 2**20
        order = meta(16 * tokens, dtype=torch.long)
        pairs = triton_backend.permute(triton_backend.permute(meta(tokens, 3584), order, order), order, order)
        backward(triton_backend.combine(pairs, order, order, 16))

    assert_fit(call)
