"""Finds the nodes whose link has failed, by trying nodes in pairs. It reads no clock, file or process."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

Pair = tuple[str, str]
# Has all these pairs exchange data at once, and gives those that could not. No node is in two of them.
TryPairs = Callable[[Sequence[Pair]], Collection[Pair]]
_MOST_WITNESS_ROUNDS = 3


@dataclass(frozen=True)
class LinkDiagnosis:
    bad: dict[str, list[str]]  # Each node at fault, with the peers that it did not reach.
    is_general: bool = False  # So many pairs fail that the network is at fault, and no node.

    @property
    def has_passed(self) -> bool:
        return not (self.bad or self.is_general)


def pairs_of_round(names: Sequence[str], number: int) -> list[Pair]:
    """A round of a tournament in which each node meets every other. In the first, most pairs are far apart."""
    seats: list[str | None] = [*names, None] if len(names) % 2 else [*names]
    shift = number % (len(seats) - 1)
    moving = seats[1:]
    seats = [seats[0], *moving[shift:], *moving[:shift]]
    pairs = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
    return [(one, other) for one, other in pairs if one is not None and other is not None]


def find_bad_links(
    names: Sequence[str], rounds: Iterable[int], try_pairs: TryPairs, doubted: Collection[str] = ()
) -> LinkDiagnosis:
    """Tries the `rounds` until a pair fails, and then finds which of its nodes is at fault.

    Each of its nodes meets a witness from outside the pairs that failed, and then the pair is tried again.
    Where nothing tells two apart, it is one that is `doubted`, or the later.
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
    witnesses = sorted(set(names) - set(suspects), key=lambda node: (node not in has_passed, node))
    if len(names) > 2 and len(suspects) > _MOST_WITNESS_ROUNDS * len(witnesses):
        return LinkDiagnosis({}, is_general=True)

    unreached: dict[str, str] = {}  # The witness of each suspect that has failed with it too.
    for at in range(0, len(suspects), len(witnesses)) if witnesses else ():
        unreached |= failing(list(zip(suspects[at:], witnesses, strict=False)))
    failed = failing(failed)  # The cut may have healed.
    if failed and witnesses and not has_passed:
        return LinkDiagnosis({}, is_general=True)

    place = {node: index for index, node in enumerate(names)}
    bad: dict[str, list[str]] = {}
    for pair in failed:
        proven = [node for node in pair if unreached.get(node) in has_passed]
        likelier = max(pair, key=lambda node: (node not in has_passed, node in doubted, place[node]))
        for node in proven or [likelier]:
            bad[node] = [peer for peer in pair if peer != node] + ([unreached[node]] if node in unreached else [])
    return LinkDiagnosis({}, is_general=True) if 2 * len(bad) > len(names) else LinkDiagnosis(bad)
