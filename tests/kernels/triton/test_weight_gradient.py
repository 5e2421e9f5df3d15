"""The experts' weight gradient, added to a float32 sum, against its formula in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.launch_settings import ALTERNATIVES, launch_of
from k3train.kernels.registry import load_backend
from k3train.kernels.triton.weight_gradient import add_grouped_weight_gradient
from tests.support.compiling import assert_fit
from tests.support.numerics import error


def operands(counts, inputs, outputs, dtype, device):
    """Returns x, d_y and the counts, and the products in float64. d_y is some columns of a wider matrix."""
    torch.manual_seed(0)
    x = torch.randn(sum(counts), inputs).to(dtype)
    wide = torch.randn(sum(counts), 2 * outputs).to(dtype)
    pairs = zip(wide[:, outputs:].double().split(counts), x.double().split(counts), strict=True)
    products = torch.stack([d_y.T @ rows for d_y, rows in pairs])
    return (x.to(device), wide.to(device)[:, outputs:], torch.tensor(counts, device=device)), products


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs", "dtype"),
    [
        ([0, 3, 0, 37, 16, 0], 72, 68, torch.float32),
        ([3, 0, 6, 1], 7, 5, torch.float32),
        ([0, 0], 16, 16, torch.float32),
        ([64, 0, 135, 1], 264, 136, torch.bfloat16),
    ],
    ids=["several tiles", "odd widths", "no rows", "bfloat16"],
)
def test_it_overwrites_and_then_adds(backend, counts, inputs, outputs, dtype, device):
    add = load_backend("weight_gradient", backend)["add_grouped_weight_gradient"]
    arguments, products = operands(counts, inputs, outputs, dtype, device)
    # The sum is a part of a larger buffer, of which the rest must stay.
    buffer = torch.full((len(counts) + 2, outputs + 1, inputs), torch.nan, device=device)
    total = buffer[1:-1, :-1]
    tolerance = 2**-8 if (backend, dtype) == ("torch", torch.bfloat16) else 1e-5
    for times in (1, 2):
        add(total, *arguments, times > 1)
        assert error(total.cpu(), times * products) < tolerance if sum(counts) else not total.any()
    assert buffer.isnan().sum() == buffer.numel() - total.numel()


def test_a_sum_in_bfloat16(device):
    arguments, products = operands([3, 70], 16, 24, torch.bfloat16, device)
    total = torch.empty(2, 24, 16, dtype=torch.bfloat16, device=device)
    for accumulate in (False, True):
        add_grouped_weight_gradient(total, *arguments, accumulate)
    assert error(total.cpu(), 2 * products) < 2**-7


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_experts_nan_stays_its_own(device):
    (x, d_y, counts), products = operands([5, 4], 16, 16, torch.float32, device)
    x[5:] = torch.nan
    d_y[5:] = torch.nan
    total = torch.zeros(2, 16, 16, device=device)
    add_grouped_weight_gradient(total, x, d_y, counts, True)
    assert error(total[0].cpu(), products[0]) < 1e-5 and total[1].isnan().all()


@pytest.mark.compiles
@pytest.mark.parametrize("case", ["default", "a sum in bfloat16", *ALTERNATIVES["weight_gradient"]])
def test_it_fits_at_full_size(case):
    x, d_y = (torch.empty(2**20, width, dtype=torch.bfloat16, device="meta") for width in (3584, 3072))
    total = torch.empty(896, 3072, 3584, dtype=torch.bfloat16 if "bfloat16" in case else torch.float32, device="meta")
    counts = torch.empty(896, dtype=torch.long, device="meta")
    launch = launch_of("weight_gradient", [case] if "." in case else [])

    def call():
        for accumulate in (False, True):
            add_grouped_weight_gradient(total, x, d_y, counts, accumulate, launch=launch)

    assert_fit(call)
