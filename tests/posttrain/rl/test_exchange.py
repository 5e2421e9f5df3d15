import torch
import torch.distributed as dist

from k3train.config.parallel import ParallelConfig
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.exchange import send_rollouts
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout
from tests.support.ranks import on_ranks

RANKS = 6
PAIRS = [(source, target) for source in range(RANKS) for target in range(RANKS) if (source + 2 * target) % 5]


def _exchange():
    mesh = Mesh(ParallelConfig(dp=RANKS), torch.device("cpu"))
    peers = set()
    post = dist.batch_isend_irecv
    dist.batch_isend_irecv = lambda operations: peers.update(each.peer for each in operations) or post(operations)
    leaving = [(to, Rollout(PromptRef(source, 0, 0, None), to)) for source, to in PAIRS if source == mesh.dp.rank]
    for to, rollout in leaving:
        rollout.append_context(range(100 * to))
    assert send_rollouts(mesh, []) == []
    return [(r.prompt_ref.serial, r.answer, len(r.tokens)) for r in send_rollouts(mesh, leaving)], peers


def test_rollouts_reach_any_rank_by_way_of_a_few_peers():
    for rank, (arrived, peers) in enumerate(on_ranks(RANKS, _exchange)):
        assert arrived == [(source, to, 100 * to) for source, to in PAIRS if to == rank]
        assert peers == {(rank + hop) % RANKS for hop in (1, 2, 4, -1, -2, -4)}
