"""Which node takes which ranks. Tensor and expert ranks are neighbours, so neighbours should share a switch.

A *team* is the shortest run of nodes that holds whole expert groups. This reads no clock, file or process.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from k3train.config.schema import ParallelConfig

Route = tuple[str, ...]  # The switches above a node, from the top down.
Routes = Mapping[str, Route]


def route_in(environment: Mapping[str, str]) -> Route:
    """Slurm tells each task, as ``spine.leaf.node`` or ``block.node``. The node's own name may have dots in it."""
    depth = environment.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").count(".")
    return tuple(environment.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:depth])


def team_size(parallel: ParallelConfig, ranks: int) -> int:
    """Where experts stay within a node, the ranks that share a sequence talk the most."""
    sizes = (math.lcm(group, ranks) // ranks for group in (parallel.ep, parallel.tp * parallel.cp))
    return next((size for size in sizes if size > 1), 1)


def split_groups(parallel: ParallelConfig, nodes: int, ranks: int) -> list[str]:
    """A warning for each axis whose groups touch more nodes than they should, with `ranks` on each."""

    def most_nodes(size: int) -> int:
        return max((first % ranks + size - 1) // ranks + 1 for first in range(0, nodes * ranks, size))

    tp = parallel.tp
    ep = parallel.ep
    warnings = []
    if most_nodes(tp) > 1:
        fitting = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
        warnings.append(
            f"parallel.tp={tp} does not divide a node's {ranks} ranks, so every layer's activations cross the network. "
            f"These stay within a node: {fitting}."
        )
    if (most := most_nodes(ep)) > (fewest := -(-ep // ranks)):
        warnings.append(
            f"parallel.ep={ep} spreads some expert groups over {most} nodes where {fewest} would hold one. "
            f"Choose one that divides a node's {ranks} ranks, or is a multiple of them."
        )
    return warnings


def seat(routes: Routes, before: Sequence[str | None], team: int) -> list[str]:
    """The node for each place. `routes` are the nodes at hand, in Slurm's order; `before` had the places last.

    A node that has trained never gives way to a spare, since it holds copies of the last checkpoint. It changes its
    place only if teams then span fewer switches, and its shards are then read from it by the node that needs them.
    """
    places = [name if name in routes else None for name in before]
    if not any(places):
        order = {name: index for index, name in enumerate(_by_switch(routes))}
        teams = sorted(_teams(list(order), routes, team), key=lambda members: _span(members, routes))
        chosen = sorted(
            (sorted(t, key=order.__getitem__) for t in teams[: len(places) // team]), key=lambda t: order[t[0]]
        )
        return [name for members in chosen for name in members]
    filled = _fill(places, routes, team)
    return _regroup(filled, places, routes, team) if None in places else filled


def _by_switch(routes: Routes) -> list[str]:
    first: dict[Route, int] = {}
    keys = {
        name: [first.setdefault(route[: depth + 1], len(first)) for depth in range(len(route))]
        for name, route in routes.items()
    }
    return sorted(routes, key=keys.__getitem__)


def _span(members: Iterable[str], routes: Routes) -> tuple[int, int]:
    """The lowest switches that they hang on, and the switches of all levels."""
    own = {routes[name] for name in members}
    return len(own), len({route[: depth + 1] for route in own for depth in range(len(route))})


def _teams(names: Sequence[str], routes: Routes, size: int) -> list[list[str]]:
    """As many as each lowest switch holds whole. What a switch has left goes to the one above it."""
    leaves: dict[Route, list[str]] = defaultdict(list)
    for name in names:
        leaves[routes[name]].append(name)
    teams = []
    left = []
    for members in leaves.values():
        whole = len(members) - len(members) % size
        teams += [members[at : at + size] for at in range(0, whole, size)]
        left += [members[whole:]] if members[whole:] else []
    for depth in reversed(range(max(map(len, leaves), default=0))):
        below: dict[Route, list[list[str]]] = defaultdict(list)
        for part in left:
            below[routes[part[0]][:depth]].append(part)
        left = []
        for parts in below.values():
            joined, rest = _join(parts, size)
            teams += joined
            left += rest
    return teams


def _join(parts: list[list[str]], size: int) -> tuple[list[list[str]], list[list[str]]]:
    """Teams from parts that are each too few, and the parts that remain. Two that fit exactly come first."""
    by_length: dict[int, list[list[str]]] = {length: [] for length in range(size)}
    for part in reversed(parts):
        by_length[len(part)].append(part)
    teams = []
    for length in range(1, size // 2 + 1):
        while by_length[size - length] and len(by_length[length]) > (2 * length == size):
            teams.append(by_length[length].pop() + by_length[size - length].pop())
    for _ in range(sum(length * len(alike) for length, alike in by_length.items()) // size):
        members: list[str] = []
        while lacking := size - len(members):
            lengths = [length for length, alike in by_length.items() if length and alike]
            part = by_length[next((length for length in lengths if length >= lacking), lengths[-1])].pop()
            members += part[:lacking]
            by_length[len(part[lacking:])].append(part[lacking:])
        teams.append(members)
    return teams, [part for alike in by_length.values() for part in alike if part]


def _fill(places: Sequence[str | None], routes: Routes, team: int) -> list[str]:
    """A spare that can make its switch's nodes a whole team comes first; then the nearest to the gap."""
    seated = set(places)
    spares = defaultdict[Route, list[str]](list)
    for name in routes:
        if name not in seated:
            spares[routes[name]].append(name)
    counts = Counter(routes[name] for name in places if name)
    filled = list(places)
    holes = [index for index, name in enumerate(places) if name is None]
    for done, index in enumerate(holes):
        mates = [routes[name] for name in filled[index - index % team :][:team] if name]
        near = Counter(route[:depth] for route in mates for depth in range(len(route) + 1))
        merits = {}
        for route, names in spares.items():
            lacking = team - counts[route] % team
            nearness = sum(near[route[:depth]] for depth in range(len(route) + 1))
            merits[route] = lacking <= min(len(names), len(holes) - done), -lacking, nearness
        route = max(merits, key=merits.__getitem__)
        filled[index] = spares[route].pop(0)
        counts[route] += 1
        if not spares[route]:
            del spares[route]
    return [name for name in filled if name]


def _regroup(places: list[str], before: Sequence[str | None], routes: Routes, team: int) -> list[str]:
    """Deals the teams that span switches anew, if that is better. A node keeps its place if its new team is there."""
    old = {at: places[at : at + team] for at in range(0, len(places), team)}
    old = {at: members for at, members in old.items() if _span(members, routes)[0] > 1}
    home = {name: at for at, members in old.items() for name in members}
    new = _teams(list(home), routes, team)

    def cost(teams: Iterable[list[str]]) -> list[int]:
        spans = [_span(members, routes) for members in teams]
        return [sum(lowest > 1 for lowest, _ in spans), *map(sum, zip(*spans, strict=True))]

    if cost(new) >= cost(old.values()):
        return places
    seated = set(before)
    homes = (Counter(home[name] for name in members if name in seated) for members in new)
    claims = [(-count, at, number) for number, counts in enumerate(homes) for at, count in counts.items()]
    moved = list(places)
    settled = dict[int, int]()
    unsettled = dict.fromkeys(range(len(new)))
    for _, at, number in sorted(claims):
        if at not in settled and number in unsettled:
            settled[at] = number
            del unsettled[number]
    settled |= zip([at for at in old if at not in settled], unsettled, strict=True)
    for at, members in old.items():
        coming = dict.fromkeys(new[settled[at]])
        newcomers = (name for name in coming if home[name] != at)
        moved[at : at + team] = [name if name in coming else next(newcomers) for name in members]
    return moved
