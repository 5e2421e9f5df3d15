"""Finding the nodes whose link has failed."""

import itertools

import pytest

from k3train.launch.supervisor.link_search import find_bad_links, pairs_of_round


def named(count):
    return [f"node{number}" for number in range(count)]


def search(names, is_cut, rounds=range(3), doubted=()):
    tried = []

    def try_pairs(pairs):
        nodes = [node for pair in pairs for node in pair]
        assert len(nodes) == len(set(nodes))
        tried.append(pairs)
        return [pair for pair in pairs if is_cut(set(pair))]

    return find_bad_links(names, rounds, try_pairs, doubted), tried


@pytest.mark.parametrize("count", [2, 3, 4, 7, 8])
def test_in_a_tournament_each_node_meets_every_other_once(count):
    names = named(count)
    met = [sorted(pair) for number in range(count - 1 + count % 2) for pair in pairs_of_round(names, number)]
    assert sorted(met) == [list(pair) for pair in itertools.combinations(names, 2)]


@pytest.mark.parametrize("count", [3, 4, 5, 8, 9])
def test_one_cut_node_is_found_wherever_it_is(count):
    for cut in named(count):
        verdict, _ = search(named(count), lambda pair, cut=cut: cut in pair, range(1 + count % 2))
        assert list(verdict.bad) == [cut]


def test_among_512_nodes_a_sound_network_takes_one_round_and_a_cut_rack_three():
    names = named(512)
    verdict, tried = search(names, lambda _: False, range(1))
    assert verdict.has_passed and len(tried) == 1
    rack = {*names[96:112], names[511 - 96]}  # Two of them meet each other in the first round.
    verdict, tried = search(names, lambda pair: bool(pair & rack))
    assert set(verdict.bad) == rack and len(tried) <= 3


def test_a_path_that_fails_between_two_sound_nodes_costs_one_of_them():
    for cut in itertools.combinations(named(4), 2):
        verdict, _ = search(named(4), lambda pair, cut=cut: pair == set(cut))
        assert len(verdict.bad) == 1 and set(verdict.bad) < set(cut)


@pytest.mark.parametrize("count", [3, 4, 5, 64, 513])
def test_a_network_that_is_down_blames_no_node_and_is_soon_known(count):
    verdict, tried = search(named(count), lambda _: True)
    assert verdict.is_general and not verdict.bad and len(tried) <= 4


@pytest.mark.parametrize("count", [2, 3, 4, 7])
@pytest.mark.parametrize("failures", [1, 2, 3])
def test_a_network_that_heals_during_the_search_blames_no_node(count, failures):
    calls = itertools.count()
    verdict = find_bad_links(named(count), range(1), lambda pairs: pairs if next(calls) < failures else [])
    assert not verdict.bad or (count == 2 and failures > 1)


def test_of_two_nodes_the_one_that_has_failed_before_is_blamed():
    assert search(named(2), lambda _: True)[0].bad == {"node1": ["node0"]}
    assert search(named(2), lambda _: True, doubted={"node0"})[0].bad == {"node0": ["node1"]}
