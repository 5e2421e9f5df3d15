"""The unrolled draft against plain references and against generation, and in every layout."""

import weakref

import numpy as np
import pytest
import torch

import k3train
from k3train import Generator, load_config
from k3train.config.parallel_checks import check_layout, world_size
from k3train.data.batch import NO_TARGET, Batch
from k3train.kernels.documents import Documents
from k3train.kernels.reference import loss as kernel_loss
from k3train.kernels.reference.loss import VocabShard
from k3train.model.generation.speculative import Proposal
from k3train.model.init import initialize
from k3train.model.shard import TensorShard
from k3train.parallel.mesh import Mesh
from k3train.parallel.sequence_layout import TokenLayout
from k3train.parallel.stage import MicroBatch
from k3train.posttrain.draft.acceptance import acceptance_loss
from k3train.posttrain.draft.attention import UnrolledAttention
from k3train.posttrain.draft.objective import AcceptanceObjective, draft_hidden_states
from k3train.posttrain.draft.train_module import DraftTrainModule
from tests.support.drafts import SIZES, random_drafter
from tests.support.layouts import beyond
from tests.support.numerics import error, new_model
from tests.support.ranks import assemble, on_ranks, snapshot

pytestmark = pytest.mark.xdist_group("draft")
CPU = torch.device("cpu")
UNROLL = 3


def test_the_loss_in_chunks_is_the_plain_one(monkeypatch):
    monkeypatch.setattr(kernel_loss, "_CHUNK_LOGITS", 3 * 2 * 11)
    torch.manual_seed(0)
    hidden = torch.randn(3, 9, 4, requires_grad=True)
    head = torch.randn(11, 4)
    places = torch.tensor([0, 2, 3, 7, 8])
    weights = torch.rand(2, 5)
    total, accepted = acceptance_loss(hidden, head, places, weights, VocabShard())
    probabilities = (hidden[:, places] @ head.T).softmax(-1)
    expected = torch.minimum(probabilities[:1].detach(), probabilities[1:]).sum(-1)
    plain = -(weights * expected.log()).sum()
    assert error(accepted, expected) < 1e-5 and error(total, plain) < 1e-5
    assert error(*(torch.autograd.grad(2 * x, hidden)[0] for x in (total, plain))) < 1e-5

    apart = torch.tensor([[[500.0]], [[-500.0]]], requires_grad=True)
    total, _ = acceptance_loss(apart, torch.tensor([[1.0], [-1]]), places[:1], weights[:1, :1], VocabShard())
    assert total.isfinite() and torch.autograd.grad(total, apart)[0].isfinite().all()


@pytest.mark.parametrize(
    ("layers", "size", "blocks"), [(93, 12, (1, 4, 8)), (8, 3, (1, 2, 3)), (4, 2, (1, 2)), (2, 4, (1,))]
)
def test_the_blocks_follow_the_depth(layers, size, blocks):
    sizes = [f"model.num_hidden_layers={layers}", f"model.attn_res_block_size={size}"]
    assert load_config("tiny-draft", sizes).model.draft_blocks == blocks


def test_before_tuning_the_draft_is_the_mtp_layer():
    model = new_model(*SIZES, "draft.tune=true")
    sources = torch.randn(5, 1, 6, 64).unbind()
    assert model.mtp.fuse(sources[:4], sources[4]).equal(sources[4])
    whole = model.mtp.feature_proj.weight
    initialize(
        {"mtp.feature_proj.weight": (rows := TensorShard(torch.ones(9, 192), (64, 192), (20, 0)))}, model.config, 0
    )
    assert rows.data.equal(whole[20:29])


def unrolled_logits(qat, documents):
    """[steps, tokens, V], for the documents in one row."""
    model = random_drafter(qat=qat)
    mesh = Mesh(load_config("tiny").parallel, CPU)
    mixer = model.mtp.layer.self_attn
    mixer.attend = UnrolledAttention(model.config, mesh.cp, mixer.attend)
    ids = np.concatenate(documents)[None]
    starts = np.concatenate([np.arange(len(document)) == 0 for document in documents])[None]
    micro = MicroBatch(
        Batch(ids, ids, starts, []), slice(1), TokenLayout(mesh, *ids.shape), AcceptanceObjective(UNROLL)
    )
    with torch.no_grad():
        sources = model.run_layers((model.embed_tokens(torch.from_numpy(ids)),), micro.documents)
        return model.lm_head(
            torch.cat([*draft_hidden_states(model, micro, sources, model.readout(sources)[0], UNROLL)])
        ).numpy()


@pytest.mark.parametrize("qat", [False, True])
def test_training_computes_what_generation_does(qat, monkeypatch):
    add = Proposal.add
    logits = []
    documents = []
    monkeypatch.setattr(Proposal, "add", lambda self, x: logits.append(x[0]) or add(self, x))
    generator = Generator(random_drafter(qat=qat), chunk=25)
    # So hot that the draft is often accepted.
    sequence = generator.add(list(range(58)), max_new_tokens=99, temperature=3.0)
    verify = Proposal.verify

    def note(self, x):
        documents.append(sequence.prompt + sequence.tokens + self.tokens[0, :-1].tolist())
        return verify(self, x)

    monkeypatch.setattr(Proposal, "verify", note)
    while len(documents) < 9:
        generator.step()
    assert {1, UNROLL + 1} <= set(np.diff(list(map(len, documents))))

    trained = torch.from_numpy(on_ranks(1, unrolled_logits, qat, documents)[0])
    ends = np.cumsum(list(map(len, documents)))
    ours = torch.stack([trained[step, end - UNROLL + step] for end in ends for step in range(UNROLL)])
    assert error(ours, torch.stack(logits)) < 1e-4


def the_batch():
    """Packed documents, with untrained stretches as in chat. A piece's last target lies beyond it."""
    random = np.random.default_rng(0)
    ids = random.integers(0, 250, (4, 16))
    starts = np.zeros((4, 16), bool)
    starts[:, 0] = starts[0, 9] = starts[1, [2, 3, 11]] = True
    targets = np.roll(ids, -1, 1)
    targets[0, :3] = targets[1, 10] = targets[2, 5:9] = targets[3] = NO_TARGET
    return Batch(ids, targets, starts, [])


def plain_gradients(model):
    """Each chain by itself, as one sequence through the MTP layer's ordinary attention."""
    batch = the_batch()
    losses = []
    chances = [[] for _ in range(UNROLL)]
    for ids, targets, starts in zip(batch.ids, batch.targets, batch.starts, strict=True):
        edges = np.flatnonzero(starts)[1:]
        for text, written in zip(np.split(ids, edges), np.split(targets >= 0, edges), strict=True):
            with torch.no_grad():
                sources = model.run_layers((model.embed_tokens(torch.tensor(text)[None]),), unbroken(len(text)))
                mix, hidden = model.readout(sources)
                p = model.lm_head(hidden[0]).softmax(-1)
            fused = torch.cat([sources[1], sources[2], mix], -1) @ model.mtp.feature_proj.weight.T
            for first in range(len(text)):
                features = fused[:, : first + 1]
                for step, place in enumerate(range(first + 1, min(first + 1 + UNROLL, len(text)))):
                    if written[first : place + 1].all():
                        own, hidden = model.mtp(features, sources[0][:, 1 : place + 1], unbroken(place))
                        features = torch.cat([features, own[:, -1:]], 1)
                        chance = torch.minimum(p[place], model.lm_head(hidden[0, -1]).softmax(-1)).sum()
                        losses.append(-chance.log())
                        chances[step].append(chance.item())
    (loss := torch.stack(losses).mean()).backward()
    gradients = {f"mtp.{name}": p.grad for name, p in model.mtp.named_parameters() if p.grad is not None}
    return gradients, loss.item(), 1 + np.cumprod([np.mean(each) for each in chances]).sum()


def unbroken(length):
    return Documents.from_cu_seqlens(None, 1, length, CPU)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    model = random_drafter()
    folder = tmp_path_factory.mktemp("drafter")
    k3train.save_model(model, folder)
    return folder, *plain_gradients(model)


def one_step(config):
    train_module = DraftTrainModule(config, Mesh(config.parallel, CPU))
    model = train_module.model
    rows = 4 // train_module.mesh.dp.size
    train_module.start()
    train_module.loader.batch = lambda _: the_batch().rows(
        rows * train_module.mesh.dp.rank, rows * (train_module.mesh.dp.rank + 1)
    )
    before = snapshot(model.weights | model.biases)
    recorded = []
    for name, module in model.modules(torch.nn.Module):
        if name.startswith("layers."):
            module.register_forward_hook(lambda *_: recorded.append(torch.is_grad_enabled()))
    seen = {}
    steps = weakref.WeakSet()
    attend = UnrolledAttention.__call__
    UnrolledAttention.__call__ = lambda self, *arguments: steps.add(arguments[3]) or attend(self, *arguments)
    measured = train_module.forward_backward()
    seen["gradients"] = snapshot(model.weights, model.gradients())
    line = train_module.optim_step(measured, start_time=0.0)
    assert recorded and not any(recorded)
    assert not steps, "the chains' latents outlive the step"
    assert all("/mtp." in name for name in train_module.optimizer.state() if name != "updates")
    return line, before, snapshot(model.weights | model.biases), seen["gradients"]


@pytest.mark.parametrize(
    "layout",
    [
        "train.micro_batch=2",
        "dp=2 ep=2 sharding=zero3 memory.residuals=recompute",
        "tp=2 cp=2 memory.mla=recompute memory.elementwise=recompute",
        "pp=2",
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in [
                "dp=4 replicas=2 sharding=zero1",
                "dp=2 ep=2 balanced_experts=true memory.gradients=host memory.optimizer=host",
                "cp=4 ep=2 memory.activations=offload",
                "tp=4 ep=4 memory.activations=recompute",
                "pp=2 dp=2 ep=2 schedule=zero_bubble sharding=zero3",
                "pp=2 tp=2 schedule=zero_bubble",
            ]
        ),
    ],
)
def test_every_layout_has_the_plain_gradient_and_leaves_the_model_alone(layout, reference, text_data):
    folder, expected, loss, length = reference
    settings = [setting if "." in setting else f"parallel.{setting}" for setting in layout.split()]
    common = [f"model.pretrained={folder}", f"data.sources=[{text_data}]", "data.seq_len=16", "train.global_batch=4"]
    config = load_config("tiny", [*common, "draft.tune=true", f"draft.unroll={UNROLL}", "optim.qk_clip=0.5", *settings])
    check_layout(config)
    lines, *states = zip(*on_ranks(world_size(config), one_step, config), strict=True)
    before, after, gradients = map(assemble, states)
    assert beyond(gradients, expected, 1e-4) == {}
    assert (lines[0]["loss"], lines[0]["accepted_length"]) == pytest.approx((loss, length), rel=1e-5)
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {*expected, "mtp.layer.block_sparse_moe.gate.e_score_correction_bias"}
