"""Records the kernels, the copies to and from the host, and the collectives of any code on fake tensors."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from k3train.planner.dry_run import attribution, kernel_work, traffic
from k3train.planner.dry_run.fake_tensors import FakeTensors, on_device
from k3train.planner.dry_run.measuring_mode import named
from k3train.planner.dry_run.streams import Stream, StreamEvent, Streams
from k3train.planner.trace.events import Collective, HostCopy, Kernel, Operand, PassPoint

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


class _Work(FakeWork):
    """The handle of a collective. Waiting for it holds the current stream, as under NCCL."""

    def __init__(self, streams: Streams) -> None:
        super().__init__()
        self._streams = streams
        self.done = StreamEvent(streams)
        self.brings_input = False  # Whether it receives from another pipeline stage.

    def wait(self, *_: Any, **__: Any) -> bool:
        if self.brings_input and (action := attribution.action()):
            self._streams.add(PassPoint(action.kind, "waits"))
        self.done.wait()
        return True


class RecordingMode(TorchDispatchMode):
    """A dispatch mode that runs operators on fake tensors, and while `recording` adds them to its `streams`.

    The index tensors that a rehearsal computes for real all count as the GPU's.
    """

    def __init__(self) -> None:
        super().__init__()
        self.streams = Streams()
        self.recording = False
        self._fake_tensors = FakeTensors()
        self._communicators: dict[str, Stream] = {}  # By the name of the process group.
        self._works: list[_Work] = []  # torch hands back the same Python object only while that is alive.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that hides a mode from the compiler costs more than the mode.

    def install(self) -> None:
        """Takes over the streams and the batches of sends and receives, for the rest of the process."""
        self.streams.install()
        dist.batch_isend_irecv = self._send_and_receive  # type: ignore[assignment]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as an operator on the local tensors.
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            work = self._collective(operator._opname, named(operator, args, kwargs)).boxed()
            return work if len(operator._schema.returns) == 1 else (args[0], work)
        result = self._fake_tensors(operator, args, kwargs)
        if self.recording and _may_launch(operator) and torch._C._get_dispatch_mode(_FAKE_MODE) is None:
            self._operator(operator, named(operator, args, kwargs), result)
        return result

    def _operator(self, operator: Any, arguments: dict[str, Any], result: Any) -> None:
        name = operator._opname
        stream = self.streams.current()
        if name == "_local_scalar_dense":
            if on_device(arguments["self"]):
                stream.synchronize()
            return
        reads, writes = kernel_work.operands(operator, arguments, result)
        if not any(x.numel() and not x.is_meta for x in writes):
            return
        from_host = any(map(_on_host, reads))
        to_host = any(map(_on_host, writes))
        if not from_host and not to_host:
            work = kernel_work.operator_work(name, arguments, reads, writes)
            self.streams.add(
                Kernel(stream.number, name, attribution.origin(), work, _operands(reads), _operands(writes))
            )
        elif reads and from_host != to_host:
            self.streams.add(HostCopy(stream.number, attribution.origin(), sum(x.nbytes for x in writes), to_host))

    def launch(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Records the launch of a Triton kernel."""
        if not self.recording:
            return
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        distinct = {
            (id(x.untyped_storage()), x.storage_offset()): x for x in kernel_work.tensors_in(arguments.values())
        }
        tensors = list(distinct.values())
        work = kernel_work.triton_work(kernel.fn.__module__, kernel.__name__, arguments, tensors)
        stream = self.streams.current().number
        self.streams.add(Kernel(stream, kernel.__name__, attribution.origin(), work, _operands(tensors), triton=True))

    def _collective(self, operation: str, arguments: dict[str, Any]) -> _Work:
        group = traffic.group_of(arguments)
        ranks = _ranks_of(group)
        if operation == "alltoall_base_":
            sent, received = (_by_peer(arguments[side], arguments[f"{side}_split_sizes"], ranks) for side in _SIDES)
            return self._start(group, "all_to_all", sent=sent, received=received)
        if operation in ("send", "recv_"):
            side, peer = ("sent", "dst") if operation == "send" else ("received", "src")
            size = sum(x.nbytes for x in arguments["tensors"])
            return self._start(group, "send_receive", **{side: ((ranks[arguments[peer]], size),)})
        name, size = traffic.sent(operation, arguments) or (operation, 0)
        return self._start(group, name, ring=ranks, ring_bytes=size)

    def _send_and_receive(self, operations: list[dist.P2POp]) -> list[_Work]:
        """Starts a batch of sends and receives as one collective, as NCCL does."""
        sizes: dict[Callable[..., Any], Counter[int]] = {dist.isend: Counter(), dist.irecv: Counter()}
        for operation in operations:
            sizes[operation.op][operation.peer] += operation.tensor.nbytes
        sent, received = (tuple(by_peer.items()) for by_peer in sizes.values())
        return [self._start(operations[0].group, "send_receive", sent=sent, received=received)]

    def _start(self, group: Any, name: str, **sizes: Any) -> _Work:
        """Queues a collective on its group's stream, after all that the current stream has been given."""
        work = _Work(self.streams)
        # A slot that is recorded may wait for a receive that an earlier one has posted.
        work.brings_input = name == "send_receive" and bool(sizes.get("received")) and attribution.axis() == "pp"
        if self.recording and group.size() > 1:
            if group.group_name not in self._communicators:
                self._communicators[group.group_name] = self.streams.new()
            stream = self._communicators[group.group_name]
            collective = Collective(stream.number, name, attribution.origin(), attribution.axis(), **sizes)
            stream.wait_stream(self.streams.current())
            self.streams.add(collective)
            work.done.record(stream)
        self._works.append(work)
        return work


_SIDES = "input", "output"


@functools.cache
def _may_launch(operator: Any) -> bool:
    views = torch.Tag.inplace_view in operator.tags
    return not (views or operator._opname in kernel_work.NO_KERNEL or operator.namespace == "profiler")


@functools.cache
def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def _by_peer(x: Tensor, rows: Sequence[int], ranks: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Returns the bytes of `x` that an all-to-all exchanges with each other rank."""
    row_bytes = x.nbytes // max(len(x), 1)
    split = zip(ranks, rows or [len(x) // len(ranks)] * len(ranks), strict=True)
    own = dist.get_rank()
    return tuple((peer, count * row_bytes) for peer, count in split if count and peer != own)


def _on_host(x: Tensor) -> bool:
    return getattr(x.untyped_storage(), "on_host", False)


def _operands(tensors: Iterable[Tensor]) -> tuple[Operand, ...]:
    return tuple(Operand(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in tensors)
