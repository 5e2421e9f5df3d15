"""Finds the shapes of an operator's results by running it on the meta device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True, slots=True)
class OutputSpec:
    """Describes one result of an operator: a tensor with a new storage, or a view of one of the arguments."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    size: int  # The bytes of its storage.
    source: int | None  # The index, among the tensor arguments, of the one whose storage it shares. None if it is new.
    is_source: bool  # Whether it is that very argument, as an in-place operator returns it, and not a view of it.


def describe(values: Any, key: list[Any], tensors: list[Tensor]) -> None:
    """Builds the key under which an operator's `results_of` are cached, from its argument `values`.

    It appends to `key` everything that the results' shapes depend on. It also appends each tensor argument to
    `tensors`, in the order that `OutputSpec.source` counts them.
    """
    for value in values:
        if isinstance(value, Tensor):
            key += value.shape, value.stride(), value.dtype
            tensors.append(value)
        elif isinstance(value, list | tuple):
            key.append(len(value))
            describe(value, key, tensors)
        else:
            key += type(value), value


def results_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the operator's result with an `OutputSpec` for each tensor, or raises its error for bad arguments."""
    inputs: list[Tensor] = []

    def on_meta(x: Tensor) -> Tensor:
        inputs.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
        return inputs[-1]

    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments):
        kwargs["device"] = torch.device("meta")
    shapes = [x.shape for x in inputs]
    value = _RULES.get(operator, operator)(*args, **kwargs)
    if changed := [(list(shape), list(x.shape)) for shape, x in zip(shapes, inputs, strict=True) if x.shape != shape]:
        raise RuntimeError("{} would resize a tensor of shape {} to {}".format(operator, *changed[0]))
    owners = {id(x.untyped_storage()): index for index, x in enumerate(inputs)}

    def result(y: Tensor) -> OutputSpec:
        storage = y.untyped_storage()
        source = owners.get(id(storage))
        is_source = source is not None and y is inputs[source]
        return OutputSpec(
            tuple(y.shape), y.stride(), int(y.storage_offset()), y.dtype, storage.nbytes(), source, is_source
        )

    return tree_map_only(Tensor, result, value)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """The shape rule of `grouped_mm`. torch's own takes only bfloat16, and compares no sizes."""
    if a.shape[-1] != b.shape[-2] or a.dtype != b.dtype or (b.ndim == 3 and len(b) != len(offs)):
        raise RuntimeError(f"cannot multiply {list(a.shape)} by {list(b.shape)} in {len(offs)} groups")
    return a.new_empty(*(offs.shape if b.ndim == 2 else ()), len(a), b.shape[-1])


def _with_dtype_check(operator: Any) -> Any:
    """Wraps a matmul so that it refuses mixed types. The meta device lets them pass, and no other device does."""

    def checked(*args: Any, **kwargs: Any) -> Tensor:
        if len({x.dtype for x in args}) > 1:
            raise RuntimeError(f"{operator} takes one dtype, but got {', '.join(str(x.dtype) for x in args)}")
        return operator(*args, **kwargs)

    return checked


def _addmm_into(total: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, out: Tensor) -> Tensor:
    """The shape rule of `addmm` with an `out_dtype`, which torch 2.11 lacks."""
    product = torch.mm(a, b, out_dtype=dtype)
    if a.dtype != b.dtype or any((x.shape, x.dtype) != (product.shape, dtype) for x in (total, out)):
        raise RuntimeError(f"cannot add a product of {list(a.shape)} and {list(b.shape)} to {list(total.shape)}")
    return out


_aten = torch.ops.aten
# What runs in place of an operator whose meta kernel does not check its arguments as a real device would.
_RULES = {_aten._grouped_mm.default: _grouped_mm, _aten.addmm.dtype_out: _addmm_into} | {
    operator.default: _with_dtype_check(operator.default)
    for operator in (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm)
}
