"""Spikes: what counts as one, and a poisoned batch in a real run."""

# ruff: noqa: F811
import gzip
import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import k3train
from k3train.monitoring.spike_detector import LossSpikeDetector
from k3train.rundir import RunDir
from tests.support.commands import events, k3, k3_json, refusal, started, training, wait_for_step
from tests.support.faults import ENDLESS
from tests.support.poisoned_data import POISONED, poisoned  # noqa: F401
from tests.support.services import wait_for
from tests.support.training import quick, run_loop

THRESHOLD = k3train.load_config("tiny").resilience.spike_threshold


def spikes(losses):
    watch = LossSpikeDetector()
    found = []
    for step, loss in enumerate(losses, 1):
        watch = LossSpikeDetector(**json.loads(json.dumps(asdict(watch)))) if step % 7 == 0 else watch
        watch.add(step, float(loss), THRESHOLD, math.log(256))
        found += [step] * (watch.length == 1)
    return found


def curve(noise, seed=0, steps=400):
    """A warm-up, a steep fall and a slow one, with noise that has heavy tails."""
    step = np.arange(steps)
    return 2 + 9 / (1 + (step / 30) ** 2) + noise * np.random.default_rng(seed).standard_t(8, steps)


def test_an_ordinary_curve_has_no_spike_and_each_planted_one_counts_once():
    assert not [seed for seed in range(10) for noise in (0.002, 0.02, 0.2) if spikes(curve(noise, seed))]
    losses = curve(0.02)
    losses[199] += 0.4
    losses[219:229] += np.linspace(3, 0.3, 10)
    losses[299:] += 1  # For good: it is a divergence, and the next spike is found above that.
    losses[389] += 0.5
    assert spikes(losses) == [200, 220, 300, 390]


def test_a_loss_that_creeps_up_is_found_too():
    losses = curve(0.01)
    losses[300:] += 0.01 * np.arange(100)
    assert 305 < spikes(losses)[0] < 330


def test_a_poisoned_batch_is_one_spike_across_a_resume_and_a_replay(poisoned, text_data, tmp_path):
    config = quick(tmp_path, text_data, *poisoned, "train.steps=27", "checkpoint.every_steps=0")
    config = config.replace(resilience={"max_rollbacks": 1, "rollback_after_steps": 2})  # It does not last that long.
    assert run_loop(config, stop_after=POISONED - 2) == 75
    for _ in range(2):
        assert run_loop(config) == 0
        (tmp_path / "checkpoints/step-00000027/manifest.json").unlink()
    (spike,) = events(tmp_path, "spike")
    assert spike["step"] == POISONED and spike["loss"] == k3train.Run(tmp_path).metrics()[POISONED - 1]["loss"]
    assert not events(tmp_path, "rollback") and events(tmp_path, "replay_agrees", attempt=3, steps=4)


def test_a_stage_with_other_data_is_no_spike(poisoned, text_data, tmp_path):
    noise = poisoned[0].split("path: ")[2].partition(",")[0]
    stages = f"stages=[{{steps: 20}}, {{steps: 2, sources: [{noise}]}}]"
    assert run_loop(quick(tmp_path, text_data, *poisoned[1:], stages, "train.steps=22")) == 0
    assert spikes([line["loss"] for line in k3train.Run(tmp_path).metrics()]) == [21] and not events(tmp_path, "spike")


@pytest.mark.slow
@pytest.mark.promise
def test_a_live_run_rolls_back_by_itself_within_its_bound_and_by_hand_and_is_traced(poisoned, text_data, tmp_path):
    run = tmp_path / "run"
    saving = ["checkpoint.every_steps=4", "checkpoint.keep=1", "checkpoint.keep_every_steps=40"]
    bounds = ["max_rollbacks=1", "rollback_margin_steps=5", "max_restarts_without_progress=0"]
    settings = [*ENDLESS, *poisoned, *saving, *(f"resilience.{bound}" for bound in bounds)]
    with started(*training(run, text_data, *settings)) as launcher:
        wait_for(lambda: events(run, "rollback_failed") or launcher.poll() is not None, "the second spike")
        (rollback,) = events(run, "rollback")
        (refused,) = events(run, "rollback_failed")
        assert [rollback[key] for key in ("step", "from_step", "skip", "automatic")] == [16, 25, [20, 25], True]
        assert "max_rollbacks" in refused["reason"] and [e["step"] for e in events(run, "spike")][:2] == [25, 69]
        old = {line["step"]: line["batch_hash"] for line in RunDir(run).metrics.entries() if "branch" not in line}
        kept = [line["batch_hash"] for line in k3train.Run(run).metrics()]
        assert [old[step] in kept for step in range(1, 26)] == [True] * 19 + [False] * 6

        assert "last rank" in refusal("profile", run, "--ranks", "0-1")
        traced = k3_json("profile", run, "--steps", 2)
        (file,) = traced["trace"]["files"]
        first = traced["trace"]["step"]
        names = {event["name"] for event in json.loads(gzip.decompress(Path(file).read_bytes()))["traceEvents"]}
        assert {name for name in names if name.startswith("step ")} == {f"step {first}", f"step {first + 1}"}
        assert "aten::mm" in names and traced["timing"]["ranks"]["compute"][0] > 0

        done = k3_json("rollback", run, "--to", 40, "--skip", "41:42")
        assert (done["done"], done["branch"], done["state"]) == (True, 2, "running")
        wait_for_step(run, 44, attempt=3)
        k3("stop", run)
        assert launcher.wait(60) == 75 and "rolled back from step 25 to 16" in launcher.stdout.read()
    assert [line["batch_hash"] for line in k3train.Run(run).metrics()[:44]] == kept[:40] + kept[42:46]
    assert [event["class"] for event in events(run, "fault")] == ["spike"] * 2 and not events(run, "divergence")


def test_a_rollback_goes_no_further_back_than_the_nodes_checkpoint(poisoned, text_data, tmp_path):
    tiers = [f"checkpoint.local_dir={tmp_path}/node", "checkpoint.local_every_steps=22", "train.steps=26"]
    config = quick(tmp_path, text_data, *poisoned, *tiers, "resilience.max_rollbacks=1")
    assert "for a rollback" in run_loop(config)
    assert run_loop(config) == 0 and events(tmp_path, "resume", step=22, tier="local")
    assert events(tmp_path, "rollback", step=22, skip=[25, 25]) and events(tmp_path, "replay_agrees", step=24, steps=2)
    assert len(events(tmp_path, "spike")) == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_raises_no_alarm(tmp_path):
    k3("train", "demo", f"run.dir={tmp_path}", "mlflow.enabled=false")
    assert not events(tmp_path, "spike")
