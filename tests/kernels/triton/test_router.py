"""The Triton router against the PyTorch one, which it must match exactly, and against a plain sort."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference import router as torch_backend
from k3train.kernels.triton import router as triton_backend
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import meta, strided

BINS = 1000


def choose_and_count(backend, scores, bias, k, device):
    """Returns the ids, the load and the histogram. The counts start at one, so that a backend that overwrites fails."""
    load = torch.ones(len(bias), dtype=torch.long, device=device)
    histogram = torch.ones(len(bias), BINS, dtype=torch.int32, device=device)
    ids = backend.choose_experts(strided(scores.to(device)), bias.to(device), k, load, histogram)
    return ids.cpu(), load.cpu() - 1, histogram.cpu() - 1


def assert_identical(scores, bias, k, device):
    ours, theirs = (choose_and_count(backend, scores, bias, k, device) for backend in (triton_backend, torch_backend))
    assert all(a.dtype == b.dtype and a.equal(b) for a, b in zip(ours, theirs, strict=True))
    return ours


@pytest.mark.parametrize(("tokens", "experts", "k"), [(131, 8, 2), (3, 896, 16), (7, 5, 4), (1, 2, 1), (0, 8, 2)])
def test_the_choice_and_the_tables(tokens, experts, k, device):
    torch.manual_seed(0)
    scores = torch.randn(tokens, experts).sigmoid()
    bias = 0.2 * torch.randn(experts) - 0.6
    ids, load, histogram = assert_identical(scores, bias, k, device)
    low = float(bias.min()) - 1
    width = float(bias.max() - bias.min() + 2) / BINS
    margins = torch.empty(tokens, experts, dtype=torch.float64)
    for token, biased in enumerate((scores.double() + bias).tolist()):
        ranking = sorted(range(experts), key=lambda expert: -biased[expert])
        assert ids[token].tolist() == ranking[:k]
        margins[token] = biased[ranking[k]] - scores[token].double()
    assert load.equal(ids.flatten().bincount(minlength=experts))
    for counts, margin in zip(histogram, margins.T, strict=True):
        centres = low + (torch.arange(BINS).repeat_interleave(counts) + 0.5) * width
        torch.testing.assert_close(centres.double(), margin.sort().values, atol=0.501 * width, rtol=0)


def test_ties_and_values_that_are_not_finite(device):
    torch.manual_seed(0)
    values = torch.tensor([0.0, -0.0, 0.5, 1.0, torch.nan, -torch.nan, torch.inf, -torch.inf])
    scores = torch.cat([values[:, None].expand(-1, 6), values[torch.randint(8, (100, 6))]])
    ids, _, histogram = assert_identical(scores, torch.full((6,), -0.0), 3, device)
    assert ids[:8].tolist() == [[0, 1, 2]] * 8 and 0 <= ids.min() <= ids.max() < 6
    assert histogram.sum(1).tolist() == [len(scores)] * 6


def test_each_table_is_optional(device):
    scores = torch.rand(5, 8, device=device)
    bias = torch.zeros(8, device=device)
    load = torch.zeros(8, dtype=torch.long, device=device)
    for table in (None, load):
        assert triton_backend.choose_experts(scores, bias, 2, table, None).equal(scores.topk(2).indices)
    assert load.sum() == 10


@pytest.mark.compiles
def test_it_fits_at_full_size():
    def call():
        scores = meta(2**20, 896, dtype=torch.float32)
        bias = meta(896, dtype=torch.float32)
        triton_backend.choose_experts(scores, bias, 16, meta(896, dtype=torch.long), meta(896, BINS, dtype=torch.int32))
        triton_backend.choose_experts(scores, bias, 16, None, None)

    assert_fit(call)
