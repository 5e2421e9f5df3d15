"""The Triton convolution against a token-by-token sum in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.documents import Documents
from k3train.kernels.triton.convolution import short_convolution
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import assert_matches, backward, meta

EDGES = [0, 1, 2, 4, 8, 15, 17, 37, 38, 60, 73, 74]


@pytest.mark.parametrize(
    ("shape", "taps", "edges", "scale", "dtype"),
    [
        ((2, 37, 64), 4, EDGES, 1, torch.float32),
        ((3, 11, 6), 4, None, 100, torch.float32),
        ((1, 9, 515), 2, [0, 8, 9], 1, torch.float32),
        ((2, 37, 5), 1, EDGES, 1, torch.float32),
        ((1, 27, 3), 11, [0, 2, 27], 1, torch.float32),
        ((3, 1, 8), 4, None, 1, torch.float32),
        ((2, 37, 24), 4, EDGES, 1, torch.bfloat16),
    ],
)
def test_short_convolution(shape, taps, edges, scale, dtype, device):
    documents = Documents.from_cu_seqlens(edges, *shape[:2], device)
    offsets = documents.offsets.flatten().tolist()

    def formula(x, weight):
        tokens = x.flatten(0, 1)
        totals = []
        for token, offset in enumerate(offsets):
            seen = min(offset + 1, taps)
            totals.append((tokens[token + 1 - seen : token + 1] * weight.T[-seen:]).sum(0))
        return torch.nn.functional.silu(torch.stack(totals)).view(shape)

    torch.manual_seed(0)
    inputs = [(scale * torch.randn(shape)).to(dtype), torch.randn(shape[-1], taps)]
    assert_matches(lambda x, weight: short_convolution(x, weight, documents), formula, inputs, device)


def test_a_row_that_continues_a_document_does_not_see_the_row_before(device):
    documents = Documents(torch.tensor([[5, 6, 0], [7, 8, 9]]), device)
    y = short_convolution(torch.full((2, 3, 1), 100.0, device=device), torch.ones(1, 4, device=device), documents)
    assert y.flatten().round().tolist() == [100, 200, 100, 100, 200, 300]


@pytest.mark.compiles
def test_it_fits_at_full_size():
    def call():
        for edges in (None, [0, 5, 2**20]):
            documents = Documents.from_cu_seqlens(edges, 1, 2**20, torch.device("meta"))
            backward(short_convolution(meta(1, 2**20, 12288), meta(12288, 4, dtype=torch.float32), documents))

    assert_fit(call)
