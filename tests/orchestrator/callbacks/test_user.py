"""Callbacks from train.callbacks, in real runs."""

import json
from pathlib import Path

import pytest
import torch

import k3train
from k3train.orchestrator.callbacks.user import UserCallback
from k3train.rundir import RunDir
from tests.support.commands import events, exact
from tests.support.plugins import RunningLoss
from tests.support.training import quick, resume, run_loop, start

PLUGINS = "tests.support.plugins"


def records(run):
    return list(RunDir(run).metrics.entries())


def test_every_rank_calls_every_hook_in_order(text_data, tmp_path):
    callbacks = f"train.callbacks=[{{class: '{PLUGINS}:HookLog', options: {{folder: {tmp_path}}}}}]"
    assert run_loop(quick(tmp_path / "run", text_data, callbacks, "train.steps=2", "parallel.tp=2")) == 0
    expected = [["pre_train", 0]]
    for step, validates in ((1, False), (2, True)):
        expected += [["pre_step", step], ["pre_optim_step", step, True], ["post_optim_step", step, False]]
        expected += [["post_step", step, validates], ["post_record", step]]
    for rank in (0, 1):
        calls = [json.loads(line) for line in (tmp_path / f"{rank}.jsonl").read_text().splitlines()]
        assert calls == [*expected, ["close"]]


def test_state_is_restored_on_every_rank_and_follows_its_class(text_data, tmp_path):
    first = f"'{PLUGINS}:RunningLoss'"
    second = f"{{class: {first}, options: {{name: slow, decay: 0.9}}}}"
    settings = [f"train.callbacks=[{first}, {second}]", "train.steps=4", "parallel.dp=2"]
    assert run_loop(quick(tmp_path / "whole", text_data, *settings)) == 0
    start(quick(tmp_path / "broken", text_data, *settings), stop_after=2)
    assert len(records(tmp_path / "broken")) == 2
    assert resume(tmp_path / "broken", f"train.callbacks=['k3train:Callback', {first}, {second}]") == 0

    whole = k3train.Run(tmp_path / "whole").metrics()
    broken = k3train.Run(tmp_path / "broken").metrics()
    assert exact(broken) == exact(whole)
    for key in ("running", "running/mean", "slow", "slow/mean"):
        assert [record[key] for record in broken] == [record[key] for record in whole]
    assert whole[1]["slow"] == pytest.approx(2 * (0.9 * whole[0]["loss"] + whole[1]["loss"]))


def test_a_callback_cannot_damage_the_records(text_data, tmp_path):
    assert run_loop(quick(tmp_path / "plain", text_data, "train.steps=2")) == 0
    assert run_loop(quick(tmp_path / "run", text_data, "train.steps=2", f"train.callbacks={PLUGINS}:BadMetrics")) == 0
    assert exact(records(tmp_path / "run")) == exact(records(tmp_path / "plain"))
    written = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert written.keys() - records(tmp_path / "plain")[0].keys() == {"fine"}
    assert written["fine"] == 1
    assert written["time"] > 0


def test_state_that_cannot_be_saved_fails_in_the_first_step(text_data, tmp_path):
    config = quick(tmp_path / "run", text_data, "train.steps=9", f"train.callbacks={PLUGINS}:UnsavableState")
    assert f"the state_dict of {PLUGINS}:UnsavableState cannot be saved" in run_loop(config)
    assert len(records(tmp_path / "run")) == 1


def test_weights_changed_after_the_update_are_not_taken_for_corruption(text_data, tmp_path):
    assert run_loop(quick(tmp_path / "run", text_data, "train.steps=3", f"train.callbacks={PLUGINS}:ClampHead")) == 0
    assert [record["head_max"] for record in records(tmp_path / "run")] == pytest.approx([0.01] * 3)
    assert not events(tmp_path / "run", "divergence")


def test_state_of_version_1_loads():
    saved = json.loads((Path(__file__).parents[2] / "frozen/v1/callback_state.json").read_text())
    callback = RunningLoss()
    UserCallback("running", callback, torch.device("cpu")).load_state_dict(saved)
    assert callback.state == {"by_step": {1: 2.5}, "total": torch.tensor(2.5), "last": (1, 2.5)}
