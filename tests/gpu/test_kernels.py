"""The compiled kernels at the recipes' sizes, and the operators that rest on CUDA's own libraries."""

from dataclasses import replace

import pytest
import torch

from k3train.kernels.documents import Documents
from k3train.kernels.launch_settings import ALTERNATIVES, DEFAULTS, with_alternatives
from k3train.kernels.reference.grouped_linear import grouped_linear
from k3train.kernels.registry import OPERATORS, load_backend
from k3train.kernels.selection_inputs import make_case
from tests.support.gpu_sizes import RECIPES, checked_error, sizes_of
from tests.support.numerics import error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")


@pytest.fixture(autouse=True)
def memory_goes_back_to_the_other_tests():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_triton_form_matches_the_pytorch_form(operator, recipe, record_property):
    record_property("error", checked_error(operator, "triton", sizes_of(recipe)))


def test_kda_on_rows_long_enough_to_be_cut_at_documents(record_property):
    record_property("error", checked_error("kda", "triton", replace(sizes_of("k3"), kda_heads=8), tokens=8192))


@pytest.mark.parametrize(("operator", "name"), [(key, name) for key, names in ALTERNATIVES.items() for name in names])
def test_other_launch_settings_match_the_pytorch_form(operator, name, record_property):
    record_property("error", checked_error(operator, with_alternatives([name]), sizes_of("k3")))


@pytest.mark.parametrize("operator", ["kda", "attention", "residuals", "convolution", "rms_norm", "weight_gradient"])
def test_the_triton_form_repeats_bit_for_bit(operator, device):
    """With every multiprocessor busy. A race shows here, also where its error is within the tolerance."""
    case = make_case(operator, sizes_of("k3").within(4096), device)
    first = case.run(load_backend(operator, "triton"))
    for _ in range(3):
        again = case.run(load_backend(operator, "triton"))
        assert [name for name in first if not torch.equal(first[name], again[name])] == []


@pytest.mark.parametrize("scale", [1, 10])
def test_the_largest_score_from_the_log_sum_exp_is_the_forward_kernels(scale, device):
    """The libraries' adapters use this kernel, and so it is checked here even where none is installed."""
    from k3train.kernels.triton.attention import attention_forward, first_keys_of
    from k3train.kernels.triton.attention.largest import raise_peak

    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2000, 8, width, dtype=torch.bfloat16, device=device) for width in (192, 192, 128))
    q *= scale
    first_keys = first_keys_of(Documents.from_cu_seqlens([0, 1, 700, 2300, 4000], 2, 2000, device).device_offsets, 0)
    _, log_sum_exp, largest = attention_forward(q, k, v, first_keys, 0, DEFAULTS)
    peak = torch.full_like(largest, -torch.inf)
    raise_peak(peak, q, k, first_keys, 0, log_sum_exp)
    assert error(peak, largest) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-7), (torch.float32, 1e-5)], ids=str)
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs"),
    [([0, 3, 0, 130, 1, 0], 64, 32), ([3, 0, 6, 1], 7, 5), ([0, 1, 2, 5] * 224, 32, 16), ([0, 1], 16, 16)],
    ids=["idle experts", "odd widths", "896 experts", "one row"],
)
def test_the_experts_products(counts, inputs, outputs, dtype, tolerance, device):
    """In bfloat16 on Hopper and Blackwell they are CUTLASS's, which has rules of its own for alignment."""
    torch.manual_seed(0)
    counts = torch.tensor(counts)
    x = torch.randn(int(counts.sum()), inputs).to(dtype)
    weight = torch.randn(len(counts), outputs, inputs).to(dtype)
    d_y = torch.randn(len(x), outputs).to(dtype)

    exact = [leaf.double().requires_grad_() for leaf in (x, weight)]
    expected = torch.einsum("pi,poi->po", exact[0], exact[1].repeat_interleave(counts, 0))
    ours = [leaf.to(device).requires_grad_() for leaf in (x, weight)]
    actual = grouped_linear(*ours, counts.to(device))

    assert error(actual.cpu(), expected) < tolerance
    expected_gradients = torch.autograd.grad(expected, exact, d_y.double())
    for gradient, wanted in zip(torch.autograd.grad(actual, ours, d_y.to(device)), expected_gradients, strict=True):
        assert error(gradient.cpu(), wanted) < tolerance


@pytest.mark.parametrize("counts", [None, [0, 3, 0, 130, 1, 0], [2341] * 4], ids=["dense", "idle experts", "many rows"])
def test_the_fp8_matmuls_match_their_emulation(counts, device):
    from k3train.kernels.float8 import Float8Products
    from k3train.kernels.products import DenseProducts, GroupedProducts
    from k3train.kernels.reference import float8_casts as torchao_casts
    from k3train.kernels.triton import float8_casts

    if torch.cuda.get_device_capability(device)[0] != 9:
        pytest.skip("FP8 matmuls need Hopper")
    torch.manual_seed(0)
    x, d_y = (torch.randn(sum(counts or [131]), width).bfloat16() for width in (512, 256))
    weight = torch.randn(*([len(counts)] if counts else []), 256, 512).bfloat16()

    def multiply(place, casts):
        plain = GroupedProducts(torch.tensor(counts, device=place)) if counts else DenseProducts()
        products = Float8Products(plain, casts, narrowest=16)
        matrices = weight.to(place)
        return products.multiplier(x.to(place))(matrices), products.add_input_gradient(None, d_y.to(place), matrices)

    for actual, expected in zip(multiply(device, float8_casts), multiply("cpu", torchao_casts), strict=True):
        assert error(actual.cpu(), expected) < 2**-6
