"""The Triton quantizer against the PyTorch one, bit for bit."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import quantize as torch_backend
from k3train.kernels.triton import quantize as triton_backend
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import meta, strided


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["E2M1", "E4M3"])
def test_it_gives_the_bits_of_the_pytorch_backend(name, dtype, device):
    pytest.importorskip("ml_dtypes")
    from tests.support.mx_values import ELEMENTS, hard_groups, same_bits

    element, kind = ELEMENTS[name]
    x = torch.cat([hard_groups(kind), torch.randn(77, 32)]).repeat(1, 3).to(device, dtype)
    # The interpreter's bfloat16 has no subnormals.
    if dtype == torch.bfloat16:
        if not x.is_cuda:
            x = x[x.abs().amax(1) > 1e-20]
        x = x * (x.abs() > 1e-30)
    rounded = triton_backend.round_to_mx(strided(x).requires_grad_(), element)
    assert rounded.requires_grad and same_bits(rounded.detach().cpu(), torch_backend.round_to_mx(x.cpu(), element))
    assert triton_backend.round_to_mx(x[:0], element).shape == (0, 96)
    x[0, 3] = torch.nan
    x[0, 40] = torch.inf
    assert not triton_backend.round_to_mx(x[:1], element)[0, [3, 40]].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_unpacks_to_the_bits_of_the_pytorch_backend(dtype, device):
    packed = torch.randint(256, (3, 50, 48 + 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    packed[..., 48:].clamp_(2, 250)  # The interpreter's bfloat16 has no subnormals.
    values = triton_backend.unpack_mxfp4(packed.to(device), dtype).cpu()
    assert values.view(torch.int16).equal(torch_backend.unpack_mxfp4(packed, dtype).view(torch.int16))
    packed[0, 0, 49] = 255
    is_nan = triton_backend.unpack_mxfp4(packed.to(device), dtype)[0, 0].isnan()
    assert is_nan.tolist() == [False] * 32 + [True] * 32 + [False] * 32
    assert triton_backend.unpack_mxfp4(packed[:0].to(device), dtype).shape == (0, 50, 96)


@pytest.mark.compiles
def test_it_fits_at_full_size():
    def call():
        triton_backend.round_to_mx(meta(2**21, 3072), torch_backend.E4M3)
        triton_backend.round_to_mx(meta(2**24, dtype=torch.float32), torch_backend.E2M1)
        triton_backend.unpack_mxfp4(meta(896, 3072, 1904, dtype=torch.uint8), torch.bfloat16)

    assert_fit(call)
