import pytest
import torch

from k3train.parallel.expert.quota import balanced_quota


@pytest.mark.parametrize(("nodes", "ranks", "experts"), [(1, 2, 2), (3, 4, 8), (2, 7, 21), (4, 8, 224), (1, 64, 896)])
def test_the_quota_is_even_in_each_node_and_each_rank_has_one_donor(nodes, ranks, experts):
    torch.manual_seed(0)
    for skew in [0, 0.1, 1, 3, 100] * 10:
        chosen = torch.multinomial((skew * torch.randn(nodes * experts)).softmax(0), 32 * nodes * experts, True)
        pairs = chosen.bincount(minlength=nodes * experts).view(nodes, experts)
        quota = balanced_quota(pairs, ranks)
        assert (quota >= 0).all() and quota.sum(1).equal(pairs)
        assert (quota.sum(2).amax(1) - quota.sum(2).amin(1)).max() <= 1
        donors = (quota.view(nodes, ranks, ranks, -1).sum(3) > 0) & ~torch.eye(ranks, dtype=torch.bool)
        assert donors.sum(2).max() <= 1
    assert balanced_quota(torch.full((experts,), 5), ranks).count_nonzero() == experts


def test_the_quota_never_waits_for_the_device():
    assert balanced_quota(torch.empty(4, 224, dtype=torch.long, device="meta"), 8).shape == (4, 8, 224)
