"""The Triton casts for FP8 matmuls against torchao's, bit for bit."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import float8_casts as reference
from k3train.kernels.triton import float8_casts
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import meta


def assert_same_bits(cast, x):
    for actual, expected in zip(getattr(float8_casts, cast)(x), getattr(reference, cast)(x), strict=True):
        assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
        assert actual.view(torch.int8).equal(expected.view(torch.int8))


@pytest.mark.parametrize("cast", ["cast_rows", "cast_columns"])
@pytest.mark.parametrize("shape", [(5, 16), (3, 80, 144), (2, 4112)], ids=str)
def test_rows_and_columns_of_any_magnitude(cast, shape, device):
    torch.manual_seed(0)
    x = torch.randn(shape) * torch.logspace(-20, 10, shape[-2])[:, None] * torch.logspace(-3, 3, shape[-1])
    x[..., 1] = 0
    assert_same_bits(cast, x.to(device, torch.bfloat16))


def test_a_row_of_zeros_and_those_that_just_fit_or_just_overflow(device):
    largest = torch.tensor([0, 446, 448, 450, 256, -448, -450])
    assert_same_bits("cast_rows", (largest[:, None] * torch.linspace(-0.3, 1, 16)).to(device, torch.bfloat16))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_factor(bad, device):
    x = torch.ones(2, 2, dtype=torch.bfloat16, device=device)
    x[0, 1] = bad
    assert float8_casts.cast_rows(x)[1].isnan().tolist() == [True, False]
    assert float8_casts.cast_columns(x)[1].isnan().tolist() == [False, True]


@pytest.mark.compiles
def test_they_fit_at_full_size():
    stack = meta(896, 3072, 3584)
    assert_fit(lambda: (float8_casts.cast_rows(stack), float8_casts.cast_columns(stack)))
    assert_fit(lambda: float8_casts.cast_rows(meta(8192, 33792)))
