"""Retention keeps milestones, and a rollback target from before a spike, a divergence or corruption."""

import json
import math
import shutil
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist

import k3train
from k3train.checkpoint.store.catalog import choose, suspect_warnings
from k3train.checkpoint.store.tiers import MILESTONE
from k3train.launch.validate import check_resolved
from k3train.monitoring.spike_detector import LossSpikeDetector
from k3train.oncall.release import release
from k3train.oncall.rollback import roll_back
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.anomalies import open_anomalies
from tests.support.commands import events, k3, k3_json
from tests.support.training import adopt, prune_to_one, resume, saved_steps, start
from tests.support.written_runs import listening


def flip_a_bit(rank, before_step, module):
    step = module.forward_backward

    def forward_backward():
        if module.step + 1 == before_step and dist.get_rank() == rank:
            module.model.weights["lm_head.weight"].data.view(-1).numpy().view(np.int32)[3] ^= 1
        return step()

    module.forward_backward = forward_backward


def raise_the_loss(first, last, module):
    """Raises the loss that the callbacks and the metrics log see."""
    step = module.forward_backward

    def forward_backward():
        line = step()
        return line | {"loss": line["loss"] + 50} if first <= module.step + 1 <= last else line

    module.forward_backward = forward_backward


@pytest.fixture
def corrupted(config_of, tmp_path):
    """A run of 14 steps with a remote, in which a bit flipped before step 7."""
    config = config_of(tmp_path / "run", "train.steps=14", f"checkpoint.remote={tmp_path}/remote")
    assert start(config, prepare=partial(flip_a_bit, 0, 7)) == 0
    return tmp_path / "run"


def test_corruption_keeps_a_rollback_target_in_both_tiers_until_it_is_released(corrupted, tmp_path):
    remote = tmp_path / "remote"
    assert saved_steps(corrupted) == saved_steps(remote) == [4, 6, 10, 12, 14]
    for where in (corrupted, remote):
        prune_to_one(where)
        assert saved_steps(where) == [4, 6, 14]
    (anomaly,) = status(RunDir(corrupted))["anomalies"]
    assert (anomaly["cause"], anomaly["step"], anomaly["held_steps"]) == ("corruption", 7, [4, 6])
    listed = k3("checkpoint", "list", corrupted).stdout.splitlines()
    assert "rollback target for step 7" in listed[0] and ["SUSPECT" in line for line in listed] == [False, True, True]

    assert "accepted: step 7 may have been miscomputed" in k3("checkpoint", "release", corrupted).stdout
    prune_to_one(remote)
    prune_to_one(corrupted)
    assert saved_steps(remote) == saved_steps(corrupted) == [14] and resume(corrupted, "train.steps=15") == 0
    assert not open_anomalies(RunDir(corrupted))


def test_a_finding_on_another_rank_comes_before_that_steps_save(config_of, tmp_path):
    config = config_of(tmp_path, "parallel.dp=2", "checkpoint.keep=1", "checkpoint.every_steps=1", "train.steps=5")
    assert start(config, prepare=partial(flip_a_bit, 1, 3)) == 0
    assert events(tmp_path, "divergence", rank=1, step=3) and 2 in saved_steps(tmp_path)


def test_a_suspect_checkpoint_is_told_as_one_wherever_it_is(corrupted, tmp_path):
    alone = shutil.copytree(corrupted / "checkpoints/step-00000014", tmp_path / "elsewhere/last")
    for where in (corrupted, tmp_path / "remote", alone):
        (doubt,) = suspect_warnings(choose(str(where), None))
        assert "step 14 is suspect: step 7 may have been miscomputed" in doubt
    assert not suspect_warnings(choose(str(corrupted), 4))


def test_a_run_that_adopts_the_remote_keeps_its_rollback_target(corrupted, tmp_path):
    assert adopt(tmp_path / "remote", tmp_path / "new", "train.steps=20") == 0
    assert saved_steps(tmp_path / "remote") == [4, 6, 16, 18, 20]
    with pytest.raises(k3train.errors.K3Error, match="step 7 may have been miscomputed"):
        check_resolved(RunDir(tmp_path / "new"))


def test_a_rollback_to_before_it_closes_an_anomaly(corrupted):
    """The re-run steps differ from the corrupted ones, and that is no new finding."""
    roll_back(RunDir(corrupted), 4, None, "a test", 5, print)
    assert resume(corrupted) == 0 and saved_steps(corrupted) == [10, 12, 14]
    check_resolved(RunDir(corrupted))


def test_a_finding_that_is_only_in_the_event_log_counts_too(corrupted):
    """As the first release left it."""
    (corrupted / "anomalies.json").unlink()
    prune_to_one(corrupted)
    assert resume(corrupted, "train.steps=20") == 0 and saved_steps(corrupted) == [4, 6, 16, 18, 20]


def test_a_damaged_checkpoint_is_no_rollback_target(corrupted, config_of, tmp_path):
    config = config_of(tmp_path / "b", "train.steps=14", "checkpoint.keep=9")
    start(config, prepare=partial(flip_a_bit, 0, 7))
    (tmp_path / "b/checkpoints/step-00000004/rank-00000.safetensors").unlink()
    prune_to_one(tmp_path / "b")
    assert saved_steps(tmp_path / "b") == [2, 6, 14]


def test_a_checkpoint_that_seems_damaged_displaces_none_and_stays_its_time(config_of, tmp_path):
    start(config_of(tmp_path, "train.steps=6", "checkpoint.keep=3"))
    (tmp_path / "checkpoints/step-00000004/rank-00000.safetensors").unlink()
    assert resume(tmp_path, "train.steps=8") == 0 and saved_steps(tmp_path) == [2, 4, 6, 8]
    assert resume(tmp_path, "train.steps=10") == 0 and saved_steps(tmp_path) == [6, 8, 10]


def test_a_spike_holds_a_rollback_target_for_as_long_as_it_lasts(config_of, tmp_path):
    config = config_of(tmp_path, "train.steps=22", "checkpoint.keep=1")
    spike = partial(raise_the_loss, 12, 18)
    assert start(config, prepare=spike, stop_after=18) == 75 and saved_steps(tmp_path) == [10, 18]
    assert resume(tmp_path, prepare=spike) == 0 and saved_steps(tmp_path) == [22]
    check_resolved(RunDir(tmp_path))


def test_a_loss_that_settles_high_is_a_divergence_even_if_it_comes_back_later(config_of, tmp_path):
    config = config_of(tmp_path, "train.steps=80", "checkpoint.keep=1", "checkpoint.every_steps=10")
    assert start(config, prepare=partial(raise_the_loss, 12, 77)) == 0 and saved_steps(tmp_path) == [10, 80]
    (event,) = events(tmp_path, "divergence")
    assert (event["check"], event["step"]) == ("loss", 12) and "at step 75" in event["reason"]
    assert [anomaly.cause for anomaly in open_anomalies(RunDir(tmp_path))] == ["divergence"]


def test_a_change_of_data_does_not_end_a_spike(config_of, tmp_path):
    config = config_of(tmp_path, "stages=[{steps: 14}, {steps: 4, seq_len: 8}]", "checkpoint.keep=1")
    assert start(config, prepare=partial(raise_the_loss, 12, 14)) == 0 and saved_steps(tmp_path) == [10, 18]
    assert "when the data changed at step 15" in events(tmp_path, "divergence")[0]["reason"]


def first_spike(losses, watch=None):
    watch = watch or LossSpikeDetector()
    for step, loss in enumerate(losses, 1):
        watch.add(step, loss, 8, math.log(256))
        if watch.length:
            return step
    return None


def test_a_rise_too_slow_for_any_window_is_found():
    losses = 2 + 0.005 * np.random.default_rng(0).standard_normal(3000)
    assert first_spike(losses) is None
    losses[200:] += 0.0005 * np.arange(2800)
    assert 350 < first_spike(losses) < 420


def test_a_blow_up_is_found_in_the_first_steps_and_just_after_a_change_of_data():
    assert first_spike([5.5, 5.0, 4.8, 491]) == 4 and first_spike([20, 12, 5, 4]) is None
    assert first_spike([491], LossSpikeDetector([2.0] * 9).after_data_change()) == 1
    assert first_spike([5.5, 5.6, 5.4], LossSpikeDetector([2.0] * 9).after_data_change()) is None


@pytest.mark.slow
@pytest.mark.promise
def test_a_run_that_a_high_rate_has_ruined_says_so_everywhere(config_of, tmp_path):
    run = tmp_path / "run"
    start(config_of(run, "train.steps=24", "optim.schedule=constant", f"checkpoint.remote={tmp_path}/remote"))
    with listening() as webhook:
        settings = "optim.lr=3", "train.steps=40"
        failure = k3("resume", run, *settings, status=1, env={"K3_WEBHOOK": webhook.url}).stderr
    assert "the loss spiked at step 26" in failure and f"k3 rollback {run} --to 24" in failure
    assert saved_steps(run) == saved_steps(tmp_path / "remote") == [24, 36, 38, 40]
    assert any("has not come back" in text for text in webhook.texts)
    assert "SUSPECT" in k3("status", run).stdout and k3_json("status", run)["state"] == "failed"
    assert k3_json("why", run)["class"] == "anomaly"
    assert "step 40 is suspect" in k3("checkpoint", "export", run, "--out", tmp_path / "export").stderr
    assert release(str(run), None, print)["finished"] and k3_json("status", run)["state"] == "finished"


@pytest.mark.parametrize("later", ["checkpoint.keep_every_steps=5", "checkpoint.keep_every_steps=null"])
@pytest.mark.parametrize("marked", [True, False])
def test_a_milestone_stays_one_whatever_the_settings_become(later, marked, config_of, tmp_path):
    run = tmp_path / "run"
    remote = tmp_path / "remote"
    saving = "checkpoint.keep=1", "checkpoint.keep_every_steps=2", "checkpoint.every_steps=0"
    start(config_of(run, "train.steps=3", f"checkpoint.remote={remote}", *saving))
    for mark in [] if marked else tmp_path.rglob(MILESTONE):  # The first release wrote none.
        mark.unlink()
    resume(run, "train.steps=5", later)
    assert saved_steps(run) == saved_steps(remote) == [2, 5]
    adopt(remote, tmp_path / "new", "train.steps=6", "checkpoint.keep_every_steps=null")
    assert saved_steps(remote) == ([2, 5, 6] if later.endswith("5") else [2, 6])


def test_a_checkpoint_that_a_later_setting_made_a_milestone_stays_one(config_of, tmp_path):
    run = tmp_path / "run"
    remote = tmp_path / "remote"
    start(config_of(run, f"checkpoint.remote={remote}"))
    resume(run, "train.steps=5", "checkpoint.keep_every_steps=4")
    resume(run, "train.steps=8", "checkpoint.keep_every_steps=null", "checkpoint.keep=1")
    prune_to_one(remote)
    assert saved_steps(run) == saved_steps(remote) == [4, 8]
    assert json.loads(k3("checkpoint", "list", remote, "--json").stdout)[0]["milestone"]
