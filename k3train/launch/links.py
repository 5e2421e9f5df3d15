"""Finds the nodes whose link has failed, by trying nodes in pairs. It reads no clock, file or process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

Pair = tuple[str, str]
# Has all these pairs exchange data at once, and gives those that could not. No node is in two of them.
TryPairs = Callable[[Sequence[Pair]], Collection[Pair]]


@dataclass(frozen=True)
class Verdict:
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
) -> Verdict:
    """Tries the `rounds` until a pair fails, and then finds which of its nodes is at fault.

    No node is blamed for a single failure. Where nothing tells two apart, it is one that is `doubted`, or the later.
    """
    passes: Counter[str] = Counter()

    def failing(pairs: Sequence[Pair]) -> list[Pair]:
        found = set(try_pairs(pairs)) if pairs else set()
        passes.update(node for pair in pairs if pair not in found for node in pair)
        return [pair for pair in pairs if pair in found]

    failed = next(filter(None, (failing(pairs_of_round(names, number)) for number in rounds)), [])
    if not failed:
        return Verdict({})

    # Each suspect meets a node that has not failed, for as long as there are such nodes to meet.
    suspects = [node for pair in failed for node in pair]
    others = sorted(set(names) - set(suspects), key=lambda node: (-passes[node], node))
    if not others and len(suspects) > 2:
        return Verdict({}, is_general=True)
    for at in range(0, len(suspects) if others else 0, max(len(others), 1)):
        failed += failing(list(zip(suspects[at:], others, strict=False)))
    if len(names) > 2 and not passes:
        return Verdict({}, is_general=True)

    place = {node: index for index, node in enumerate(names)}
    bad: dict[str, list[str]] = {}

    def blame(pairs: list[Pair], least_failures: int) -> list[Pair]:
        """Blames the fewest nodes that explain the pairs, and gives the pairs that are left."""
        while pairs:
            failures = Counter(node for pair in pairs for node in pair)
            worst = max(failures, key=lambda node: (failures[node], -passes[node], node in doubted, place[node]))
            if failures[worst] < least_failures:
                break
            bad[worst] = [node for pair in pairs if worst in pair for node in pair if node != worst]
            pairs = [pair for pair in pairs if worst not in pair]
        return pairs

    blame(failing(blame(failed, 2)), 1)
    return Verdict({}, is_general=True) if 2 * len(bad) > len(names) else Verdict(bad)
