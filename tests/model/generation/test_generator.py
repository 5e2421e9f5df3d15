"""Generation with the caches against the full forward pass."""

import functools
from pathlib import Path

import pytest
import torch

import k3train
from k3train import Generation, Generator
from k3train.errors import InputError
from k3train.model.generation import cached_layers
from k3train.model.generation.sampling import Sampling, choose_tokens
from tests.support.numerics import GOLDEN, error, golden, new_model

FROZEN = Path(__file__).parents[2] / "frozen" / "v1" / "sequence.safetensors"


@functools.cache
def model_of(case):
    return k3train.load_model(GOLDEN / case)


def prompt_of(length, model, seed=0):
    return torch.randint(model.config.vocab_size // 2, (length,), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def full_logits(model, sequence, **media):
    return model(torch.tensor([sequence.prompt + sequence.tokens[:-1]]), **media)[0, len(sequence.prompt) - 1 :]


def step_and_note(generator, model, logits):
    seen = []
    with model.lm_head.register_forward_hook(lambda *call: seen.extend(call[2])):
        for sequence, row in zip(generator.step(), seen, strict=True):
            logits.setdefault(sequence, []).append(row)


def finish(generator):
    while len(generator):
        generator.step()


@pytest.mark.parametrize("case", ["a", "b", "c"])
def test_token_by_token_alone_and_in_a_mixed_batch(case, monkeypatch):
    monkeypatch.setattr(cached_layers, "_MAX_SCORES", 1)
    model = model_of(case)
    expected = golden(case)
    logits = {}
    media = {name: expected[name] for name in ("pixel_values", "grid_thws") if name in expected}
    first = expected["input_ids"].flatten() if media else expected["input_ids"][0]
    settings = {"temperature": 1.0, "max_new_tokens": 6}

    generator = Generator(model)
    alone = generator.add(first, **settings, **media)
    while len(generator):
        step_and_note(generator, model, logits)

    generator = Generator(model, max_batch=3, chunk=23)
    others = [generator.add(prompt_of(n, model, n), temperature=1.0, max_new_tokens=5 + n % 4) for n in (1, 62)]
    step_and_note(generator, model, logits)
    mixed = generator.add(first, **settings, **media)
    others += [generator.add(prompt_of(n, model, n), max_new_tokens=3) for n in (2, 2, 130)]
    while len(generator):
        step_and_note(generator, model, logits)

    assert mixed.tokens == alone.tokens
    for sequence in (alone, mixed, *others):
        full = full_logits(model, sequence, **(media if sequence in (alone, mixed) else {}))
        assert sequence.finished == "length" and error(torch.stack(logits[sequence]), full) < 1e-4
        chosen = full.log_softmax(-1)[range(len(full)), sequence.tokens]
        assert sequence.log_probs == pytest.approx(chosen.tolist(), abs=1e-3)


def test_a_paused_sequence_goes_on_from_its_file(tmp_path):
    model = model_of("a")
    settings = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "max_new_tokens": 8}
    whole = k3train.generate(model, prompt_of(70, model).tolist(), **settings)
    for steps, paused in [(0, True), (1, True), (5, True), (5, False)]:
        generator = Generator(model, chunk=40)
        sequence = generator.add(prompt_of(70, model), **settings)
        other = generator.add([1, 2], max_new_tokens=9)
        for _ in range(steps):
            generator.step()
        if paused:
            generator.pause(sequence)
        sequence.save(tmp_path / "paused")
        finish(generator)
        assert other.finished and bool(sequence.finished) != paused

        generator = Generator(model)
        again = Generation.load(tmp_path / "paused")
        read = []
        generator.resume(again)
        with model.embed_tokens.register_forward_hook(lambda *call, read=read: read.append(call[2].shape[1])):
            finish(generator)
        assert again.prompt + again.tokens == whole
        assert (set(read) == {1}) == (steps == 5 and paused), "only a saved cache spares reading the tokens again"


def test_the_frozen_sequence_goes_on():
    model = model_of("a")
    sequence = Generation.load(FROZEN)
    generator = Generator(model)
    generator.resume(sequence)
    finish(generator)
    assert sequence.prompt + sequence.tokens == k3train.generate(model, [3, 1, 4], 6, 1.0, seed=2)
    with pytest.raises(InputError, match="other sizes"):
        Generator(new_model()).resume(Generation.load(FROZEN))


def test_a_damaged_file_is_named(tmp_path):
    for data in (b"", b"text", FROZEN.read_bytes()[:-1], (GOLDEN / "a" / "expected.safetensors").read_bytes()):
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(InputError, match="bad is not a saved sequence"):
            Generation.load(tmp_path / "bad")


def test_only_the_latent_grows_and_freed_room_is_used_again():
    model = model_of("a")
    sizes = []
    generator = Generator(model)
    config = model.config
    for length in (3, 200, 200):
        sequence = generator.add(prompt_of(length, model), max_new_tokens=2)
        generator.step()
        generator.pause(sequence)
        sizes.append({name: x.numel() for name, x in sequence._cache.items()})
        sizes[-1]["pool"] = len(generator._cache[f"{min(config.mla_layers)}.latent"])
    grown = {name: sizes[1][name] - size for name, size in sizes[0].items() if sizes[1][name] != size != 2}
    assert grown == {f"{n}.latent": 197 * (config.kv_lora_rank + config.qk_rope_head_dim) for n in config.mla_layers}
    assert sizes[1] == sizes[2]


def test_generate_answers_in_the_form_of_its_input():
    model = model_of("a")
    ids = prompt_of(10, model).view(2, 5)
    made = k3train.generate(model, ids, max_new_tokens=4, temperature=0.0)
    assert made[:, :5].equal(ids) and made[:, 5:].equal(model(made[:, :-1])[:, 4:].argmax(-1))
    assert k3train.generate(model, ids[1], 4).equal(made[1]) and k3train.generate(model, ids, 0).equal(ids)
    assert k3train.generate(model, [ids[0].tolist(), made[1, :7]], 2) == [made[0, :7].tolist(), made[1].tolist()]
    stopped = k3train.generate(model, ids, 4, stop_ids=[made[0, 5]])
    assert stopped[0, 5:].unique().tolist() == [made[0, 5]] and stopped[1].equal(made[1, : stopped.shape[1]])
    twins = k3train.generate(model, ids[[0, 0]], 6, 2.0, seed=7)
    assert not twins[0].equal(twins[1]) and twins[1].equal(k3train.generate(model, ids[0], 6, 2.0, seed=8))


def test_generate_shares_images_among_rows():
    model = model_of("c")
    expected = golden("c")
    media = {name: expected[name] for name in ("pixel_values", "grid_thws")}
    made = k3train.generate(model, expected["input_ids"], 1, **media)
    assert made[:, -1].equal(expected["logits"][:, -1].argmax(-1))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [(1, None, 1, [1, 0, 5, 4]), (0.5, None, 1, [1, 0, 25, 16]), (1, 2, 1, [0, 0, 5, 4]), (1, None, 0.4, [0, 0, 1, 0])],
)
def test_draws_follow_the_distribution(temperature, top_k, top_p, expected):
    logits = torch.tensor([0.1, 0, 0.5, 0.4]).log()
    draws = 4000
    settings = [Sampling(1, temperature, top_k, top_p, seed % 50, ()) for seed in range(draws)]
    tokens, log_probs = choose_tokens(logits.expand(draws, -1), settings, [row // 50 for row in range(draws)])
    shares = tokens.bincount(minlength=4) / draws
    expected = torch.tensor(expected) / sum(expected)
    assert (shares - expected).abs().max() < 0.025 and not shares[expected == 0].any()
    assert torch.allclose(log_probs, logits[tokens])


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([], {}, "no prompt"),
        ([[1], []], {}, "one or more ids"),
        ([10**6], {}, "outside the vocabulary"),
        ([0.5], {}, "integers"),
        ([1], {"temperature": -1}, "temperature=-1"),
        ([1], {"top_p": 0}, "top_p=0"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens=-1"),
    ],
)
def test_bad_input_is_named(ids, settings, message):
    with pytest.raises(InputError, match=message):
        k3train.generate(model_of("a"), ids, **settings)
