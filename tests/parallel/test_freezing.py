"""Freezing by pattern."""

import pytest

from k3train import load_config
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.tiers import committed
from k3train.config.parallel_checks import world_size
from k3train.config.param_names import frozen_names, tensor_names
from k3train.errors import InputError
from k3train.rundir import RunDir
from tests.support.layouts import beyond, configured, save
from tests.support.ranks import assemble, new_module, on_ranks, snapshot

HALF = "train.freeze=[embed_tokens, vision, 'layers.[0-3]']"


def test_a_pattern_fits_whole_parts_of_our_names_or_the_releases():
    model = load_config("tiny-vision", ["model.num_hidden_layers=12"]).model
    assert {name.split(".")[1] for name in frozen_names(model, ("layers.1",), ())} == {"1"}
    assert {name.split(".")[-1] for name in frozen_names(model, ("experts",), ())} == {"w1", "w2", "w3"}
    assert len(frozen_names(model, ("language_model.model.layers.[0-2].self_attn.*_conv1d",), ())) == 9
    trained = set(tensor_names(model)) - frozen_names(model, ("*",), ("mm_projector",))
    assert trained == {f"vision.{name}.weight" for name in ("merge_proj", "text_proj", "post_norm")}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.freeze=[expert]"], "'expert', which fits none of the model's tensors. Did you mean experts"),
        (["train.freeze=vision_tower"], "fits none of the model's"),
        (["train.freeze=*"], "no weight to train"),
        (["train.freeze=experts", "train.unfreeze=lm_head"], "fits none of the frozen"),
    ],
)
def test_a_pattern_without_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config("tiny", settings)


def step(config, folder):
    module = new_module(config)
    model = module.model
    module.start()
    before = snapshot(model.weights | model.biases)
    module.forward_backward()
    gradients = snapshot(model.weights, model.gradients())
    module.optimizer.step(0.01)
    module.step += 1
    seen = before, snapshot(model.weights | model.biases), gradients
    assert not [name for name in module.optimizer.state() if name.partition("/")[2] in model.frozen]
    if folder:
        save(module, folder)
        thawed = new_module(config.replace(train={"freeze": (), "unfreeze": ()}))
        thawed.load_checkpoint(CheckpointReader(committed(RunDir(folder))[-1]))
        assert "skipped" not in thawed.train_step()
    return seen


def stepped(config, folder=None):
    return [assemble(each) for each in zip(*on_ranks(world_size(config), step, config, folder), strict=True)]


@pytest.fixture(scope="module")
def all_gradients(mixed_data):
    return stepped(configured(mixed_data))[2]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("pp=2 dp=2 ep=2 schedule=zero_bubble balanced_experts=true", [HALF, "memory.gradients=host"]),
        ("tp=2 sharding=zero3", ["train.freeze=*", "train.unfreeze=[mm_projector, q_b_proj]"]),
        *(
            pytest.param(layout, [freeze, f"memory.activations={policy}"], marks=pytest.mark.slow)
            for layout, freeze, policy in [
                ("dp=2 ep=2 balanced_experts=true sharding=zero3", "train.freeze=experts", "recompute"),
                ("dp=2 ep=2 balanced_experts=true", HALF, "recompute"),
                ("cp=2 ep=2", "train.freeze=[embed_tokens, vision, self_attn, '*norm', '*_res_proj', mlp]", "offload"),
                ("pp=2 virtual_stages=2 sharding=zero1", HALF, "keep"),
            ]
        ),
    ],
)
def test_the_frozen_stay_and_the_rest_get_their_gradients(layout, settings, mixed_data, all_gradients, tmp_path):
    config = configured(mixed_data, layout, *settings)
    frozen = frozen_names(config.model, config.train.freeze, config.train.unfreeze)
    before, after, gradients = stepped(config, tmp_path if "tp" in layout else None)
    assert [name for name in frozen if not before[name].equal(after[name])] == []
    assert [name for name, gradient in gradients.items() if gradient.any() and before[name].equal(after[name])] == []
    assert beyond(gradients, {name: g for name, g in all_gradients.items() if name not in frozen}, 1e-4) == {}
