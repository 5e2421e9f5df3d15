"""One optimizer step of the real trainer against the published formulas, block by block."""

import math

import numpy as np
import pytest
import torch

from k3train import load_config
from k3train.model.hf.names import model_shapes
from k3train.model.mla import MLA
from k3train.optim import muon_plan
from k3train.optim.lr_schedule import learning_rate
from k3train.optim.muon import newton_schulz
from k3train.optim.muon_plan import plan_rounds
from k3train.optim.param_groups import param_groups
from tests.support.numerics import error
from tests.support.ranks import new_module, on_ranks
from tests.support.training import quick

LR = 0.01
DECAY = 0.1


def orthogonalized(matrix):
    """Applies the Newton-Schulz polynomial to the singular values, in float64."""
    u, s, v = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ v


def blocks_of(name, tensor):
    """Returns Muon's blocks of one of tiny's weights: it has heads of 16, a shared key of 8 and a latent of 16."""
    if ".experts." in name:
        return list(tensor)
    rows = {"q_b_proj": [16, 8] * 4, "kv_b_proj": [16] * 8, "kv_a_proj_with_mqa": [16, 8]}
    rows |= dict.fromkeys(["q_proj", "k_proj", "v_proj", "g_proj", "f_b_proj"], [16] * 4)
    return list(tensor.split(rows.get(name.split(".")[-2], len(tensor))))


def two_steps_against_references(config):
    module = new_module(config)
    module.start()
    weights = {name: shard.data for name, shard in module.model.weights.items()}
    copies = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in weights.items()}
    plain = {n for n, t in weights.items() if t.ndim == 1 or "conv1d" in n or "res_proj" in n}
    decayed = {n for n in weights if n.startswith(("embed_tokens", "lm_head")) or n.endswith(".b_proj.weight")}
    groups = [{"params": [copies[n] for n in names], "weight_decay": d} for names, d in ((plain, 0), (decayed, DECAY))]
    adam = torch.optim.AdamW(groups, LR, (0.9, 0.95), 1e-8)
    momentum = {}
    for _ in range(2):
        module.forward_backward()
        generator = torch.Generator().manual_seed(len(momentum))
        before = {n: t.clone() for n, t in weights.items()}
        for name, gradient in module.model.gradients().items():
            copies[name].grad = gradient.normal_(generator=generator).clone()
        norm = torch.nn.utils.clip_grad_norm_(copies.values(), 1.0)
        assert module.optimizer.step(LR).grad_norm == pytest.approx(norm.item(), rel=1e-5)
        adam.step()
        for name in weights.keys() - plain - decayed:
            momentum[name] = 0.95 * momentum.get(name, 0) + copies[name].grad
            ahead = copies[name].grad + 0.95 * momentum[name]
            for weight, block in zip(blocks_of(name, copies[name].data), blocks_of(name, ahead), strict=True):
                weight -= LR * (0.2 * math.sqrt(max(block.shape)) * orthogonalized(block) + DECAY * weight)
        for name, tensor in weights.items():
            assert error(tensor - before[name], copies[name] - before[name]) < 1e-3, name


def test_muon_adamw_and_clipping(text_data, tmp_path):
    on_ranks(1, two_steps_against_references, quick(tmp_path, text_data, "optim.qk_clip=null"))


def deepspeeds_updates(gradients):
    from deepspeed.runtime.zero.muon.original_muon import muon_update

    momentum = torch.zeros_like(gradients[0])
    return [muon_update(g.clone(), momentum, ns_method="standard", num_heads=4) for g in gradients]


def muon_against_deepspeed(config):
    module = new_module(config)
    name = "layers.0.self_attn.q_proj.weight"
    module.start()
    torch.manual_seed(0)
    weight = module.model.weights[name].data
    gradients = list(torch.randn(3, 64, 64))
    for gradient, theirs in zip(gradients, deepspeeds_updates(gradients), strict=True):
        before = weight.clone()
        others = {key: torch.randn_like(shard.data) for key, shard in module.model.weights.items()}
        module.optimizer.muon.step(others | {name: gradient.clone()}, 1.0)
        # DeepSpeed works in bfloat16 and scales in another way, so only the direction of each head is compared.
        assert torch.cosine_similarity((before - weight).view(4, -1), theirs.view(4, -1)).min() > 0.999
        assert torch.cosine_similarity(newton_schulz(gradient[None], 5).view(4, -1), theirs.view(4, -1)).max() < 0.97


def test_per_head_muon_agrees_with_deepspeed(text_data, tmp_path):
    on_ranks(1, muon_against_deepspeed, quick(tmp_path, text_data, "optim.weight_decay=0"))


def peaks_before_and_after(config):
    module = new_module(config)
    peaks = []
    module.start()
    ((name, layer),) = module.model.modules(MLA)
    shared_key = module.model.weights[f"{name}.kv_a_proj_with_mqa.weight"].data
    before = shared_key.clone()
    for _ in range(2):
        module.forward_backward()
        peaks.append(layer.peak_scores.tolist())
        module.optimizer.step(0.0)
    assert torch.equal(before, shared_key)
    return peaks


def test_qk_clip_brings_exactly_the_heads_above_the_threshold_down_to_it(text_data, tmp_path):
    def peaks(threshold):
        settings = ["model.initializer_range=0.3", "train.balancing=off", f"optim.qk_clip={threshold}"]
        return on_ranks(1, peaks_before_and_after, quick(tmp_path, text_data, *settings))[0]

    unclipped = peaks(1e9)[0]
    threshold = sum(sorted(unclipped)[1:3]) / 2
    assert peaks(threshold)[1] == pytest.approx([min(peak, threshold) for peak in unclipped], rel=1e-5)


def test_schedules():
    def rates(*overrides):
        settings = load_config("tiny", ["optim.lr=1", *overrides]).optim
        return [learning_rate(settings, 1000, step) for step in (1, 10, 505, 800, 900, 1000)]

    cosine = rates()
    assert [*cosine[:3], cosine[-1]] == pytest.approx([0.1, 1, 0.55, 0.1])
    assert rates("optim.schedule=wsd", "optim.min_lr_ratio=0") == pytest.approx([0.1, 1, 1, 1, 0.5, 0])
    assert rates("optim.schedule=constant", "optim.warmup_steps=0") == [1] * 6
    assert rates("optim.warmup_steps=2000")[-1] == 0.5


def test_each_block_has_one_owner_and_the_work_is_even(monkeypatch):
    monkeypatch.setattr(muon_plan, "ROUND_VALUES", 1 << 18)
    model = load_config("small").model
    ranks = 16
    shapes = model_shapes(model)
    rows = param_groups(model, shapes).muon
    slices = {name: np.array([[[0, size] for size in shapes[name]]] * ranks) for name in rows}
    for name, bounds in slices.items():  # Two replicas of eight shards.
        edges = np.linspace(0, shapes[name][0], 9).astype(int)
        bounds[:, 0] = np.tile(np.stack([edges[:-1], edges[1:]], 1), (2, 1))
    plans = [plan_rounds(slices, rows, rank) for rank in range(ranks)]
    jobs = [job for rounds, _ in plans for current in rounds for job in current.owned]
    for name in rows:
        assert sorted(row for t in jobs if t.name == name for row in range(t.start, t.stop)) == list(
            range(shapes[name][0])
        )
    assert plans[0][1].max() < 1.1 * plans[0][1].mean()
    for rank, (rounds, _) in enumerate(plans):
        for number, current in enumerate(rounds):
            sizes = [(job.stop - job.start) * math.prod(shapes[job.name][1:]) for job in current.owned]
            assert len(sizes) == 1 or sum(sizes) <= 1 << 18
            assert sum(math.prod(transfer.size) for transfer in current.fetches) == sum(sizes)
            for transfer in current.fetches:
                assert (transfer.job, rank, transfer.offset) in [
                    (m.job, m.peer, m.offset) for m in plans[transfer.peer][0][number].supplies
                ]


@pytest.mark.parametrize(("ranks", "replicas"), [(16, 1), (16, 8), (4096, 2)])
def test_no_rank_holds_more_than_a_round_at_once(ranks, replicas, monkeypatch):
    """One matrix is too large to divide, and far too large to send to all its replicas at once."""
    limit = 1 << 22
    monkeypatch.setattr(muon_plan, "ROUND_VALUES", limit)
    shapes = {f"heads.{n}": (4096, 512) for n in range(40)} | {f"whole.{n}": (4096, 2048) for n in range(9)}
    rows = {name: (4096 if name.startswith("whole") else 128,) for name in shapes}
    edges = np.linspace(0, 4096, ranks // replicas + 1).astype(int)
    held = np.tile(np.stack([edges[:-1], edges[1:]], 1), (replicas, 1))
    slices = {name: np.stack([held, np.tile([0, shape[1]], (ranks, 1))], 1) for name, shape in shapes.items()}

    def values(transfers):
        return sum(math.prod(transfer.size) for transfer in transfers)

    for rank in (0, 5, ranks - 1):
        rounds, _ = plan_rounds(slices, rows, rank)
        assert sum(values(r.updates) for r in rounds) == sum(map(math.prod, shapes.values())) * replicas // ranks
        for current in rounds:
            most = 4096 * 2048 if any(job.name.startswith("whole") for job in current.owned) else limit
            assert values(current.updates) <= limit and values(current.fetches) <= most
            for wave in range(current.waves):
                assert (
                    values(transfer for transfer in current.returns if transfer.replica % current.waves == wave) <= most
                )
