"""The short record of data settings from which every step's global batch follows."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from k3train.data.sampler import Mixture, Sampler, SamplerPhase, Span

_WEIGHT_UNITS = 1 << 32
_INHERITED = 0  # The first step of a period from the run that this one began from. It has no steps of its own.


@dataclass(frozen=True)
class SourceWeight:
    """One source in a mixture."""

    dataset: str  # Its fingerprint.
    tokens: int  # How many of its tokens are for training.
    weight: float
    path: str = field(compare=False)
    offset: int = field(default=0, compare=False)  # Tokens read from it before this period.


@dataclass(frozen=True)
class MixturePhase:
    """Settings that hold from `first_step` until the next period."""

    first_step: int = field(compare=False)
    seq_len: int
    global_batch: int
    seed: int
    shares: tuple[SourceWeight, ...]


def _blend(shares: Sequence[SourceWeight]) -> Mixture:
    total = sum(share.weight for share in shares)
    return Mixture([max(1, round(share.weight / total * _WEIGHT_UNITS)) for share in shares])


class RowAssignment(Protocol):
    def sequence(self, offset: int) -> Iterable[Span]: ...


def _by_tokens(share: SourceWeight, phases: Sequence[SamplerPhase]) -> RowAssignment:
    return Sampler(share.tokens, phases)


class DataState:
    """A gap is a step, and how many of its period's batches are passed over before it."""

    def __init__(self, periods: Sequence[MixturePhase] = (), gaps: Sequence[tuple[int, int]] = ()) -> None:
        self.periods = list(periods)
        self.gaps = list(gaps)
        self._blends = [_blend(period.shares) for period in periods]
        self._orders: dict[tuple[int, int], RowAssignment] = {}

    @classmethod
    def from_json(cls, periods: list[dict[str, Any]], gaps: Sequence[tuple[int, int]] = ()) -> DataState:
        return cls(
            [replace(MixturePhase(**p), shares=tuple(SourceWeight(**s) for s in p["shares"])) for p in periods], gaps
        )

    def to_json(self, step: int) -> list[dict[str, Any]]:
        """The periods that had begun by `step`."""
        return [asdict(period) for period in self.periods if period.first_step <= step]

    def continued(self, period: MixturePhase) -> DataState:
        """This history with `period` in force from its first step. Each source goes on from where it stood."""
        if self.periods and self.periods[-1] == period and self.periods[-1].first_step != _INHERITED:
            return self
        read = self.tokens_read(period.first_step - 1)
        shares = tuple(replace(share, offset=read.get(share.dataset, 0)) for share in period.shares)
        return DataState([*self.periods, replace(period, shares=shares)], self.gaps)

    def handed_down(self, step: int) -> DataState:
        """The history of a new run that begins from this one's `step`. Each source goes on from where it stood."""
        periods = [replace(period, first_step=_INHERITED) for period in self.periods if period.first_step <= step]
        if not periods:
            return DataState()
        read = self.tokens_read(step)
        shares = {s.dataset: replace(s, offset=read[s.dataset]) for period in periods for s in period.shares}
        return DataState([*periods, replace(periods[-1], shares=tuple(shares.values()))])

    def _batches(self, period: MixturePhase, step: int) -> int:
        """How many of the period's batches are used or passed over by the end of `step`."""
        if period.first_step == _INHERITED:
            return 0
        passed_over = sum(count for at, count in self.gaps if period.first_step <= at <= step)
        return step - period.first_step + 1 + passed_over

    def tokens_read(self, step: int) -> dict[str, int]:
        """By dataset, after `step` steps."""
        read: dict[str, int] = {}
        ends = [period.first_step - 1 for period in self.periods[1:]] + [step]
        for period, blend, end in zip(self.periods, self._blends, ends, strict=False):
            if period.first_step <= step:
                sequences = self._batches(period, min(end, step)) * period.global_batch
                counts = blend.counts(sequences)
                read |= {s.dataset: s.offset + n * period.seq_len for s, n in zip(period.shares, counts, strict=True)}
        return read

    def _index(self, step: int) -> int:
        return bisect.bisect_right(self.periods, step, key=lambda period: period.first_step) - 1

    def period(self, step: int) -> MixturePhase:
        return self.periods[self._index(step)]

    def sequence(
        self, step: int, row: int, order: Callable[[SourceWeight, Sequence[SamplerPhase]], RowAssignment] = _by_tokens
    ) -> tuple[SourceWeight, Iterable[Span]]:
        """The source of a row of a step's global batch, and the stretches of it that the row holds."""
        index = self._index(step)
        period = self.periods[index]
        source, earlier = self._blends[index].deal((self._batches(period, step) - 1) * period.global_batch + row)
        share = period.shares[source]
        if (index, source) not in self._orders:
            phases = [
                # The dataset's own seed keeps sources of one size from being read in lockstep.
                SamplerPhase(s.offset, p.seq_len, p.seed ^ int(s.dataset[:15], 16))
                for p in self.periods[: index + 1]
                for s in p.shares
                if s.dataset == share.dataset
            ]
            self._orders[index, source] = order(share, phases)
        return share, self._orders[index, source].sequence(share.offset + earlier * period.seq_len)
