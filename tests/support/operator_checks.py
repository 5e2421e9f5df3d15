"""Compares operators by their values and gradients."""

import torch

from tests.support.numerics import error


def leaves(*shapes, scale=1.0):
    """Returns a seeded random tensor of each shape, which needs a gradient."""
    torch.manual_seed(0)
    return [(scale * torch.randn(shape)).requires_grad_() for shape in shapes]


def assert_same(actual, expected, inputs):
    """Asserts that two results, and their gradients with respect to `inputs`, agree within 1e-5."""
    weight = torch.randn_like(expected)
    assert error(actual, expected) < 1e-5
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, weight) for y in (actual, expected)), strict=True):
        assert error(ours, theirs) < 1e-5
