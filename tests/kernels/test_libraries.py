"""The adapters for cuDNN, FlashAttention and FlashKDA, over stand-ins. tests/gpu has the real ones."""

import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from k3train import load_config
from k3train.kernels.autoselect import try_backends
from k3train.kernels.documents import Documents
from k3train.kernels.registry import load_backend
from k3train.orchestrator.kernel_candidates import rank_sizes
from tests.support import libraries
from tests.support.numerics import error

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins are for a CPU")
CPU = torch.device("cpu")
ADAPTERS = ["cudnn.attention", "cudnn.kda", "flash3.attention", "flash4.attention", "flash_kda.kda"]
KDA_BACKENDS = [("cudnn", (9, 0)), ("cudnn", (10, 0)), ("flash_kda", (9, 0))]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for name, module in libraries.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    libraries.calls.clear()
    yield
    for name in ADAPTERS:
        sys.modules.pop(f"k3train.kernels.{name}", None)


def trial_of(operator, backend):
    config = load_config("tiny", ["train.dtype=bfloat16", "data.seq_len=20", "train.micro_batch=2"])
    sizes = replace(rank_sizes(config), heads=2, kda_heads=1)
    return try_backends(operator, [backend], sizes, CPU, lambda _: None)[0]


def attend(backend, starts):
    documents = Documents.from_starts(starts, CPU)
    load_backend("attention", backend)["causal_attention"](*torch.ones(3, *starts.shape, 1, 16).bfloat16(), documents)
    return libraries.calls[-1]


@pytest.mark.parametrize("backend", ["cudnn", "flash3", "flash4"])
def test_attention_passes_its_trial(backend):
    assert trial_of("attention", backend).problem is None


@pytest.mark.parametrize(
    ("first_query", "keys"),
    [(0, (0, 24)), (8, (2, 14)), (14, (2, 11)), (0, (5, 30)), (26, (0, 10)), (13, (3, 10)), (0, (30, 40))],
    ids=["diagonal", "shifted", "all beyond", "some before", "other documents", "some documents", "all before"],
)
@pytest.mark.parametrize(("backend", "scale"), [("flash3", 1), ("flash4", 1e-25)])
def test_a_block_of_keys_gets_its_share_of_a_merged_softmax(backend, scale, first_query, keys):
    """The log-sum-exp and delta of the backward pass are not this block's own. `scale` is that of the gradients."""
    torch.manual_seed(0)
    documents = Documents.from_cu_seqlens([0, 4, 5, 9, 20, 60], 1, 60, CPU).part(
        0, slice(first_query, first_query + 24)
    )
    q, d_output = torch.randn(2, 24, 2, 16).bfloat16()
    d_output[3] = 0
    k, v = torch.randn(2, keys[1] - keys[0], 2, 16).bfloat16()
    arguments = q, k, v, documents, first_query - keys[0]
    merged = d_output * scale, 4 + torch.rand(2, 24), d_output.float().sum(-1).T * scale
    ours, theirs = (
        [*functions["block_attention"](*arguments), *functions["block_attention_backward"](*arguments, *merged)]
        for functions in (load_backend("attention", backend), load_backend("attention", "torch"))
    )
    for actual, expected in zip(ours, theirs, strict=True):
        largest = float(expected.nan_to_num(neginf=0).abs().max())
        torch.testing.assert_close(actual, expected, rtol=0, atol=largest / 64)


@pytest.mark.parametrize(("backend", "capability"), KDA_BACKENDS)
def test_kda_passes_its_trial(backend, capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert trial_of("kda", backend).problem is None


@pytest.mark.parametrize(("backend", "capability"), KDA_BACKENDS)
@pytest.mark.parametrize("offsets", [[[3, 4, 0, 0, 1], [0, 1, 2, 3, 0], [7, 8, 9, 10, 11]], None])
def test_a_state_enters_only_a_document_that_continues(backend, capability, offsets, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    torch.manual_seed(0)
    documents = offsets and Documents(torch.tensor(offsets), CPU)
    inputs = (
        *torch.randn(4, 3, 5, 2, 16).bfloat16(),
        torch.randn(3, 5, 2).bfloat16(),
        torch.randn(2, 16),
        torch.randn(2),
    )
    state = torch.randn(3, 2, 16, 16)
    ours, theirs = (load_backend("kda", b)["gated_kda"](*inputs, -0.1, documents, state) for b in (backend, "torch"))
    assert error(ours[0], theirs[0]) < 2**-7 and error(ours[1], theirs[1]) < 1e-4


@pytest.mark.parametrize("backend", ["flash3", "flash4"])
@pytest.mark.parametrize("wanted", [False, True])
def test_flash_attention_is_deterministic_when_torch_is(backend, wanted, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: wanted)
    assert attend(backend, torch.ones(1, 3, dtype=torch.bool)) == {"deterministic": wanted}


def test_cudnn_needs_few_plans_for_batches_of_many_shapes():
    plans = {attend("cudnn", torch.arange(64)[None] % length == 0)["plan"] for length in range(1, 65)}
    assert len(plans) == 4
