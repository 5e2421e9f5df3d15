"""The bytes and the FLOPs of one of torch's operators, or of a Triton launch, from its arguments.

A kernel that is not listed here reads each of its inputs and writes each of its results once, and its arithmetic is
free. So one that multiplies matrices needs an entry in `_OPERATOR_PRODUCTS` or in `TRITON_PRODUCTS`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k3train.planner.trace.events import Work

Arguments = Mapping[str, Any]
# A kernel's kind of `Work`, its FLOPs, and one of the tensors that it multiplies.
Product = tuple[str, int, Tensor]

# These launch no kernel.
NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "set_", "resize_", "record_stream", "is_pinned", "is_same_size"),
}
# These do not read their first argument: they overwrite it, or take only its shape or type.
_FIRST_UNREAD = {
    *("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"),
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
}
_GATHERS = {"index_select", "gather", "embedding", "index"}  # They read only as much as they write.
# These touch only the indexed part of their first argument. The values count this many times.
_SCATTERS = {"index_copy_": 2, "index_put_": 2, "scatter_": 2, "index_add_": 3, "scatter_add_": 3}


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yields the tensors among `values`, also those in lists and behind Triton's tensor descriptors."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(base := getattr(value, "base", None), Tensor):
            yield base


def stored_bytes(x: Tensor) -> int:
    """Returns the bytes of `x`, counting a broadcast dimension once."""
    return x.element_size() * math.prod(
        n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride(), strict=True)
    )


def operands(operator: Any, arguments: Arguments, result: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the tensors that an operator reads, and those that it writes."""
    name = operator._opname
    if name == "all_gather_copy_in":  # FSDP's. It fills only this rank's part of its output.
        return list(arguments["all_gather_inputs"]), [result[0]]
    reads: list[Tensor] = []
    writes: list[Tensor] = []
    for index, argument in enumerate(operator._schema.arguments):
        tensors = list(tensors_in([arguments.get(argument.name)]))
        if not (argument.is_out or (index == 0 and name in _FIRST_UNREAD)):
            reads += tensors
        if argument.alias_info and argument.alias_info.is_write:
            writes += tensors
    return reads, writes or list(tensors_in([result]))


def operator_work(name: str, arguments: Arguments, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Work:
    """Returns the work of the operator `name`."""
    if name in _GATHERS:
        size = 2 * stored_bytes(writes[0]) + sum(map(stored_bytes, reads[1:]))
    elif name in _SCATTERS:
        size = _SCATTERS[name] * stored_bytes(reads[-1]) + sum(map(stored_bytes, reads[1:-1]))
    else:
        size = sum(map(stored_bytes, (*reads, *writes)))
    if name in _OPERATOR_PRODUCTS:
        return _with_product(size, _OPERATOR_PRODUCTS[name](list(tensors_in(arguments.values())), arguments))
    return Work("memory", size)


def triton_work(module: str, name: str, arguments: Arguments, tensors: Sequence[Tensor]) -> Work:
    """Returns the work of the Triton kernel `name` in `module`. `tensors` are its distinct ones."""
    size = sum(map(stored_bytes, tensors))
    if arguments.get("ACCUMULATE"):  # It reads its first tensor and writes it too.
        size += stored_bytes(tensors[0])
    if name in TRITON_PRODUCTS:
        return _with_product(size, TRITON_PRODUCTS[name](arguments))
    return Work("kda" if ".kda." in module else "memory", size)


def _with_product(size: int, product: Product) -> Work:
    kind, flops, factor = product
    precision = {1: "float8", 2: "bfloat16"}.get(factor.element_size(), "float32")
    if precision == "float32" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        precision = "tf32"
    return Work(kind, size, flops, precision)


def _matmul(first: int, kind: str = "matmul") -> Callable[[list[Tensor], Arguments], Product]:
    """Returns the rule for an operator whose factors are its tensors number `first` and `first + 1`."""

    def product(tensors: list[Tensor], _: Arguments) -> Product:
        a, b = tensors[first : first + 2]
        # A grouped product of a stack and a matrix divides the matrix's columns among the stack.
        rows = a.numel() // len(a) if a.ndim > b.ndim else a.numel()
        return kind, 2 * rows * b.shape[-1], a

    return product


def _scaled_dot_product(*, backward: bool) -> Callable[[list[Tensor], Arguments], Product]:
    """Returns the rule for one of torch's attention operators, whose tensors are [B, H, T, D]."""

    def product(_: list[Tensor], arguments: Arguments) -> Product:
        q, k, v = (arguments[name] for name in ("query", "key", "value"))
        queries = q.shape[-2]
        pairs = queries * (queries + 1) // 2 if arguments.get("is_causal") else queries * k.shape[-2]
        channels = 3 * q.shape[-1] + 2 * v.shape[-1] if backward else q.shape[-1] + v.shape[-1]
        return "attention_backward" if backward else "attention", 2 * q.shape[:-2].numel() * pairs * channels, q

    return product


_OPERATOR_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_scaled_mm_v2"), _matmul(0)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), _matmul(1)),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), _matmul(0, "grouped_matmul")),
    **{
        f"_scaled_dot_product_{backend}{suffix}": _scaled_dot_product(backward=bool(suffix))
        for backend in ("flash_attention", "flash_attention_for_cpu", "cudnn_attention", "efficient_attention")
        for suffix in ("", "_backward")
    },
}


def _attention(kind: str, key_products: int, value_products: int) -> Callable[[Arguments], Product]:
    """Returns the rule for an attention kernel with so many products of the keys' width and of the values'."""

    def product(arguments: Arguments) -> Product:
        q = arguments["q"].base  # [B, H, T, D]
        channels = key_products * q.shape[-1] + value_products * arguments["v"].base.shape[-1]
        return kind, 2 * q.shape[1] * visible_pairs(arguments) * channels, q

    return product


def visible_pairs(arguments: Arguments) -> int:
    """Returns the pairs of a query and a key that the causal mask and the documents leave, for one head."""
    shift = arguments["shift"]
    keys = arguments["key_count"]
    if "first_keys" in arguments:
        seen = np.minimum(np.arange(arguments["query_count"]) + shift + 1, keys) - arguments["first_keys"].numpy()
    else:
        seen = arguments["query_stops"].numpy() - np.maximum(np.arange(keys) - shift, 0)
    return int(seen.clip(min=0).sum())


def _largest_scores(arguments: Arguments) -> Product:
    """Returns the work of the search for QK-Clip's largest scores, if it can skip no tile."""
    q = arguments["q"].base
    return "attention", 2 * q.shape[1] * visible_pairs({**arguments, "query_count": q.shape[2]}) * q.shape[-1], q


def _weight_gradient(arguments: Arguments) -> Product:
    x, d_y = tensors_in([arguments["xs"], arguments["d_ys"]])
    return "grouped_matmul", 2 * x.numel() * d_y.shape[-1], x


def _input_gradient(arguments: Arguments) -> Product:
    total, d_y = tensors_in([arguments["totals"], arguments["d_ys"]])
    return "grouped_matmul", 2 * total.numel() * d_y.shape[-1], d_y


# The Triton kernels that multiply matrices, by name. KDA's are priced by their bytes.
TRITON_PRODUCTS: dict[str, Callable[[Arguments], Product]] = {
    "_attend": _attention("attention", 1, 1),
    "_query_gradient": _attention("attention_backward", 2, 1),
    "_key_gradients": _attention("attention_backward", 2, 2),
    "_largest_scores": _largest_scores,
    "_add_weight_gradient": _weight_gradient,
    "_add_input_gradient": _input_gradient,
}
