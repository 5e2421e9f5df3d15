"""The bytes and FLOPs that a trace gives to single operators."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from k3train import kernels
from k3train.parallel.host_memory import host_like
from k3train.planner.dry_run import kernel_work
from k3train.planner.dry_run.recording_mode import RecordingMode
from k3train.planner.trace.events import HostCopy, HostWait, Kernel


def recorded(operation, *shapes, dtype=torch.bfloat16):
    """Returns the events of `operation` on fake tensors of `shapes`."""
    with RecordingMode() as mode:
        tensors = [torch.empty(shape, dtype=dtype) for shape in shapes]
        mode.recording = True
        operation(*tensors)
    return mode.streams.events


ROWS = torch.tensor([3, 5])
ENDS = torch.tensor([16, 48], dtype=torch.int32)


@pytest.mark.parametrize(
    ("operation", "shapes", "values"),
    [
        (torch.add, [(8, 4), (8, 4)], 96),
        (lambda x, y: x + y.expand(8, 4), [(8, 4), (1, 4)], 68),
        (lambda x, y: x.copy_(y), [(8, 4), (8, 4)], 64),
        (lambda x, y: x.add_(y), [(8, 4), (8, 4)], 96),
        (lambda x, y: torch.neg(x, out=y), [(8, 4), (8, 4)], 64),
        (torch.zeros_like, [(8, 4)], 32),
        (lambda x: x.index_select(0, ROWS), [(100, 4)], 2 * 8 + 8),
        (lambda x, y: x.index_add_(0, ROWS, y), [(100, 4), (2, 4)], 3 * 8 + 8),
        (lambda x, y: x.index_add(0, ROWS, y), [(100, 4), (2, 4)], 808 + 8),
    ],
)
def test_an_operator_costs_the_values_that_it_touches(operation, shapes, values):
    (kernel,) = recorded(operation, *shapes)
    assert kernel.work == ("memory", 2 * values, 0, "bfloat16")


def test_views_and_allocations_launch_nothing():
    assert recorded(lambda x: (x.T, x.view(-1)[2:], x.new_empty(9), x[:0] * 2), (8, 4)) == []


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [(torch.mm, [(2, 3), (3, 5)]), (torch.addmm, [(5,), (2, 3), (3, 5)]), (torch.bmm, [(7, 2, 3), (7, 3, 5)])],
)
def test_matmuls_have_the_flops_that_torch_counts(operation, shapes):
    with FlopCounterMode(display=False) as counter:
        operation(*map(torch.ones, shapes))
    (kernel,) = recorded(operation, *shapes, dtype=torch.float32)
    assert (kernel.work.kind, kernel.work.flops, kernel.work.precision) == (
        "matmul",
        counter.get_total_flops(),
        "float32",
    )


@pytest.mark.parametrize("shapes", [[(48, 16), (2, 16, 32)], [(16, 48), (48, 32)]], ids=["forward", "weight gradient"])
def test_a_grouped_matmul_multiplies_each_row_by_one_matrix(shapes):
    (kernel,) = recorded(lambda a, b: torch._grouped_mm(a, b, ENDS), *shapes)
    assert (kernel.work.kind, kernel.work.flops) == ("grouped_matmul", 2 * 48 * 16 * 32)


def test_a_scaled_matmul_is_in_float8():
    def scaled(a, b):
        scale = torch.empty((), dtype=torch.float32)
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    (kernel,) = recorded(scaled, (16, 32), (48, 32), dtype=torch.float8_e4m3fn)
    assert (kernel.work.flops, kernel.work.precision) == (2 * 16 * 32 * 48, "float8")


def test_copies_and_reads_by_the_host_are_told_from_kernels():
    def round_trip(x):
        parked = host_like(x).copy_(x)
        parked.mul_(2)
        x.copy_(parked).sum().item()

    out, back, total, read = recorded(round_trip, (8,))
    assert [type(event) for event in (out, back, total, read)] == [HostCopy, HostCopy, Kernel, HostWait]
    assert (out.bytes, out.to_host, back.to_host, read.position) == (16, True, False, 3)


@pytest.mark.parametrize(("shift", "keys"), [(0, 12), (4, 8), (9, 8)])
def test_attention_counts_the_pairs_that_the_mask_leaves(shift, keys):
    first_keys = torch.tensor([[0] * 5 + [min(5 + shift, 7)] * 7, [0] * 12])
    key = torch.arange(keys)
    mask = (key >= first_keys[..., None]) & (key <= torch.arange(12)[:, None] + shift)
    query_stops = torch.searchsorted(first_keys, key.repeat(2, 1), right=True)
    sizes = {"shift": shift, "query_count": 12, "key_count": keys}
    assert kernel_work.visible_pairs(sizes | {"first_keys": first_keys}) == mask.sum()
    assert kernel_work.visible_pairs(sizes | {"query_stops": query_stops}) == mask.sum()


def test_every_triton_kernel_that_multiplies_matrices_has_its_flops():
    files = (Path(kernels.__file__).parent / "triton").rglob("*.py")
    sources = [file.read_text() for file in files if file.parent.name != "kda"]
    launched = {name for source in sources for name in re.findall(r"\b(_\w+)\[.*\]\(", source)}
    functions = [
        function for source in sources for function in re.findall(r"\ndef (\w+)\((.*?)(?=\n\n\n|\Z)", source, re.S)
    ]
    multiplying = {name for name, body in functions if re.search(r"\b(tl\.dot|matmul)\(", body)}
    assert multiplying & launched == set(kernel_work.TRITON_PRODUCTS)
