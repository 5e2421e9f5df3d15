"""Flipped bits: in a rank's own weights, among replicas, and between a step and its replay."""

import functools
import shutil

import pytest
import torch
import torch.distributed as dist

from k3train.orchestrator.callbacks import determinism
from k3train.orchestrator.callbacks.checksums import Checksums, digest
from k3train.rundir import RunDir
from tests.support.commands import events, words_of
from tests.support.training import quick, run_loop

MATRIX = "self_attn.o_proj.weight"
EXPERTS = "experts.w2"


def flips(plan, module):
    """`plan` has a step, a rank, the end of a tensor's name and a bit for each flip, which comes before that step."""
    real = module.forward_backward

    def forward_backward():
        for step, rank, suffix, bit in plan:
            if (step, rank) == (module.step + 1, dist.get_rank()):
                data = next(piece.data for name, piece in module.model.weights.items() if name.endswith(suffix))
                data.view(-1).view(torch.int32)[-1] ^= 1 << bit
        return real()

    module.forward_backward = forward_backward


def flipping(*plan):
    return functools.partial(flips, plan)


def found(run):
    return [(e["step"], e["check"], e["rank"], e["node"]) for e in events(run, "divergence")]


def test_a_change_of_any_one_bit_changes_the_checksums_which_tell_where():
    sizes = {"empty": 0, "one": 1, "row": 1024, "large": 70_001, **{f"small{n}": 60_000 for n in range(20)}}
    tensors = {name: torch.randn(size) for name, size in sizes.items()}
    checksums = Checksums(tensors, torch.device("cpu"))
    before = checksums.take()
    for bit, (name, index) in enumerate(
        [("one", 0), ("row", 1023), ("large", 0), ("large", 69_631), ("large", 70_000), ("small19", 59_999)] * 5
    ):
        bits = tensors[name].view(torch.int32)
        bits[index] ^= (mask := torch.tensor(1, dtype=torch.int32) << (bit + 2) % 32)
        (row,) = (checksums.take() != before).nonzero()[:, 0].tolist()
        assert checksums.locate(row) == (name, index // 1024 * 1024) and digest(checksums.take()) != digest(before)
        bits[index] ^= mask
    assert torch.equal(checksums.take(), before) and digest(before.flip(0)) != digest(before)
    assert digest(Checksums({}, torch.device("cpu")).take()) == 0


def test_replicas_outvote_a_rank_with_a_flipped_bit(text_data, tmp_path):
    layout = ["parallel.dp=3", "parallel.replicas=3", "train.global_batch=3", "train.steps=7"]
    checks = ["resilience.guard_weights=false", "resilience.compare_every_steps=2"]
    config = quick(tmp_path, text_data, *layout, *checks)
    assert run_loop(config, prepare=flipping((3, 1, MATRIX, 10), (7, 0, EXPERTS, 10)), nodes="abc") == 0
    assert found(tmp_path) == [(4, "replicas", 1, "b"), (7, "replicas", 0, "a")]
    assert "the experts of rank 0 on a differ" in words_of(events(tmp_path, "divergence")[1])


def test_a_rank_finds_the_lowest_bit_in_a_shard_that_has_no_copy_and_settles_a_tie(text_data, tmp_path):
    config = quick(tmp_path, text_data, "parallel.dp=2", "parallel.tp=2", "parallel.ep=2", "train.steps=4")
    plan = flipping((2, 3, EXPERTS, 0), (3, 2, "input_layernorm.weight", 10))
    assert run_loop(config.replace(resilience={"compare_every_steps": 1}), prepare=plan, nodes="aabb") == 0
    own = [(2, "weights", 3, "b"), (3, "weights", 2, "b")]
    # Both tensor ranks have seen a change of their own by then, so neither can be blamed, but their node can.
    assert sorted(found(tmp_path)) == sorted([*own, (3, "replicas", None, "b")])
    assert events(tmp_path, "divergence")[0]["tensor"].endswith(EXPERTS)


def shifts_a_bias(module):
    """Biases are made anew in each step, on a scale that their extremes set. So most flips are gone by its end."""
    real = module.forward_backward

    def forward_backward():
        if (module.step, dist.get_rank()) == (3, 3):
            next(iter(module.model.biases.values())).data[0] += 0.5
        return real()

    module.forward_backward = forward_backward


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "dp=4 replicas=2 ep=2",
        "tp=2 cp=2 ep=4",
        "pp=2 dp=2 replicas=2 schedule=zero_bubble",
        "dp=4 sharding=zero3 ep=2 balanced_experts=true",
    ],
)
def test_copies_agree_in_any_layout_until_a_router_bias_is_changed(layout, text_data, tmp_path):
    more = ["train.global_batch=4", "train.steps=4", "train.dtype=bfloat16", "resilience.compare_every_steps=1"]
    config = quick(tmp_path, text_data, *(f"parallel.{each}" for each in layout.split()), *more)
    assert run_loop(config, prepare=shifts_a_bias, nodes="aabb") == 0
    assert found(tmp_path) == [(4, "weights", 3, "b"), (4, "replicas", 3, "b")]


def lose_checkpoints_after(run, step):
    for folder in (run / "checkpoints").glob("step-*"):
        if int(folder.name[5:]) > step:
            shutil.rmtree(folder)


@pytest.mark.slow
def test_a_replay_is_compared_with_its_first_results_only_where_they_should_be_equal(text_data, tmp_path):
    def attempt(*more, **options):
        lose_checkpoints_after(tmp_path, options.pop("start"))
        base = ["train.steps=8", "checkpoint.every_steps=2", "checkpoint.keep=9", "resilience.guard_weights=false"]
        assert run_loop(quick(tmp_path, text_data, *base, *more), **options) in (0, 75)
        last = RunDir(tmp_path).metrics.entries()[-1]["attempt"]
        kinds = ("divergence", "replay_agrees")
        return [(e["kind"], e["step"]) for kind in kinds for e in events(tmp_path, kind, attempt=last)]

    assert attempt(start=0, prepare=flipping((6, 0, MATRIX, 22))) == []
    assert attempt(start=2, stop_after=4) == []
    assert attempt("checkpoint.keep=8", start=4) == [("divergence", 6)]
    assert "in attempt 1" in words_of(events(tmp_path, "divergence")[0])
    # That attempt's checkpoint has left the first one's course, and is no witness against it a second time.
    assert attempt(start=6) == []
    # Another rounding changes the results, and so does going back to the first setting from its checkpoint.
    assert attempt("train.micro_batch=2", start=2, stop_after=4) == []
    assert attempt(start=4) == []
    assert attempt(start=4) == [("replay_agrees", 8)]


def inexact(plan, module):
    determinism.is_exact = lambda *_: False
    flips(plan, module)


def test_without_deterministic_kernels_only_a_gross_difference_counts(text_data, tmp_path):
    config = quick(tmp_path, text_data, "train.steps=4", "checkpoint.every_steps=2", "resilience.guard_weights=false")
    for plan in ([], [(3, 0, MATRIX, 18)], [(4, 0, MATRIX, 30)]):
        lose_checkpoints_after(tmp_path, 2)
        run_loop(config, prepare=functools.partial(inexact, plan))
    first, second = (line["loss"] for line in RunDir(tmp_path).metrics.entries()[2:6:2])
    assert first != second and [e["attempt"] for e in events(tmp_path, "replay_agrees", exact=False)] == [2]
    assert found(tmp_path) == [(4, "replay", None, None)]
