"""Comparisons, small models and slow references."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from k3train import load_config
from k3train.model.hf.names import is_expert_stack, released_name
from k3train.model.init import initialise
from k3train.model.k3 import K3
from k3train.model.shard import whole_pieces

GOLDEN = Path(__file__).parents[1] / "golden"


def error(actual, expected):
    """The largest difference over the reference's largest magnitude."""
    assert actual.shape == expected.shape
    difference = (actual.detach().double() - expected.detach().double()).abs().max()
    return float(difference / expected.detach().abs().max().clamp(min=1e-30))


def golden(case):
    return load_file(GOLDEN / case / "expected.safetensors")


def by_released_name(tensors):
    released = {}
    for name, tensor in tensors.items():
        if is_expert_stack(name):
            released |= {released_name(name, expert): matrix for expert, matrix in enumerate(tensor)}
        else:
            released[released_name(name)] = tensor
    return released


def assert_golden_gradients(gradients, expected):
    """Within the tolerance of tests/golden/README.md, and none where the released code gives none."""
    ours = by_released_name(gradients)
    theirs = {name.removeprefix("grad."): tensor for name, tensor in expected.items() if name.startswith("grad.")}
    assert not [name for name in ours.keys() - theirs.keys() if ours[name].any()]
    errors = {name: error(ours[name], tensor) for name, tensor in theirs.items()}
    assert {name: value for name, value in errors.items() if not value < 1e-3} == {}


def read_folder(folder):
    return {name: t for file in Path(folder).glob("model*.safetensors") for name, t in load_file(file).items()}


def new_model(*overrides, seed=0):
    config = load_config("tiny", overrides).model
    model = K3(config)
    initialise(whole_pieces(model), config, seed)
    return model


def recurrent_kda(q, k, v, log_decay, beta, starts=None, state=None):
    """Token by token, in float64."""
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
