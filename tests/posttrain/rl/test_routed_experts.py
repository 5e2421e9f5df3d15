"""What is accepted as the experts that an engine chose."""

import numpy as np
import pytest

from k3train import load_config
from k3train.errors import InputError
from k3train.posttrain.engines.protocol import GenerateReply, GenerateRequest
from k3train.posttrain.engines.routed_experts import checked_experts

MODEL = load_config("tiny-rl").model
REQUEST = GenerateRequest([1, 2, 3, 4], max_tokens=2, experts_from=2)
GOOD = np.zeros((3, 2, MODEL.num_experts_per_token), np.uint8)
GOOD[:, 1] = np.arange(MODEL.num_experts_per_token)


def _checked(experts):
    return checked_experts("URL", REQUEST, GenerateReply([5, 6], [-1.0, -1.0], "length", [], experts), MODEL)


def test_a_dense_layer_has_zeros():
    assert _checked(GOOD) is GOOD


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        (None, "--enable-return-routed-experts"),
        (GOOD[1:], r"need integers \[3, 2, "),
        (GOOD.astype(float), "as float64"),
        (GOOD + MODEL.num_experts - 1, "outside model.num_experts"),
        (GOOD * 0, "one id twice"),
    ],
)
def test_experts_that_cannot_be_the_models_are_refused(experts, message):
    with pytest.raises(InputError, match=message):
        _checked(experts)
