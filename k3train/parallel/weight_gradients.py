"""Sums the gradients of gathered weights in float32, in their `.grad`, from which FSDP reduces them.

Left alone, autograd would make each micro-batch's gradient in the weight's own dtype, and FSDP would add that to a
float32 sum. Instead the weight's `grad_dtype` is float32, and the matmuls add to the sum themselves (`matmuls.py`).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def sum_gradients_in_float32(unit: nn.Module) -> None:
    """Gives float32 gradients to the weights that an FSDP `unit` gathers.

    FSDP makes those parameters in the unit's first forward pass, and keeps the same objects from then on. All get the
    dtype, also those of no matmul, because FSDP reduces a unit's gradients only if they have the same one.
    """

    def set_dtypes(*_: Any) -> None:
        for weight in _own_parameters(unit):
            if weight.requires_grad and weight.dtype != torch.float32:
                weight.grad_dtype = torch.float32
        handle.remove()

    handle = unit.register_forward_pre_hook(set_dtypes)


def _own_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """Yields a module's parameters, but not those of the FSDP units within it."""
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _own_parameters(child)


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """Returns the dtype of `weight`'s gradient."""
    return (weight.grad_dtype if weight.is_leaf else None) or weight.dtype


def add_to_gradient_rows(stack: nn.Parameter, rows: Sequence[int], values: Tensor) -> None:
    """Adds `values` [len(rows), out, in] to the gradient of those experts in `stack`. A row may be named repeatedly.

    The additions are one after another, so that the sum does not depend on the order of atomic operations.
    """
    for row, value in zip(rows, values, strict=True):
        if stack.grad is None:
            stack.grad = torch.zeros(stack.shape, dtype=gradient_dtype(stack), device=stack.device)
        stack.grad[row].add_(value)
