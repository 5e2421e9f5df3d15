import weakref

import pytest
import torch

from k3train import load_config
from k3train.config.memory import MemoryConfig
from k3train.parallel.activations.policies import MemoryPolicy, apply_memory_policy
from k3train.parallel.expert.dispatch import ExpertParallel
from k3train.parallel.expert.plan import balanced_quota
from k3train.parallel.mesh import Mesh
from tests.support.numerics import error, new_model
from tests.support.ranks import on_ranks

RANKS = 4


@pytest.mark.parametrize(("ranks", "experts"), [(2, 2), (4, 8), (7, 21), (64, 896)])
def test_the_plan_is_exact_and_each_rank_has_one_donor(ranks, experts):
    torch.manual_seed(0)
    for skew in [0, 0.1, 1, 3, 100] * 10:
        share = 32 * experts // ranks
        pairs = torch.multinomial((skew * torch.randn(experts)).softmax(0), ranks * share, True).bincount(
            minlength=experts
        )
        quota = balanced_quota(pairs, ranks)
        assert (quota >= 0).all() and quota.sum(0).equal(pairs) and quota.sum(1).tolist() == [share] * ranks
        donors = (quota.view(ranks, ranks, -1).sum(2) > 0).fill_diagonal_(False)
        assert donors.sum(1).max() <= 1
    assert balanced_quota(torch.full((experts,), 5), ranks).count_nonzero() == experts


def test_the_plan_never_waits_for_the_device():
    assert balanced_quota(torch.empty(896, dtype=torch.long, device="meta"), 64).shape == (64, 896)


class Recording:
    """A transport of the user's own."""

    def __init__(self, group, log):
        self.group = group
        self.log = log

    def begin_all_to_all(self, *arguments):
        arriving, wait = self.group.begin_all_to_all(*arguments)
        self.log.append("start")
        return arriving, lambda: (wait(), self.log.append("wait"))


def all_to_one_rank(balanced):
    mesh = Mesh(load_config("tiny", [f"parallel.dp={RANKS}", f"parallel.ep={RANKS}"]).parallel, torch.device("cpu"))
    log = []
    whole, split = (new_model("model.initializer_range=0.2").layers["1"].block_sparse_moe for _ in range(2))
    mine = slice(2 * mesh.ep.rank, 2 * mesh.ep.rank + 2)
    for layer in (whole, split):
        layer.gate.e_score_correction_bias[2:4] = 10
    for name, stack in list(split.experts.named_parameters()):
        setattr(split.experts, name, torch.nn.Parameter(stack.detach()[mine].clone()))
    split.dispatch = ExpertParallel(mesh.ep, 8, balanced=balanced, transport=Recording(mesh.ep, log))
    split.shared_experts.register_forward_hook(lambda *_: log.append("shared"))
    split.shared_experts.up_proj.weight.register_hook(lambda _: log.append("shared"))

    stacks = []
    feed_forward = split.experts.feed_forward

    def note_stack(x, weights, counts, w1, w2, w3):
        stacks.append(weakref.ref(w1.untyped_storage()))
        return feed_forward(x, weights, counts, w1, w2, w3)

    split.experts.feed_forward = note_stack
    policy = MemoryPolicy(MemoryConfig(dispatch="keep"))
    apply_memory_policy(split, policy)

    torch.manual_seed(0)
    x, d_y = torch.randn(2, RANKS, 9, 64)
    expected = whole(x)
    output = policy.run_stage(split, x[mesh.ep.rank])
    assert [stack() is not None for stack in stacks] == ([True, False] if balanced else [True]), "replicas are freed"
    expected.backward(d_y)
    output.backward(d_y[mesh.ep.rank])
    assert error(output, expected[mesh.ep.rank]) < 1e-5
    for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
        if name.startswith("experts."):
            assert error(mesh.ep.stack(ours.grad).flatten(0, 1), theirs.grad) < 1e-5, name
        else:
            assert error(mesh.ep.all_reduce(ours.grad), theirs.grad) < 1e-5, name
    assert log[:5] == log[-5:] == ["start", "start", "shared", "wait", "wait"]
    return split.dispatch.take_load()


@pytest.mark.parametrize(("balanced", "loads"), [(False, [0, 4, 0, 0]), (True, [1, 1, 1, 1])])
def test_every_token_to_one_ranks_experts(balanced, loads):
    assert on_ranks(RANKS, all_to_one_rank, balanced) == loads
