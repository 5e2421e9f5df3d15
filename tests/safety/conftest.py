"""Fixtures for the tests of what keeps a run safe from mistakes."""

import pytest

from tests.support.training import quick


@pytest.fixture
def config_of(text_data):
    """A run of a few hundredths of a second a step, which saves at every second one."""

    def config(run, *overrides):
        settings = [
            "model.num_hidden_layers=1",
            "optim.newton_schulz_steps=1",
            "data.seq_len=16",
            "train.eval_sequences=0",
            "checkpoint.every_steps=2",
            "train.steps=4",
        ]
        return quick(run, text_data, *settings, *overrides)

    return config
