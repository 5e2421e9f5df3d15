"""The oneDNN paths of `kernels.cpu`, at sizes large enough to take them, on any processor that has oneDNN."""

import pytest
import torch
import torch.nn.functional as F

from k3train.kernels import cpu
from k3train.kernels.reference.add_matmul import add_matmul
from k3train.kernels.reference.grouped_linear import grouped_linear
from k3train.kernels.reference.loss import VocabShard, linear_cross_entropy
from tests.support.numerics import error
from tests.support.operator_checks import assert_same, leaves

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def matmuls(monkeypatch):
    """Forces the oneDNN path, and returns a list that gets the shape of each matmul's left operand."""
    seen = []
    real_matmul = cpu._onednn_matmul

    def recording_matmul(a, b):
        seen.append(a.shape)
        return real_matmul(a, b)

    monkeypatch.setattr(cpu, "_MKL_IS_SLOW", True)
    monkeypatch.setattr(cpu, "_onednn_matmul", recording_matmul)
    return seen


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_linear(step, matmuls):
    inputs = leaves((2, 75, 130 * step), (141, 130 * step))
    x, weight = (leaf[..., ::step] for leaf in inputs)
    assert_same(cpu.linear(x, weight), F.linear(x, weight), inputs)
    assert len(matmuls) == 3


def test_linear_has_second_derivatives_and_follows_autocast():
    x, weight = inputs = leaves((130, 130), (130, 130))
    slopes = [torch.autograd.grad(f(x, weight).square().sum(), x, create_graph=True)[0] for f in (cpu.linear, F.linear)]
    assert_same(*slopes, inputs)
    with torch.autocast("cpu"):
        assert cpu.linear(x, weight).dtype == torch.bfloat16


def test_torchs_switch_turns_it_off(matmuls, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    cpu.linear(*leaves((130, 130), (130, 130)))
    assert not matmuls


def test_the_loss(matmuls):
    hidden, head = inputs = leaves((70, 130), (141, 130), scale=0.3)
    targets = torch.arange(70)
    weights = torch.rand(70)
    total, _ = linear_cross_entropy(hidden, head, targets, weights, VocabShard())
    assert_same(total, F.cross_entropy(hidden @ head.T, targets, reduction="none") @ weights, inputs)
    assert len(matmuls) == 2


def test_a_product_is_added_to_a_sum_by_onednn(matmuls):
    x, d_y = torch.randn(2, 130, 140)
    total = add_matmul(add_matmul(None, d_y.T, x, torch.float32), d_y.T, x, torch.float32)
    torch.testing.assert_close(total, 2 * d_y.T @ x, rtol=1e-4, atol=1e-4)
    assert len(matmuls) == 2


def test_grouped_linear_with_an_idle_expert(matmuls):
    counts = torch.tensor([1, 0, 200, 64])
    x, weight = inputs = leaves((265, 130), (4, 141, 130))
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(counts.tolist()), weight, strict=True)])
    assert_same(grouped_linear(x, weight, counts), expected, inputs)
    assert len(matmuls) == 9


def test_batches(matmuls):
    c, a, b = torch.randn(3, 2, 130, 130)
    assert error(cpu.bmm(a, b.mT), a @ b.mT) < 1e-5
    assert error(cpu.baddbmm(c.mT, a, b, beta=2, alpha=-3), 2 * c.mT - 3 * a @ b) < 1e-5
    assert len(matmuls) == 4


def test_tanh_keeps_its_precision_at_every_size():
    x = torch.cat([torch.logspace(-30, 30, 1 << 14), torch.tensor([0, torch.inf, torch.nan])])
    x = torch.cat([x, -x])
    torch.testing.assert_close(cpu.tanh(x, 25).double(), (x.double() / 25).tanh(), rtol=4e-7, atol=0, equal_nan=True)
