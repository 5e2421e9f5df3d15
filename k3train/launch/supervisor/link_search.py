"""Finds the nodes whose network link has failed, by testing nodes in pairs. It reads no clock, file or process."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

Pair = tuple[str, str]
# Has all these pairs exchange data at once, and returns those that could not. No node is in two of them.
TryPairs = Callable[[Sequence[Pair]], Collection[Pair]]
_MOST_CROSS_CHECK_ROUNDS = 3


@dataclass(frozen=True)
class LinkDiagnosis:
    """The result of a search for failed links."""

    bad: dict[str, list[str]]  # Each node at fault, with the peers that it did not reach.
    is_general: bool = False  # So many pairs fail that the network is at fault, and no node.

    @property
    def has_passed(self) -> bool:
        return not (self.bad or self.is_general)


def pairs_of_round(names: Sequence[str], number: int) -> list[Pair]:
    """Returns round `number` of a round-robin tournament among the nodes. In the first, most pairs are far apart."""
    # The circle method: one node stays, the others rotate, and opposite nodes are paired. None is a bye.
    circle: list[str | None] = [*names, None] if len(names) % 2 else [*names]
    shift = number % (len(circle) - 1)
    moving = circle[1:]
    circle = [circle[0], *moving[shift:], *moving[:shift]]
    pairs = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
    return [(one, other) for one, other in pairs if one is not None and other is not None]


def find_bad_links(
    names: Sequence[str], rounds: Iterable[int], try_pairs: TryPairs, doubted: Collection[str] = ()
) -> LinkDiagnosis:
    """Tests the pairs of each of the `rounds` until some fail, and then finds which node of each is at fault.

    Each node of a failed pair is tested with a third node from outside those pairs, and then the pair is tested again.
    If nothing tells its two nodes apart, the one that is `doubted` is blamed, or else the later in `names`.
    """
    has_passed: set[str] = set()

    def failing(pairs: Sequence[Pair]) -> list[Pair]:
        found = set(try_pairs(pairs))
        has_passed.update(node for pair in pairs if pair not in found for node in pair)
        return [pair for pair in pairs if pair in found]

    failed = next(filter(None, (failing(pairs_of_round(names, number)) for number in rounds)), [])
    if not failed:
        return LinkDiagnosis({})
    suspects = [node for pair in failed for node in pair]
    third_nodes = sorted(set(names) - set(suspects), key=lambda node: (node not in has_passed, node))
    # Each third node tests one suspect at a time. If that would take too many rounds, the whole network is blamed.
    if len(names) > 2 and len(suspects) > _MOST_CROSS_CHECK_ROUNDS * len(third_nodes):
        return LinkDiagnosis({}, is_general=True)

    unreached: dict[str, str] = {}  # For each suspect that has failed with a third node too, that node.
    if third_nodes:
        for first in range(0, len(suspects), len(third_nodes)):
            unreached |= failing(list(zip(suspects[first:], third_nodes, strict=False)))
    failed = failing(failed)  # The cut may have healed.
    if failed and third_nodes and not has_passed:
        return LinkDiagnosis({}, is_general=True)

    place = {node: index for index, node in enumerate(names)}
    bad: dict[str, list[str]] = {}
    for pair in failed:
        # A node is proven bad if it has also failed with a third node that has passed with another.
        proven = [node for node in pair if unreached.get(node) in has_passed]
        likelier = max(pair, key=lambda node: (node not in has_passed, node in doubted, place[node]))
        for node in proven or [likelier]:
            bad[node] = [peer for peer in pair if peer != node] + ([unreached[node]] if node in unreached else [])
    return LinkDiagnosis({}, is_general=True) if 2 * len(bad) > len(names) else LinkDiagnosis(bad)
