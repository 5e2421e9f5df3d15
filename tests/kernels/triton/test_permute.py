"""Token permutation, in both backends, against its formula in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import permute as torch_backend
from k3train.kernels.triton import permute as triton_backend
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import assert_matches, backward, meta

both_backends = pytest.mark.parametrize("backend", [torch_backend, triton_backend], ids=["torch", "triton"])


@both_backends
@pytest.mark.parametrize(
    ("tokens", "copies", "width", "dtype"),
    [
        (37, 2, 32, torch.float32),
        (3, 3, 515, torch.float32),
        (9, 1, 7, torch.float32),
        (0, 2, 32, torch.float32),
        (5, 16, 24, torch.bfloat16),
    ],
)
def test_permute_and_combine(backend, tokens, copies, width, dtype, device):
    torch.manual_seed(0)
    order = torch.randperm(tokens * copies)
    indices = order.to(device), order.argsort().to(device)
    picks = torch.eye(tokens, dtype=torch.float64).repeat_interleave(copies, 0)[order]
    x = torch.randn(tokens, width).to(dtype)
    pairs = torch.randn(len(order), width).to(dtype)
    assert_matches(lambda x: backend.permute(x, *indices), lambda x: picks @ x, [x], device)
    assert_matches(lambda x: backend.combine(x, *indices, copies), lambda x: picks.T @ x, [pairs], device)


@both_backends
@pytest.mark.parametrize(
    ("rows", "copies", "first_part", "width", "dtype"),
    [
        (37, 50, None, 32, torch.float32),
        (3, 11, 4, 515, torch.float32),
        (9, 5, 0, 7, torch.float32),
        (4, 0, 0, 32, torch.float32),
        (0, 0, None, 32, torch.float32),
        (5, 40, 40, 24, torch.bfloat16),
    ],
)
def test_spread_and_collect(backend, rows, copies, first_part, width, dtype, device):
    torch.manual_seed(0)
    sources = torch.randint(max(rows, 1), (copies,))
    row_map = torch_backend.RowMap.of(sources.to(device), rows)
    picks = torch.eye(rows, dtype=torch.float64)[sources]
    cuts = [] if first_part is None else [first_part]
    x = torch.randn(rows, width).to(dtype)
    y = torch.randn(copies, width).to(dtype)
    assert [len(part) for part in backend.spread(x.to(device), row_map, first_part)] == [
        len(part) for part in y.tensor_split(cuts)
    ]
    assert_matches(lambda x: torch.cat(backend.spread(x, row_map, first_part)), lambda x: picks @ x, [x], device)
    assert_matches(lambda y: backend.collect(y.tensor_split(cuts), row_map), lambda y: picks.T @ y, [y], device)


@both_backends
def test_combine_sums_in_float32(backend, device):
    order = torch.arange(3, device=device)
    pairs = torch.tensor([[512], [1], [-512]], dtype=torch.bfloat16, device=device)
    assert backend.combine(pairs, order, order, 3).item() == 1
    assert backend.collect(pairs.tensor_split(2), torch_backend.RowMap.of(order * 0, 1)).item() == 1


@pytest.mark.compiles
def test_they_fit_at_full_size():
    def call():
        tokens = 2**20
        order = meta(16 * tokens, dtype=torch.long)
        pairs = triton_backend.permute(triton_backend.permute(meta(tokens, 3584), order, order), order, order)
        backward(triton_backend.combine(pairs, order, order, 16))
        indices = meta(16 * tokens, dtype=torch.int32)
        row_map = torch_backend.RowMap(indices, indices, indices[: tokens + 1])
        for first_part in (None, tokens):
            backward(triton_backend.collect(triton_backend.spread(meta(tokens, 3584), row_map, first_part), row_map))

    assert_fit(call)
