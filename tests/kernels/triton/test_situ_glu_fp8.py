"""SiTU-GLU with FP8 storage, in both backends, against the plain operator on the exact and the rounded inputs."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import situ_glu_fp8 as torch_backend
from k3train.kernels.reference.fp8 import from_fp8, to_fp8
from k3train.kernels.reference.situ_glu import situ_glu
from k3train.kernels.triton import situ_glu_fp8 as triton_backend
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import backward, meta

CAPS = 4, 25


@pytest.mark.parametrize("backend", [torch_backend, triton_backend], ids=["torch", "triton"])
@pytest.mark.parametrize(
    ("shape", "weighted", "dtype"),
    [
        ((7, 384), True, torch.float32),
        ((2, 3, 128), False, torch.float32),
        ((0, 128), True, torch.float32),
        ((5, 256), True, torch.bfloat16),
    ],
)
def test_the_output_is_exact_and_the_rest_follows_the_rounded_inputs(backend, shape, weighted, dtype, device):
    torch.manual_seed(0)
    gate, up, d_y = (5 * torch.randn(3, *shape)).to(dtype)
    weights = torch.rand(shape[0]) if weighted else None
    compressed = [to_fp8(x.flatten()) for x in (gate, up)]
    rounded = [from_fp8(*parts, gate.numel()).view(shape) for parts in compressed]

    def leaves(inputs, place):
        return [x if x is None else x.to(place, copy=True).requires_grad_() for x in (*inputs, weights)]

    def gradients(y, inputs):
        return torch.autograd.grad(y, [x for x in inputs if x is not None], d_y.to(y.device))

    ours = leaves((gate, up), device)
    y, *saved = backend.situ_glu_to_fp8(*ours[:2], CAPS, ours[2])
    for part, expected in zip(saved, (*compressed[0], *compressed[1]), strict=True):
        assert part.cpu().flatten().float().equal(expected.flatten().float())
    plain = leaves(rounded, "cpu")
    again = situ_glu(*plain[:2], *CAPS, plain[2])
    torch.testing.assert_close(
        [y, backend.situ_glu_from_fp8(saved, CAPS, ours[2]), *gradients(y, ours)],
        [situ_glu(gate, up, *CAPS, weights), again, *gradients(again, plain)],
        rtol=2**-7 if dtype == torch.bfloat16 else 1e-4,
        atol=1e-3,
        check_device=False,
    )


@pytest.mark.compiles
def test_they_fit_at_full_size():
    def call():
        for rows, width, weights in ((2**24, 3072, meta(2**24, dtype=torch.float32)), (2**20, 33792, None)):
            y, *compressed = triton_backend.situ_glu_to_fp8(meta(rows, width), meta(rows, width), CAPS, weights)
            triton_backend.situ_glu_from_fp8(compressed, CAPS, weights)
            backward(y)

    assert_fit(call)
