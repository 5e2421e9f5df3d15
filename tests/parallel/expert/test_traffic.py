"""A token crosses the network once for each node that holds any of its experts."""

import pytest
import torch
import torch.distributed as dist

from k3train.parallel.expert.plan import Placement, count_rows
from k3train.planner.dry_run.routing import even_sizes
from tests.support.experts import TwoLayers, expert_mesh
from tests.support.namespaces import bytes_on_link, join_on, linked_hosts
from tests.support.ranks import on_ranks

LATENT = 1024
TOKENS = 256
SIZES = f"model.routed_expert_hidden_size={LATENT}", "model.num_experts=16", "model.num_experts_per_token=6"


def bytes_and_rows(balanced):
    mesh = expert_mesh()
    assert (mesh.ep_across_nodes.size, mesh.ep_in_node.size) == (2, 2), "the hosts are found without a setting"
    assert mesh.ep_across_nodes.spans_nodes and not mesh.ep_in_node.spans_nodes
    layers = TwoLayers(mesh, *SIZES, balanced=balanced, favoured=[0])
    dist.barrier()
    before = bytes_on_link()
    dist.barrier()
    layers.forward([TOKENS] * 4)
    layers.backward()
    dist.barrier()
    crossed = bytes_on_link() - before
    dist.barrier()
    layers.assert_equal(1e-4)
    ids, _ = layers.whole.gate(layers.x)
    is_remote = ids // 8 != torch.arange(4 * TOKENS)[:, None] // (2 * TOKENS)
    return crossed, int(is_remote.any(1).sum()), int(is_remote.sum())


@pytest.mark.parametrize("balanced", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_bytes_on_a_real_link_are_one_row_for_each_token_and_node(balanced):
    with linked_hosts() as hosts:
        crossed, rows, pairs = on_ranks(4, bytes_and_rows, balanced, join=join_on(hosts))[0]
    # The dispatch, the combine, the gradient of each, and the repeated dispatch. No borrowed expert crosses.
    assert 1 <= crossed / (5 * rows * LATENT * 4) < 1.02
    assert pairs > 2.5 * rows


@pytest.mark.parametrize(("ep", "times_fewer"), [(16, 8.0), (32, 4.0), (64, 2.3), (128, 1.5)])
def test_k3s_rows_on_the_network_are_those_that_a_rehearsal_assumes(ep, times_fewer):
    torch.manual_seed(0)
    tokens = 4096
    ids = torch.rand(tokens, 896).topk(16).indices
    placement = Placement(896, nodes=ep // 8, node_ranks=8, rank=0, balanced=False)
    to_nodes, to_ranks = count_rows(ids, placement).tensor_split([placement.nodes])
    assert (ids >= placement.node_slots).sum() / to_nodes[1:].sum() == pytest.approx(times_fewer, abs=0.06)

    across_nodes, in_node, quota = even_sizes(tokens, 16, placement, imbalance=1, borrowed=None)
    assert sum(across_nodes.send) == pytest.approx(int(to_nodes.sum()), rel=0.01)
    assert sum(in_node.receive) == pytest.approx(int(to_ranks.sum()), rel=0.01)
    assert quota.sum(1).tolist() == [ids.numel()] * 8
