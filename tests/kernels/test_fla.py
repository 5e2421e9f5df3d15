"""The fla adapters. Without a GPU, fla's two functions are replaced by slow ones that do what it documents."""

import contextlib
import importlib
import sys
import weakref
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from k3train import load_config
from k3train.errors import InputError
from k3train.kernels.autoselect import try_backends
from k3train.kernels.documents import Documents
from k3train.kernels.reference import kda
from k3train.orchestrator.kernel_candidates import rank_sizes
from scripts.gpu.autotuning import first_candidate_only
from tests.support.numerics import error, recurrent_kda

ADAPTERS = ("k3train.kernels.fla.kda", "k3train.kernels.fla.attn_res")


def chunk_kda(q, k, v, g, beta, *, A_log, dt_bias, lower_bound, initial_state, cu_seqlens=None, **options):
    flags = "safe_gate use_gate_in_kernel use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel output_final_state"
    assert all(options.pop(flag) for flag in flags.split()) and options.keys() <= {"cu_seqlens_cpu"}
    assert dt_bias.ndim == 1 and (initial_state is None or initial_state.dtype == torch.float32)
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.double(), k.double()))
    decay = lower_bound * (A_log.exp()[:, None] * (g + dt_bias.view(g.shape[2:]))).sigmoid()
    inputs = q * q.shape[-1] ** -0.5, k, v, decay, beta.sigmoid()
    if cu_seqlens is None:
        output, state = recurrent_kda(*inputs, state=initial_state)
        return output.to(v.dtype), state.float()
    states = [None] * (len(cu_seqlens) - 1) if initial_state is None else initial_state.split(1)
    assert len(q) == 1 and torch.equal(cu_seqlens, options["cu_seqlens_cpu"])
    parts = zip(pairwise(cu_seqlens.tolist()), states, strict=True)
    outputs, states = zip(*(recurrent_kda(*(x[:, a:b] for x in inputs), state=s) for (a, b), s in parts), strict=True)
    return torch.cat(outputs, 1).to(v.dtype), torch.cat(states).float()


def fused_attnres(query, residuals, rms_weight, output_rms_weight, rms_eps=1e-6):
    def norm(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + rms_eps).rsqrt() * weight

    stacked = torch.stack(residuals).double()
    shares = (norm(stacked, rms_weight) * query).sum(-1, keepdim=True).softmax(0)
    output = norm((shares * stacked).sum(0), output_rms_weight).to(residuals[0].dtype)
    if output.grad_fn:  # Like fla's, its graph holds the sources where no hook for saved tensors sees them.
        output.grad_fn.metadata["sources"] = tuple(residuals)
    return output


@pytest.fixture
def adapters(device, monkeypatch):
    """Yields the KDA and AttnRes adapter modules, freshly imported over the real fla or over the stand-ins above."""
    if device.type == "cuda":
        pytest.importorskip("fla")
    else:
        functions = SimpleNamespace(chunk_kda=chunk_kda, fused_attnres=fused_attnres)
        for name in ("fla", "fla.ops", "fla.ops.kda", "fla.ops.attnres"):
            monkeypatch.setitem(sys.modules, name, functions)
    with first_candidate_only() if device.type == "cuda" else contextlib.nullcontext():
        yield [importlib.import_module(name) for name in ADAPTERS]
    for name in ADAPTERS:
        del sys.modules[name]


@pytest.mark.parametrize(("operator", "cp"), [("kda", 1), ("kda", 2), ("residuals", 1)])
def test_it_passes_its_trial(adapters, device, operator, cp):
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    layout = [f"parallel.cp={cp}", "parallel.context_attention=latent"]  # So KDA runs on segments, from a state.
    config = load_config("tiny", [*layout, f"train.dtype={dtype}", "data.seq_len=40", "train.micro_batch=2"])
    (trial,) = try_backends(operator, ["fla"], rank_sizes(config), device, lambda _: None)
    assert trial.problem is None and (device.type == "cuda" or trial.error < 1e-4)


@pytest.mark.parametrize("offsets", [[[3, 4, 0, 0, 1], [0, 1, 2, 3, 0], [7, 8, 9, 10, 11]], [[0, 1], [5, 6], [0, 1]]])
def test_a_state_enters_only_a_document_that_continues(adapters, device, offsets):
    torch.manual_seed(0)
    documents = Documents(torch.tensor(offsets), device)
    tokens = *documents.offsets.shape, 2
    shapes = (*tokens, 16), (*tokens, 16), (*tokens, 32), (*tokens, 16), tokens, (2, 16), (2,), (3, 2, 16, 32)
    *inputs, state = (torch.randn(shape, device=device) for shape in shapes)
    ours, theirs = (module.gated_kda(*inputs, -0.1, documents, state) for module in (adapters[0], kda))
    assert max(map(error, ours, theirs)) < (5e-3 if device.type == "cuda" else 1e-4)


def test_sources_that_a_memory_policy_has_taken_are_freed(adapters, device):
    leaf = torch.randn(3, 64, device=device, requires_grad=True)
    sources = [leaf + 1, leaf + 2]
    storages = [weakref.ref(source.untyped_storage()) for source in sources]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        output = adapters[1].mix_and_norm(sources, *torch.randn(2, 64, device=device), 1e-5)
    del sources
    assert output.requires_grad and [storage() for storage in storages] == [None, None]


def test_sizes_that_it_cannot_take_are_refused(adapters):
    wide = torch.zeros(1, 1, 1, 272)
    narrow = torch.zeros(6)
    with pytest.raises(InputError, match="at most 256 channels"):
        adapters[0].gated_kda(wide, wide, wide, wide, wide[..., 0], wide[0, 0], torch.zeros(1), -5.0, None)
    with pytest.raises(InputError, match="multiple of 16 bytes"):
        adapters[1].mix_and_norm([narrow[None]] * 2, narrow, narrow, 1e-5)
