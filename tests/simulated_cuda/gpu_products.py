"""The matmuls that only a GPU has, computed on host tensors after the checks of CUDA's kernels."""

import warnings

import torch

from tests.simulated_cuda.findings import Kind, refuse

_library = torch.library.Library("aten", "IMPL")


def _into_float32(*args, out=None):
    *totals, a, b, dtype = args
    if a.dtype != b.dtype or dtype not in (a.dtype, torch.float32) or any(x.dtype != dtype for x in totals):
        refuse(Kind.REFUSED, f"CUDA cannot multiply {a.dtype} by {b.dtype} into {dtype}")
    product = a.to(dtype) @ b.to(dtype)
    return torch.add(*totals, product, out=out) if totals else product


def _check_scaled(a, b, a_scales, b_scales, dtype):
    rules = {
        "E4M3 operands": a.dtype == b.dtype == torch.float8_e4m3fn,
        "a row-major and a column-major operand": a.is_contiguous() and b.mT.is_contiguous(),
        "sides that are multiples of 16": all(side % 16 == 0 for side in b.shape[-2:]),
        "contiguous float32 scales": all(x.dtype == torch.float32 and x.is_contiguous() for x in (a_scales, b_scales)),
        "a bfloat16 result": dtype == torch.bfloat16,
    }
    for rule, holds in rules.items():
        if not holds:
            refuse(Kind.REFUSED, f"a matmul with a scale for each row on CUDA needs {rule}")


def _scaled(a, b, a_scales, b_scales, bias=None, result_scale=None, dtype=None, fast=False):
    _check_scaled(a, b, a_scales, b_scales, dtype)
    assert bias is result_scale is None and (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
    return (a.float() @ b.float() * a_scales * b_scales).to(dtype)


def _scaled_grouped(a, b, a_scales, b_scales, ends, bias=None, result_scale=None, dtype=None, fast=False):
    assert bias is result_scale is None and ends.dtype == torch.int32 and a_scales.ndim == 1
    _check_scaled(a, b, a_scales, b_scales, dtype)
    starts = ends[:-1].tolist()
    groups = zip(a.tensor_split(starts), b, a_scales[:, None].tensor_split(starts), b_scales[:, None], strict=True)
    return torch.cat([_scaled(*group, dtype=dtype) for group in groups])


GPU_PRODUCTS = {
    "aten::mm.dtype": _into_float32,
    "aten::addmm.dtype_out": _into_float32,
    "aten::_scaled_mm": _scaled,
    "aten::_scaled_grouped_mm": _scaled_grouped,
}


def give_to_the_cpu():
    """Lets host tensors take these matmuls too, with the same bits as on the device."""
    with warnings.catch_warnings(action="ignore"):  # The CPU has a `_scaled_mm` of its own, which is replaced.
        for name, product in GPU_PRODUCTS.items():
            _library.impl(name, product, "CPU")
