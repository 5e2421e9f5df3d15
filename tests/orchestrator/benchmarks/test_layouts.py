"""In every layout, the ranks answer a benchmark's requests as one plain model does, a request at a time."""

import numpy as np
import pytest
import torch

import k3train
from k3train.config.parallel_checks import world_size
from k3train.data.tokenizer import load_tokenizer
from k3train.model.generation.sampling import Sampling
from k3train.orchestrator.benchmarks.generation import Completion, generate
from k3train.orchestrator.benchmarks.likelihoods import Continuation, log_likelihoods
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from tests.support.ranks import on_ranks
from tests.support.services import ROOT

MODEL = ROOT / "tests/golden/a"
BYTES = load_tokenizer("bytes")
SAMPLINGS = [Sampling(5, temperature, None, 1.0, seed, ()) for seed, temperature in enumerate([0, 0, 0.8, 0, 1.0])]


def ids_of(length):
    return np.random.default_rng(length).integers(0, 100, length, dtype=np.int32)


PROMPTS = [ids_of(length) for length in (1, 70, 9, 23, 4)]


@pytest.fixture(scope="module")
def reference():
    """The requests, and the plain model's answers. One request is longer than a pass, and two share their input."""
    model = k3train.load_model(str(MODEL), dtype=torch.float32)
    written = [
        k3train.generate(model, prompt.tolist(), 5, each.temperature, seed=each.seed)[len(prompt) :]
        for prompt, each in zip(PROMPTS, SAMPLINGS, strict=True)
    ]
    requests = [Continuation(ids_of(length), last) for length, last in [(2, 1), (90, 89), (31, 7), (12, 1), (40, 3)]]
    requests.append(Continuation(np.append(ids_of(12)[:-1], np.int32(7)), 2))
    requests.append(Continuation(np.concatenate([PROMPTS[3], written[3]], dtype=np.int32), 5))
    expected = []
    for ids, length in requests:
        with torch.no_grad():
            rows = model(torch.tensor(ids[None, :-1]).long())[0, -length:].log_softmax(-1)
        targets = torch.tensor(ids[-length:]).long()
        expected.append((rows.gather(1, targets[:, None]).sum().item(), bool((rows.argmax(-1) == targets).all())))
    return requests, expected, written


def answer(config, requests):
    model = ParallelModel(config, Mesh(config.parallel, torch.device("cpu")))
    fill_first_weights(model)
    completions = [Completion(prompt, each, ()) for prompt, each in zip(PROMPTS, SAMPLINGS, strict=True)]
    return log_likelihoods(model, requests, lambda *_: None), generate(model, BYTES, completions, lambda *_: None)


@pytest.mark.parametrize(
    "layout",
    [
        "dp=1",
        "cp=2",
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in (
                "dp=2 ep=2 sharding=zero3",
                "tp=2 pp=2",
                "pp=2 virtual_stages=2",
                "dp=2 tp=2 cp=2 ep=4",
            )
        ),
    ],
)
def test_the_answers_are_the_plain_models(reference, layout):
    requests, expected, written = reference
    settings = [f"model.pretrained={MODEL}", "benchmarks.batch_tokens=48", "benchmarks.batch_size=2"]
    config = k3train.load_config("tiny", [*settings, *(f"parallel.{each}" for each in layout.split())])
    for scored, generated in on_ranks(world_size(config), answer, config, requests):
        assert [value for value, _ in scored] == pytest.approx([value for value, _ in expected], rel=1e-5)
        assert [is_greedy for _, is_greedy in scored] == [is_greedy for _, is_greedy in expected]
        assert scored[-1][1] and generated == written


def test_stop_strings_end_the_answer_and_not_the_thinking():
    completion = Completion(ids_of(1), Sampling(99, 0, None, 1.0, 0, ()), ["é."], answer_follows="<|open|>response")
    tokens = [*"café. ".encode(), BYTES.special["<|open|>"], *"responsethé. more".encode()]
    end = next(index for index, token in enumerate(tokens) if completion.add(token, BYTES))
    assert BYTES.decode(completion.answer) == "thé." and end == len(tokens) - len(" more") - 1
