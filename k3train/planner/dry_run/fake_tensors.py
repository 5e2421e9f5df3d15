"""Fake tensors: plain CPU tensors whose storages all lie on the same unwritable pages of zeros.

An operator on them only makes results of the right shapes. Indices and counts that follow from no fake tensor are
computed for real, so document edges, routes and the experts' plans come from the code that a job runs.
torch's own fake tensors would lose those values.
"""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from k3train.parallel.host_memory import allocating_on_host
from k3train.planner.dry_run.shapes import OutputSpec, describe, results_of

# Tensors of these types hold indices and counts, and are computed for real.
_EXACT = {torch.int64, torch.int32, torch.bool, torch.float64}
_CPU = torch.device("cpu")
_aten = torch.ops.aten
_RANGES = {_aten.arange.default, _aten.arange.start, _aten.arange.start_step}
_UNFILLED = {_aten.empty.memory_format, _aten.empty_like.default, _aten.new_empty.default, _aten.empty_strided.default}
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def on_device(x: Tensor) -> bool:
    """Returns whether `x` is a fake tensor that stands for one in GPU memory."""
    return not getattr(x.untyped_storage(), "on_host", True)


def allow_resizing() -> None:
    """Lets fake storages be resized, as FSDP does to free memory. It patches torch for the rest of the process.

    A fake storage keeps its real extent, and reports the size that it was last given.
    """
    resize = UntypedStorage.resize_
    nbytes = UntypedStorage.nbytes

    def pretend(storage: Any, size: int) -> Any:
        if not hasattr(storage, "on_host"):
            return resize(storage, size)
        storage.resized = size
        return storage

    def size(storage: Any) -> int:
        return storage.resized if hasattr(storage, "resized") else nbytes(storage)

    for name, method in (("resize_", pretend), ("nbytes", size), ("size", size)):
        setattr(UntypedStorage, name, method)


class FakeTensors:
    """Executes an operator on fake tensors. A dispatch mode calls it in place of the operator."""

    def __init__(self) -> None:
        self._zeros: list[np.ndarray] = []
        self._address = 0
        self._extent = -1
        self._known: dict[tuple[Any, ...], Any] = {}  # The cached `results_of`, by the key from `describe`.
        self._direct: dict[Any, bool] = {}  # The cached `_writes_no_values`, by operator.

    def __call__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        direct = self._direct.get(operator)
        if direct is None:
            direct = _writes_no_values(operator)
            self._direct[operator] = direct
        if direct or torch._C._get_dispatch_mode(_FAKE_MODE) is not None:  # DTensor infers shapes in that mode.
            return operator(*args, **kwargs)
        key: list[Any] = [operator, *kwargs]
        tensors: list[Tensor] = []
        describe((*args, *kwargs.values()), key, tensors)
        dtype = kwargs.get("dtype")
        device = kwargs.get("device")
        if device.type == "meta" if device else any(x.is_meta for x in tensors):
            return operator(*args, **kwargs)
        # An operator runs for real if its result and all its inputs have an `_EXACT` type, and no input is fake. Only a
        # fake storage has the attribute `on_host`.
        exact = dtype in _EXACT if dtype else bool(tensors) or operator in _RANGES
        for x in tensors:
            storage = x.untyped_storage()
            exact = exact and x.dtype in _EXACT and not x.is_meta and not hasattr(storage, "on_host")
            if getattr(storage, "resized", None) == 0 and x.numel() and operator not in _UNFILLED:
                raise RuntimeError(f"{operator} uses a tensor of shape {list(x.shape)} whose memory has been freed")
        if exact:
            value = operator(*args, **kwargs)
            return value.zero_() if operator in _UNFILLED else value
        signature = tuple(key)
        if signature not in self._known:
            self._known[signature] = results_of(operator, args, kwargs)
        return self._make(self._known[signature], tensors)

    def _make(self, result: Any, tensors: list[Tensor]) -> Any:
        """Builds the operator's results from their `OutputSpec`s, as new fake tensors or as views of its `tensors`."""
        if isinstance(result, tuple | list):
            return type(result)([self._make(one, tensors) for one in result])
        if not isinstance(result, OutputSpec):
            return result
        if result.source is None:
            empty = torch.empty(0, dtype=result.dtype)
            return empty.set_(self._storage(result.size), result.offset, result.shape, result.stride)
        source = tensors[result.source]
        if result.is_source:
            return source
        return source.as_strided(result.shape, result.stride, source.storage_offset() + result.offset)

    def _storage(self, size: int) -> UntypedStorage:
        """Returns a storage of `size` bytes on the shared pages of zeros, which grow when they must."""
        if size > self._extent:
            self._extent = 1 << max(size, mmap.PAGESIZE).bit_length()
            self._zeros.append(np.frombuffer(mmap.mmap(-1, self._extent, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8))
            self._address = self._zeros[-1].ctypes.data
        storage: Any = torch._C._construct_storage_from_data_pointer(self._address, _CPU, size)
        storage.on_host = allocating_on_host()
        return storage


def _writes_no_values(operator: Any) -> bool:
    """Returns whether an operator can run as it is: it makes a view, or reads a number, which will be zero."""
    schema = operator._schema
    reads_only = not schema.is_mutable and not any("Tensor" in str(value.type) for value in schema.returns)
    return operator.is_view or reads_only or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler"
