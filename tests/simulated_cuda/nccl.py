"""NCCL's rules, over gloo.

Every call blocks the host until its peers come, which is the harshest timing that NCCL allows. The clocks learn nothing
from that: for them a collective is one more operation in a stream.
"""

import json
import os
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.simulated_cuda import context, streams
from tests.simulated_cuda.findings import Kind, refuse
from tests.simulated_cuda.memory import HOST, block_of, host_view, launch

_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_BITWISE = ("BAND", "BOR", "BXOR")
_NOTE_BYTES = 1024

_gloo_batch = dist.batch_isend_irecv


def _pack(note):
    """What a rank tells its peers of a call, before the call's values."""
    return torch.frombuffer(bytearray(json.dumps(note).ljust(_NOTE_BYTES).encode()), dtype=torch.uint8)


def _unpack(packed):
    return json.loads(packed.numpy().tobytes())


def _describe(tensor):
    return f"{tensor.numel()} {tensor.dtype}"


class Work(dist.Work):
    """An asynchronous call. A wait for it holds up the current stream, and not the host."""

    def __init__(self, event):
        super().__init__()
        self._event = event

    def wait(self, timeout=None):
        streams.current().wait(self._event)
        return True


class ProcessGroupNCCL(dist.ProcessGroup):
    """A group whose communicator is made at its first call, in which all its ranks must therefore take part."""

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream

    _device_types = (torch.device("cuda"),)

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._store = store
        self._options = options
        self._gloo = None
        self._stream = streams.Stream()

    @property
    def group_name(self):
        return self._options.group_name

    def getBackendName(self):
        return "nccl"

    def get_group_store(self):
        return self._store

    def _set_sequence_number_for_group(self):
        """The ranks compare each call in full, so they need no numbers."""

    def shutdown(self):
        self._gloo = None

    def _connect(self, device):
        backend = dist.ProcessGroupGloo(self._store, self.rank(), self.size(), self._options._timeout)
        backend.options.group_name = self.group_name  # For the flight recorder.
        backend.options.global_ranks_in_group = self._options.global_ranks_in_group
        self._gloo = dist.ProcessGroup(self._store, self.rank(), self.size())
        self._gloo._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self._gloo._register_backend(HOST, dist.ProcessGroup.BackendType.GLOO, backend)
        # The nodes of the tests' Slurm cluster share a machine, and each has GPUs of its own.
        host = os.environ.get("NCCL_HOSTID") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        gpus = self._gather(f"GPU {context.VISIBLE[device.index]} of {host}")
        if len(set(gpus)) < len(gpus):
            refuse(Kind.NCCL_RULE, f"Duplicate GPU detected: the ranks are on {gpus}", dist.DistBackendError)

    def _gather(self, note):
        notes = torch.empty(self.size(), _NOTE_BYTES, dtype=torch.uint8, device=HOST)
        self._gloo.all_gather_single(notes.view(-1), _pack(note)).wait()
        return [_unpack(row) for row in notes]

    @contextmanager
    def _communicating(self, call, tensors):
        for tensor in tensors:
            if not tensor.is_cuda:
                refuse(Kind.NCCL_RULE, f"No backend type associated with device type cpu, in {call}")
            if not tensor.is_contiguous():
                refuse(Kind.NCCL_RULE, f"Tensors must be contiguous, in {call}", ValueError)
            if tensor.dtype not in _DTYPES:
                refuse(Kind.NCCL_RULE, f"{tensor.dtype} is not supported for NCCL, in {call}", TypeError)
        try:
            if self._gloo is None:
                self._connect(tensors[0].device)
            yield
        except dist.DistBackendError:
            raise
        except RuntimeError as error:
            if any(word in str(error).lower() for word in ("timed out", "timeout")):
                if self._gloo is None:
                    message = f"not all ranks came to a group's first call, {call}"
                    refuse(Kind.NCCL_RULE, message, dist.DistBackendError)
                refuse(Kind.MISMATCH, f"the other ranks never came to {call}", dist.DistBackendError)
            raise dist.DistBackendError(
                f"NCCL error: remote process exited or there was a network error: {error}"
            ) from None

    def _stream_for(self, asynchronous, tensors):
        """The group's own stream for an asynchronous call, whose tensors torch keeps from the allocator."""
        if not asynchronous:
            return streams.current()
        self._stream.wait(streams.current().record())
        for tensor in tensors:
            block_of(tensor).recorded_streams.add(self._stream)
        return self._stream

    def _collective(self, call, reads, writes, options, run, splits=None):
        """Checks that all ranks are in `call`, and then has `run` do it on gloo."""
        with self._communicating(call, reads + writes):
            stream = self._stream_for(options.asyncOp, reads + writes)
            notes = self._gather({"call": call, "splits": splits, "hung": stream.is_hung()})
            if any(note["call"] != call for note in notes):
                calls = "; ".join(f"rank {rank} in {note['call']}" for rank, note in enumerate(notes))
                refuse(Kind.MISMATCH, calls, dist.DistBackendError)
            if splits:
                _check_splits([note["splits"] for note in notes])
            if any(note["hung"] for note in notes):
                stream.hang()
            launch(reads, writes, stream)
            run().wait()
        return Work(stream.record()) if options.asyncOp else None

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        call = f"all_reduce ({_reduction(options)}) of {_describe(tensor)}"
        return self._collective(call, [], [tensor], options, lambda: self._gloo.allreduce([host_view(tensor)], options))

    def broadcast(self, tensors, options):
        (tensor,) = tensors
        call = f"broadcast of {_describe(tensor)} from rank {options.rootRank}"
        reads, writes = ([tensor], []) if options.rootRank == self.rank() else ([], [tensor])
        return self._collective(
            call, reads, writes, options, lambda: self._gloo.broadcast([host_view(tensor)], options)
        )

    def all_gather_single(self, whole, part, options):
        def run():
            return self._gloo.all_gather_single(host_view(whole).view(-1), host_view(part).view(-1), options)

        self._check_sizes(whole, part)
        return self._collective(f"all_gather of {_describe(part)}", [part], [whole], options, run)

    def reduce_scatter_single(self, part, whole, options):
        def run():
            return self._gloo.reduce_scatter_single(host_view(part).view(-1), host_view(whole).view(-1), options)

        self._check_sizes(whole, part)
        call = f"reduce_scatter ({_reduction(options)}) of {_describe(whole)}"
        return self._collective(call, [whole], [part], options, run)

    def all_to_all_single(self, arriving, leaving, receive, send, options):
        def run():
            return self._gloo.all_to_all_single(host_view(arriving), host_view(leaving), receive, send, options)

        splits = {"send": self._values_by_rank(leaving, send), "receive": self._values_by_rank(arriving, receive)}
        return self._collective(f"all_to_all of {leaving.dtype}", [leaving], [arriving], options, run, splits)

    def barrier(self, opts):
        """As in torch: an all-reduce, for which the host waits."""
        options = dist.AllreduceOptions()
        options.asyncOp = False
        self.allreduce([torch.zeros(1, device="cuda")], options)
        streams.current().synchronize()

    def _check_sizes(self, whole, part):
        if whole.dtype != part.dtype or whole.numel() != self.size() * part.numel():
            refuse(Kind.NCCL_RULE, f"{_describe(whole)} is not {self.size()} times {_describe(part)}", ValueError)

    def _values_by_rank(self, tensor, rows):
        return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // self.size()] * self.size()]

    def send_and_receive(self, operations):
        """One batch. NCCL has no tags: between two ranks, sends meet receives in their order."""
        sends = [operation for operation in operations if operation.op is dist.isend]
        receives = [operation for operation in operations if operation.op is dist.irecv]
        tensors = [operation.tensor for operation in operations]
        by_peer = defaultdict(list)
        for receive in receives:
            by_peer[receive.group_peer].append(receive.tensor)
        with self._communicating("batch_isend_irecv", tensors):
            stream = self._stream_for(True, tensors)
            launch([send.tensor for send in sends], [receive.tensor for receive in receives], stream)
            sending = [
                self._gloo.send([values], send.group_peer, 0)
                for send in sends
                for values in (
                    _pack({"values": _describe(send.tensor), "hung": stream.is_hung()}),
                    host_view(send.tensor),
                )
            ]
            with ThreadPoolExecutor(self.size()) as pool:
                arrivals = [pool.submit(self._receive, peer, targets, stream) for peer, targets in by_peer.items()]
            for arrival in arrivals:
                arrival.result()
            for work in sending:
                work.wait()
        return [Work(stream.record())]

    def _receive(self, peer, tensors, stream):
        for tensor in tensors:
            packed = _pack(None)
            self._gloo.recv([packed], peer, 0).wait()
            note = _unpack(packed)
            if note["values"] != _describe(tensor):
                message = f"rank {peer} sends {note['values']}, and rank {self.rank()} expects {_describe(tensor)}"
                refuse(Kind.MISMATCH, message, dist.DistBackendError)
            if note["hung"]:
                stream.hang()
            self._gloo.recv([host_view(tensor)], peer, 0).wait()


def _reduction(options):
    name = options.reduceOp.op.name
    if name in _BITWISE:
        refuse(Kind.NCCL_RULE, f"Cannot use ReduceOp.{name} with NCCL", ValueError)
    return name


def _check_splits(splits):
    for sender, own in enumerate(splits):
        for receiver, count in enumerate(own["send"]):
            expected = splits[receiver]["receive"][sender]
            if count != expected:
                message = f"in an all_to_all rank {sender} sends {count} values, and rank {receiver} expects {expected}"
                refuse(Kind.MISMATCH, message, dist.DistBackendError)


def _batch_isend_irecv(operations):
    group = operations[0].group
    return group.send_and_receive(operations) if isinstance(group, ProcessGroupNCCL) else _gloo_batch(operations)


def install():
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.batch_isend_irecv = _batch_isend_irecv
