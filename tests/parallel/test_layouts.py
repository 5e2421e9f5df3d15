"""Every layout is the same run as one process, with packed documents, images and the MTP layer."""

import functools
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.tiers import Tier
from k3train.config.parallel_checks import world_size
from k3train.model.balancing import BINS
from k3train.model.moe import Router
from k3train.rundir import RunDir
from tests.support.layouts import (
    OVERLAPPED,
    TWO_LAYERS,
    VARIANTS,
    beyond,
    configured,
    has_pipeline,
    random_layout,
    save,
)
from tests.support.ranks import assemble, new_module, on_ranks, snapshot

# On one worker, which makes each reference once.
pytestmark = pytest.mark.xdist_group("layouts")
START = 2
FIVE_AXES = "tp=2 cp=2 pp=2 dp=2 ep=4"
PAIRS = [
    "dp=2 tp=2",
    "dp=2 cp=2",
    "dp=2 pp=2",
    "dp=2 ep=2",
    "tp=2 cp=2",
    "tp=2 pp=2",
    "tp=2 ep=2",
    "cp=2 pp=2",
    "cp=2 ep=2",
]
LAYOUTS = [
    *(f"{axis}={degree}" for axis in ("dp", "tp", "cp", "pp") for degree in (2, 4)),
    "dp=4 ep=4",
    *PAIRS,
    "dp=2 pp=2 ep=2 sharding=zero3",
    FIVE_AXES,
]


def fewest_layers(layout):
    """Returns the overrides for a layout's smallest useful model. Only a pipeline needs longer blocks."""
    return () if has_pipeline(layout) else TWO_LAYERS


def economical(data, layout, *more):
    """Returns a config with the fewest micro-batches that still accumulate. Their number is what takes the time."""
    parallel = configured(data, layout).parallel
    return configured(data, layout, f"train.micro_batch={2 if (parallel.dp or 1) * parallel.pp == 1 else 1}", *more)


def train(config, source, step, steps, target):
    module = new_module(config)
    if source:
        module.load_checkpoint(CheckpointReader(Tier.shared(RunDir(source)).at(step)))
    else:
        module.start()
    records = [module.train_step() for _ in range(steps)]
    if target:
        save(module, target)
    return records


def observe(config, folder):
    """Records the initial weights, and then a gradient, an update and two more steps from the reference checkpoint."""
    module = new_module(config)
    model = module.model
    seen = {}
    for shard in (model.weights | model.biases).values():
        shard.data.fill_(torch.nan)
    module.start()
    seen["initial"] = snapshot(model.weights | model.biases)
    module.load_checkpoint(CheckpointReader(Tier.shared(RunDir(folder)).at(START)))
    seen["validation"] = module.validate()

    step = module.optimizer.step

    def look_first(lr):
        if "gradients" not in seen:
            seen["gradients"] = snapshot(model.weights, model.gradients())
            seen["routing"] = {
                n: model.mesh.stage.all_reduce(r.stats.load.clone()).tolist() for n, r in model.modules(Router)
            }
        return step(lr)

    module.optimizer.step = look_first
    seen["records"] = [module.train_step()]
    seen["weights"] = snapshot(model.weights)
    seen["biases"] = snapshot(model.biases)
    seen["optimizer"] = snapshot(module.optimizer.state())
    seen["records"] += [module.train_step() for _ in range(2)]
    return seen


def observed(config, folder):
    ranks = on_ranks(world_size(config), observe, config, folder)
    whole = {
        key: assemble(rank[key] for rank in ranks) for key in ("initial", "gradients", "weights", "biases", "optimizer")
    }
    for rank in ranks:
        assert [record["grad_norm"] for record in rank["records"]] == [
            record["grad_norm"] for record in ranks[0]["records"]
        ]
    return ranks[0] | whole | {"routing": {name: load for rank in ranks for name, load in rank["routing"].items()}}


class Reference(NamedTuple):
    """One process's run: the folder with its checkpoint of step START, and what `observe` saw from there on."""

    start: Path
    seen: dict


@pytest.fixture(scope="module")
def reference_for(mixed_data, tmp_path_factory):
    """Gives the reference for the model with some overrides, which it makes once."""

    @functools.cache
    def reference(*sizes):
        config = configured(mixed_data, "", *sizes)
        start = tmp_path_factory.mktemp("start")
        on_ranks(1, train, config, None, 0, START, start)
        seen = observed(config, start)
        assert seen["records"][0]["grad_norm"] > 0.5 and seen["records"][0]["max_attention_score"] > 0.8
        assert seen["gradients"]["vision.patch_proj.weight"].any() and seen["gradients"]["mtp.input_proj.weight"].any()
        return Reference(start=start, seen=seen)

    return reference


def assert_same_run(seen, reference):
    assert beyond(seen["initial"], reference["initial"], 0) == {}
    assert seen["validation"] == pytest.approx(reference["validation"], rel=1e-5)
    assert seen["routing"] == reference["routing"]
    for key in ("gradients", "optimizer", "weights"):
        assert beyond(seen[key], reference[key], 1e-4) == {}, key
    for name, bias in reference["biases"].items():
        assert (seen["biases"][name] - bias).abs().max() <= 2 / BINS
    first = seen["records"][0]
    expected = reference["records"][0]
    for key in ("loss", "mtp_loss", "grad_norm", "max_attention_score", "expert_load"):
        assert first[key] == pytest.approx(expected[key], rel=1e-4), key
    assert_same_curve(seen["records"], reference["records"])


def assert_same_curve(records, expected, tolerance=1e-4):
    assert [(x["step"], x["batch_hash"], x["tokens"]) for x in records] == [
        (x["step"], x["batch_hash"], x["tokens"]) for x in expected
    ]
    assert [record["loss"] for record in records] == pytest.approx(
        [record["loss"] for record in expected], rel=tolerance
    )


def every_layout(*always, promise=None):
    def marks(layout):
        if layout == promise:
            return [pytest.mark.slow, pytest.mark.promise]
        return [] if layout in always else [pytest.mark.slow]

    layouts = [*LAYOUTS, *VARIANTS, *OVERLAPPED, *map(random_layout, range(3))]
    return [pytest.param(layout, marks=marks(layout)) for layout in layouts]


SINGLES = [f"{axis}=2" for axis in ("dp", "tp", "cp", "pp")]


@pytest.mark.parametrize(
    "layout", every_layout(*SINGLES, "tp=2 cp=2", *VARIANTS[1:], *OVERLAPPED[:2], promise=FIVE_AXES), ids=str
)
def test_float32_matches_one_process(layout, mixed_data, reference_for):
    sizes = fewest_layers(layout)
    reference = reference_for(*sizes)
    seen = observed(economical(mixed_data, layout, *sizes), reference.start)
    assert_same_run(seen, reference.seen)
    if "balanced_experts=true" in layout and "ep=1" not in layout and "ranks_per_node" not in layout:
        assert [record["expert_rank_load"] for record in seen["records"]] == [1.0] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ("pp=2 virtual_stages=2 schedule=zero_bubble tp=2", "memory.residuals=recompute"),
        ("pp=2 schedule=overlapped cp=2 ep=2", "memory.activations=offload"),
    ],
)
def test_a_plain_residual_stream_matches_one_process(layout, more, mixed_data, reference_for):
    reference = reference_for("model.attn_res=false")
    seen = observed(economical(mixed_data, layout, "model.attn_res=false", more), reference.start)
    assert_same_run(seen, reference.seen)


def test_the_micro_batch_does_not_matter(mixed_data, reference_for):
    reference = reference_for(*TWO_LAYERS)
    config = configured(mixed_data, "", *TWO_LAYERS, "train.micro_batch=4")
    assert_same_run(observed(config, reference.start), reference.seen)


@pytest.mark.parametrize("layout", ["", *every_layout("cp=2", VARIANTS[-1])], ids=str)
def test_bfloat16_stays_near_float32(layout, mixed_data, reference_for):
    sizes = fewest_layers(layout)
    reference = reference_for(*sizes)
    config = economical(mixed_data, layout, *sizes, "train.dtype=bfloat16")
    records = on_ranks(world_size(config), train, config, reference.start, START, 2, None)[0]
    expected = reference.seen["records"]
    assert_same_curve(records, expected[:2], tolerance=0.02)
    assert records[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.1)
    assert records[0]["loss"] != expected[0]["loss"]


def test_a_run_moves_from_layout_to_layout(mixed_data, reference_for, tmp_path):
    reference = reference_for(*TWO_LAYERS)
    folder = shutil.copytree(reference.start, tmp_path / "run")
    records = []
    for step, layout in enumerate(["tp=2 ep=2", "cp=2 pp=2", ""], START):
        config = economical(mixed_data, layout, *TWO_LAYERS)
        records += on_ranks(world_size(config), train, config, folder, step, 1, folder)[0]
    assert_same_curve(records, reference.seen["records"])
