"""What the operators must get right on a GPU and need not on a CPU."""

import torch

from k3train.kernels import kda
from k3train.kernels.reference.add_matmul import add_matmul
from k3train.kernels.reference.grouped_linear import grouped_linear
from k3train.kernels.reference.router_scores import router_scores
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
