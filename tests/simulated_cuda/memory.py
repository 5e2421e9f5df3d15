"""Device memory: host memory under another label, with a record of which streams have used it."""

import weakref
from collections import defaultdict
from typing import NamedTuple

import torch

from tests.simulated_cuda import context, driver, streams
from tests.simulated_cuda.findings import Kind, call_site, refuse, report

TOTAL_BYTES = 80 << 30
POISON = 0xFF  # NaN in any float, and -1 in any integer.
HOST = torch.device("cpu")

_resize_host_storage = torch.UntypedStorage.resize_


class Access(NamedTuple):
    """The bytes of a storage from a tensor's first to its last."""

    start: int
    stop: int
    writes: bool

    @classmethod
    def to(cls, tensor, writes):
        start = tensor.storage_offset() * tensor.element_size()
        if tensor.is_contiguous():
            return cls(start, start + tensor.nbytes, writes)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(start, start + extent * tensor.element_size(), writes)

    def conflicts_with(self, other):
        return (self.writes or other.writes) and self.start < other.stop and other.start < self.stop

    def __str__(self):
        return "write" if self.writes else "read"


class Block:
    """What the streams have done to one storage. `allocation` is nothing for the host's pinned memory."""

    def __init__(self, allocation=None):
        self.allocation = allocation
        self.uses = defaultdict(dict)  # The last operation of each access, by stream.
        self.recorded_streams = set()  # The allocator waits for these before it reuses the block.

    def use(self, access, operation):
        stream = operation.stream
        for other in self.uses.keys() - {stream}:
            for earlier, by in self.uses[other].items():
                if access.conflicts_with(earlier) and not by.precedes(stream):
                    report(Kind.RACE, f"the {access} at {operation.site} may overtake the {earlier} at {by.site}")
        if self.allocation and not self.allocation.precedes(stream):
            report(
                Kind.EARLY_REUSE,
                f"the {access} at {operation.site} does not wait for the stream that allocated its memory at "
                f"{self.allocation.site}, which may still be using it for another tensor",
            )
        self.uses[stream][access] = operation


class Allocator:
    """Torch's caching allocator: a freed block goes at once to the next tensor of the stream that allocated it."""

    def __init__(self):
        self.allocated = 0
        self.peak = 0
        self.limit = TOTAL_BYTES
        self._hazards = defaultdict(
            list
        )  # By stream, other streams' uses of its freed blocks, and where they were freed.

    def adopt(self, storage):
        """Takes a storage as newly allocated in the current stream."""
        size = storage.nbytes()
        if self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        stream = streams.current()
        with streams.lock:
            for use, freed_at in self._hazards.pop(stream, ()):
                if not use.precedes(stream):
                    report(Kind.EARLY_REUSE, f"memory freed at {freed_at} may still be in use at {use.site}")
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
            storage.block = Block(stream.last_operation())
            storage.free = weakref.finalize(storage, self._free, storage.block, size)
            storage.free.atexit = False

    def _free(self, block, size):
        home = block.allocation.stream
        with streams.lock:
            self.allocated -= size
            for other in block.uses.keys() - block.recorded_streams - {home}:
                last = max(block.uses[other].values(), key=lambda operation: operation.tick)
                self._hazards[home].append((last, call_site()))


allocator = Allocator()


def block_of(tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "block"):
        storage.block = Block()
    return storage.block


def launch(reads, writes, stream=None):
    """Adds an operation on these tensors to a stream, and reports what it is not ordered after."""
    with streams.lock:
        operation = (stream or streams.current()).enqueue()
        for tensors, writing in ((reads, False), (writes, True)):
            for tensor in tensors:
                if tensor.numel():
                    block_of(tensor).use(Access.to(tensor, writing), operation)
    return operation


def host_view(tensor):
    """A host tensor on the memory of a device tensor, which must outlive it."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=HOST)
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        refuse(Kind.EARLY_REUSE, "CUDA error: an illegal memory access, to a tensor whose storage has been freed")
    return view_like(tensor, storage.data_ptr())


def view_like(tensor, address):
    """A host tensor that lies in the memory at `address` as `tensor` lies in its storage."""
    storage = torch._C._construct_storage_from_data_pointer(address, HOST, tensor.untyped_storage().nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def move_to_device(tensor, index):
    """Makes a new host tensor one of GPU `index`, in place."""
    context.use(index)
    storage = tensor.untyped_storage()
    assert storage.resizable(), "the result of an operator is a view of its input, which its schema does not say"
    driver.label_tensor(tensor._cdata, index)
    if not hasattr(storage, "free"):
        allocator.adopt(storage)
    return tensor


def resize_storage(storage, size):
    """`UntypedStorage.resize_`, by which FSDP frees and allocates its weights."""
    if storage.device.type != "cuda":
        return _resize_host_storage(storage, size)
    index = storage.device.index
    kept = min(size, storage.nbytes())
    storage.free()
    driver.label_storage(storage._cdata, -1)
    _resize_host_storage(storage, size)
    torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage)[kept:].fill_(POISON)
    driver.label_storage(storage._cdata, index)
    allocator.adopt(storage)
    return storage
