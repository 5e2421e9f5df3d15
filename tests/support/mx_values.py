"""Values that are hard to round to MX formats."""

import ml_dtypes
import numpy as np
import torch

from k3train.kernels.reference.quantize import E2M1, E4M3

ELEMENTS = {"E2M1": (E2M1, ml_dtypes.float4_e2m1fn), "E4M3": (E4M3, ml_dtypes.float8_e4m3fn)}


def edges(kind):
    """Returns every value of the ml_dtypes type `kind`, every tie between two, and the float32 neighbours of both."""
    values = np.arange(2 ** ml_dtypes.finfo(kind).bits, dtype=np.uint8).view(kind).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, np.float32([0.0, -0.0, 1e-42, -1e-42])])
    return np.concatenate([points, np.nextafter(points, np.float32(999)), np.nextafter(points, np.float32(-999))])


def hard_groups(kind):
    """Returns groups [n, 32] of the `edges` at scales from least to nearly greatest, and of zeros and subnormals."""
    points = edges(kind)
    largest = float(ml_dtypes.finfo(kind).max)
    groups = np.pad(points, (0, -len(points) % 31)).reshape(-1, 31).clip(-largest, largest)
    leads = np.float32([largest, np.nextafter(np.float32(largest), np.float32(999)), -largest / 2])
    groups = np.concatenate([np.insert(groups, 7, lead, 1) for lead in leads])
    scaled = [(groups.astype(np.float64) * 2.0**k).astype(np.float32) for k in (-140, -127, -126, -3, 0, 110)]
    return torch.from_numpy(np.concatenate([*scaled, np.zeros((1, 32), np.float32)]))


def same_bits(a, b):
    return a.dtype == b.dtype and a.view(torch.uint8).equal(b.view(torch.uint8))
