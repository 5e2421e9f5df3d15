"""A run that trains is saved and stopped whatever else has failed, and damage to its records deletes nothing."""

import functools
import json
import time

import pytest

from k3train.checkpoint import upload
from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.oncall.release import release
from k3train.rundir import RunDir
from k3train.rundir.anomalies import open_anomalies
from k3train.storage import LocalPath
from tests.support.commands import events, k3, started, training, wait_for_step
from tests.support.faults import ENDLESS
from tests.support.oncall import ask_the_run_directory
from tests.support.outages import make_unreachable
from tests.support.services import wait_for
from tests.support.training import resume, saved_steps, start


def write_at(step, file, module):
    forward_backward = module.forward_backward

    def writing():
        if module.step + 1 == step:
            file.parent.mkdir(exist_ok=True)
            file.write_text("")
        return forward_backward()

    module.forward_backward = writing


def stall_the_shards(run, module):
    """The remote folder still answers small questions."""
    upload._STOP_SECONDS = 0.5
    LocalPath.copy_from = lambda *_: time.sleep(3600)
    write_at(3, run / "requests/stop", module)


@pytest.mark.parametrize("remote", ["well", "down", "slow"])
def test_a_stop_waits_only_for_an_upload_that_goes_well(remote, config_of, tmp_path):
    run = tmp_path / "run"
    if remote == "down":
        make_unreachable(tmp_path / "remote")
    stop = functools.partial(write_at, 3, run / "requests/stop")
    prepare = functools.partial(stall_the_shards, run) if remote == "slow" else stop
    assert start(config_of(run, f"checkpoint.remote={tmp_path}/remote"), prepare=prepare) == 75
    abandoned = events(run, "upload_abandoned")
    if remote == "well":
        assert saved_steps(tmp_path / "remote")[-1] == 3 and not abandoned
    else:
        assert abandoned[0]["time"] - events(run, "checkpoint", tier="shared", step=3)[0]["time"] < 10


def test_damaged_anomalies_keep_all_checkpoints_so_far_and_stop_no_save(config_of, tmp_path):
    run = tmp_path / "run"
    remote = tmp_path / "remote"
    assert start(config_of(run, f"checkpoint.remote={remote}", "train.steps=6")) == 0
    (run / "anomalies.json").write_text('{"format": "k3train-anomalies", "version": 1, "anom')
    settings = load_run_config(RunDir(run), ["checkpoint.keep=1"]).checkpoint
    assert Catalog(str(run), print).prune(settings, dry_run=False) == []
    assert resume(run, "train.steps=10", "checkpoint.keep=1") == 0
    assert saved_steps(run) == saved_steps(remote) == [2, 4, 6, 10]
    assert [anomaly.cause for anomaly in open_anomalies(RunDir(run))] == ["unknown"]
    release(str(run), None, print)
    Catalog(str(run), print).prune(settings, dry_run=False)
    assert saved_steps(run) == saved_steps(remote) == [10]


def test_a_live_run_mends_its_anomalies_and_a_bad_line_is_no_finding(config_of, tmp_path):
    damage = functools.partial(write_at, 3, tmp_path / "anomalies.json")
    assert start(config_of(tmp_path), prepare=damage) == 0 and not open_anomalies(RunDir(tmp_path))
    (tmp_path / "checkpoints/step-00000004/manifest.json").unlink()
    *earlier, third, fourth = RunDir(tmp_path).metrics.entries()
    del third["grad_norm"]
    lines = [*earlier, third, fourth | {"loss": "low"}, {"step": "five"}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert resume(tmp_path) == 0
    assert events(tmp_path, "replay_agrees", step=3) and not events(tmp_path, "divergence")


@pytest.mark.xdist_group("s3")
@pytest.mark.slow
def test_a_real_run_is_saved_and_stopped_while_s3_stalls_and_with_its_files_damaged(s3, s3_server, text_data, tmp_path):
    run = tmp_path / "run"
    settings = [*ENDLESS, f"checkpoint.remote={s3}", "checkpoint.every_steps=20", "resilience.preflight=false"]
    with started(*training(run, text_data, *settings)) as launcher:
        wait_for(lambda: events(run, "checkpoint", tier="remote"), "an upload")
        with s3_server.stalled():
            assert "saved step" in k3("save", run).stdout
            ask_the_run_directory(run)
            assert "k3 sync" in k3("stop", run, "--timeout", 25).stdout
            assert launcher.wait(20) == 75
    assert "has not answered" in events(run, "upload_abandoned")[0]["reason"]

    with started("resume", run) as launcher:
        wait_for_step(run, 1, attempt=2)
        for name in ("config.yaml", "run.json", "rollbacks.json", "anomalies.json", "attempts/0002/lease.json"):
            (run / name).write_text("{[")
        for name in ("metrics.jsonl", "events.jsonl"):
            with open(run / name, "ab") as stream:
                stream.write(b'{"step": null}\n\0\0\0')
        assert "saved step" in k3("save", run).stdout
        assert "stopped, with a checkpoint" in k3("stop", run, "--timeout", 25).stdout
        assert launcher.wait(20) == 75
    now = ask_the_run_directory(run)
    assert now["state"] == "stopped" and now["checkpoint_step"] == now["step"]
