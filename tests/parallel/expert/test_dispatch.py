import itertools
import weakref

import pytest

from k3train.parallel.expert import plan
from k3train.parallel.nodes import ranks_per_node
from tests.support.experts import TwoLayers, expert_mesh
from tests.support.ranks import on_ranks

WIDE = "model.num_experts=24", "model.num_experts_per_token=5"


def every_routing(node_sizes, tokens):
    for node_ranks in node_sizes:
        mesh = expert_mesh(node_ranks)
        for balanced, favoured in itertools.product((False, True), ((), (7, 20), range(1, 6))):
            layers = TwoLayers(mesh, *WIDE, balanced=balanced, favoured=favoured)
            layers.forward(tokens)
            layers.backward()
            layers.assert_equal()


@pytest.mark.parametrize(
    ("node_sizes", "tokens"),
    [
        ((1, 2, 4), [9, 0, 1, 14]),
        pytest.param((2, 3, 4), [5, 5, 0, 0, 0, 7], marks=pytest.mark.slow),
    ],
)
def test_any_nodes_and_any_routing_give_the_gradients_of_one_process(node_sizes, tokens):
    on_ranks(len(tokens), every_routing, node_sizes, tokens)


def all_to_one_rank():
    loads = {}
    for node_ranks, balanced in ((4, False), (4, True), (2, True), (1, True)):
        layers = TwoLayers(expert_mesh(node_ranks), balanced=balanced, favoured=(2, 3))
        layers.forward([9] * 4)
        loads[node_ranks, balanced] = layers.split.dispatch.take_load()
    return loads


def test_a_hot_ranks_work_is_shared_within_its_node_only():
    loads = on_ranks(4, all_to_one_rank)
    assert {case: [rank[case] for rank in loads] for case in loads[0]} == {
        (4, False): [0, 4, 0, 0],
        (4, True): [1, 1, 1, 1],
        (2, True): [2, 2, 0, 0],
        (1, True): [0, 4, 0, 0],
    }


class Recording:
    """A transport of the user's own. It logs the exchanges of rows that are `width` wide, and of replicas."""

    def __init__(self, group, log, name, width=32):
        self.begin = group.begin_all_to_all
        self.log = log
        self.name = name
        self.width = width

    def begin_all_to_all(self, x, send, receive):
        arriving, wait = self.begin(x, send, receive)
        if x.ndim == 3:
            self.log.append("start replicas")
        if x.shape[1:] != (self.width,):
            return arriving, wait
        self.log.append(f"start {self.name}")
        return arriving, lambda: (wait(), self.log.append(f"wait {self.name}"))


def order_of_a_pass():
    mesh = expert_mesh(2)
    log = []
    mesh.ep_across_nodes.begin_all_to_all = Recording(mesh.ep_across_nodes, log, "across").begin_all_to_all
    layers = TwoLayers(mesh, balanced=True, favoured=(2, 3), transport=Recording(mesh.ep_in_node, log, "within"))
    layers.split.shared_experts.down_proj.register_forward_hook(lambda *_: log.append("shared"))
    layers.split.shared_experts.down_proj.register_full_backward_pre_hook(lambda *_: log.append("shared"))

    stacks = []
    feed_forward = layers.split.experts.feed_forward

    def note(x, weights, counts, *matrices):
        stacks.append(weakref.ref(matrices[0].untyped_storage()))
        y = feed_forward(x, weights, counts, *matrices)
        if len(stacks) == 2:
            y.register_hook(lambda _: log.append("experts"))
        return y

    layers.split.experts.feed_forward = note
    read_later = plan.read_later

    def logged_read(x):
        read = read_later(x)
        return lambda: (log.append("read"), read())[1]

    plan.read_later = logged_read
    layers.forward([9] * 4)
    assert [stack() is not None for stack in stacks] == [True, False], "replicas are freed"
    log.append("|")
    layers.backward()
    layers.assert_equal()
    return ", ".join(log).split(", |, ")


def test_the_network_hops_run_beside_compute_and_the_host_reads_once():
    for forward, backward in on_ranks(4, order_of_a_pass):
        assert forward.split(", ") == [
            *("read", "start across", "shared", "wait across", "start within", "wait within"),
            *("start replicas", "start replicas", "start replicas"),
            *("start within", "wait within", "start across", "wait across"),
        ]
        assert backward.split(", ") == [
            *("start across", "start across", *["start replicas"] * 3, "wait across"),  # The gradient, then the tokens.
            *("start within", "wait across", "start within", "wait within"),
            *("experts", "wait within", *["start replicas"] * 3),  # The last are the replicas' gradients.
            *("start within", "wait within", "start across", "shared", "wait across"),
        ]


@pytest.mark.parametrize(
    ("hosts", "ranks"), [("aaaa", 4), ("aabb", 2), ("abab", 1), ("aaaabb", 2), ("aaab", 1), ("aabbaa", 2), ("a", 1)]
)
def test_a_node_is_the_largest_block_that_never_spans_two_hosts(hosts, ranks):
    assert ranks_per_node(hosts) == ranks
