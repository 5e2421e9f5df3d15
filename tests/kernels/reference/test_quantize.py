"""The quantizer against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

from k3train.kernels.reference.quantize import E2M1, nearest, round_to_mx
from k3train.model.hf import mxfp4
from tests.support.mx_values import ELEMENTS, edges, hard_groups, same_bits


def round_with_ml_dtypes(x, kind):
    x = x.double().numpy()
    largest = float(ml_dtypes.finfo(kind).max)
    with np.errstate(divide="ignore"):
        scale = 2.0 ** np.ceil(np.log2(np.abs(x).max(1, keepdims=True) / largest)).clip(-127, 127)
    return torch.from_numpy(((x / scale).astype(np.float32).astype(kind).astype(np.float64) * scale).astype(np.float32))


@pytest.mark.parametrize("name", ELEMENTS)
def test_elements_on_ties_zeros_subnormals_and_saturation(name):
    element, kind = ELEMENTS[name]
    x = np.concatenate([edges(kind), np.float32([7, -7, 463, 465, -1e30, np.inf])])
    # ml_dtypes saturates E2M1 itself. Its E4M3 turns to NaN past the last tie, where the MX formats saturate.
    expected = (x if name == "E2M1" else x.clip(-464, 464)).astype(kind).astype(np.float32)
    assert same_bits(nearest(torch.from_numpy(x), element), torch.from_numpy(expected))


@pytest.mark.parametrize("name", ELEMENTS)
def test_groups_and_the_gradient(name):
    element, kind = ELEMENTS[name]
    x = torch.cat([hard_groups(kind), torch.randn(500, 32)]).requires_grad_()
    rounded = round_to_mx(x, element)
    assert same_bits(rounded.detach(), round_with_ml_dtypes(x.detach(), kind))
    d_y = torch.randn_like(x)
    assert torch.autograd.grad(rounded, x, d_y)[0].equal(d_y)
    for bad in (torch.nan, torch.inf):
        assert not round_to_mx(torch.ones(32).index_fill(0, torch.tensor([5]), bad), element)[5].isfinite()


def test_the_export_decodes_to_the_rounded_weights():
    x = hard_groups(ml_dtypes.float4_e2m1fn)
    assert same_bits(mxfp4.decode(*mxfp4.encode(x)), round_to_mx(x, E2M1))
