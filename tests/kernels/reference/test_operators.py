"""Each operator with a backward pass of its own, against autograd on its plain formula."""

import pytest
import torch
import torch.nn.functional as F

from k3train.kernels.documents import Documents
from k3train.kernels.reference import attention, loss
from k3train.kernels.reference.attn_res import mix, mix_and_norm
from k3train.kernels.reference.convolution import short_convolution
from k3train.kernels.reference.grouped_linear import grouped_linear, grouped_weight_gradient
from k3train.kernels.reference.norms import gated_rms_norm, l2_normalize, rms_normalize
from k3train.kernels.reference.situ_glu import situ_glu
from tests.support.numerics import error
from tests.support.operator_checks import assert_same, leaves

CPU = torch.device("cpu")
EDGES = [0, 1, 3, 4, 40, 75, 110, 150]


def test_norms():
    (x,) = leaves((3, 5, 7))
    assert_same(rms_normalize(x, 0.1), F.rms_norm(x, [7], eps=0.1), [x])
    assert_same(l2_normalize(x, 0.1, 3.0), 3 * x / (x.square().sum(-1, keepdim=True) + 0.1).sqrt(), [x])


def test_situ_glu_where_the_caps_matter():
    gate, up = leaves((9, 11), (9, 11), scale=15)
    assert_same(situ_glu(gate, up, 4, 25), 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh(), [gate, up])


def test_mix():
    query, *sources = inputs = leaves((6,), *[(2, 5, 6)] * 3)
    stacked = torch.stack(sources)
    expected = ((F.rms_norm(stacked, [6], eps=0.1) @ query).softmax(0)[..., None] * stacked).sum(0)
    assert_same(mix(sources, query, 0.1), expected, inputs)


def test_convolution_restarts_at_documents():
    x, weight = inputs = leaves((2, 75, 6), (6, 4))
    by_document = x.flatten(0, 1).tensor_split(EDGES[1:-1])
    expected = torch.cat([F.conv1d(F.pad(document.T, (3, 0)), weight[:, None], groups=6).T for document in by_document])
    documents = Documents.from_cu_seqlens(EDGES, 2, 75, CPU)
    assert_same(short_convolution(x, weight, documents), F.silu(expected).view_as(x), inputs)


@pytest.mark.parametrize("edges", [EDGES, None])
@pytest.mark.parametrize("value_width", [8, 16])
def test_attention_and_its_largest_scores(edges, value_width, monkeypatch):
    monkeypatch.setitem(attention._TILE_SCORES, True, 1)
    q, k, v = inputs = leaves((2, 75, 3, 12), (2, 75, 3, 12), (2, 75, 3, value_width))
    documents = Documents.from_cu_seqlens(edges, 2, 75, CPU)
    distance = torch.arange(75)[:, None] - torch.arange(75)
    visible = (distance >= 0) & (distance <= documents.offsets[:, None, :, None])
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).div(12**0.5).masked_fill(~visible, -torch.inf)
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
    peak = torch.tensor([-torch.inf, 0, 100])
    highest = scores.amax((0, 2, 3)).maximum(peak)
    assert_same(attention.causal_attention(q, k, v, documents, peak), expected, inputs)
    torch.testing.assert_close(peak, highest)


@pytest.mark.parametrize("widths", [(8, 16), (7, 5)], ids=["aligned", "odd"])
def test_grouped_linear_with_an_idle_expert(widths):
    counts = torch.tensor([3, 0, 6, 1])
    x, weight = inputs = leaves((10, widths[0]), (4, *widths[::-1]))
    expected = torch.einsum("pi,poi->po", x, weight.repeat_interleave(counts, 0))
    d_y = torch.randn_like(expected)
    (d_weight,) = torch.autograd.grad(expected, weight, d_y, retain_graph=True)
    assert error(grouped_weight_gradient(x, d_y, counts), d_weight) < 1e-5
    assert_same(grouped_linear(x, weight, counts), expected, inputs)


def test_grouped_linear_gives_a_gpu_only_aligned_operands(monkeypatch):
    """The CPU's `grouped_mm` takes any address, so this one has the GPU's rule added."""
    grouped_mm = F.grouped_mm

    def strict(a, b, **options):
        assert a.data_ptr() % 16 == 0 and b.data_ptr() % 16 == 0
        return grouped_mm(a, b, **options)

    monkeypatch.setattr(F, "grouped_mm", strict)
    counts = torch.tensor([1, 2])
    (buffer,) = leaves((1 + 3 * 8 + 2 * 4 * 8,))
    x = buffer[1:25].view(3, 8)
    weight = buffer[25:].view(2, 4, 8)
    expected = torch.einsum("pi,poi->po", x, weight.repeat_interleave(counts, 0))
    assert_same(grouped_linear(x, weight, counts), expected, [x, weight])


def test_loss_in_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 3 * 11)
    hidden, head = inputs = leaves((10, 6), (11, 6))
    targets = torch.tensor([0, 10, -100, 3, 4, -100, 1, 1, 7, 2])
    weights = torch.rand(10) * (targets >= 0)
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    total, losses = loss.linear_cross_entropy(hidden, head, targets, weights, loss.VocabShard())
    assert error(losses, expected) < 1e-6
    assert_same(total, expected @ weights, inputs)


def test_mix_and_norm():
    query, weight, *sources = inputs = leaves((6,), (6,), *[(2, 5, 6)] * 3)
    expected = F.rms_norm(mix(sources, query, 0.1), [6], weight, eps=0.1)
    assert_same(mix_and_norm(sources, query, weight, 0.1), expected, inputs)


def test_gated_norm():
    x, weight, gate = inputs = leaves((3, 5, 7), (7,), (3, 5, 7))
    assert_same(gated_rms_norm(x, weight, gate, 0.1), F.rms_norm(x, [7], weight, eps=0.1) * gate.sigmoid(), inputs)
