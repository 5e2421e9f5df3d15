"""Measures the live tensors and the collectives of any code, on real tensors or on fake ones.

It sees what operators return. It does not see a kernel's own workspace, the allocator's slack or NCCL's buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from k3train.parallel.host_memory import allocating_on_host
from k3train.planner.dry_run import attribution, traffic
from k3train.planner.dry_run.memory_tracker import Allocation, MemoryTracker

Execute = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_REPORTED_SITES = 40
_DETACH = torch.ops.aten.detach.default
# torch.tensor(data) dispatches as this. It counts as a view, although its storage is new.
_FROM_THE_HOST = torch.ops.aten.lift_fresh.default


def named(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an operator's arguments by name."""
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | dict(kwargs)


class MeasuringMode(TorchDispatchMode):
    """A dispatch mode that tracks device memory, host memory and traffic.

    Enter it before the model is built. `execute` runs each operator that makes no view.
    """

    def __init__(self, device: torch.device, execute: Execute = lambda op, args, kwargs: op(*args, **kwargs)) -> None:
        super().__init__()
        self.device = MemoryTracker()
        self.host = MemoryTracker()
        self.traffic = traffic.Traffic()
        self._on_cpu = device.type == "cpu"
        self._execute = execute
        self._backward_pass_id = -1

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that hides a mode from the compiler costs more than the mode.

    def __enter__(self) -> Self:
        # FSDP and the copies of hot experts free memory by resizing a storage, which no dispatch mode sees.
        resize = UntypedStorage.resize_
        self._resize = resize

        def resize_and_count(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)
            self._count(storage, resized=True)
            return storage

        UntypedStorage.resize_ = resize_and_count  # type: ignore[method-assign,assignment]
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*error)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as an operator on the local tensors.
        kwargs = kwargs or {}
        if operator.is_view and operator is not _FROM_THE_HOST:
            if operator is _DETACH:
                self._note_gradient(args[0])
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            arguments = named(operator, args, kwargs)
            if sent := traffic.sent(operator._opname, arguments):
                kind, size = sent
                self.traffic.add(traffic.Key(attribution.axis(), kind, traffic.group_of(arguments).size()), size)
            self.traffic.peers |= traffic.peers(operator._opname, arguments)
            return self._execute(operator, args, kwargs)
        result = self._execute(operator, args, kwargs)
        for x in result if isinstance(result, tuple | list) else (result,):
            if type(x) is Tensor and not x.is_meta:
                self._count(x.untyped_storage())
        return result

    def _note_gradient(self, x: Tensor) -> None:
        """Labels a tensor as a gradient if autograd is detaching it, which it does to give it to a weight."""
        if isinstance(getattr(torch._C._current_autograd_node(), "variable", None), nn.Parameter):
            self.claim("gradients", [x])

    def _count(self, storage: UntypedStorage, resized: bool = False) -> None:
        """Records a storage that is new or has changed its size, with its use and the line that allocated it."""
        key = id(storage)
        tracker = next((tracker for tracker in (self.device, self.host) if key in tracker.live), None)
        if tracker is not None and not resized and tracker.live[key].size == storage.nbytes():
            return
        if tracker is None:
            on_host = allocating_on_host() if self._on_cpu else storage.device.type == "cpu"
            tracker = self.host if on_host else self.device
        node = torch._C._current_autograd_node()
        if node is not None and torch._C._current_graph_task_id() != self._backward_pass_id:
            self._backward_pass_id = torch._C._current_graph_task_id()
            self._note_activations()
        use, site = attribution.allocator()
        if node is not None and isinstance(getattr(node, "variable", None), nn.Parameter):
            use = use or "gradients"
        site = site or (node.name() if node is not None else "")
        tracker.add(storage, Allocation(storage.nbytes(), use or "temporaries", site, node is not None))

    def _note_activations(self) -> None:
        """Labels as activations whatever the forward passes have left when a backward pass begins."""
        for tracker in (self.device, self.host):
            for allocation in list(tracker.live.values()):
                if allocation.use == "temporaries" and not allocation.in_backward:
                    allocation.use = "activations"

    def claim(self, use: str, tensors: Iterable[Tensor]) -> None:
        """Labels the memory of `tensors` with `use`."""
        for x in tensors:
            for tracker in (self.device, self.host):
                if allocation := tracker.live.get(id(x.untyped_storage())):
                    allocation.use = use

    def restart(self) -> None:
        """Forgets the peaks and the traffic so far."""
        self.device.restart()
        self.host.restart()
        self.traffic = traffic.Traffic()

    def reading(self) -> dict[str, Any]:
        """Returns the peaks and the traffic since the last `restart`."""
        return {
            "peak_bytes": self.device.peak,
            "peak_by_use": self.device.by_use(),
            "peak_by_site": self.device.by_site(_REPORTED_SITES),
            "host_bytes": self.host.peak,
            "host_by_use": self.host.by_use(),
            "traffic": self.traffic.by_axis(),
            "peers": len(self.traffic.peers),
        }
