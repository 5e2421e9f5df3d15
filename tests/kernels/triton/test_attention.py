"""Fused attention, and attention to one block of keys, against a softmax taken query by query in float64."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from k3train import load_config
from k3train.kernels.documents import Documents
from k3train.kernels.launch_settings import ALTERNATIVES, launch_of
from k3train.kernels.reference import attention as plain
from k3train.kernels.triton import attention as fused
from k3train.kernels.triton.attention.largest import raise_peak
from k3train.model.mla import InnerAttention
from k3train.parallel.context import latent
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import backward, meta
from tests.support.numerics import error

EDGES = [0, 1, 2, 5, 31, 32, 64, 65, 75, 150]
ONE_RANK_GROUP = SimpleNamespace(rank=0, size=1, stack=lambda x: x[None])


def reference(q, k, v, offsets, shift):
    """Returns one row's output [Tq, H, Dv], and each query's log-sum-exp and largest score [H, Tq]."""
    outputs = []
    totals = []
    peaks = []
    for i, back in enumerate(offsets.tolist()):
        seen = slice(max(i + shift - back, 0), max(i + shift + 1, 0))
        scores = torch.einsum("hd,khd->hk", q[i], k[seen]) / q.shape[-1] ** 0.5
        outputs.append(torch.einsum("hk,khd->hd", scores.softmax(1), v[seen]))
        totals.append(scores.logsumexp(1))
        peaks.append(torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).amax(1))
    return torch.stack(outputs), torch.stack(totals, 1), torch.stack(peaks, 1)


def float64_leaves(*tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def inputs(device, rows, length, heads, width, value_width, dtype=torch.float32):
    """`q` is stored by head, and `v` is a slice of a wider tensor, as in the model."""
    torch.manual_seed(0)
    q = torch.randn(rows, heads, length, width).to(device, dtype).transpose(1, 2)
    k = torch.randn(rows, length, heads, width).to(device, dtype)
    v = torch.randn(rows, length, heads, 2 * value_width).to(device, dtype)[..., value_width:]
    return q, k, v


def compare(q, k, v, documents, d_output, tolerance=1e-4):
    """Checks the fused output, largest scores and gradients against `reference`."""
    ours = [x.requires_grad_() for x in (q, k, v)]
    theirs = float64_leaves(q, k, v)
    outputs, _, peaks = zip(*(reference(*row, 0) for row in zip(*theirs, documents.offsets, strict=True)), strict=True)
    expected = torch.stack(outputs)
    peak = torch.full((q.shape[2],), -torch.inf, device=q.device)
    output = fused.causal_attention(q, k, v, documents, peak)
    assert output.dtype == q.dtype and error(output, expected) < tolerance
    assert error(peak, torch.stack(peaks).amax((0, 2))) < 1e-5
    gradients = torch.autograd.grad(output, ours, d_output), torch.autograd.grad(expected, theirs, d_output.double())
    for name, actual, wanted in zip("qkv", *gradients, strict=True):
        assert error(actual, wanted) < tolerance, name


@pytest.mark.parametrize(
    ("edges", "shape"),
    [(EDGES, (2, 75, 2, 24, 16)), ([0, 3, 101], (1, 101, 1, 192, 128)), (None, (1, 37, 3, 7, 5))],
    ids=["tiny", "k3", "odd"],
)
def test_output_peak_and_gradients(edges, shape, device):
    q, k, v = inputs(device, *shape)
    d_output = torch.randn(v.shape[::-1], device=device).permute(3, 2, 1, 0)
    compare(q, k, v, Documents.from_cu_seqlens(edges, *shape[:2], device), d_output)


def test_bf16(device):
    q, k, v = inputs(device, 1, 300, 1, 192, 128, torch.bfloat16)
    compare(q, k, v, Documents.from_cu_seqlens([0, 1, 7, 300], 1, 300, device), torch.randn_like(v), 2e-2)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_whose_exponentials_leave_float32(sign, device):
    """The gradient is broadcast, and the row continues a document from elsewhere."""
    q, k, v = inputs(device, 1, 41, 1, 24, 16)
    # Scores near ±128. Keys with a large common part would magnify rounding in the queries' gradient, where it cancels.
    q[..., 0] = 125 * sign
    k[..., 0] = 5 + k[..., 0] / 25
    d_output = torch.randn(16, device=device).expand_as(v)
    compare(q, k, v, Documents(torch.arange(9, 50)[None], device), d_output)


def test_one_token_and_a_peak_that_is_already_higher(device):
    q, k, v = inputs(device, 1, 1, 2, 24, 16)
    peak = torch.tensor([-torch.inf, 50], device=device)
    assert error(fused.causal_attention(q, k, v, Documents.from_cu_seqlens(None, 1, 1, device), peak), v) < 1e-6
    assert peak.tolist() == pytest.approx([float(q[0, 0, 0] @ k[0, 0, 0]) / 24**0.5, 50], rel=1e-5)


def test_nothing_leaks_between_documents(device):
    documents = Documents.from_cu_seqlens([0, 20, 45, 50], 1, 50, device)
    changed = (torch.arange(50, device=device) >= 20) & (torch.arange(50, device=device) < 45)
    results = []
    for change in (0, 3):
        leaves = [(x + change * changed[:, None, None]).requires_grad_() for x in inputs(device, 1, 50, 1, 24, 16)]
        output = fused.causal_attention(*leaves, documents)
        results.append(torch.cat([output, *torch.autograd.grad(output.square().sum(), leaves)], -1)[:, ~changed])
    assert torch.equal(*results)


@pytest.mark.parametrize("backend", [plain, fused], ids=["torch", "triton"])
@pytest.mark.parametrize("shift", [-35, 1, 50], ids=["keys_ahead", "keys_beside", "keys_behind"])
def test_a_block_that_some_queries_cannot_see(backend, shift, device, monkeypatch):
    monkeypatch.setitem(plain._TILE_SCORES, device.type == "cpu", 1)
    q, k, v = (x[0] for x in inputs(device, 1, 71, 2, 24, 16))
    k = k[:45]
    v = v[:45]
    offsets = torch.cat([torch.arange(48, 98), torch.tensor([0]), torch.arange(20)]).to(device)
    theirs = float64_leaves(q, k, v)
    d_output = torch.randn(71, 2, 16, device=device)
    expected, totals, peaks = reference(*theirs, offsets, shift)
    documents = Documents(offsets.cpu()[None], device)
    output, log_sum_exp, largest = backend.block_attention(q, k, v, documents, shift)
    blind = totals.isinf()
    assert blind.any() and torch.equal(log_sum_exp == -torch.inf, blind)
    assert error(output, expected) < 1e-4 and error(log_sum_exp[~blind], totals[~blind]) < 1e-5
    assert error(largest, peaks.amax(1)) < 1e-5
    ours = backend.block_attention_backward(
        q, k, v, documents, shift, d_output, log_sum_exp, (d_output * output).sum(-1).T
    )
    for actual, wanted in zip(ours, torch.autograd.grad(expected, theirs, d_output.double()), strict=True):
        assert error(actual, wanted) < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_latent_exchange_merges_fused_blocks(dtype, tolerance, device, monkeypatch):
    monkeypatch.setitem(plain._TILE_SCORES, True, 1)
    monkeypatch.setattr(latent, "latent_block", lambda queries, heads: (1, 16))
    monkeypatch.setattr(latent, "ops", fused)
    torch.manual_seed(0)
    config = load_config("tiny").model
    documents = Documents.from_cu_seqlens([0, 3, 37, 42], 1, 42, device)
    leaves = torch.randn(1, 42, 2, 24), torch.randn(1, 42, 24), torch.randn(2 * 32, 16) / 4
    ours = [x.to(device, dtype).requires_grad_() for x in leaves]
    theirs = float64_leaves(*ours)
    peak = torch.full((2,), -torch.inf, device=device)
    output = latent.LatentExchange(config, ONE_RANK_GROUP)(*ours, documents, peak)
    expected, _, largest = reference(
        theirs[0][0], *InnerAttention(config).expand(theirs[1][0], theirs[2]), *documents.offsets, 0
    )
    d_output = torch.randn_like(output[0])
    assert error(output[0], expected) < tolerance and error(peak, largest.amax(1)) < tolerance
    gradients = torch.autograd.grad(output[0], ours, d_output), torch.autograd.grad(expected, theirs, d_output.double())
    for actual, wanted in zip(*gradients, strict=True):
        assert error(actual, wanted) < tolerance


@pytest.mark.parametrize("scale", [0.1, 1, 20])
def test_the_largest_score_follows_from_the_log_sum_exp(device, scale):
    """At the largest scale most tiles are skipped. The last head already has a higher peak."""
    q, k, v = inputs(device, 2, 75, 3, 24, 8)
    q = q * scale
    documents = Documents.from_cu_seqlens(EDGES, 2, 75, device)
    by_row = (reference(*row, 0) for row in zip(q.double(), k.double(), v.double(), documents.offsets, strict=True))
    _, totals, peaks = map(torch.stack, zip(*by_row, strict=True))
    peak = torch.tensor([-torch.inf, -torch.inf, 999.0], device=device)
    raise_peak(peak, q, k, fused.first_keys_of(documents.device_offsets, 0), 0, totals.float())
    assert error(peak[:2], peaks.amax((0, 2))[:2]) < 1e-5 and peak[2] == 999


def test_scores_that_cannot_be_the_largest_are_not_computed_again(device):
    """The log-sum-exps are false: they say that only the first tile matters, although the last has the large scores."""
    q = torch.ones(1, 64, 1, 16, device=device)
    q[:, 32:] = 9
    log_sum_exp = torch.tensor([5.0] * 32 + [0.0] * 32, device=device)[None, None]
    peak = torch.full((1,), -torch.inf, device=device)
    raise_peak(peak, q, torch.ones_like(q), torch.zeros(1, 64, dtype=torch.int32, device=device), 0, log_sum_exp)
    assert peak.tolist() == [4.0]


@pytest.mark.compiles
@pytest.mark.parametrize("alternative", ALTERNATIVES["attention"])
def test_other_launch_settings_compile(alternative):
    q, k, v = (meta(1, 8192, 96, width) for width in (192, 192, 128))
    documents = Documents.from_cu_seqlens(None, 1, 8192, q.device)
    launch = launch_of("attention", [alternative])
    # 128 keys are meant for Hopper. On Blackwell they spill a few registers, which their timing then shows.
    assert_fit(lambda: backward(fused.causal_attention(q, k, v, documents, launch=launch)), spilled_bytes=64)


@pytest.mark.compiles
def test_the_search_for_the_largest_score_compiles():
    q = meta(1, 2**20, 96, 192)
    log_sum_exp = torch.empty(1, 96, 2**20, device="meta")
    first_keys = meta(1, 2**20, dtype=torch.int32)
    assert_fit(lambda: raise_peak(torch.empty(96, device="meta"), q, q, first_keys, 0, log_sum_exp))


@pytest.mark.compiles
def test_compiles_for_a_million_tokens_and_for_the_latent_exchange(monkeypatch):
    monkeypatch.setattr(latent, "ops", fused)
    meta = torch.device("meta")
    length = 1 << 20
    q, k, v = (
        torch.empty(1, length, 96, width, dtype=torch.bfloat16, device=meta, requires_grad=True)
        for width in (192, 192, 128)
    )

    def call():
        documents = Documents.from_cu_seqlens(None, 1, length, meta)
        peak = torch.empty(96, device=meta)
        output = fused.causal_attention(q, k, v, documents, peak)
        output.backward(torch.empty_like(output))
        exchange = latent.LatentExchange(load_config("tiny", ["model.preset=k3"]).model, ONE_RANK_GROUP)
        compressed = q.new_empty(1, 4096, 576)
        expansion = q.new_empty(96 * 256, 512)
        exchange(
            q[:, :4096], compressed, expansion, Documents(documents.offsets[:, :4096], meta), peak
        ).sum().backward()

    assert_fit(call)
