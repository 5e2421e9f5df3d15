"""Which node takes which ranks."""

import itertools
import random
from collections import Counter

import pytest

from k3train.config.parallel import ParallelConfig
from k3train.launch.job_environment import route_in
from k3train.launch.supervisor.topology import assign_slots, nodes_per_group, split_groups
from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder
from tests.support.cluster import started_cluster
from tests.support.commands import events, k3, submission
from tests.support.jobs import Submitted


def routes_of(text):
    """A node's name begins with its switch's."""
    return {name: ("top", name[0]) for name in text.split()}


def switches(order, routes, group_size):
    return [len({routes[name] for name in order[at : at + group_size]}) for at in range(0, len(order), group_size)]


def test_without_a_topology_ranks_follow_the_nodes_order_and_a_spare_takes_the_very_place():
    routes = dict.fromkeys("abcdef", ())
    assert assign_slots(routes, [None] * 4, 2) == list("abcd")
    del routes["b"]
    assert assign_slots(routes, list("abcd"), 2) == list("aecd")


def test_teams_keep_to_a_switch_and_the_odd_nodes_are_the_spares():
    routes = routes_of("c1 a1 b1 a2 b2 a3")
    assert assign_slots(routes, [None] * 4, 2) == ["a1", "a2", "b1", "b2"]


def test_what_a_switch_has_left_is_joined_under_the_nearest_switch_above():
    routes = {"a": ("top", "x", "1"), "b": ("top", "y", "2"), "c": ("top", "x", "3"), "d": ("top", "y", "4")}
    assert assign_slots(routes, [None] * 4, 2) == list("acbd")


def test_the_spare_on_the_lost_nodes_switch_is_taken_and_no_other_node_moves():
    routes = routes_of("a2 b1 b2 b3 c1 a3")
    assert assign_slots(routes, ["a1", "a2", "b1", "b2"], 2) == ["a3", "a2", "b1", "b2"]


def test_nodes_change_places_where_that_saves_switches_but_none_is_sent_away():
    assert assign_slots(routes_of("a2 a3 b1 c1 b2"), ["a1", "a2", "a3", "b1"], 2) == ["a3", "a2", "b2", "b1"]
    # Two spares could make a whole group, but a2 holds copies of the checkpoint.
    assert assign_slots(routes_of("a2 b1 b2 c1 c2"), ["a1", "a2", "b1", "b2"], 2) == ["c1", "a2", "b1", "b2"]


@pytest.mark.parametrize("seed", range(4))
def test_as_many_teams_as_can_be_are_on_one_switch_through_any_losses(seed):
    generator = random.Random(seed)
    for _ in range(60):
        group_size = generator.randint(1, 6)
        groups = generator.randint(1, 6)
        spares = generator.randint(0, 5)
        leaves = [generator.randrange(generator.randint(1, 8)) for _ in range(group_size * groups + spares)]
        routes = {f"n{n}": ("top", f"spine{leaf % 2}", f"leaf{leaf}") for n, leaf in enumerate(leaves)}

        def most(names, group_size=group_size, groups=groups, routes=routes):
            return min(groups, sum(count // group_size for count in Counter(map(routes.get, names)).values()))

        order = assign_slots(routes, [None] * group_size * groups, group_size)
        assert switches(order, routes, group_size).count(1) == most(routes)
        while len(routes) > len(order):
            count = min(generator.randint(1, 2), len(routes) - len(order), len(order))
            before = order
            lost = generator.sample(order, count)
            for name in lost:
                del routes[name]
            order = assign_slots(routes, before, group_size)
            kept = set(before) - set(lost)
            assert len(set(order)) == len(before) and kept <= set(order) <= set(routes)
            choices = itertools.combinations(set(routes) - kept, len(lost))
            assert switches(order, routes, group_size).count(1) == max(most([*kept, *choice]) for choice in choices)
            assert assign_slots(routes, order, group_size) == order


def test_slurms_word_on_a_nodes_switches():
    tree = {"SLURM_TOPOLOGY_ADDR": "s0.s[1-2].n1.site.org", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.switch.node"}
    assert route_in(tree) == ("s0", "s[1-2]")
    assert route_in({"SLURM_TOPOLOGY_ADDR": "n1.site", "SLURM_TOPOLOGY_ADDR_PATTERN": "node"}) == route_in({}) == ()


@pytest.mark.parametrize(
    ("layout", "group_size", "warned"),
    [
        ({"tp": 4, "ep": 64}, 8, []),
        ({"tp": 8, "cp": 4, "ep": 8}, 4, []),
        ({"ep": 28}, 7, []),
        ({"ep": 14}, 7, ["parallel.ep=14"]),
        ({"tp": 16}, 2, ["parallel.tp=16"]),
        ({"tp": 3}, 3, ["parallel.tp=3"]),
    ],
)
def test_groups_that_cross_nodes_needlessly_are_named(layout, group_size, warned):
    parallel = ParallelConfig(**layout)
    assert nodes_per_group(parallel, 8) == group_size
    assert [warning.split()[0] for warning in split_groups(parallel, 336, 8)] == warned


def test_tensor_ranks_on_two_nodes_get_a_warning_before_the_queue(text_data, tmp_path):
    done = k3(*submission(tmp_path / "run", text_data, "parallel.tp=2"), "--dry-run")
    assert "warning: parallel.tp=2" in done.stderr and done.stdout.startswith("#!/bin/bash")


@pytest.mark.slow
def test_a_real_job_is_placed_by_its_switches_also_after_a_power_cut(text_data, tmp_path, monkeypatch):
    tree = ["SwitchName=a Nodes=node[1,3,4]", "SwitchName=b Nodes=node2", "SwitchName=top Switches=a,b"]
    run = tmp_path / "run"
    with started_cluster(4, TOPOLOGY="\n".join(tree)) as cluster:
        cluster.use(monkeypatch)
        local = f"checkpoint.local_dir={cluster.local}", "checkpoint.local_every_steps=1"
        job = Submitted(cluster, run, text_data, "slurm.spare_nodes=2", "parallel.ep=2", *local)
        job.trains_again()
        cluster.cut_power("node3")
        cluster.declare_down("node3")
        job.trains_again()
    first, second = ((attempt_folder(RunDir(run), number) / "nodes.txt").read_text() for number in (1, 2))
    assert first == "node1\trank 0\ttop.a\nnode3\trank 1\ttop.a\n" and second == first.replace("node3", "node4")
    assert events(run, "resume")[0]["tier"] == "local"
