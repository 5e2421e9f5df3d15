"""SiTU-GLU, in both backends, against its formula in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import situ_glu as torch_backend
from k3train.kernels.triton import situ_glu as triton_backend
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import assert_matches, backward, meta

both_backends = pytest.mark.parametrize("backend", [torch_backend, triton_backend], ids=["torch", "triton"])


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
        weights = meta(16 * tokens, dtype=torch.float32)
        backward(triton_backend.situ_glu(meta(16 * tokens, 3072), meta(16 * tokens, 3072), 4, 25, weights))
        backward(triton_backend.situ_glu(meta(1, tokens, 33792), meta(1, tokens, 33792), 4, 25))

    assert_fit(call)
