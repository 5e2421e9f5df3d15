"""A dataset with one batch that makes the loss spike."""

import random

import pytest

from tests.support.corpora import prepare, write_jsonl

POISONED = 25  # The step that has the first row of the poison.


@pytest.fixture(scope="module")
def poisoned(text_data, tmp_path_factory):
    """Settings that mix one row of noise into every hundred."""
    folder = tmp_path_factory.mktemp("poison")
    generator = random.Random(0)
    noise = "".join(generator.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", k=4000))
    poison = prepare(write_jsonl(folder / "noise.jsonl", [noise]), folder / "noise").folder
    sources = f"data.sources=[{{path: {text_data}, weight: 98}}, {{path: {poison}, weight: 1}}]"
    return [sources, "optim.schedule=constant", "optim.warmup_steps=0", "optim.lr=1e-2"]
