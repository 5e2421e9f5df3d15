"""Quantization-aware training in the step loop."""

import pytest

import k3train
from k3train.checkpoint.export import Export
from k3train.checkpoint.store.tiers import committed
from k3train.config.parallel_checks import world_size
from k3train.errors import InputError
from k3train.kernels.reference.quantize import E2M1, E4M3
from k3train.kernels.registry import ops
from k3train.model.moe import Experts
from k3train.rundir import RunDir
from k3train.storage import locate
from tests.support.layouts import beyond, configured, save
from tests.support.numerics import GOLDEN, error, golden
from tests.support.qat import gradients
from tests.support.ranks import assemble, new_module, on_ranks

SMALL = "model.num_hidden_layers=3", "model.num_nextn_predict_layers=0", "train.qat=true"


def train_and_watch(config, folder):
    """Saves after two steps. Gives what the third step's forward pass used, and how many values it rounded."""
    train_module = new_module(config)
    used = {}
    rounded = {E2M1: 0, E4M3: 0}
    train_module.start()
    for _ in range(2):
        train_module.train_step()
    save(train_module, folder)
    for name, experts in train_module.model.modules(Experts):
        experts.register_forward_pre_hook(
            lambda module, _, name=name: used.update(
                {f"{name}.{key}": weight.detach().clone() for key, weight in module.named_parameters()}
            )
        )
    round_to_mx = ops.round_to_mx

    def counting(x, element):
        rounded[element] += x.numel()
        return round_to_mx(x, element)

    ops.round_to_mx = counting
    train_module.forward_backward()
    return used, rounded[E2M1], rounded[E4M3]


def test_the_export_is_what_the_forward_pass_used(mixed_data, tmp_path):
    config = configured(mixed_data, "dp=2 sharding=zero3", *SMALL, "train.dtype=bfloat16")
    used, weights, activations = on_ranks(2, train_and_watch, config, tmp_path / "run")[0]
    Export(committed(RunDir(tmp_path / "run"))[-1], packed=True).write(locate(tmp_path / "out"))
    exported = k3train.load_model(tmp_path / "out").state_dict()
    assert len(used) == 6 and [name for name in used if not used[name].float().equal(exported[name])] == []
    assert weights == sum(x.numel() for x in used.values()) // 2, "each rank rounds its shard, once a step"
    assert activations == 2 * 64 * (32 + 2 * 32), "two layers round each token's latent and its experts' activations"


def gradients_of(config):
    ranks = on_ranks(world_size(config), gradients, config)
    return ranks[0][0], assemble(rank[1] for rank in ranks), ranks[0][2]


def test_it_is_the_same_in_any_layout_and_starts_with_its_stage(mixed_data):
    settings = *SMALL, "train.eval_sequences=2"
    loss, expected, validation = gradients_of(configured(mixed_data, "", *settings))
    layout = "dp=2 ep=2 pp=2 balanced_experts=true schedule=zero_bubble"
    ours = gradients_of(configured(mixed_data, layout, *settings, "memory.elementwise=recompute"))
    assert [ours[0], ours[2]] == pytest.approx([loss, validation], rel=1e-5) and beyond(ours[1], expected, 1e-4) == {}

    plain = gradients_of(configured(mixed_data, "", *settings, "stages=[{steps: 1, qat: false}, {steps: 1}]"))
    assert plain[0] != loss and plain[2] != validation
    name = "layers.1.block_sparse_moe.experts.w1"
    assert 0.01 < error(expected[name], plain[1][name]) < 1


def test_a_loaded_model_computes_as_training_did():
    plain, quantized = (k3train.load_model(GOLDEN / "b", qat=qat) for qat in (False, True))
    ids = golden("b")["input_ids"][:1]
    assert error(quantized(ids), plain(ids)) > 0
    made = k3train.generate(quantized, ids[:, :9], 5)
    assert made[:, 9:].equal(quantized(made[:, :-1])[:, 8:].argmax(-1))
    name = "layers.1.block_sparse_moe.experts.w2"
    assert quantized.get_parameter(name).equal(ops.round_to_mx(plain.get_parameter(name), E2M1))


def test_widths_that_cannot_be_packed_are_refused():
    with pytest.raises(InputError, match=r"model\.moe_intermediate_size=48 must be a multiple"):
        k3train.load_config("tiny", ["train.qat=true", "model.moe_intermediate_size=48"])
