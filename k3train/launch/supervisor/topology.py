"""Assigns nodes to ranks by the network's topology. It reads no clock, file or process.

Tensor-parallel and expert-parallel ranks have neighbouring numbers, so neighbouring nodes should share a switch. A
*slot* is a node's position in the order of ranks. A *group* is the shortest run of slots that holds whole
expert-parallel groups. A node's *route* is the switches above it, from the top down to its *leaf* switch.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from k3train.config.parallel import ParallelConfig
from k3train.launch.job_environment import Route

Routes = Mapping[str, Route]  # By node.


def nodes_per_group(parallel: ParallelConfig, ranks: int) -> int:
    """Returns how many nodes, of `ranks` ranks each, make a group.

    Where experts stay within a node, the ranks that share a sequence communicate the most, and they set the size
    instead.
    """
    sizes = (math.lcm(group, ranks) // ranks for group in (parallel.ep, parallel.tp * parallel.cp))
    return next((size for size in sizes if size > 1), 1)


def split_groups(parallel: ParallelConfig, nodes: int, ranks: int) -> list[str]:
    """Returns a warning for each of ``tp`` and ``ep`` whose process groups span more nodes than they should."""

    def most_nodes(size: int) -> int:
        """Returns the most nodes that any process group of `size` consecutive ranks touches."""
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
    most = most_nodes(ep)
    fewest = math.ceil(ep / ranks)
    if most > fewest:
        warnings.append(
            f"parallel.ep={ep} spreads some expert groups over {most} nodes where {fewest} would hold one. "
            f"Choose one that divides a node's {ranks} ranks, or is a multiple of them."
        )
    return warnings


def assign_slots(routes: Routes, before: Sequence[str | None], group_size: int) -> list[str]:
    """Returns the node for each slot.

    `routes` are the available nodes, in Slurm's order. `before` are the slots' nodes in the last attempt, or all None.

    A node that has trained is never replaced by a spare, since it holds copies of the last checkpoint. It changes its
    slot only if groups then span fewer switches, and the node that needs its shards then reads them from it.
    """
    slots = [name if name in routes else None for name in before]
    if not any(slots):  # No node has a slot to keep, so take the groups that span the fewest switches.
        order = {name: index for index, name in enumerate(_sorted_by_switch(routes))}
        groups = sorted(_form_groups(list(order), routes, group_size), key=lambda members: _span(members, routes))
        chosen = [sorted(members, key=order.__getitem__) for members in groups[: len(slots) // group_size]]
        chosen.sort(key=lambda members: order[members[0]])
        return [name for members in chosen for name in members]
    filled = _fill_gaps(slots, routes, group_size)
    return _regroup(filled, slots, routes, group_size) if None in slots else filled


def _sorted_by_switch(routes: Routes) -> list[str]:
    """Returns the nodes with those of one switch side by side, and switches in the order of their first nodes."""
    first: dict[Route, int] = {}
    keys = {
        name: [first.setdefault(route[: depth + 1], len(first)) for depth in range(len(route))]
        for name, route in routes.items()
    }
    return sorted(routes, key=keys.__getitem__)


def _span(members: Iterable[str], routes: Routes) -> tuple[int, int]:
    """Returns how many leaf switches the nodes are attached to, and how many switches of all levels are above them."""
    own = {routes[name] for name in members}
    return len(own), len({route[: depth + 1] for route in own for depth in range(len(route))})


def _form_groups(names: Sequence[str], routes: Routes, size: int) -> list[list[str]]:
    """Splits the nodes into groups of `size`, from the bottom of the switch tree up.

    Each leaf switch forms as many whole groups as it can. Its leftover nodes are joined with others under the next
    switch up.
    """
    leaves: dict[Route, list[str]] = defaultdict(list)
    for name in names:
        leaves[routes[name]].append(name)
    groups = []
    left = []
    for members in leaves.values():
        whole = len(members) - len(members) % size
        groups += [members[at : at + size] for at in range(0, whole, size)]
        if members[whole:]:
            left.append(members[whole:])
    for depth in reversed(range(max(map(len, leaves), default=0))):
        below: dict[Route, list[list[str]]] = defaultdict(list)
        for part in left:
            below[routes[part[0]][:depth]].append(part)
        left = []
        for parts in below.values():
            joined, rest = _join_leftovers(parts, size)
            groups += joined
            left += rest
    return groups


def _join_leftovers(parts: list[list[str]], size: int) -> tuple[list[list[str]], list[list[str]]]:
    """Forms groups from parts that are each too small. Returns the groups, and the parts that remain.

    Two parts that fit exactly are joined first.
    """
    by_length: dict[int, list[list[str]]] = {length: [] for length in range(size)}
    for part in reversed(parts):
        by_length[len(part)].append(part)
    groups = []
    for length in range(1, size // 2 + 1):
        needed = 2 if 2 * length == size else 1  # Two halves come from the same list.
        while by_length[size - length] and len(by_length[length]) >= needed:
            groups.append(by_length[length].pop() + by_length[size - length].pop())
    # Fill each further group from the shortest part that completes it, or else the longest. A part's rest goes back.
    for _ in range(sum(length * len(alike) for length, alike in by_length.items()) // size):
        members: list[str] = []
        while lacking := size - len(members):
            lengths = [length for length, alike in by_length.items() if length and alike]
            part = by_length[next((length for length in lengths if length >= lacking), lengths[-1])].pop()
            members += part[:lacking]
            by_length[len(part[lacking:])].append(part[lacking:])
        groups.append(members)
    return groups, [part for alike in by_length.values() for part in alike if part]


def _fill_gaps(slots: Sequence[str | None], routes: Routes, group_size: int) -> list[str]:
    """Fills each empty slot with a spare.

    A spare that can complete a whole group under its switch is preferred, and then the one nearest to the slot's group.
    """
    assigned = set(slots)
    spares = defaultdict[Route, list[str]](list)
    for name in routes:
        if name not in assigned:
            spares[routes[name]].append(name)
    counts = Counter(routes[name] for name in slots if name)
    filled = list(slots)
    gaps = [index for index, name in enumerate(slots) if name is None]
    for done, index in enumerate(gaps):
        neighbours = [routes[name] for name in filled[index - index % group_size :][:group_size] if name]
        # How many of the group's nodes are under each switch. A spare is nearer the more switches it shares with them.
        near = Counter(route[:depth] for route in neighbours for depth in range(len(route) + 1))
        scores = {}
        for route, names in spares.items():
            lacking = group_size - counts[route] % group_size
            nearness = sum(near[route[:depth]] for depth in range(len(route) + 1))
            scores[route] = lacking <= min(len(names), len(gaps) - done), -lacking, nearness
        route = max(scores, key=scores.__getitem__)
        filled[index] = spares[route].pop(0)
        counts[route] += 1
        if not spares[route]:
            del spares[route]
    return [name for name in filled if name]


def _regroup(slots: list[str], before: Sequence[str | None], routes: Routes, group_size: int) -> list[str]:
    """Forms the groups that span several switches anew, and returns the new slots if that spans fewer.

    Each new group takes the position where most of its nodes were, and a node keeps its slot if its new group is there.
    """
    # A group's position is its first slot. `home` is the position of each node's old group.
    old = {at: slots[at : at + group_size] for at in range(0, len(slots), group_size)}
    old = {at: members for at, members in old.items() if _span(members, routes)[0] > 1}
    home = {name: at for at, members in old.items() for name in members}
    new = _form_groups(list(home), routes, group_size)

    def cost(groups: Iterable[list[str]]) -> list[int]:
        """Returns how many groups span several leaf switches, and then the sums of their spans."""
        spans = [_span(members, routes) for members in groups]
        return [sum(lowest > 1 for lowest, _ in spans), *map(sum, zip(*spans, strict=True))]

    if cost(new) >= cost(old.values()):
        return slots
    assigned = set(before)
    homes = (Counter(home[name] for name in members if name in assigned) for members in new)
    # The new group with the most nodes at a position has the first claim to it.
    claims = [(-count, at, number) for number, counts in enumerate(homes) for at, count in counts.items()]
    moved = list(slots)
    settled: dict[int, int] = {}  # The number of the new group that takes each position.
    unsettled = dict.fromkeys(range(len(new)))
    for _, at, number in sorted(claims):
        if at not in settled and number in unsettled:
            settled[at] = number
            del unsettled[number]
    settled |= zip([at for at in old if at not in settled], unsettled, strict=True)
    for at, members in old.items():
        coming = dict.fromkeys(new[settled[at]])
        newcomers = (name for name in coming if home[name] != at)
        moved[at : at + group_size] = [name if name in coming else next(newcomers) for name in members]
    return moved
