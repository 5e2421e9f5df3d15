"""Helpers that check a kernel against its formula in float64, and that compile it at full size."""

import torch

from tests.support.numerics import error

# The interpreter truncates to bfloat16 instead of rounding, which costs up to one whole step of 2⁻⁷.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-7}


def strided(x):
    """Returns a copy of `x` that is not contiguous."""
    return torch.stack([x, x], -1)[..., 0]


def assert_matches(function, formula, inputs, device):
    """Compares `function` with `formula` in output and all gradients. It gets strided inputs and a strided gradient."""
    ours = [strided(x.to(device)).requires_grad_() for x in inputs]
    theirs = [x.double().requires_grad_() for x in inputs]
    actual = function(*ours)
    expected = formula(*theirs)
    assert actual.dtype == inputs[0].dtype
    d_y = torch.randn(actual.shape).to(actual.dtype)
    results = actual, *torch.autograd.grad(actual, ours, strided(d_y.to(device)))
    references = expected, *torch.autograd.grad(expected, theirs, d_y.double())
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        assert result.shape == reference.shape
        assert not result.numel() or error(result.cpu(), reference) < TOLERANCES[result.dtype], index


def meta(*shape, dtype=torch.bfloat16):
    """Returns a tensor on the meta device, which needs a gradient if it is floating-point."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def backward(y):
    y.backward(torch.empty_like(y))
