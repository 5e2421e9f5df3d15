import random
from collections import Counter

import numpy as np
import pytest

from k3train.data import sampler
from k3train.data.sampler import Sampler, SamplerPhase, permuted
from k3train.data.state import DataState, MixturePhase, SourceWeight


def positions(spans):
    return [position for start, stop in spans for position in range(start, stop)]


def weighted_source(name, tokens, weight):
    return SourceWeight(name * 32, tokens, weight, name)


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1000])
def test_permuted_is_a_permutation(size):
    assert sorted(permuted(index, size, 5) for index in range(size)) == list(range(size))


@pytest.mark.parametrize("seed", range(25))
def test_each_epoch_has_every_token_once_through_any_changes_of_length(seed, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(sampler, "BLOCK", generator.choice([97, 1 << 24]))
    tokens = generator.choice([5, 100, 1024, 3001])
    phases = []
    stream = []
    while len(stream) < 3 * tokens:
        phases.append(SamplerPhase(len(stream), generator.choice([2, 7, 16, 64]), generator.randrange(2)))
        current = Sampler(tokens, phases)
        for _ in range(generator.randrange(120)):
            sequence = positions(current.sequence(len(stream)))
            assert len(sequence) == phases[-1].seq_len
            stream += sequence
    epochs = [stream[start : start + tokens] for start in range(0, 3 * tokens, tokens)]
    assert all(sorted(epoch) == list(range(tokens)) for epoch in epochs)
    assert tokens < 100 or epochs[0] != epochs[1] != epochs[2]


def test_a_batch_comes_from_all_over_a_huge_corpus_and_long_sequences_stay_whole():
    tokens = 15 * 10**12
    read = 8192 * 10**9
    short = Sampler(tokens, [SamplerPhase(0, 8192, 0)])
    starts = [short.sequence(read + row * 8192)[0][0] for row in range(512)]
    assert np.histogram(starts, 8, (0, tokens))[0].min() > 32
    long = Sampler(tokens, [SamplerPhase(0, 8192, 0), SamplerPhase(read, 1 << 20, 0)])
    assert np.mean([len(long.sequence(read + (row << 20))) for row in range(200)]) < 1.2


def test_sources_blend_by_weight_in_every_batch():
    weights = {"a": 6, "b": 3, "c": 0.9, "d": 0.1}
    state = DataState().continued(
        MixturePhase(1, 8, 100, 0, tuple(weighted_source(n, 10**6, w) for n, w in weights.items()))
    )
    for step in (1, 2, 10**6):
        counts = Counter(state.sequence(step, row)[0].path for row in range(100))
        assert all(abs(counts[name] - 10 * weight) <= 1 for name, weight in weights.items())


def test_new_batch_sizes_and_mixtures_neither_repeat_nor_skip():
    a = 1200
    b = 700
    phases = [
        MixturePhase(1, 8, 4, 0, (weighted_source("a", a, 1), weighted_source("b", b, 1))),
        MixturePhase(6, 8, 6, 0, (weighted_source("b", b, 1),)),
        MixturePhase(9, 20, 3, 0, (weighted_source("b", b, 1), weighted_source("a", a, 3))),
        MixturePhase(15, 8, 5, 1, (weighted_source("a", a, 1), weighted_source("b", b, 1))),
    ]
    state = DataState()
    read = {"a": [], "b": []}
    for step in range(1, 90):
        state = DataState.from_json(state.to_json(step - 1))
        settings = [phase for phase in phases if phase.first_step <= step][-1]
        state = state.continued(
            MixturePhase(step, settings.seq_len, settings.global_batch, settings.seed, settings.shares)
        )
        for row in range(settings.global_batch):
            source, spans = state.sequence(step, row)
            read[source.path] += positions(spans)
    assert len(state.phases) == 4
    assert sorted(read["a"][:a]) == list(range(a)) and sorted(read["b"][:b]) == list(range(b))
