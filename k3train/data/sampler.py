"""The order in which one source's tokens are read. It is arithmetic: no table grows with the corpus.

An epoch rotates the corpus by a seeded amount and permutes it in large blocks. That stream is cut into sequences,
the sequences are divided into up to 4,096 lanes of neighbours, and each round takes the next sequence of every
lane, in a fresh order. So successive sequences come from all over the corpus, and yet what remains of an epoch is
at most one stretch a lane. When the length changes, those stretches are cut anew: nothing is repeated or skipped.

The results are part of the checkpoint format. Any change here changes the data of every run that resumes.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Span = tuple[int, int]  # start, stop
BLOCK = 1 << 24
_LANE_TOKENS = 1 << 14
_FEWEST_LANES = 64
_MOST_LANES = 4096
_MASK = 2**64 - 1


def _scramble(x: int) -> int:
    """The finaliser of SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def salted(seed: int, salt: int) -> int:
    return _scramble(_scramble(seed) + salt)


def permuted(index: int, size: int, key: int) -> int:
    """`index` under a seeded permutation of 0 to `size` − 1: a Feistel network, repeated until it lands in range."""
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left = index >> half
        right = index & mask
        for turn in range(4):
            left, right = right, left ^ _scramble(key + (right << 2) + turn) & mask
        index = left << half | right
        if index < size:
            return index


class Mixture:
    """Deals sequences to sources by halving the list, so that any stretch has each one's share to within a few.

    After as many as the weights add up to, each has had exactly its weight.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._sums = [0, *itertools.accumulate(weights)]

    def _to_the_left(self, count: int, low: int, middle: int, high: int) -> int:
        left = self._sums[middle] - self._sums[low]
        both = self._sums[high] - self._sums[low]
        return (count * left + both // 2) // both

    def deal(self, index: int) -> tuple[int, int]:
        """The source of a sequence, and how many it gave before."""
        low = 0
        high = len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._to_the_left(index, low, middle, high)
            if self._to_the_left(index + 1, low, middle, high) > before:
                high = middle
                index = before
            else:
                low = middle
                index = index - before
        return low, index

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` each source gives."""
        return self._counts(total, 0, len(self._sums) - 1)

    def _counts(self, total: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [total]
        middle = (low + high) // 2
        left = self._to_the_left(total, low, middle, high)
        return self._counts(left, low, middle) + self._counts(total - left, middle, high)


@dataclass(frozen=True)
class SamplerPhase:
    """From `offset` tokens read onward, sequences have this length and this seed orders them."""

    offset: int
    seq_len: int
    seed: int


class _Stretches:
    """Stretches of one epoch's stream, taken as one."""

    def __init__(self, spans: Sequence[Span], epoch: int, seed: int) -> None:
        self.spans = spans
        self.epoch = epoch
        self.seed = seed
        self._starts = [0, *itertools.accumulate(stop - start for start, stop in spans)]
        self.length = self._starts[-1]

    def cut(self, start: int, stop: int) -> Iterator[Span]:
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[index + 1])
            shift = self.spans[index][0] - self._starts[index]
            yield start + shift, end + shift
            index = index + 1
            start = end


class _Lanes:
    """The whole sequences of some stretches, after `head` tokens that complete the sequence before."""

    def __init__(self, stretches: _Stretches, head: int, phase: SamplerPhase) -> None:
        self._head = head
        self._seq_len = phase.seq_len
        self._key = salted(phase.seed, 2 * stretches.epoch)
        sequences = (stretches.length - head) // phase.seq_len
        self._count = max(1, min(sequences, _MOST_LANES, max(_FEWEST_LANES, stretches.length // _LANE_TOKENS)))
        self._rounds, self._longer = divmod(sequences, self._count)

    def _place(self, lane: int, depth: int) -> int:
        return self._head + (lane * self._rounds + min(lane, self._longer) + depth) * self._seq_len

    def _lane(self, depth: int, turn: int) -> int:
        return permuted(turn, self._count if depth < self._rounds else self._longer, salted(self._key, depth))

    def start(self, position: int) -> int:
        """Where the sequence begins that is read after `position` tokens."""
        depth, turn = divmod((position - self._head) // self._seq_len, self._count)
        return self._place(self._lane(depth, turn), depth)

    def unread(self, position: int, length: int) -> list[Span]:
        depth, turns = divmod((position - self._head) // self._seq_len, self._count)
        ahead = {self._lane(depth, turn) for turn in range(turns)}
        lanes = [(self._place(n, depth + (n in ahead)), self._place(n + 1, 0)) for n in range(self._count)]
        return [*lanes, (self._place(self._count, 0), length)]


class Sampler:
    """The sequences of a source of `tokens` tokens in the last of `phases`."""

    def __init__(self, tokens: int, phases: Sequence[SamplerPhase]) -> None:
        self._tokens = tokens
        self._phase = phases[0]
        self._rest = _Stretches([(0, tokens)], 0, self._phase.seed)
        for phase in phases[1:]:
            if (phase.seq_len, phase.seed) != (self._phase.seq_len, self._phase.seed):
                stretches, position = self._locate(phase.offset - self._phase.offset)
                unread = self._lanes(stretches, position).unread(position, stretches.length)
                spans = [span for start, stop in unread for span in stretches.cut(start, stop)]
                self._rest = _Stretches(spans, stretches.epoch, stretches.seed)
                self._phase = phase

    def _locate(self, read: int) -> tuple[_Stretches, int]:
        """The epoch that the phase has reached after `read` tokens, and how far into it."""
        if read < self._rest.length:
            return self._rest, read
        later, position = divmod(read - self._rest.length, self._tokens)
        return _Stretches([(0, self._tokens)], self._rest.epoch + 1 + later, self._phase.seed), position

    def _lanes(self, stretches: _Stretches, position: int) -> _Lanes:
        return _Lanes(stretches, position % self._phase.seq_len, self._phase)

    def sequence(self, offset: int) -> list[Span]:
        """The stretches of the corpus that make the sequence read after `offset` tokens."""
        read = offset - self._phase.offset
        wanted = self._phase.seq_len
        spans: list[Span] = []
        while wanted:
            stretches, start = self._locate(read)
            length = min(wanted, stretches.length - start)
            if length == self._phase.seq_len:
                start = self._lanes(stretches, start).start(start)
            for span in stretches.cut(start, start + length):
                spans += self._in_corpus(span, salted(stretches.seed, 2 * stretches.epoch + 1))
            read = read + length
            wanted = wanted - length
        return spans

    def _in_corpus(self, span: Span, key: int) -> Iterator[Span]:
        start, stop = span
        blocks = self._tokens // BLOCK
        while start < stop:
            block, inside = divmod(start, BLOCK)
            place = ((permuted(block, blocks, key) if block < blocks else block) * BLOCK + inside + key) % self._tokens
            length = min(stop - start, BLOCK - inside, self._tokens - place)
            yield place, place + length
            start += length
