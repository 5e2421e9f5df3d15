"""The table of parameters against the model that is built from the modules."""

import pytest
import torch

from k3train import load_config
from k3train.config.parameters import Split, parameter_specs
from k3train.model import backbone
from k3train.model.k3 import K3
from k3train.model.kda import KDA
from k3train.model.layers import Linear

EVERY_PART = ["model.preset=tiny-vision", "model.num_hidden_layers=4", "draft.tune=true"]


def build(config, layers=None):
    with torch.device("meta"):
        return K3(config, layers)


@pytest.mark.parametrize("layers", [None, range(1), range(1, 3), range(3, 4)])
def test_the_table_has_the_models_tensors_in_their_order(layers):
    config = load_config("tiny", EVERY_PART).model
    model = build(config, layers)
    specs = parameter_specs(config, layers)
    assert [(name, spec.shape) for name, spec in specs.items()] == [
        (name, tensor.shape) for name, tensor in model.state_dict().items()
    ]
    assert [name for name, spec in specs.items() if spec.is_buffer] == [name for name, _ in model.named_buffers()]


def test_hugging_face_names_are_distinct_and_muon_blocks_tile_their_matrices():
    specs = parameter_specs(load_config("tiny", EVERY_PART).model)
    assert len({spec.hf_name for spec in specs.values()}) == len(specs)
    for name, spec in specs.items():
        if spec.muon_blocks:
            assert spec.shape[-2] % sum(spec.muon_blocks) == 0 and spec.weight_decay, name
        assert (spec.split is Split.EXPERTS) == (".experts." in name)


def add_a_projection(kda):
    kda.extra_proj = Linear(4, 4)


def remove_a_projection(kda):
    del kda.g_proj


def widen_a_projection(kda):
    kda.b_proj = Linear(64, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_a_projection, "self_attn.extra_proj.weight is in the model but not in the table"),
        (remove_a_projection, "self_attn.g_proj.weight is in the table but not in the model"),
        (widen_a_projection, r"self_attn.b_proj.weight is \[5, 64\] in the model but \[4, 64\] in the table"),
    ],
)
def test_a_model_that_differs_from_the_table_is_refused(change, message, monkeypatch):
    def changed_kda(config):
        kda = KDA(config)
        change(kda)
        return kda

    monkeypatch.setattr(backbone, "KDA", changed_kda)
    with pytest.raises(RuntimeError, match=f"{message}.*k3train/config/parameters.py"):
        build(load_config("tiny", ["model.num_hidden_layers=2"]).model)
