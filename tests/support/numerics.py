"""Comparisons, small models and slow references."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from k3train import load_config
from k3train.config.parameters import parameter_specs
from k3train.model.hf.names import expert_name
from k3train.model.init import initialize
from k3train.model.k3 import K3
from k3train.model.shard import whole_shards

GOLDEN = Path(__file__).parents[1] / "golden"


def error(actual, expected):
    """Returns the largest difference over the reference's largest magnitude."""
    assert actual.shape == expected.shape
    difference = (actual.detach().double() - expected.detach().double()).abs().max()
    return float(difference / expected.detach().abs().max().clamp(min=1e-30))


def golden(case):
    return load_file(GOLDEN / case / "expected.safetensors")


def by_hf_name(tensors, config):
    specs = parameter_specs(config)
    renamed = {}
    for name, tensor in tensors.items():
        spec = specs[name]
        if spec.is_expert_stack:
            renamed |= {expert_name(spec, expert): matrix for expert, matrix in enumerate(tensor)}
        else:
            renamed[spec.hf_name] = tensor
    return renamed


def assert_golden_gradients(gradients, expected, config):
    """Checks gradients against the released code's, within the tolerance of tests/golden/README.md.

    Where the released code gives no gradient, ours must be zero.
    """
    ours = by_hf_name(gradients, config)
    theirs = {name.removeprefix("grad."): tensor for name, tensor in expected.items() if name.startswith("grad.")}
    assert not [name for name in ours.keys() - theirs.keys() if ours[name].any()]
    errors = {name: error(ours[name], tensor) for name, tensor in theirs.items()}
    assert {name: value for name, value in errors.items() if not value < 1e-3} == {}


def read_folder(folder):
    return {name: t for file in Path(folder).glob("model*.safetensors") for name, t in load_file(file).items()}


def new_model(*overrides, seed=0):
    config = load_config("tiny", overrides).model
    model = K3(config)
    initialize(whole_shards(model), config, seed)
    return model


def recurrent_kda(q, k, v, log_decay, beta, starts=None, state=None):
    """Computes KDA's recurrence token by token, in float64."""
    q, k, v, log_decay, beta = (x.double() for x in (q, k, v, log_decay, beta))
    state = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3]) if state is None else state.double()
    outputs = []
    for t in range(q.shape[1]):
        if starts is not None:
            state = state * ~starts[:, t, None, None, None]
        state = state * log_decay[:, t, ..., None].exp()
        surprise = v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t])
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], surprise)
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]))
    return torch.stack(outputs, 1), state
