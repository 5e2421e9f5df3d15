"""RL in the real loop: layouts, pauses, resumes and environments that fail."""

import pytest

from k3train import Run
from k3train.errors import EXIT_STOPPED
from tests.support.commands import events
from tests.support.policies import talking
from tests.support.training import differing, run_loop, saved_tensors

_TIMES = ("seconds", "time", "per_second", "attempt", "_gib", "_percent", "_ratio")


def lines(config):
    return [{k: v for k, v in line.items() if not k.endswith(_TIMES)} for line in Run(config.run.dir).metrics()]


def trained(config):
    assert run_loop(config) == 0
    return lines(config)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, terse):
    return trained(talking(tmp_path_factory.mktemp("alone") / "run", terse, "train.eval_sequences=4"))


def test_paused_rollouts_go_on_and_are_trained_on_later(alone):
    assert all(line["paused"] and line["rollouts"] % 4 == 0 for line in alone)
    assert alone[0]["max_staleness"] == 0 < alone[-1]["staleness"]
    assert sum(line["generated_tokens"] for line in alone) > sum(line["tokens"] for line in alone)
    assert ["val_reward" in line for line in alone] == [True, False, False, True]


def test_a_share_of_one_waits_for_all(tmp_path, terse):
    for line in trained(talking(tmp_path / "run", terse, "rl.pause_share=1", "train.steps=2")):
        assert (line["paused"], line["rollouts"], line["staleness"]) == (0, 12, 0)
        assert line["tokens"] == line["generated_tokens"]


BALANCED = "parallel.dp=2", "parallel.ep=2", "parallel.balanced_experts=true"
LAYOUTS = [
    (*BALANCED, "memory.activations=recompute", "rl.prefill_tokens=50"),
    pytest.param(("parallel.dp=3", "parallel.sharding=zero3", "train.micro_batch=1"), marks=pytest.mark.slow),
    pytest.param(("parallel.dp=8", "parallel.ep=4", "parallel.replicas=2"), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_does_not_change_the_rollouts(tmp_path, terse, alone, layout):
    found = trained(talking(tmp_path / "run", terse, "train.eval_sequences=4", *layout))
    same = "batch_hash", "reward", "paused", "tokens", "generated_tokens", "staleness", "val_reward"
    assert [[line.get(key) for key in same] for line in found] == [[line.get(key) for key in same] for line in alone]
    assert found[0]["grad_norm"] == pytest.approx(alone[0]["grad_norm"], rel=1e-5)
    assert max(line["log_prob_gap"] for line in found) < 1e-4


def test_sampling_and_training_quantise_alike(tmp_path, terse, alone):
    layout = "parallel.dp=2", "parallel.ep=2", "train.steps=1"
    (line,) = trained(talking(tmp_path / "run", terse, "train.qat=true", *layout))
    assert line["log_prob_gap"] < 1e-4 < abs(line["grad_norm"] - alone[0]["grad_norm"])


def test_a_resume_with_paused_rollouts_is_invisible(tmp_path, terse):
    settings = "parallel.dp=2", "parallel.ep=2", "model.num_nextn_predict_layers=1", "train.qat=true"
    unbroken, broken = (talking(tmp_path / name, terse, *settings) for name in ("unbroken", "broken"))
    assert run_loop(broken, stop_after=2) == EXIT_STOPPED
    assert lines(broken)[-1]["paused"]
    assert trained(broken) == trained(unbroken)
    assert differing(saved_tensors(broken.run.dir), saved_tensors(unbroken.run.dir)) == []


def test_paused_rollouts_go_on_in_another_layout(tmp_path, terse, alone):
    assert run_loop(talking(tmp_path / "run", terse), stop_after=2) == EXIT_STOPPED
    found = trained(talking(tmp_path / "run", terse, "parallel.dp=2"))
    assert [line["batch_hash"] for line in found] == [line["batch_hash"] for line in alone]


def test_prompts_begin_anew_when_their_rollouts_no_longer_fit(tmp_path, terse):
    assert run_loop(talking(tmp_path / "run", terse), stop_after=1) == EXIT_STOPPED
    config = talking(tmp_path / "run", terse, "rl.answers=2", "rl.pause_share=1", "train.steps=2")
    first, second = trained(config)
    (event,) = events(config.run.dir, "rollouts_restarted")
    assert event["prompts"] == 3 - first["rollouts"] // 4 > 0
    assert (second["rollouts"], second["max_staleness"]) == (6, 0)


@pytest.mark.parametrize(("trouble", "said"), [("throw", "no such room"), ("exit", "3"), ("hang", "rl.call_timeout")])
def test_a_failing_environment_costs_its_own_rollout_only(tmp_path, terse, trouble, said):
    task = f"rl.tasks.0.options.trouble={trouble}"
    settings = "rl.prompts=6", "rl.pause_share=1", "train.steps=1", "rl.call_timeout_seconds=2", "rl.patience_seconds=0"
    config = talking(tmp_path / "run", terse, task, *settings, "rl.workers=4")
    (line,), (event,) = trained(config), events(config.run.dir, "environment_failed")
    assert 0 < line["failed"] == event["count"] == 24 - line["rollouts"] < 12
    assert said in event["reason"] and line["grad_norm"] > 0


def test_steps_go_on_while_a_call_hangs(tmp_path, terse):
    settings = "rl.tasks.0.options.trouble=hang", "rl.patience_seconds=0.2", "rl.call_timeout_seconds=200"
    found = trained(talking(tmp_path / "run", terse, *settings, "rl.prompts=6", "rl.pause_share=0.3", "train.steps=2"))
    assert found[-1]["paused"] and [line["failed"] for line in found] == [0, 0]


def test_a_run_whose_every_rollout_fails_says_why(tmp_path, terse):
    message = run_loop(talking(tmp_path / "run", terse, "rl.tasks.0.options.trouble=always", "rl.max_new_tokens=2"))
    assert "no answer got a reward" in message and "no such room" in message
