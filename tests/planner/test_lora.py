"""What the planner counts under LoRA. `test_accuracy.py` holds its memory and traffic to real ranks."""

import math

import pytest

from k3train import load_config
from k3train.config.flops import parameters, token_flops
from k3train.config.lora_parameters import adapter_specs
from k3train.planner.checkpoint_interval import checkpoint_bytes, weight_bytes

DATA = "data.sources=[builtin:python-stdlib]"


@pytest.fixture(scope="module")
def config():
    return load_config("k3-sft-lora", [DATA, "model.pretrained=null"])


def test_a_checkpoint_has_the_adapters_and_the_base_stays_as_large_as_the_release(config):
    adapters = sum(math.prod(spec.shape) for spec in adapter_specs(config.model, config.lora).values())
    assert checkpoint_bytes(config) == 12 * adapters
    experts = 92 * 896 * 3 * config.model.moe_intermediate_size * config.model.routed_expert_hidden_size
    base = experts * 4.25 / 8 + 2 * (parameters(config.model).total - experts)
    assert weight_bytes(config) == pytest.approx(base + 4 * adapters, rel=1e-4)


def test_the_base_costs_no_weight_gradient_and_the_adapters_cost_by_their_rank(config):
    low, high = (token_flops(config.model, 100, config.lora.model_copy(update={"rank": rank})) for rank in (1, 2))
    without_adapters = 2 * low - high
    saved = token_flops(config.model, 100) - without_adapters
    assert high > low and saved == pytest.approx(2 * parameters(config.model).active, rel=1e-6)
