"""The token mixers across context ranks, at the edges that have broken other trainers."""

import pytest
import torch

from k3train import load_config
from k3train.config.context_methods import latent_block
from k3train.kernels.documents import Documents
from k3train.kernels.reference import attention
from k3train.model.mla import MLA
from k3train.parallel.context.kda import StateScan
from k3train.parallel.context.kda_heads import HeadExchange
from k3train.parallel.context.latent import LatentExchange
from k3train.parallel.context.segments import SplitDocuments
from k3train.parallel.context.ulysses import Ulysses
from k3train.parallel.mesh import Mesh
from k3train.parallel.sequence_layout import TokenLayout
from tests.support.numerics import error, new_model
from tests.support.ranks import on_ranks

CPU = torch.device("cpu")


def mixer(kind, group=None):
    """Returns a KDA or MLA layer, parallel over `group` if given. KDA decays slowly, so that a leak does not fade."""
    model = new_model("model.num_hidden_layers=2", "model.initializer_range=0.2")
    is_kda = kind.startswith("kda")
    layer = model.layers["0" if is_kda else "1"].self_attn
    if is_kda:
        layer.core.dt_bias.data.fill_(-8.0)
        if group:
            layer.core.recurrence = {"kda": StateScan, "kda by heads": HeadExchange}[kind](group)
    else:
        layer.peak_scores = torch.full((4,), -torch.inf)
        if group:
            layer.attend = {"ulysses": Ulysses, "latent": LatentExchange}[kind](model.config, group)
    return layer


def context_mesh():
    return Mesh(load_config("tiny", [f"parallel.cp={torch.distributed.get_world_size()}"]).parallel, CPU)


def compare(kind):
    attention._TILE_SCORES[True] = 1
    LatentExchange._block_shape = lambda *_: (3, 16)  # Groups of 3 heads and of 1.
    mesh = context_mesh()
    for segment in (1, 2, 19):
        length = 2 * mesh.cp.size * segment
        torch.manual_seed(segment)
        x = torch.randn(3, length, 64, requires_grad=True)
        d_y = torch.randn(64, length, 3).permute(2, 1, 0)
        # Row 0 is one document. Row 1 has edges on and beside those of segments. Row 2 has many.
        starts = torch.rand(3, length) < torch.tensor([[0], [0], [0.3]])
        starts[1, [segment, 3 * segment - 1, 3 * segment + 1, length - 1]] = True
        documents = Documents.from_starts(starts, CPU)
        mine = TokenLayout(mesh, 3, length).context
        whole = mixer(kind)
        split = mixer(kind, mesh.cp)
        expected = whole(x, documents)
        local = x.detach()[:, mine].requires_grad_()
        output = split(local, SplitDocuments(documents, mesh.cp))
        expected.backward(d_y)
        output.backward(d_y[:, mine].mT.contiguous().mT)
        assert error(output, expected[:, mine]) < 1e-4 and error(local.grad, x.grad[:, mine]) < 1e-4
        for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
            assert error(mesh.cp.all_reduce(ours.grad), theirs.grad) < 1e-4, name
        if isinstance(split, MLA):
            assert error(mesh.cp.all_max(split.peak_scores), whole.peak_scores) < 1e-5

        changed = (starts.cumsum(1) == 1)[:, mine]
        other = split(local + changed[..., None], SplitDocuments(documents, mesh.cp))
        assert torch.equal(other[~changed], output[~changed])


@pytest.mark.parametrize(("kind", "ranks"), [("kda", 5), ("kda by heads", 4), ("ulysses", 4), ("latent", 3)])
def test_every_gradient_on_every_rank_and_no_leak_between_documents(kind, ranks):
    on_ranks(ranks, compare, kind)


def bytes_sent(kind, lengths):
    mesh = context_mesh()
    sent = []
    for length in lengths:
        mesh.cp.sent_bytes = 0
        documents = SplitDocuments(Documents.from_cu_seqlens(None, 1, length, CPU), mesh.cp)
        mixer(kind, mesh.cp)(torch.randn(1, length // 2, 64), documents).sum().backward()
        sent.append(mesh.cp.sent_bytes)
    return sent


@pytest.mark.parametrize("kind", ["kda", "kda by heads"])
def test_kda_sends_the_same_at_any_length_beyond_short_segments(kind):
    short, long = on_ranks(2, bytes_sent, kind, [132, 4096])[0]
    state = 2 * 16 * (32 + 16)  # The summaries of two of the four heads leave, and the states of the other two.
    halo = 3 * 3 * 64
    # Two segments, in float32, in both passes.
    assert short == long == 2 * (2 * state + 2 * halo) * 4


def fewer_heads_than_ranks():
    mesh = context_mesh()
    torch.manual_seed(0)
    x = torch.randn(1, 4 * mesh.cp.size, 64, requires_grad=True)
    documents = Documents.from_cu_seqlens(None, 1, x.shape[1], CPU)
    mine = TokenLayout(mesh, 1, x.shape[1]).context
    local = x.detach()[:, mine].requires_grad_()
    mixer("kda")(x, documents).square().sum().backward()
    mixer("kda", mesh.cp)(local, SplitDocuments(documents, mesh.cp)).square().sum().backward()
    return error(local.grad, x.grad[:, mine])


def test_a_rank_may_scan_no_head():
    assert max(on_ranks(5, fewer_heads_than_ranks)) < 1e-4


def test_short_segments_exchange_heads():
    # Half of q, k, v, the forget gate, the output and the write gate of 64 tokens, in both passes.
    assert on_ranks(2, bytes_sent, "kda by heads", [128])[0] == [64 * (5 * 64 + 4) * 4]


def test_the_latent_exchange_sends_only_the_latent():
    assert on_ranks(2, bytes_sent, "latent", [256])[0] == [2 * 128 * (16 + 8) * 4]


@pytest.mark.parametrize(
    ("queries", "heads", "block"), [(16384, 24, (4, 49152)), (512, 96, (24, 8192)), (1 << 17, 24, (1, 196608))]
)
def test_a_block_of_latents_has_fewer_heads_and_more_keys_for_longer_segments(queries, heads, block):
    assert latent_block(queries, heads) == block
