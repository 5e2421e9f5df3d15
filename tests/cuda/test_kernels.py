"""What the operators must get right on a GPU and need not on a CPU."""

import pytest
import torch

from k3train.errors import InputError
from k3train.kernels import kda
from k3train.kernels.products import DenseProducts, GroupedProducts
from k3train.kernels.reference.add_matmul import add_matmul
from k3train.kernels.reference.grouped_linear import grouped_linear
from k3train.kernels.reference.router_scores import router_scores
from k3train.kernels.registry import ops
from tests.support.numerics import error
from tests.support.ranks import on_ranks


def _error_of_kda_on_the_second_gpu():
    generator = torch.Generator().manual_seed(0)
    q, k, v, log_decay = torch.rand(4, 1, 8, 1, 16, generator=generator)
    inputs = q, k / 4, v, -log_decay, torch.rand(1, 8, 1, generator=generator)
    output, _ = kda(*(x.to("cuda:1") for x in inputs), backend="triton")
    return error(output.cpu(), kda(*inputs)[0])


def test_kda_launches_on_the_gpu_of_its_tensors():
    assert on_ranks(1, _error_of_kda_on_the_second_gpu)[0] < 1e-4


def _product_of_an_unaligned_view():
    x = torch.ones(1 + 4 * 8, device="cuda")[1:].view(4, 8)
    return grouped_linear(x, torch.ones(2, 8, 8, device="cuda"), torch.tensor([1, 3], device="cuda")).tolist()


def test_the_experts_product_takes_a_view_that_starts_anywhere():
    assert on_ranks(1, _product_of_an_unaligned_view) == [[[8.0] * 8] * 4]


def _errors_of_float32_results():
    a, b = torch.randn(2, 24, 24, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = a.double() @ b.double()
    total = add_matmul(None, a.cuda(), b.cuda(), torch.float32)
    assert add_matmul(total, a.cuda(), b.cuda(), torch.float32) is total
    return error(total.cpu(), 2 * exact), error(router_scores(a.cuda(), b.T.cuda()).cpu(), exact.sigmoid())


def test_weight_gradients_and_router_scores_are_not_rounded_to_bfloat16():
    assert max(on_ranks(1, _errors_of_float32_results)[0]) < 1e-6


def _errors_of_fp8_matmuls():
    from k3train.kernels import float8

    ops.use({"fp8": "triton"})
    fused = float8.casts_for(torch.device("cuda"))
    assert fused is not float8.float8_casts
    torch.manual_seed(0)
    x, d_y, stack = torch.randn(9, 32).bfloat16(), torch.randn(9, 16).bfloat16(), torch.randn(3, 16, 32).bfloat16()

    def multiply(device, casts):
        grouped = GroupedProducts(torch.tensor([2, 0, 7], device=device))
        for plain, weight in ((DenseProducts(), stack[0].to(device)), (grouped, stack.to(device))):
            products = float8.Float8Products(plain, casts, narrowest=16)
            yield products.multiplier(x.to(device))(weight).cpu()
            yield products.add_input_gradient(None, d_y.to(device), weight).cpu()

    errors = list(map(error, multiply("cuda", fused), multiply("cpu", float8.float8_casts)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "cast_columns", lambda x: fused.cast_rows(2 * x.mT))
        with pytest.raises(InputError, match="differ from torchao's"):
            float8.casts_for(torch.device("cuda"))
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
        with pytest.raises(InputError, match="needs a Hopper GPU"):
            float8.casts_for(torch.device("cuda"))
    return errors


def test_fp8_matmuls_with_tritons_casts_match_their_emulation_or_are_refused():
    assert max(on_ranks(1, _errors_of_fp8_matmuls)[0]) < 2**-8
