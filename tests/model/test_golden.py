"""The model against the outputs of Moonshot's released code."""

import pytest
import torch
import torch.nn.functional as F

from k3train import load_model
from k3train.model.moe import Router
from tests.support.numerics import GOLDEN, assert_golden_gradients, golden


def forward(model, expected):
    media = {name: expected[name] for name in ("pixel_values", "grid_thws") if name in expected}
    return model(expected["input_ids"], **media)


@pytest.mark.parametrize("case", ["a", "b", "c"])
def test_logits_loss_and_every_gradient(case):
    expected = golden(case)
    model = load_model(GOLDEN / case)
    routes = {}
    for name, module in model.named_modules():
        if isinstance(module, Router):
            layer = name.split(".")[1]
            module.register_forward_hook(lambda _, __, out, layer=layer: routes.update({layer: out[0]}))
    logits = forward(model, expected)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), expected["labels"][:, 1:].flatten())
    loss.backward()

    assert routes
    for layer, ids in routes.items():
        assert ids.sort().values.tolist() == expected[f"probe.layers.{layer}.expert_ids"].flatten(0, 1).tolist()
    assert (logits - expected["logits"]).abs().max() < 5e-4
    assert abs(loss - expected["loss"]) < 1e-5
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert_golden_gradients(gradients, expected, model.config)


@pytest.mark.parametrize("case", ["b", "c"])
def test_float64_agrees(case):
    expected = golden(case)
    logits = forward(load_model(GOLDEN / case, dtype=torch.float64), expected)
    assert logits.dtype == torch.float64
    assert (logits - expected["logits"]).abs().max() < 1e-4


@pytest.mark.parametrize("case", ["a", "b", "c"])
def test_bfloat16_is_close_and_has_finite_gradients(case):
    expected = golden(case)
    model = load_model(GOLDEN / case, dtype=torch.bfloat16)
    logits = forward(model, expected)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), expected["labels"][:, 1:].flatten())
    loss.backward()
    assert logits.dtype == torch.bfloat16
    assert abs(loss - expected["loss"]) < 0.1
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
