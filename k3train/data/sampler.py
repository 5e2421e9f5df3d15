"""Shuffles and mixes sources by arithmetic alone, so that any step can be found at once and no table grows.

`Mixture` picks the source of each sequence, and `Sampler` picks the sequence's tokens within a source of plain text:

- An epoch rotates the corpus by a seeded amount, and permutes it in large blocks.
- The result is cut into sequences, which are divided into up to 4,096 streams of consecutive sequences.
- Each round takes the next sequence of every stream, with the streams in a new order.

So successive sequences come from all over the corpus, and yet the unread rest of an epoch is at most one span for each
stream. When the sequence length changes, those spans are cut anew, and no token is repeated or skipped.

The results are part of the checkpoint format. Any change here changes the data of every run that resumes.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Span = tuple[int, int]  # start, stop
BLOCK = 1 << 24  # The tokens in a block of the epoch's permutation.
_STREAM_TOKENS = 1 << 14  # The tokens in a stream, as far as the limits on the number of streams allow.
_MIN_STREAMS = 64
_MAX_STREAMS = 4096
# Arithmetic wraps at 64 bits.
_MASK = 2**64 - 1


def _scramble(x: int) -> int:
    """Hashes a 64-bit integer with the finalizer of SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def salted(seed: int, salt: int) -> int:
    """Derives an independent 64-bit seed from `seed` for each value of `salt`."""
    return _scramble(_scramble(seed) + salt)


def permuted(index: int, size: int, key: int) -> int:
    """Returns where `index` goes in the permutation of 0 to `size` − 1 that `key` seeds.

    It is a Feistel network with cycle walking: the network is applied again until the result is in range.
    """
    # The network permutes numbers of 2·`half` bits: the smallest even number of bits that holds every index.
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
    """Interleaves sources by integer weights, so that any run of sequences has each one's share to within a few.

    The sources are the leaves of a binary tree, made by halving their list recursively. Each node gives its left half
    that half's rounded share of the sequences so far, so one descent finds the source of any sequence. After as many
    sequences as the weights add up to, each source has given exactly its weight.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._sums = [0, *itertools.accumulate(weights)]

    def _to_the_left(self, count: int, low: int, middle: int, high: int) -> int:
        """Returns how many of the first `count` sequences of the sources [low, high) come from [low, middle)."""
        left = self._sums[middle] - self._sums[low]
        both = self._sums[high] - self._sums[low]
        return (count * left + both // 2) // both

    def deal(self, index: int) -> tuple[int, int]:
        """Returns the source of sequence `index`, and how many sequences that source has given before it."""
        low = 0
        high = len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._to_the_left(index, low, middle, high)
            # The sequence is the left half's if counting it raises that half's share.
            if self._to_the_left(index + 1, low, middle, high) > before:
                high = middle
                index = before
            else:
                low = middle
                index -= before
        return low, index

    def counts(self, total: int) -> list[int]:
        """Returns how many of the first `total` sequences each source gives."""
        return self._counts(total, 0, len(self._sums) - 1)

    def _counts(self, total: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [total]
        middle = (low + high) // 2
        left = self._to_the_left(total, low, middle, high)
        return self._counts(left, low, middle) + self._counts(total - left, middle, high)


@dataclass(frozen=True)
class SamplerPhase:
    """The sequence length and shuffle seed that apply to a source once `offset` of its tokens have been read."""

    offset: int
    seq_len: int
    seed: int


class _SpanList:
    """Spans of one epoch's permuted corpus, addressed as if they were concatenated."""

    def __init__(self, spans: Sequence[Span], epoch: int, seed: int) -> None:
        self.spans = spans
        self.epoch = epoch
        self.seed = seed
        self._starts = [0, *itertools.accumulate(stop - start for start, stop in spans)]
        self.length = self._starts[-1]

    def cut(self, start: int, stop: int) -> Iterator[Span]:
        """Yields the spans that make up positions `start` to `stop` of the concatenation."""
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[index + 1])
            shift = self.spans[index][0] - self._starts[index]
            yield start + shift, end + shift
            index += 1
            start = end


class _Streams:
    """Divides the whole sequences of a `_SpanList` into streams, and orders them by rounds.

    The first `head` tokens belong to no stream: they complete the last sequence of the epoch before.
    """

    def __init__(self, spans: _SpanList, head: int, phase: SamplerPhase) -> None:
        self._head = head
        self._seq_len = phase.seq_len
        # Even salts order the streams. Odd ones permute the corpus, in `Sampler.sequence`.
        self._key = salted(phase.seed, 2 * spans.epoch)
        sequences = (spans.length - head) // phase.seq_len
        self._count = max(1, min(sequences, _MAX_STREAMS, max(_MIN_STREAMS, spans.length // _STREAM_TOKENS)))
        # Every stream has `_full_rounds` sequences, and the first `_longer` streams have one more.
        self._full_rounds, self._longer = divmod(sequences, self._count)

    def _position(self, stream: int, round_index: int) -> int:
        """Returns where the sequence begins that a stream gives in a round."""
        return self._head + (stream * self._full_rounds + min(stream, self._longer) + round_index) * self._seq_len

    def _stream(self, round_index: int, turn: int) -> int:
        """Returns the stream that has this turn in a round."""
        streams = self._count if round_index < self._full_rounds else self._longer
        return permuted(turn, streams, salted(self._key, round_index))

    def start(self, read: int) -> int:
        """Returns where the sequence begins that comes after `read` tokens."""
        round_index, turn = divmod((read - self._head) // self._seq_len, self._count)
        return self._position(self._stream(round_index, turn), round_index)

    def unread(self, read: int, length: int) -> list[Span]:
        """Returns what is left of `length` tokens after `read`: the rest of each stream, and the tail after them."""
        round_index, turns = divmod((read - self._head) // self._seq_len, self._count)
        had_turn = {self._stream(round_index, turn) for turn in range(turns)}
        spans = []
        for stream in range(self._count):
            next_round = round_index + 1 if stream in had_turn else round_index
            spans.append((self._position(stream, next_round), self._position(stream + 1, 0)))
        return [*spans, (self._position(self._count, 0), length)]


class Sampler:
    """Finds the sequences of a plain-text source of `tokens` tokens, in the last of `phases`.

    The earlier phases are replayed to find what they left unread of the epoch in which the last one begins.
    """

    def __init__(self, tokens: int, phases: Sequence[SamplerPhase]) -> None:
        self._tokens = tokens
        self._phase = phases[0]
        # What was unread of the current epoch when `_phase` began.
        self._rest = _SpanList([(0, tokens)], 0, self._phase.seed)
        for phase in phases[1:]:
            if (phase.seq_len, phase.seed) != (self._phase.seq_len, self._phase.seed):
                epoch_spans, position = self._locate(phase.offset - self._phase.offset)
                unread = self._streams(epoch_spans, position).unread(position, epoch_spans.length)
                spans = [span for start, stop in unread for span in epoch_spans.cut(start, stop)]
                self._rest = _SpanList(spans, epoch_spans.epoch, epoch_spans.seed)
                self._phase = phase

    def _locate(self, read: int) -> tuple[_SpanList, int]:
        """Returns the epoch that the phase has reached after `read` tokens, and how many of its tokens are read."""
        if read < self._rest.length:
            return self._rest, read
        later, position = divmod(read - self._rest.length, self._tokens)
        return _SpanList([(0, self._tokens)], self._rest.epoch + 1 + later, self._phase.seed), position

    def _streams(self, epoch_spans: _SpanList, position: int) -> _Streams:
        return _Streams(epoch_spans, position % self._phase.seq_len, self._phase)

    def sequence(self, offset: int) -> list[Span]:
        """Returns the spans of the corpus that make the sequence that comes after `offset` tokens."""
        read = offset - self._phase.offset
        wanted = self._phase.seq_len
        spans: list[Span] = []
        while wanted:
            epoch_spans, start = self._locate(read)
            length = min(wanted, epoch_spans.length - start)
            # A sequence that straddles two epochs is in no stream. It is the tail of one and the head of the next.
            if length == self._phase.seq_len:
                start = self._streams(epoch_spans, start).start(start)
            for span in epoch_spans.cut(start, start + length):
                spans += self._in_corpus(span, salted(epoch_spans.seed, 2 * epoch_spans.epoch + 1))
            read += length
            wanted -= length
        return spans

    def _in_corpus(self, span: Span, key: int) -> Iterator[Span]:
        """Maps a span of the epoch's permuted corpus to spans of the corpus as it is stored."""
        start, stop = span
        blocks = self._tokens // BLOCK
        while start < stop:
            block, inside = divmod(start, BLOCK)
            if block < blocks:  # A last, partial block stays last.
                block = permuted(block, blocks, key)
            # Adding `key` is the epoch's rotation.
            position = (block * BLOCK + inside + key) % self._tokens
            length = min(stop - start, BLOCK - inside, self._tokens - position)
            yield position, position + length
            start += length
