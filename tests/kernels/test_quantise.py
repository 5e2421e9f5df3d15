"""The quantiser against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

from k3train.kernels.reference.quantize import E2M1, E4M3, nearest, round_to_mx
from k3train.model.hf import mxfp4

ELEMENTS = {"E2M1": (E2M1, ml_dtypes.float4_e2m1fn), "E4M3": (E4M3, ml_dtypes.float8_e4m3fn)}


def edges(kind):
    """Every value of the type, every tie, and the float32 neighbours of both."""
    values = np.arange(2 ** ml_dtypes.finfo(kind).bits, dtype=np.uint8).view(kind).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, np.float32([0.0, -0.0, 1e-42, -1e-42])])
    return np.concatenate([points, np.nextafter(points, np.float32(999)), np.nextafter(points, np.float32(-999))])


def hard_groups(kind):
    """The edges under scales from the least to nearly the greatest, and groups of zeros and of subnormals."""
    points = edges(kind)
    largest = float(ml_dtypes.finfo(kind).max)
    groups = np.pad(points, (0, -len(points) % 31)).reshape(-1, 31).clip(-largest, largest)
    leads = np.float32([largest, np.nextafter(np.float32(largest), np.float32(999)), -largest / 2])
    groups = np.concatenate([np.insert(groups, 7, lead, 1) for lead in leads])
    scaled = [(groups.astype(np.float64) * 2.0**k).astype(np.float32) for k in (-140, -127, -126, -3, 0, 110)]
    return torch.from_numpy(np.concatenate([*scaled, np.zeros((1, 32), np.float32)]))


def independent(x, kind):
    x = x.double().numpy()
    largest = float(ml_dtypes.finfo(kind).max)
    with np.errstate(divide="ignore"):
        scale = 2.0 ** np.ceil(np.log2(np.abs(x).max(1, keepdims=True) / largest)).clip(-127, 127)
    return torch.from_numpy(((x / scale).astype(np.float32).astype(kind).astype(np.float64) * scale).astype(np.float32))


def same_bits(a, b):
    return a.dtype == b.dtype and a.view(torch.uint8).equal(b.view(torch.uint8))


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
    assert same_bits(rounded.detach(), independent(x.detach(), kind))
    assert torch.autograd.grad(rounded, x, d_y := torch.randn_like(x))[0].equal(d_y)
    for bad in (torch.nan, torch.inf):
        assert not round_to_mx(torch.ones(32).index_fill(0, torch.tensor([5]), bad), element)[5].isfinite()


def test_the_export_decodes_to_the_rounded_weights():
    x = hard_groups(ml_dtypes.float4_e2m1fn)
    assert same_bits(mxfp4.decode(*mxfp4.encode(x)), round_to_mx(x, E2M1))
