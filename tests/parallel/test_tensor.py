"""Tensor parallelism's collectives: what they copy, what they save, and the work that overlaps them."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from k3train import load_config
from k3train.config.memory import MemoryConfig
from k3train.parallel.activations.policies import MemoryPolicy
from k3train.parallel.mesh import Mesh
from k3train.parallel.tensor import SequenceParallel
from tests.support.ranks import new_module, on_ranks

CPU = torch.device("cpu")
TWO_LAYERS = ["model.num_hidden_layers=2", "data.seq_len=16", "train.global_batch=2", "train.micro_batch=2"]


def tp_group():
    return Mesh(load_config("tiny", [f"parallel.tp={torch.distributed.get_world_size()}"]).parallel, CPU).tp


def watch(group, record):
    """Makes the group start each gather and reduce-scatter as ``record(begin, x)``."""
    for name in ("begin_all_gather", "begin_reduce_scatter"):
        setattr(group, name, partial(record, getattr(group, name)))


def gather_and_reduce():
    group = tp_group()
    collectives = SequenceParallel(group)
    buffers = []

    def record(begin, x):
        result, wait = begin(x)
        assert x.is_contiguous()
        buffers.extend([x.data_ptr(), result.data_ptr()])
        return result, wait

    watch(group, record)
    whole = torch.arange(3 * 4 * group.size * 5.0).view(3, -1, 5)
    own = whole.view(group.size, 3, 4, 5)[group.rank].clone()
    gathered = collectives.gather(own)
    summed = collectives.reduce_scatter(gathered)
    assert gathered.equal(whole) and summed.equal(group.size * own)
    assert buffers == [x.data_ptr() for x in (own, gathered, gathered, summed)]


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_collectives_copy_no_micro_batch_of_several_sequences(ranks):
    on_ranks(ranks, gather_and_reduce)


def bytes_sent_and_gradient(policy):
    group = tp_group()
    collectives = SequenceParallel(group)
    torch.manual_seed(group.rank)
    x = torch.randn(2, 4, 8, requires_grad=True)
    weight = torch.nn.Parameter(torch.randn(8, 8))
    memory = MemoryPolicy(MemoryConfig(activations=policy))
    memory.run_stage(lambda: collectives.reduce_scatter(collectives.gather(x) @ weight)).square().sum().backward()
    return group.sent_bytes // x.nbytes, weight.grad


def gathers_again():
    kept, expected = bytes_sent_and_gradient("keep")
    for policy in ("recompute", "offload"):
        sent, gradient = bytes_sent_and_gradient(policy)
        assert (kept, sent) == (4, 5) and gradient.equal(expected)


def test_only_a_ranks_own_tokens_are_saved_unless_all_is_kept():
    on_ranks(2, gathers_again)


class MatmulCounter(TorchDispatchMode):
    matmuls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.matmuls += function.overloadpacket.__name__.rstrip("_").endswith("mm")
        return function(*args, **(kwargs or {}))


def overlapped_collectives(config):
    """Returns how many of tp's collectives at the model's width have a matmul between their start and wait."""
    module = new_module(config)
    module.start()
    counter = MatmulCounter()
    started = []
    overlapped = []

    def record(begin, x):
        result, wait = begin(x)
        if x.shape[-1] != config.model.hidden_size:
            return result, wait
        before = counter.matmuls
        started.append(None)
        return result, lambda: (overlapped.append(counter.matmuls > before), wait())

    watch(module.mesh.tp, record)
    with counter:
        module.forward_backward()
    assert len(started) == len(overlapped), "a collective was left open"
    return sum(overlapped)


@pytest.mark.parametrize(
    ("policy", "overlapped"), [("elementwise=keep", 6), ("elementwise=recompute", 10), ("activations=recompute", 9)]
)
def test_matmuls_overlap_the_collectives(policy, overlapped):
    """The first layer is KDA with a dense MLP, and the second MLA with experts."""
    config = load_config("tiny", [*TWO_LAYERS, "parallel.tp=2", f"memory.{policy}"])
    assert on_ranks(2, overlapped_collectives, config)[0] >= overlapped
