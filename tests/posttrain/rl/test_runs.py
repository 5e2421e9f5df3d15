"""RL in the real loop: layouts, pauses, resumes and environments that fail."""

import gzip
import json
from collections import Counter

import pytest

from k3train import Run, load_config, load_model
from k3train.checkpoint.store.tiers import committed
from k3train.errors import EXIT_STOPPED
from k3train.orchestrator.callbacks import determinism
from k3train.rundir import RunDir
from k3train.rundir.profiles import ProfileRequest, request_profile
from tests.support.commands import events, words_of
from tests.support.judges import judging, verdict
from tests.support.policies import talking
from tests.support.training import differing, run_loop, saved_tensors, saved_weights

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
TWO_NODES = "parallel.dp=4", "parallel.ep=4", "parallel.ranks_per_node=2", "parallel.balanced_experts=true"
LAYOUTS = [
    ((*BALANCED, "memory.activations=recompute", "rl.prefill_tokens=50"), ()),
    pytest.param((), ("parallel.dp=3", "parallel.sharding=zero3", "train.micro_batch=1"), marks=pytest.mark.slow),
    pytest.param(("parallel.dp=8", "parallel.ep=4", "parallel.replicas=2"), BALANCED, marks=pytest.mark.slow),
    pytest.param(TWO_NODES, BALANCED, marks=pytest.mark.slow, id="two nodes"),
]


@pytest.mark.parametrize(("layout", "after"), LAYOUTS)
def test_the_layout_does_not_change_the_rollouts(tmp_path, terse, alone, layout, after):
    """Half-way, the paused rollouts go on in yet another."""
    assert run_loop(talking(tmp_path / "run", terse, "train.eval_sequences=4", *layout), stop_after=2) == EXIT_STOPPED
    found = trained(talking(tmp_path / "run", terse, "train.eval_sequences=4", *after))
    same = "batch_hash", "reward", "paused", "tokens", "generated_tokens", "staleness", "val_reward"
    assert [[line.get(key) for key in same] for line in found] == [[line.get(key) for key in same] for line in alone]
    assert found[0]["grad_norm"] == pytest.approx(alone[0]["grad_norm"], rel=1e-5)
    assert found[0]["max_attention_score"] == pytest.approx(alone[0]["max_attention_score"], rel=1e-5)
    assert max(line["log_prob_gap"] for line in found) < 1e-4


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, terse):
    settings = "parallel.dp=2", "parallel.ep=2", "model.num_nextn_predict_layers=1", "train.qat=true", "train.steps=3"
    config = talking(tmp_path_factory.mktemp("qat") / "run", terse, *settings, "checkpoint.every_steps=2")
    return config, trained(config)


def test_sampling_and_training_quantise_alike(quantized, alone):
    """Quantizing moves this model's log-probabilities by less than 1e-4 on average, so the gap must be far smaller."""
    line = quantized[1][0]
    assert line["batch_hash"] == alone[0]["batch_hash"]
    assert line["log_prob_gap"] < 5e-6 < abs(line["entropy"] - alone[0]["entropy"])


def test_a_resume_with_paused_rollouts_is_invisible(quantized):
    config, unbroken = quantized
    tensors = saved_tensors(config.run.dir)
    committed(RunDir(config.run.dir))[-1].folder.remove_tree()
    assert unbroken[1]["paused"] and unbroken[2]["max_staleness"] and trained(config) == unbroken
    assert [event["step"] for event in events(config.run.dir, "replay_agrees")] == [3]
    assert differing(saved_tensors(config.run.dir), tensors) == []


def test_a_step_with_no_advantage_moves_nothing_even_with_momentum(tmp_path, terse):
    settings = (
        "rl.tasks.0.options.bonus=0.1",
        "rl.answers=3",
        "rl.max_new_tokens=8",
        "rl.max_rounds=2",
        "rl.pause_share=1",
    )
    settings += (
        "optim.weight_decay=0.1",
        "optim.schedule=constant",
        "optim.max_skipped_steps=0",
        "train.balancing=quantile",
    )
    config = talking(tmp_path / "run", terse, *settings, "train.steps=4")
    assert run_loop(config, stop_after=1) == EXIT_STOPPED
    before = saved_tensors(config.run.dir)
    assert differing(saved_weights(config.run.dir), load_model(terse).state_dict())
    assert run_loop(config, environment={"TALK_WORTH": "0"}) == 0
    changed = differing(saved_tensors(config.run.dir), before)
    assert [name for name in changed if name.startswith(("model/", "optimizer/"))] == []
    for line in lines(config)[1:]:
        assert (line["grad_norm"], line["sampling_rounds"], line["groups"], line["groups_without_advantage"]) == (
            0,
            2,
            6,
            6,
        )
        assert "skipped" not in line
    assert [event["step"] for event in events(config.run.dir, "no_advantage")] == [2, 3, 4]


def test_a_step_samples_on_until_it_has_an_advantage(tmp_path):
    settings = "rl.prompts=1", "rl.answers=4", "rl.pause_share=1", "rl.max_rounds=100", "train.eval_sequences=0"
    found = trained(
        load_config("tiny-rl", [*settings, f"run.dir={tmp_path}/run", "mlflow.enabled=false", "train.steps=3"])
    )
    assert max(line["sampling_rounds"] for line in found) > 1
    for line in found:
        assert line["grad_norm"] > 0 and line["rollouts"] == 4
        assert line["groups"] == line["sampling_rounds"] == line["groups_without_advantage"] + 1
        assert 0 < line["reward"] < 1 / line["groups"], "the reward is that of all that was sampled"


def test_a_judge_that_goes_by_position_shows_in_the_figures_and_in_an_event(tmp_path):
    task = "rl.tasks=[{path: builtin:digits, judge_weight: 1, max_new_tokens: 4}]"
    settings = task, "rl.prompts=3", "rl.answers=8", "rl.pause_share=1", "train.eval_sequences=0", "train.steps=1"
    with judging(lambda request: verdict(request.code, 9, 1)) as server:
        judge = f"judge.url={server.url}", "judge.model=m", "judge.probe=false"
        (line,) = trained(
            load_config("tiny-rl", [*settings, *judge, f"run.dir={tmp_path}/run", "mlflow.enabled=false"])
        )
    (event,) = events(tmp_path / "run", "judge_biased")
    assert line["judge_first_wins"] == 1 and "the first answer won 100%" in words_of(event)


def test_other_rewards_in_a_replay_are_no_sign_of_bad_hardware(tmp_path, terse):
    config = talking(tmp_path / "run", terse, "train.steps=1")
    for worth in ("1", "2"):
        assert run_loop(config, environment={"TALK_WORTH": worth}) == 0
        committed(RunDir(config.run.dir))[-1].folder.remove_tree()
    first, second = RunDir(config.run.dir).metrics.entries()
    assert second["reward"] == pytest.approx(2 * first["reward"]) and not events(config.run.dir, "divergence")


def _as_on_a_gpu(_):
    determinism.is_exact = lambda *_: False


@pytest.mark.slow
def test_an_inexact_replay_is_not_compared(tmp_path, terse):
    config = talking(tmp_path / "run", terse, "train.steps=2", "checkpoint.every_steps=1")
    assert run_loop(config) == 0
    committed(RunDir(config.run.dir))[-1].folder.remove_tree()
    assert run_loop(config, prepare=_as_on_a_gpu) == 0
    assert not events(config.run.dir, "replay_agrees") and not events(config.run.dir, "divergence")


@pytest.mark.slow
def test_the_vision_tower_is_carried_along_unchanged(tmp_path):
    settings = ["model.preset=tiny-vision", "rl.prompts=6", "rl.answers=8", "optim.weight_decay=0.1"]
    settings += ["train.eval_sequences=0", f"run.dir={tmp_path}/run", "mlflow.enabled=false", "train.steps=3"]
    config = load_config("tiny-rl", settings)
    assert run_loop(config, stop_after=1) == EXIT_STOPPED
    before = saved_weights(config.run.dir)
    trained(config)
    changed = differing(saved_weights(config.run.dir), before)
    assert changed and "vision.pos_emb.weight" in before and not [name for name in changed if "vision." in name]


@pytest.mark.slow
def test_a_profile_has_the_update_and_only_the_first_passes_of_sampling(tmp_path, terse):
    settings = "train.steps=3", "resilience.timing_every_steps=1", "rl.pause_share=1"
    (run := RunDir(tmp_path / "run")).create()
    request_profile(run, ProfileRequest("a", 1, [0]))
    trained(talking(run.path, terse, *settings))
    (event,) = events(run.path, "profile")
    traced = json.loads(gzip.decompress((run.path / event["files"][0]).read_bytes()))["traceEvents"]
    names = Counter(each["name"] for each in traced)
    assert not event["errors"] and names["aten::searchsorted"] == 16 and names["LinearCrossEntropyBackward"]
    assert json.loads((run.path / "timing.json").read_text())["cause"] is None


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
    (line,) = trained(config)
    (event,) = events(config.run.dir, "environment_failed")
    assert 0 < line["failed"] == event["count"] == 24 - line["rollouts"] < 12
    assert said in event["reason"] and line["grad_norm"] > 0


def test_steps_go_on_while_a_call_hangs(tmp_path, terse):
    settings = "rl.tasks.0.options.trouble=hang", "rl.patience_seconds=0.2", "rl.call_timeout_seconds=200"
    found = trained(talking(tmp_path / "run", terse, *settings, "rl.prompts=6", "rl.pause_share=0.3", "train.steps=2"))
    assert found[-1]["paused"] and [line["failed"] for line in found] == [0, 0]


def test_a_run_whose_every_rollout_fails_says_why(tmp_path, terse):
    message = run_loop(talking(tmp_path / "run", terse, "rl.tasks.0.options.trouble=always", "rl.max_new_tokens=2"))
    assert "no answer got a reward" in message and "no such room" in message
