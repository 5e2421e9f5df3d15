"""The simulated device finds each kind of fault that it claims to, and passes the same code once it is mended."""

import contextlib
import functools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from k3train.checkpoint.shards import Snapshot
from k3train.kernels.pinning import pin
from k3train.parallel.activations import offload
from tests.simulated_cuda.findings import Kind
from tests.support.cuda_runs import SETTINGS
from tests.support.ranks import on_ranks
from tests.support.training import quick, run_loop, saved_weights


def _join(store, rank, count):
    """A single rank has not started CUDA yet."""
    if count > 1:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if count > 1 else "gloo", store=store, rank=rank, world_size=count)


def ones(size=4, **options):
    return torch.ones(size, device="cuda", **options)


def host_operand(faulty):
    ones() + (torch.ones(4) if faulty else torch.tensor(1.0))


def device_index_into_a_host_tensor(faulty):
    host = torch.zeros(4, dtype=torch.long)
    device = ones(dtype=torch.long)
    host[device] if faulty else device[host]


def second_gpu(faulty):
    ones()
    torch.ones(4, device="cuda:1" if faulty else "cuda:0")


@triton.jit
def _copy_kernel(source, target):
    tl.store(target, tl.load(source))


def host_pointer_in_triton(faulty):
    _copy_kernel[(1,)](torch.ones(1) if faulty else ones(), ones())


def integer_product(faulty):
    square = ones((2, 2), dtype=torch.long if faulty else torch.float32)
    square @ square


def operator_of_the_cpu_alone(faulty):
    query = torch.ones(1, 1, 2, 8, device="cuda" if faulty else "cpu")
    torch._scaled_dot_product_flash_attention_for_cpu(query, query, query)


def fork_after_cuda(faulty):
    (ones if faulty else torch.ones)(4)
    if os.fork() == 0:
        try:
            ones()
        finally:
            os._exit(0)
    os.wait()


def read_before_another_streams_write(faulty):
    values = ones()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.add_(1)
    if not faulty:
        torch.cuda.current_stream().wait_event(side.record_event())
    values.sum()
    torch.cuda.synchronize()


def triton_write_before_another_streams_read(faulty):
    source = 2 * ones()
    target = ones()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        target.sum()
    if not faulty:
        side.synchronize()
    _copy_kernel[(1,)](source, target)


def read_before_a_collectives_end(faulty):
    values = ones()
    work = dist.all_reduce(values, async_op=True)
    if not faulty:
        work.wait()
    values.sum()


def freed_while_another_stream_reads(faulty):
    values = ones()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if not faulty:
        values.record_stream(side)
    del values
    ones()


def filled_before_its_last_user_is_done(faulty):
    side = torch.cuda.Stream()
    ones().sum()
    values = torch.empty(4, device="cuda")
    if not faulty:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.fill_(1)


def freed_storage(faulty):
    values = ones()
    values.untyped_storage().resize_(0)
    if not faulty:
        values.untyped_storage().resize_(values.nbytes)
    values.fill_(1)


def operator_on_a_download(faulty):
    host = ones().to("cpu", non_blocking=True)
    if not faulty:
        torch.cuda.current_stream().synchronize()
    assert host.sum().isnan() if faulty else host.sum() == 4


def list_of_a_download(faulty):
    host = ones().to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    if not faulty:
        event.synchronize()
    host.tolist()


def operator_on_a_download_to_registered_memory(faulty):
    values = ones()
    host = torch.zeros(4)
    pin(host)
    host.copy_(values, non_blocking=faulty)
    host.sum()


def write_to_an_upload(faulty):
    host = torch.zeros(4, pin_memory=True)
    host.to("cuda", non_blocking=faulty)
    host.numpy()[0] = 1
    torch.cuda.synchronize()


def host_tensor_in_a_collective(faulty):
    dist.all_reduce(torch.ones(4) if faulty else ones())


def strided_tensor_in_a_collective(faulty):
    dist.all_reduce(ones()[:: 2 if faulty else 1])


def dtype_that_nccl_lacks(faulty):
    dist.all_reduce(ones(dtype=torch.int16 if faulty else torch.int32))


def two_ranks_on_one_gpu(faulty):
    if faulty:
        torch.cuda.set_device(0)
    dist.all_reduce(ones())


def _swap(size, group=None):
    peer = 1 - dist.get_rank()
    dist.batch_isend_irecv([dist.P2POp(operation, ones(size), peer, group) for operation in (dist.isend, dist.irecv)])


def first_batch_without_all_ranks(faulty):
    dist.all_reduce(ones())
    group = dist.new_group(timeout=timedelta(seconds=1 if faulty else 60))
    if not faulty:
        dist.all_reduce(ones(), group=group)
    if dist.get_rank() < 2:
        _swap(4, group)


def different_kinds(faulty):
    dist.broadcast(ones(), 0) if faulty and dist.get_rank() else dist.all_reduce(ones())


def different_sizes(faulty):
    dist.all_reduce(ones(4 + faulty * dist.get_rank()))


def different_splits(faulty):
    receive = [3, 1] if faulty else [2, 2]
    dist.all_to_all_single(ones(), ones(), receive, [2, 2])


def different_messages(faulty):
    _swap(4 + faulty * dist.get_rank())


def groups_in_different_orders(faulty):
    dist.all_reduce(ones())
    groups = [dist.new_group(timeout=timedelta(seconds=3 if faulty else 60)) for _ in range(2)]
    for group in groups + (groups[::-1] if faulty and dist.get_rank() else groups):
        dist.all_reduce(ones(), group=group)


FAULTS = [
    (host_operand, 1, Kind.MIXED_DEVICES),
    (device_index_into_a_host_tensor, 1, Kind.MIXED_DEVICES),
    (second_gpu, 1, Kind.MIXED_DEVICES),
    (host_pointer_in_triton, 1, Kind.MIXED_DEVICES),
    (integer_product, 1, Kind.REFUSED),
    (operator_of_the_cpu_alone, 1, Kind.REFUSED),
    (fork_after_cuda, 1, Kind.REFUSED),
    (read_before_another_streams_write, 1, Kind.RACE),
    (triton_write_before_another_streams_read, 1, Kind.RACE),
    (read_before_a_collectives_end, 2, Kind.RACE),
    (freed_while_another_stream_reads, 1, Kind.EARLY_REUSE),
    (filled_before_its_last_user_is_done, 1, Kind.EARLY_REUSE),
    (freed_storage, 1, Kind.EARLY_REUSE),
    (operator_on_a_download, 1, Kind.COPY_IN_FLIGHT),
    (list_of_a_download, 1, Kind.COPY_IN_FLIGHT),
    (operator_on_a_download_to_registered_memory, 1, Kind.COPY_IN_FLIGHT),
    (write_to_an_upload, 1, Kind.COPY_IN_FLIGHT),
    (host_tensor_in_a_collective, 2, Kind.NCCL_RULE),
    (strided_tensor_in_a_collective, 2, Kind.NCCL_RULE),
    (dtype_that_nccl_lacks, 2, Kind.NCCL_RULE),
    (two_ranks_on_one_gpu, 2, Kind.NCCL_RULE),
    (first_batch_without_all_ranks, 3, Kind.NCCL_RULE),
    (different_kinds, 2, Kind.MISMATCH),
    (different_sizes, 2, Kind.MISMATCH),
    (different_splits, 2, Kind.MISMATCH),
    (different_messages, 2, Kind.MISMATCH),
    (groups_in_different_orders, 2, Kind.MISMATCH),
]


def _caught(fault):
    """As a program that hides the error would run it."""
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        fault(True)


@pytest.mark.parametrize(("fault", "ranks", "kind"), FAULTS, ids=[fault.__name__ for fault, _, _ in FAULTS])
def test_a_fault_is_found_and_its_mended_form_is_not(fault, ranks, kind, take_findings):
    on_ranks(ranks, fault, False, join=_join)
    assert take_findings() == []
    on_ranks(ranks, _caught, fault, join=_join)
    assert {finding.kind for finding in take_findings()} == {kind}


class _StreamThatNeverWaits(torch.cuda.Stream):
    def wait_stream(self, stream):
        pass


def _offload_before_the_layer_is_done(module):
    offload._side_stream = functools.cache(lambda device, to_host: _StreamThatNeverWaits(device))


def _never_wait_for_offloads(module):
    begin_copies = offload._begin_copies

    def begin_and_forget(targets, sources, device, *, to_host):
        wait = begin_copies(targets, sources, device, to_host=to_host)
        return (lambda: None) if to_host else wait

    offload._begin_copies = begin_and_forget


def _log_the_loss_without_waiting(module):
    all_reduce = module.mesh.world.all_reduce

    def reduce_and_download(x, *operation):
        total = all_reduce(x, *operation)
        return total.to("cpu", non_blocking=True) if x.dtype == torch.float64 and x.ndim else total

    module.mesh.world.all_reduce = reduce_and_download


@pytest.mark.parametrize(
    ("sabotage", "kind", "site"),
    [
        (_offload_before_the_layer_is_done, Kind.RACE, "k3train/parallel/activations/offload.py"),
        (_never_wait_for_offloads, Kind.EARLY_REUSE, "k3train/parallel/activations/offload.py"),
        (_log_the_loss_without_waiting, Kind.COPY_IN_FLIGHT, "k3train/orchestrator/lm_module.py"),
    ],
)
def test_a_wait_that_is_taken_out_of_the_product_is_missed(sabotage, kind, site, text_data, tmp_path, take_findings):
    settings = ["train.device=cuda", "train.steps=1", "train.global_batch=1", "memory.activations=offload"]
    run_loop(quick(tmp_path, text_data, *SETTINGS, *settings, "train.eval_sequences=0"), prepare=sabotage)
    assert [finding for finding in take_findings() if finding.kind == kind and site in finding.message]


def _read_snapshots_at_once(module):
    """Through a memoryview, which no operator sees."""
    take = Snapshot.take

    def take_and_read(snapshot, tensors):
        take(snapshot, tensors)
        early = bytes(snapshot.bytes)
        torch.cuda.synchronize()
        snapshot.bytes[:] = early

    Snapshot.take = take_and_read


def test_a_snapshot_that_is_read_before_it_has_arrived_holds_no_weight(text_data, tmp_path):
    config = quick(tmp_path, text_data, *SETTINGS, "train.device=cuda", "train.steps=1", "train.global_batch=1")
    assert run_loop(config, prepare=_read_snapshots_at_once) == 0
    assert all(weight.isnan().all() for weight in saved_weights(tmp_path).values())
