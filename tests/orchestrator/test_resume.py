import pytest
import torch

import k3train
from k3train.checkpoint.store.tiers import committed
from k3train.rundir import RunDir
from tests.support.commands import events, exact
from tests.support.corpora import prepare, sentences, write_jsonl
from tests.support.training import differing, quick, run_loop, saved_tensors, saved_weights

TWO_NODES = "parallel.dp=2 parallel.tp=2 parallel.ep=4 parallel.ranks_per_node=2 parallel.balanced_experts=true"
# A resumed run has no plan of turns at first, so its passes take turns in another order than the unbroken run's.
OVERLAPPED = "parallel.pp=2 parallel.tp=2 parallel.ep=2 parallel.schedule=overlapped memory.activations=fp8_offload"


def lines(run):
    return k3train.Run(run).metrics()


def draws_random_numbers(module):
    """Nothing in pre-training does, so this stands in for what will."""
    step = module.forward_backward
    module.forward_backward = lambda: step() | {"drawn": torch.rand(()).item()}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param([], marks=pytest.mark.slow),
        ["parallel.dp=2", "parallel.ep=2", "train.dtype=bfloat16"],
        pytest.param([*TWO_NODES.split(), "train.dtype=bfloat16"], marks=pytest.mark.slow),
        pytest.param([*OVERLAPPED.split(), "train.dtype=bfloat16"], marks=pytest.mark.slow),
    ],
    ids=["one", "two", "two nodes", "overlapped"],
)
def test_stops_before_on_and_after_an_epochs_end_are_invisible(layout, tmp_path):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [f"{n:015d}" for n in range(12)]), tmp_path / "data").folder
    whole, broken = (quick(tmp_path / name, data, "train.steps=8", "data.holdout=0", *layout) for name in "ab")
    assert run_loop(whole, prepare=draws_random_numbers) == 0
    # An epoch is 192 tokens: three steps.
    assert [run_loop(broken, stop, draws_random_numbers) for stop in (2, 3, 4, None)] == [75, 75, 75, 0]
    ours = lines(tmp_path / "b")
    theirs = lines(tmp_path / "a")
    assert exact(ours) == exact(theirs) and [line["attempt"] for line in ours] == [1, 1, 2, 3, 4, 4, 4, 4]
    assert [line["drawn"] for line in ours] == [line["drawn"] for line in theirs]
    assert len({line["batch_hash"] for line in ours}) == 8
    assert differing(saved_tensors(tmp_path / "b"), saved_tensors(tmp_path / "a")) == []
    state = saved_tensors(tmp_path / "b")
    assert state["optimizer/updates"] == 8 and state["optimizer/momentum/layers.1.block_sparse_moe.experts.w1"].any()
    assert state["model/layers.1.block_sparse_moe.gate.e_score_correction_bias"].any()


def test_a_run_of_two_ranks_goes_on_in_one(text_data, tmp_path):
    run_loop(quick(tmp_path / "a", text_data, "train.steps=5"))
    assert run_loop(quick(tmp_path / "b", text_data, "train.steps=5", "parallel.dp=2"), stop_after=2) == 75
    run_loop(quick(tmp_path / "b", text_data, "train.steps=5"))
    ours = lines(tmp_path / "b")
    theirs = lines(tmp_path / "a")
    assert [line["batch_hash"] for line in ours] == [line["batch_hash"] for line in theirs]
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in theirs], rel=1e-4)


def test_stages_resume_inside_and_between(text_data, tmp_path):
    other = prepare(write_jsonl(tmp_path / "b.jsonl", sentences(200, seed=9)), tmp_path / "other").folder
    stages = (
        "stages=[{steps: 2},"
        f"{{steps: 3, seq_len: 128, global_batch: 4, micro_batch: 2, sources: [{other}, {text_data}]}},"
        "{steps: 2, seq_len: 256, global_batch: 1}]"
    )
    run_loop(quick(tmp_path / "a", text_data, stages))
    for stop in (2, 3, 5, None):
        run_loop(quick(tmp_path / "b", text_data, stages), stop)
    assert exact(lines(tmp_path / "b")) == exact(lines(tmp_path / "a"))
    assert differing(saved_tensors(tmp_path / "b"), saved_tensors(tmp_path / "a")) == []
    assert [line["seq_len"] for line in lines(tmp_path / "b")] == [32, 32, 128, 128, 128, 256, 256]
    assert [line["tokens"] for line in lines(tmp_path / "b")] == pytest.approx(
        [64] * 2 + [512] * 3 + [256] * 2, rel=0.1
    )
    assert [event["step"] for event in events(tmp_path / "b", "stage")] == [1, 3, 6]


def poison(module, steps=(2,)):
    compute = module.forward_backward

    def poisoned():
        result = compute()
        if module.step + 1 in steps and module.mesh.world.rank == 1:
            module.model.gradients()["lm_head.weight"][0, 0] = torch.nan
        return result

    module.forward_backward = poisoned


def poison_all(module):
    poison(module, range(3, 99))


def test_a_gradient_that_is_not_finite_reaches_no_weight(text_data, tmp_path):
    config = quick(tmp_path, text_data, "parallel.dp=2")
    run_loop(config, stop_after=1)
    before = saved_tensors(tmp_path)
    run_loop(config, stop_after=2, prepare=poison)
    assert differing(saved_tensors(tmp_path), before) == []
    assert (lines(tmp_path)[-1]["skipped"], lines(tmp_path)[-1]["grad_norm"]) == (True, None)
    assert "not finite in 4 steps in a row" in run_loop(config, prepare=poison_all)
    ending = quick(tmp_path, text_data, "parallel.dp=2", "train.steps=4", "checkpoint.every_steps=1")
    assert "not finite in 3 steps in a row" in run_loop(ending, prepare=poison_all)
    assert committed(RunDir(tmp_path))[-1].step == 2


def favour_two_experts(module):
    start = module.start

    def lopsided():
        start()
        next(iter(module.model.biases.values())).data[:2] = 1

    module.start = lopsided


def test_load_is_logged_from_step_one_and_only_an_unbalanced_router_stays_collapsed(text_data, tmp_path):
    for balancing in ("off", "quantile"):
        run_loop(
            quick(tmp_path / balancing, text_data, "train.steps=12", f"train.balancing={balancing}"),
            None,
            favour_two_experts,
        )
        assert (lines(tmp_path / balancing)[0]["expert_load"], lines(tmp_path / balancing)[0]["idle_experts"]) == (
            4,
            0.75,
        )
    assert [event["step"] for event in events(tmp_path / "off", "expert_collapse")] == [10]
    assert (
        not events(tmp_path / "quantile", "expert_collapse") and lines(tmp_path / "quantile")[-1]["expert_load"] < 2.5
    )


@pytest.fixture(scope="module")
def baseline(text_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    run_loop(quick(folder, text_data, "train.steps=3", "model.num_nextn_predict_layers=1"))
    return folder


@pytest.mark.parametrize(
    "setting",
    [
        "run.seed=1",
        "train.mtp_loss_weight=0.5",
        "optim.clip_grad_norm=null",
        "optim.momentum=0.5",
        "optim.nesterov=false",
        "optim.newton_schulz_steps=3",
        "optim.adam_betas=[0.5,0.95]",
        "optim.adam_eps=1e-3",
        "model.routed_scaling_factor=1e-3",
        "model.gate_lower_bound=-1",
    ],
)
def test_a_setting_has_an_effect(setting, baseline, text_data, tmp_path):
    run_loop(quick(tmp_path, text_data, "train.steps=3", "model.num_nextn_predict_layers=1", setting))
    assert differing(saved_weights(tmp_path), saved_weights(baseline))


def test_what_is_logged_where_it_is_known(baseline, text_data, tmp_path):
    assert "mfu" not in lines(baseline)[0] and 4 < lines(baseline)[0]["mtp_loss"] != lines(baseline)[0]["loss"]
    settings = [
        "train.peak_tflops=1",
        "train.eval_every_steps=2",
        "checkpoint.every_minutes=1e-9",
        "train.deterministic=true",
    ]
    run_loop(quick(tmp_path, text_data, "train.steps=3", *settings))
    assert ["val_loss" in line for line in lines(tmp_path)] == [False, True, True]
    assert 0 < lines(tmp_path)[0]["mfu"] < 1 and "mtp_loss" not in lines(tmp_path)[0]
    assert [checkpoint.step for checkpoint in committed(RunDir(tmp_path))] == [1, 2, 3]
