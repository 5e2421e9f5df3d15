"""The Triton FP8 compression against PyTorch's, bit for bit."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import fp8 as reference
from k3train.kernels.triton import fp8
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import meta


def assert_same_bits(x):
    ours = fp8.to_fp8(x)
    theirs = reference.to_fp8(x)
    restored = fp8.from_fp8(*ours, len(x)), reference.from_fp8(*theirs, len(x))
    for actual, expected in (*zip(ours, theirs, strict=True), restored):
        assert actual.dtype == expected.dtype and torch.equal(actual.view(torch.int8), expected.view(torch.int8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("largest", [447.0, 448.0, 256.0])
def test_every_value_and_every_tie_beside_a_largest_one(dtype, largest, device):
    """The values are all of bfloat16 from 2⁻¹² to 256, so they include FP8's subnormals."""
    values = torch.arange(115 << 7, 135 << 7, dtype=torch.int16).view(torch.bfloat16).to(dtype).view(-1, 64)
    blocks = torch.cat([values, -values], 1).repeat(2, 1)
    blocks[: len(values), 0] = largest
    blocks[len(values) :, -1] = -largest
    assert_same_bits(blocks.flatten().to(device))


@pytest.mark.parametrize("length", [1, 127, 128 * 33 + 5])
def test_blocks_of_any_magnitude_and_an_incomplete_one(length, device):
    torch.manual_seed(0)
    magnitudes = torch.logspace(36, -44, 34).repeat_interleave(128)
    x = torch.randn(len(magnitudes)) * magnitudes
    x[128:256] = 0
    assert_same_bits(x[:length].to(device))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_block_that_is_not_finite_comes_back_as_nans(bad, device):
    x = torch.ones(256, device=device)
    x[200] = bad
    restored = fp8.from_fp8(*fp8.to_fp8(x), 256)
    assert restored[:128].eq(1).all() and restored[128:].isnan().all()


@pytest.mark.compiles
def test_it_fits_at_full_size():
    assert_fit(lambda: fp8.from_fp8(*fp8.to_fp8(meta(2**32)), 2**32))
