"""The short record of data settings from which every step's global batch follows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from k3train.data.order import Order, Phase, Span

_WEIGHT_UNITS = 1 << 32


@dataclass(frozen=True)
class Share:
    """One source in a mixture."""

    dataset: str  # Its fingerprint.
    tokens: int  # How many of its tokens are for training.
    weight: float
    path: str = field(compare=False)
    offset: int = field(default=0, compare=False)  # Tokens read from it before this period.


@dataclass(frozen=True)
class Period:
    """Settings that hold from `first_step` until the next period."""

    first_step: int = field(compare=False)
    seq_len: int
    global_batch: int
    seed: int
    shares: tuple[Share, ...]


class _Blend:
    """Deals sequences to sources by halving the list, so that any stretch has each one's share to within a few."""

    def __init__(self, weights: Sequence[float]) -> None:
        total = sum(weights)
        self._sums = [0, *itertools.accumulate(max(1, round(weight / total * _WEIGHT_UNITS)) for weight in weights)]

    def _to_the_left(self, count: int, low: int, middle: int, high: int) -> int:
        left, both = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return (count * left + both // 2) // both

    def deal(self, index: int) -> tuple[int, int]:
        """The source of a sequence, and how many it gave before."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._to_the_left(index, low, middle, high)
            if self._to_the_left(index + 1, low, middle, high) > before:
                high, index = middle, before
            else:
                low, index = middle, index - before
        return low, index

    def counts(self, total: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [total]
        middle = (low + high) // 2
        left = self._to_the_left(total, low, middle, high)
        return self.counts(left, low, middle) + self.counts(total - left, middle, high)


class History:
    def __init__(self, periods: Sequence[Period] = ()) -> None:
        self.periods = list(periods)
        self._blends = [_Blend([share.weight for share in period.shares]) for period in periods]
        self._orders: dict[tuple[int, int], Order] = {}

    @classmethod
    def from_json(cls, periods: list[dict[str, Any]]) -> History:
        return cls([replace(Period(**p), shares=tuple(Share(**share) for share in p["shares"])) for p in periods])

    def to_json(self, step: int) -> list[dict[str, Any]]:
        """The periods that had begun by `step`."""
        return [asdict(period) for period in self.periods if period.first_step <= step]

    def continued(self, period: Period) -> History:
        """This history with `period` in force from its first step. Each source goes on from where it stood."""
        if self.periods and self.periods[-1] == period:
            return self
        read = self.tokens_read(period.first_step - 1)
        shares = tuple(replace(share, offset=read.get(share.dataset, 0)) for share in period.shares)
        return History([*self.periods, replace(period, shares=shares)])

    def tokens_read(self, step: int) -> dict[str, int]:
        """By dataset, after `step` steps."""
        read: dict[str, int] = {}
        ends = [period.first_step - 1 for period in self.periods[1:]] + [step]
        for period, blend, end in zip(self.periods, self._blends, ends, strict=False):
            if period.first_step <= step:
                sequences = (min(end, step) - period.first_step + 1) * period.global_batch
                counts = blend.counts(sequences, 0, len(period.shares))
                read |= {s.dataset: s.offset + n * period.seq_len for s, n in zip(period.shares, counts, strict=True)}
        return read

    def _index(self, step: int) -> int:
        return bisect.bisect_right(self.periods, step, key=lambda period: period.first_step) - 1

    def period(self, step: int) -> Period:
        return self.periods[self._index(step)]

    def sequence(self, step: int, row: int) -> tuple[Share, list[Span]]:
        """The source of a row of a step's global batch, and the stretches of it that the row holds."""
        index = self._index(step)
        period = self.periods[index]
        source, earlier = self._blends[index].deal((step - period.first_step) * period.global_batch + row)
        share = period.shares[source]
        if (index, source) not in self._orders:
            phases = [
                # The dataset's own seed keeps sources of one size from being read in lockstep.
                Phase(s.offset, p.seq_len, p.seed ^ int(s.dataset[:15], 16))
                for p in self.periods[: index + 1]
                for s in p.shares
                if s.dataset == share.dataset
            ]
            self._orders[index, source] = Order(share.tokens, phases)
        return share, self._orders[index, source].sequence(share.offset + earlier * period.seq_len)
