"""LoRA's gradients are those of the merged weights, in every layout, and nothing changes the base."""

import functools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from k3train import load_config
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.tiers import Tier
from k3train.config.lora_parameters import adapted_names, adapter_names, adapter_specs
from k3train.config.parallel_checks import world_size
from k3train.errors import InputError
from k3train.kernels.registry import ops
from k3train.rundir import RunDir
from tests.support.layouts import OVERLAPPED, TWO_LAYERS, VARIANTS, beyond, configured, has_pipeline, save
from tests.support.lora import draw_b, save_base
from tests.support.numerics import read_folder
from tests.support.ranks import assemble, new_module, on_ranks, snapshot

pytestmark = pytest.mark.xdist_group("lora")
LORA = ("train.lora.rank=3", "train.lora.alpha=6")
NO_MTP = "model.num_nextn_predict_layers=0"  # The Hugging Face format has none.
BALANCED = "dp=2 ep=2 balanced_experts=true"


@pytest.fixture(scope="module")
def config_for(mixed_data, tmp_path_factory):
    """Gives the config of a layout, on a base in MXFP4 that is deep enough for it."""

    @functools.cache
    def base(sizes):
        return save_base(configured(mixed_data, "", *sizes, NO_MTP).model, tmp_path_factory.mktemp("base"))

    def config(layout, *more, deep=None):
        sizes = () if (has_pipeline(layout) if deep is None else deep) else TWO_LAYERS
        micro_batch = f"train.micro_batch={1 if layout else 2}"
        return configured(mixed_data, layout, *sizes, NO_MTP, f"model.pretrained={base(sizes)}", micro_batch, *more)

    return config


def observe(config):
    """Records the first weights, and then a step from adapters that are not zero."""
    module = new_module(config)
    model = module.model
    module.start()
    seen = {"initial": snapshot(model.weights | model.biases)}
    draw_b(model)
    seen["before"] = snapshot(model.weights)
    measured = module.forward_backward()
    seen["gradients"] = snapshot(model.weights, model.gradients())
    seen["record"] = module.optim_step(measured, 0.0)
    seen["after"] = snapshot(model.weights | model.biases)
    seen["validation"] = module.validate()
    return seen


_seen = {}  # By config, since many tests share a reference.


def observed(config):
    key = config.model_dump_json()
    if key not in _seen:
        ranks = on_ranks(world_size(config), observe, config)
        tensors = ("initial", "before", "gradients", "after")
        _seen[key] = ranks[0] | {kind: assemble(rank[kind] for rank in ranks) for kind in tensors}
    return _seen[key]


def merged_gradients(config, updates):
    """Returns the loss and the gradients of a run without LoRA, with `updates` added to its weights."""
    module = new_module(config)
    module.start()
    for name, update in updates.items():
        module.model.weights[name].data.add_(torch.from_numpy(update))
    return module.forward_backward()["loss"], snapshot(module.model.weights, module.model.gradients())


@pytest.mark.parametrize("more", [(), ("train.lora.packed_base=false", "train.lora.targets=[mlp,w2,q_b_proj,k_proj]")])
def test_gradients_are_those_of_the_merged_weights(more, config_for):
    config = config_for("", *LORA, *more)
    seen = observed(config)
    pairs = {name: adapter_names(name) for name in adapted_names(config.model, config.lora)}
    weights = seen["before"]
    updates = {name: (2 * weights[b] @ weights[a]).numpy() for name, (a, b) in pairs.items()}
    ((loss, gradients),) = on_ranks(1, merged_gradients, config_for(""), updates)
    merged = assemble([gradients])
    expected = {}
    for name, (a, b) in pairs.items():
        expected[a] = 2 * weights[b].mT @ merged[name]
        expected[b] = 2 * merged[name] @ weights[a].mT
    assert all(gradient.any() for gradient in expected.values())
    assert seen["record"]["loss"] == pytest.approx(loss, rel=1e-6)
    assert beyond(seen["gradients"], expected, 1e-4) == {}


def assert_same_step(config, reference_config):
    seen = observed(config)
    reference = observed(reference_config)
    assert beyond(seen["initial"], reference["initial"], 0) == {}
    assert beyond(seen["gradients"], reference["gradients"], 1e-4) == {}
    for key in ("loss", "grad_norm"):
        assert seen["record"][key] == pytest.approx(reference["record"][key], rel=1e-4)
    assert seen["validation"] == pytest.approx(reference["validation"], rel=1e-4)
    changed = {name for name, tensor in seen["after"].items() if not tensor.equal(seen["initial"][name])}
    assert changed == adapter_specs(config.model, config.lora).keys()


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


EVERY_AXIS = "tp=2 cp=2 pp=2 dp=2 ep=4"
PLAIN = ["dp=2 sharding=zero1", "dp=2 sharding=zero2", "dp=4 sharding=zero3", "cp=2", "pp=2", "tp=2 pp=2 ep=2"]
POLICIES = [
    (f"{BALANCED} sharding=zero3", "memory.activations=recompute"),
    (BALANCED, "memory.activations=offload memory.gradients=host memory.optimizer=host"),
    ("tp=2 ep=2 balanced_experts=true", "memory.residuals=recompute"),
    ("tp=2 dp=2 ep=2 sharding=zero3", "memory.elementwise=recompute"),
    ("pp=2 tp=2 ep=2 schedule=zero_bubble", "memory.activations=recompute"),
    ("pp=2 tp=2 ep=2 schedule=overlapped balanced_experts=true", "memory.activations=recompute"),
]


@pytest.mark.parametrize(
    ("layout", "memory"),
    [
        ("tp=2", ""),
        POLICIES[0],
        *slow(*((layout, "") for layout in (*PLAIN, *VARIANTS, *OVERLAPPED, EVERY_AXIS)), *POLICIES[1:]),
    ],
)
def test_a_layout_matches_one_process(layout, memory, config_for):
    assert_same_step(config_for(layout, *LORA, *memory.split()), config_for("", *LORA, deep=has_pipeline(layout)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "targets"),
    [
        (f"{BALANCED} sharding=zero3", "routed_experts"),
        (BALANCED, "w2"),
        (f"{BALANCED} schedule=overlapped", "attention"),
        ("pp=2 tp=2 ep=2", "layers.1"),
        ("pp=2 schedule=zero_bubble", "layers.4.*.shared_experts"),
    ],
)
@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_few_targets_match_one_process(layout, targets, activations, config_for):
    settings = (*LORA, f"train.lora.targets={targets}")
    config = config_for(layout, *settings, f"memory.activations={activations}")
    assert_same_step(config, config_for("", *settings, deep=has_pipeline(layout)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=4 sharding=zero3", "dp=3"])
def test_experts_that_do_not_divide_among_the_shards(layout, mixed_data, tmp_path):
    """Among four ranks, FSDP divides the rows of the packed experts, and one rank has none of their A."""
    sizes = (*TWO_LAYERS, NO_MTP, "model.num_experts=5")
    base = save_base(configured(mixed_data, "", *sizes).model, tmp_path)
    settings = (*sizes, *LORA, f"model.pretrained={base}", "train.global_batch=12", "train.micro_batch=1")
    assert_same_step(configured(mixed_data, layout, *settings), configured(mixed_data, "", *settings))


@pytest.mark.slow
def test_activations_in_fp8_give_nearly_the_same_gradients(config_for):
    seen = observed(config_for(BALANCED, *LORA, "memory.activations=fp8_offload", "memory.dispatch=fp8"))
    assert beyond(seen["gradients"], observed(config_for("", *LORA))["gradients"], 0.15) == {}


@pytest.mark.slow
@pytest.mark.parametrize("packed", [True, False])
def test_qat_rounds_a_base_from_the_seed_and_not_the_adapters(packed, mixed_data):
    """The model has an MTP layer too. Its unpacked experts are rounded in every step, to the same values."""
    settings = (*TWO_LAYERS, *LORA, "train.qat=true", "train.micro_batch=1")
    seen = observed(configured(mixed_data, "dp=2", *settings, f"train.lora.packed_base={packed}"))
    reference = observed(configured(mixed_data, "", *settings))
    assert beyond(seen["gradients"], reference["gradients"], 1e-4) == {}


def first_loss(config):
    module = new_module(config)
    module.start()
    return module.forward_backward()["loss"]


@pytest.mark.parametrize("more", ["train.qat=false", "train.qat=true train.dtype=bfloat16"])
def test_step_0_is_the_base(more, config_for):
    with_lora, without = (on_ranks(1, first_loss, config_for("", *lora, *more.split())) for lora in (LORA, ()))
    assert with_lora == without


def held(config):
    """Returns what a rank stores, and the shape of each stack that was unpacked while an earlier one was kept."""
    module = new_module(config)
    module.start()
    weights = module.model.weights
    unpack = ops.unpack_mxfp4
    unpacked = []
    alive = []

    def remember(packed, dtype):
        alive.extend(tuple(packed.shape) for reference in unpacked if not reference.expired())
        values = unpack(packed, dtype)
        unpacked.append(StorageWeakRef(values.untyped_storage()))
        return values

    ops.unpack_mxfp4 = remember
    module.forward_backward()
    return {
        "dtypes": {name: shard.data.dtype for name, shard in weights.items()},
        "gradients": set(module.model.gradients()),
        "state": set(module.optimizer.state()),
        "w1": weights["layers.1.block_sparse_moe.experts.w1"].data.numpy(),
        "unpacked": len(unpacked),
        "alive": alive,
    }


def test_the_base_is_held_once_as_it_was_released(config_for):
    config = config_for("", *LORA, "train.dtype=bfloat16")
    (seen,) = on_ranks(1, held, config)
    adapters = adapter_specs(config.model, config.lora).keys()
    for name, dtype in seen["dtypes"].items():
        if name in adapters or ".core." in name:
            assert dtype == torch.float32, name
        else:
            assert dtype == (torch.uint8 if ".experts." in name else torch.bfloat16), name
    assert seen["gradients"] == adapters
    assert seen["state"] == {"updates", *(f"{kind}/{name}" for kind in ("mean", "square") for name in adapters)}
    stored = read_folder(config.model.pretrained)
    matrix = "language_model.model.layers.1.block_sparse_moe.experts.3.w1.weight"
    assert torch.from_numpy(seen["w1"][3]).equal(torch.cat([stored[f"{matrix}_packed"], stored[f"{matrix}_scale"]], 1))
    assert seen["unpacked"] == 2 * 2 * 3  # Micro-batches, passes and stacks.
    assert seen["alive"] == []


def resumed_and_unbroken(config, folder):
    module = new_module(config)
    module.start()
    module.train_step()
    save(module, folder)
    resumed = new_module(config)
    resumed.load_checkpoint(CheckpointReader(Tier.shared(RunDir(folder)).at(1)))
    results = []
    for each in (resumed, module):
        losses = [each.train_step()["loss"] for _ in range(2)]
        tensors = each.model.weights | each.optimizer.state()
        results.append((losses, {name: shard.data.double().tolist() for name, shard in tensors.items()}))
    return results


@pytest.mark.slow
def test_a_resume_is_bit_for_bit(config_for, tmp_path):
    config = config_for("dp=2 tp=2 ep=2", *LORA, "train.qat=true", "train.dtype=bfloat16", f"run.dir={tmp_path}")
    for resumed, unbroken in on_ranks(4, resumed_and_unbroken, config, tmp_path):
        assert resumed == unbroken


def start_fails(config):
    with pytest.raises(InputError) as raised:
        new_module(config).start()
    return str(raised.value)


def test_only_qat_rounds_a_base(tmp_path):
    sizes = ("model.num_hidden_layers=2", "model.attn_res_block_size=1")
    plain = save_base(load_config("tiny", sizes).model, tmp_path, packed=False)
    settings = (f"model.pretrained={plain}", *LORA)
    assert not load_config("tiny", settings).lora.packed_base
    assert load_config("tiny", [*settings, "train.qat=true"]).lora.packed_base
    (message,) = on_ranks(1, start_fails, load_config("tiny", [*settings, "train.lora.packed_base=true"]))
    assert "experts.w1 is not in MXFP4" in message
