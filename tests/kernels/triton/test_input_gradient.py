"""The gradient of the experts' input, added to a sum, against its formula in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.registry import load_backend
from k3train.kernels.triton.input_gradient import add_grouped_input_gradient
from tests.support.compiling import assert_fit
from tests.support.numerics import error


def operands(counts, inputs, outputs, dtype, device):
    """Returns the arguments, and the expected sum in float64."""
    torch.manual_seed(0)
    total = torch.randn(sum(counts), inputs).to(dtype)
    d_y = torch.randn(sum(counts), outputs).to(dtype)
    weight = (torch.randn(len(counts), outputs, inputs) / outputs**0.5).to(dtype)
    products = [rows @ matrix for rows, matrix in zip(d_y.double().split(counts), weight.double(), strict=True)]
    return [x.to(device) for x in (total, d_y, weight, torch.tensor(counts))], total + torch.cat(products)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs", "dtype"),
    [
        ([0, 3, 0, 137, 64, 0], 72, 36, torch.float32),
        ([3, 0, 6, 1], 7, 5, torch.float32),
        ([1] * 32, 16, 16, torch.float32),
        ([0, 0], 16, 16, torch.float32),
        ([128, 0, 135, 1], 264, 72, torch.bfloat16),
    ],
    ids=["several tiles", "odd widths", "many experts", "no rows", "bfloat16"],
)
def test_it_adds_each_experts_product(backend, counts, inputs, outputs, dtype, device):
    arguments, expected = operands(counts, inputs, outputs, dtype, device)
    load_backend("input_gradient", backend)["add_grouped_input_gradient"](*arguments)
    assert not sum(counts) or error(arguments[0].cpu(), expected) < (2**-6 if dtype == torch.bfloat16 else 1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_experts_nan_stays_its_own(device):
    (total, d_y, weight, counts), expected = operands([5, 4], 16, 16, torch.float32, device)
    weight[0] = torch.nan
    add_grouped_input_gradient(total, d_y, weight, counts)
    assert total[:5].isnan().all() and error(total[5:].cpu(), expected[5:]) < 1e-5


@pytest.mark.compiles
@pytest.mark.parametrize("experts", [28, 896])
def test_it_fits_at_full_size(experts):
    shapes = (2**20, 3584), (2**20, 3072), (experts, 3072, 3584)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    assert_fit(lambda: add_grouped_input_gradient(*tensors, torch.empty(experts, dtype=torch.long, device="meta")))
