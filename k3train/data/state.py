"""The loader's resumable state: a short history of data settings, from which every step's global batch follows.

There is no cursor to save. A new phase begins whenever the sequence length, the batch size, the seed or the sources
change, and records how many tokens had been read from each source by then. `sampler` computes the rest from the step
number, so the state does not depend on the parallel layout.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from k3train.data.sampler import Mixture, Sampler, SamplerPhase, Span

# `Mixture` takes integer weights, so the weights are scaled to add up to about this.
_WEIGHT_UNITS = 1 << 32
# The `first_step` of a phase that was taken over from the run that this one began from. It has no steps in this run.
_INHERITED = 0


@dataclass(frozen=True)
class SourceWeight:
    """One source of a mixture. Checkpoints store these fields."""

    dataset: str  # Its fingerprint.
    tokens: int  # How many of its tokens are for training.
    weight: float
    path: str = field(compare=False)
    offset: int = field(default=0, compare=False)  # Tokens read from it before this phase.


@dataclass(frozen=True)
class MixturePhase:
    """The data settings from `first_step` until the next phase. Checkpoints store these fields.

    Two phases are equal if their settings are, wherever they begin.
    """

    first_step: int = field(compare=False)
    seq_len: int
    global_batch: int
    seed: int
    shares: tuple[SourceWeight, ...]  # The sources, with their weights.


def _mixture(sources: Sequence[SourceWeight]) -> Mixture:
    total = sum(source.weight for source in sources)
    return Mixture([max(1, round(source.weight / total * _WEIGHT_UNITS)) for source in sources])


class SourceSampler(Protocol):
    """Orders one source: `Sampler` for plain text, `PackedSampler` for conversations."""

    def sequence(self, offset: int) -> Iterable[Span]:
        """Returns the spans of the dataset that make the sequence that comes after `offset` tokens."""


def _plain_sampler(source: SourceWeight, phases: Sequence[SamplerPhase]) -> SourceSampler:
    return Sampler(source.tokens, phases)


class DataState:
    """All the mixture phases that a run has had or plans, and the batches that it skips.

    Each of `gaps` is a step and a count: that many batches are skipped before that step, as after a rollback.
    """

    def __init__(self, phases: Sequence[MixturePhase] = (), gaps: Sequence[tuple[int, int]] = ()) -> None:
        self.phases = list(phases)
        self.gaps = list(gaps)
        self._mixtures = [_mixture(phase.shares) for phase in phases]
        self._samplers: dict[tuple[int, int], SourceSampler] = {}  # By the indices of the phase and the source.

    @classmethod
    def from_json(cls, stored: list[dict[str, Any]], gaps: Sequence[tuple[int, int]] = ()) -> DataState:
        phases = [
            replace(MixturePhase(**phase), shares=tuple(SourceWeight(**source) for source in phase["shares"]))
            for phase in stored
        ]
        return cls(phases, gaps)

    def to_json(self, step: int) -> list[dict[str, Any]]:
        """Returns the phases that had begun by `step`, for a checkpoint."""
        return [asdict(phase) for phase in self.phases if phase.first_step <= step]

    def continued(self, phase: MixturePhase) -> DataState:
        """Returns this state with `phase` added, unless it changes nothing. Each source keeps its position."""
        if self.phases and self.phases[-1] == phase and self.phases[-1].first_step != _INHERITED:
            return self
        read = self.tokens_read(phase.first_step - 1)
        sources = tuple(replace(source, offset=read.get(source.dataset, 0)) for source in phase.shares)
        # A copy keeps the mixtures of the earlier phases, of which a batch ramp makes many.
        state = copy.copy(self)
        state.phases = [*self.phases, replace(phase, shares=sources)]
        state.gaps = list(self.gaps)
        state._mixtures = [*self._mixtures, _mixture(sources)]
        state._samplers = {}
        return state

    def inherited_at(self, step: int) -> DataState:
        """Returns the first state of a new run that starts from this one's `step`. Each source keeps its position."""
        inherited = [replace(phase, first_step=_INHERITED) for phase in self.phases if phase.first_step <= step]
        if not inherited:
            return DataState()
        read = self.tokens_read(step)
        # A last phase with all sources records where each one stands.
        sources = {s.dataset: replace(s, offset=read[s.dataset]) for phase in inherited for s in phase.shares}
        return DataState([*inherited, replace(inherited[-1], shares=tuple(sources.values()))])

    def _batches(self, phase: MixturePhase, step: int) -> int:
        """Returns how many of the phase's batches are used or skipped by the end of `step`."""
        if phase.first_step == _INHERITED:
            return 0
        skipped = sum(count for at, count in self.gaps if phase.first_step <= at <= step)
        return step - phase.first_step + 1 + skipped

    def tokens_read(self, step: int) -> dict[str, int]:
        """Returns how many tokens have been read from each dataset by the end of `step`, by its fingerprint."""
        read: dict[str, int] = {}
        last_steps = [phase.first_step - 1 for phase in self.phases[1:]] + [step]
        # A dataset's last phase has its position, as the offset there counts the phases before.
        for phase, mixture, last_step in reversed(list(zip(self.phases, self._mixtures, last_steps, strict=False))):
            if phase.first_step <= step and any(source.dataset not in read for source in phase.shares):
                sequences = self._batches(phase, min(last_step, step)) * phase.global_batch
                for source, count in zip(phase.shares, mixture.counts(sequences), strict=True):
                    read.setdefault(source.dataset, source.offset + count * phase.seq_len)
        return read

    def _index(self, step: int) -> int:
        return bisect.bisect_right(self.phases, step, key=lambda phase: phase.first_step) - 1

    def phase(self, step: int) -> MixturePhase:
        """Returns the phase that `step` belongs to."""
        return self.phases[self._index(step)]

    def comparable_since(self, step: int) -> int:
        """Returns the first step whose loss is comparable with that of `step`: since then only the batch has grown."""
        index = self._index(step)
        while index and self.phases[index - 1].first_step != _INHERITED:
            before, after = self.phases[index - 1 : index + 1]
            if before.global_batch > after.global_batch or replace(before, global_batch=after.global_batch) != after:
                break
            index -= 1
        return self.phases[index].first_step

    def sequence(
        self,
        step: int,
        row: int,
        make_sampler: Callable[[SourceWeight, Sequence[SamplerPhase]], SourceSampler] = _plain_sampler,
    ) -> tuple[SourceWeight, Iterable[Span]]:
        """Returns the source of a row of a step's global batch, and the spans of it that the row holds."""
        index = self._index(step)
        phase = self.phases[index]
        sequence_in_phase = (self._batches(phase, step) - 1) * phase.global_batch + row
        source_index, earlier = self._mixtures[index].deal(sequence_in_phase)
        source = phase.shares[source_index]
        key = (index, source_index)
        if key not in self._samplers:
            self._samplers[key] = make_sampler(source, self._sampler_phases(source.dataset, index))
        return source, self._samplers[key].sequence(source.offset + earlier * phase.seq_len)

    def _sampler_phases(self, dataset: str, last_index: int) -> list[SamplerPhase]:
        """Returns how a dataset was read in each phase up to `last_index`."""
        # The fingerprint enters the seed, so that sources of equal size are not read in lockstep. Its first 15
        # hex digits make 60 bits.
        return [
            SamplerPhase(source.offset, phase.seq_len, phase.seed ^ int(dataset[:15], 16))
            for phase in self.phases[: last_index + 1]
            for source in phase.shares
            if source.dataset == dataset
        ]
