"""Speculative decoding against plain decoding."""

import functools
import itertools

import pytest
import torch

import k3train
from k3train import Generation, Generator
from k3train.errors import InputError
from k3train.model.generation.drafter import Drafter
from k3train.model.generation.speculative import Proposal
from tests.support.drafts import FROZEN_DRAFT, finish, random_drafter
from tests.support.numerics import GOLDEN, error, golden, new_model

# The second crosses a page's edge within a drafted run.
PROMPTS = [[7], list(range(40, 99)), [5, 9, 2]]


@functools.cache
def model_of(*overrides, qat=False):
    """A last bit of float32 differs between batch shapes, and under QAT it can tip an activation's rounding."""
    return random_drafter(*overrides, qat=qat, dtype=torch.float64 if qat else torch.float32)


@functools.cache
def plain(qat):
    generator = Generator(model_of(qat=qat), draft_tokens=0)
    sequences = [generator.add(prompt, max_new_tokens=44) for prompt in PROMPTS]
    finish(generator)
    return sequences


@pytest.fixture
def scripted(monkeypatch):
    """Makes the draft propose plain decoding's tokens, but for one wrong one at ``wrong(sequence)``."""
    propose = Drafter.propose

    def script(truths, wrong):
        def scripted_propose(drafter, entries):
            proposal = propose(drafter, entries)
            for row, sequence in enumerate(entries):
                truth = next(t.tokens for t in truths if t.prompt == sequence.prompt)[len(sequence.tokens) :]
                mistake = wrong(sequence)
                for step, (tokens, token) in enumerate(zip(proposal._tokens, truth, strict=False)):
                    tokens[row] = (token + (step == mistake)) % 256
            return proposal

        monkeypatch.setattr(Drafter, "propose", scripted_propose)

    return script


@pytest.mark.parametrize("qat", [False, True])
def test_greedy_tokens_are_plain_decodings_with_a_rejection_at_every_position(qat, scripted):
    model = model_of(qat=qat)
    truths = plain(qat)
    gains = set()
    passes = []
    scripted(truths, lambda sequence: (sequence._verified.passes + len(sequence.prompt)) % 8)
    generator = Generator(model, draft_tokens=7, max_batch=2, chunk=24)
    sequences = [generator.add(prompt, max_new_tokens=37) for prompt in PROMPTS]
    with model.layers["0"].register_forward_hook(lambda *_: passes.append(1)):
        while len(generator):
            before = [len(sequence.tokens) for sequence in sequences]
            passes[:] = []
            generator.step()
            gains |= {len(sequence.tokens) - count for sequence, count in zip(sequences, before, strict=True)}
            assert len(passes) == 1
    assert gains == set(range(9))
    for sequence, truth in zip(sequences, truths, strict=True):
        assert sequence.tokens == truth.tokens[:37] and sequence.accepted_length == 36 / 8
        assert sequence.log_probs == pytest.approx(truth.log_probs[:37], abs=1e-4)


@pytest.mark.parametrize("mistake", range(4))
def test_the_cache_goes_back_to_the_last_accepted_token(mistake, scripted):
    scripted(plain(False), lambda _: mistake)
    paused = []
    for draft_tokens in (3, 0):
        generator = Generator(model_of(qat=False), draft_tokens=draft_tokens)
        paused.append(generator.add(PROMPTS[1], max_new_tokens=30))
        while len(paused[-1].tokens) < 1 + 2 * (mistake + 1):
            generator.step()
        generator.pause(paused[-1])
    assert paused[0]._seen == paused[1]._seen
    assert max(error(paused[0]._cache[name], tensor) for name, tensor in paused[1]._cache.items()) < 1e-5


def test_a_stop_or_the_limit_ends_a_drafted_run(scripted):
    truth = plain(False)[2]
    scripted([truth], lambda _: None)
    generator = Generator(model_of(qat=False), draft_tokens=7)
    limited = [generator.add(truth.prompt, max_new_tokens=count) for count in range(1, 11)]
    stopped = [generator.add(truth.prompt, stop_ids=[token]) for token in truth.tokens[:10]]
    finish(generator)
    assert [(s.finished, s.tokens, len(s.log_probs)) for s in limited] == [
        ("length", truth.tokens[:count], count) for count in range(1, 11)
    ]
    assert [(s.finished, s.tokens) for s in stopped] == [
        ("stop", truth.tokens[: truth.tokens.index(token) + 1]) for token in truth.tokens[:10]
    ]


def test_real_drafts_give_the_same_tokens_and_a_tuned_one_in_fewer_passes():
    tuned = k3train.load_model(FROZEN_DRAFT, torch.float64, qat=True)
    prompts = [list(b"Ann has "), list(b"import"), [10]]
    lengths = []
    for model in (
        tuned,
        model_of(qat=False),
        new_model("model.num_nextn_predict_layers=1", "model.num_hidden_layers=2"),
    ):
        generator = Generator(model, draft_tokens=4)
        sequences = [generator.add(prompt, max_new_tokens=12) for prompt in prompts]
        finish(generator)
        assert [s.prompt + s.tokens for s in sequences] == k3train.generate(model, prompts, 12, draft_tokens=0)
        lengths.append(sum(s.accepted_length for s in sequences) / 3)
    assert lengths[0] > 2 and max(lengths[1:]) < 1.2


def test_images_reach_the_model_and_the_draft():
    source = k3train.load_model(GOLDEN / "c")
    expected = golden("c")
    model = new_model(f"model.pretrained={GOLDEN / 'c'}", "draft.tune=true")
    model.load_state_dict(source.state_dict(), strict=False)
    media = {name: expected[name] for name in ("pixel_values", "grid_thws")}
    made = k3train.generate(model, expected["input_ids"], 4, draft_tokens=2, **media)
    assert made.equal(k3train.generate(source, expected["input_ids"], 4, **media))


@pytest.mark.parametrize(("temperature", "top_k"), [(1.5, None), (0.9, 2)])
def test_sampled_tokens_have_the_models_distribution(temperature, top_k):
    sizes = "model.vocab_size=3", "model.num_hidden_layers=2", "model.kda_num_heads=1", "model.num_attention_heads=1"
    model = model_of(*sizes, "model.initializer_range=0.1")
    draws = 2000
    generator = Generator(model, draft_tokens=2, max_batch=draws, chunk=draws)
    sequences = [
        generator.add([0], max_new_tokens=4, temperature=temperature, top_k=top_k, seed=seed) for seed in range(draws)
    ]
    finish(generator)
    assert {sequence._verified.passes for sequence in sequences} == {1, 2, 3}

    outcomes = torch.tensor(list(itertools.product(range(3), repeat=4)))
    with torch.no_grad():
        logits = model(torch.nn.functional.pad(outcomes[:, :-1], (1, 0))) / temperature
    if top_k:
        logits[logits == logits.amin(-1, keepdim=True)] = -torch.inf
    expected = logits.softmax(-1).gather(2, outcomes[..., None]).prod(1)[:, 0] * draws
    seen = (torch.tensor([s.tokens for s in sequences]) @ torch.tensor([27, 9, 3, 1])).bincount(minlength=81)
    assert not seen[expected == 0].any()
    cells = expected >= 5
    chi_square = ((seen - expected)[cells].square() / expected[cells]).sum()
    freedom = cells.sum()
    assert freedom > 10 and chi_square < freedom + 3 * (2 * freedom) ** 0.5


def test_a_draft_that_is_not_finite_changes_no_distribution():
    settings = [k3train.Generator(model_of(qat=False)).add([1], temperature=1.0, seed=n).sampling for n in range(50)]
    proposal = Proposal(settings, [1] * 50)
    proposal.add(torch.full((50, 3), torch.nan))
    given = proposal.verify(torch.tensor([0.5, 0.5, 0]).log().expand(50, 2, 3))
    assert {token for ((token, _),) in given} == {0, 1}


def test_sampling_depends_neither_on_the_batch_nor_on_a_pause(tmp_path):
    model = k3train.load_model(FROZEN_DRAFT)
    prompt = list(b"the cat")
    settings = {"temperature": 1.0, "top_p": 0.95, "seed": 3, "max_new_tokens": 20}
    whole = k3train.generate(model, prompt, **settings)
    for steps, paused in [(1, True), (4, True), (4, False)]:
        generator = Generator(model, chunk=5)
        sequence = generator.add(prompt, **settings)
        generator.add([1, 2], max_new_tokens=3)
        for _ in range(steps):
            generator.step()
        if paused:
            generator.pause(sequence)
        sequence.save(tmp_path / "paused")
        generator = Generator(model, chunk=5)
        again = Generation.load(tmp_path / "paused")
        assert not again.finished and again.accepted_length == sequence.accepted_length
        generator.resume(again)
        finish(generator)
        assert again.prompt + again.tokens == whole


def test_a_sequence_moves_between_generators_with_and_without_a_draft():
    model = model_of(qat=False)
    truth = plain(False)[2]
    sequence = Generator(model).add(truth.prompt, max_new_tokens=10)
    for draft_tokens in itertools.takewhile(lambda _: not sequence.finished, itertools.cycle([0, 3])):
        generator = Generator(model, draft_tokens=draft_tokens)
        generator.resume(sequence)
        for _ in range(3):
            generator.step()
        generator.pause(sequence)
    assert sequence.tokens == truth.tokens[:10]


def test_bad_input_is_named():
    with pytest.raises(InputError, match="needs a model with a draft"):
        Generator(k3train.load_model(FROZEN_DRAFT, draft=False), draft_tokens=2)
    for count in (-1, 65, 1.5):
        with pytest.raises(InputError, match=f"draft_tokens={count} must be"):
            k3train.generate(model_of(qat=False), [1], draft_tokens=count)
