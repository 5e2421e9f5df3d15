"""A run touches only the remote folder that is its own."""

import json
import os
import shutil
import subprocess
import time
from functools import partial

import pytest

from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.remote_owner import Owner
from k3train.launch.prepare_run import preparing_start
from k3train.oncall import control
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from k3train.rundir.jobs import current_job, last_job, record_job
from k3train.rundir.lease import Lease
from k3train.storage import LocalPath, locate
from tests.support.commands import events, k3, refusal, training
from tests.support.outages import make_reachable, make_unreachable
from tests.support.training import adopt, contents, differing, prune_to_one, resume, saved_steps, saved_tensors, start


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def original(config_of, remote, tmp_path):
    """A finished run, with steps 2 and 4 in its remote folder."""
    assert start(config_of(tmp_path / "a", f"checkpoint.remote={remote}")) == 0
    return tmp_path / "a"


def shell(folder, command):
    subprocess.run(command, shell=True, check=True, cwd=folder)


def test_another_runs_remote_is_refused_by_train_and_by_submit(original, remote, text_data, tmp_path):
    before = contents(remote)
    _, *arguments = training(tmp_path / "b", text_data, f"checkpoint.remote={remote}", "run.seed=1")
    for command in (["train"], ["submit", "--dry-run"]):
        said = refusal(*command, *arguments)
        assert f"holds the checkpoints of another run, {original}" in said and f"k3 resume {remote} run.dir=" in said
    assert contents(remote) == before and not (tmp_path / "b").exists()


@pytest.mark.parametrize("made_by", ["mkdir backup && cp -r a/checkpoints backup", "cp -r a backup"])
def test_work_of_no_known_owner_is_refused(made_by, original, config_of, tmp_path):
    shell(tmp_path, made_by)
    before = contents(tmp_path / "backup")
    with pytest.raises(ValueError, match="holds the checkpoints of an unknown run"):
        start(config_of(tmp_path / "b", f"checkpoint.remote={tmp_path}/backup"))
    with pytest.raises(ValueError, match="holds the checkpoints of an unknown run"):
        resume(original, f"checkpoint.remote={tmp_path}/backup", "train.steps=6")
    assert contents(tmp_path / "backup") == before


def test_a_remote_folder_is_no_run_directory(original, remote, config_of):
    with pytest.raises(ValueError, match=r"is the checkpoint\.remote of a run"):
        start(config_of(remote))


def test_a_run_that_has_only_been_submitted_has_its_remote_until_it_is_deleted(config_of, remote, tmp_path):
    with preparing_start(config_of(tmp_path / "a", f"checkpoint.remote={remote}"), Intent.TRAIN):
        pass
    second = config_of(tmp_path / "b", f"checkpoint.remote={remote}")
    with pytest.raises(ValueError, match="which has uploaded nothing yet"):
        start(second)
    shutil.rmtree(tmp_path / "a")
    assert start(second) == 0 and saved_steps(remote) == [2, 4]


def test_an_adoption_goes_on_from_the_folder_and_locks_the_earlier_run_out(original, remote, tmp_path):
    assert adopt(remote, tmp_path / "b", "train.steps=6") == 0
    assert [(event["step"], event["tier"]) for event in events(tmp_path / "b", "resume")] == [(4, "remote")]
    with pytest.raises(ValueError, match="holds the checkpoints of another run"):
        resume(original, "train.steps=8")
    prune_to_one(original)
    assert saved_steps(remote) == [2, 4, 6] and saved_steps(original) == [4]


def test_a_pin_made_in_an_outage_is_synced_and_outlasts_an_adoption(original, remote, tmp_path):
    make_unreachable(remote)
    assert Catalog(str(original), print).pin(2, True) == ["shared"]
    make_reachable(remote)
    assert control.upload(RunDir(original)) == []
    assert adopt(remote, tmp_path / "b", "train.steps=6", "checkpoint.keep=1") == 0
    assert saved_steps(remote) == [2, 6]


def test_an_upload_is_not_committed_if_the_folder_was_adopted_meanwhile(original, remote, tmp_path, monkeypatch):
    shutil.rmtree(remote / "checkpoints/step-00000004")
    copy_from = LocalPath.copy_from

    def copy_and_lose_the_folder(*arguments):
        copy_from(*arguments)
        RunDir(tmp_path / "b").create()
        Owner.of(RunDir(tmp_path / "b")).write(locate(remote))

    monkeypatch.setattr(LocalPath, "copy_from", copy_and_lose_the_folder)
    with pytest.raises(ValueError, match="holds the checkpoints of another run"):
        control.upload(RunDir(original))
    assert saved_steps(remote) == [2]


def test_a_directory_with_other_checkpoints_cannot_adopt(original, remote, config_of, tmp_path):
    start(config_of(tmp_path / "b", "run.seed=1"))
    before = contents(remote)
    with pytest.raises(ValueError, match="has checkpoints of its own, which are not those in"):
        adopt(remote, tmp_path / "b")
    assert contents(remote) == before


def test_an_adoption_that_slurm_refuses_gives_the_folder_back(original, remote, tmp_path):
    config = RunDir(original).config().replace(run={"dir": str(tmp_path / "b")})
    with pytest.raises(ValueError, match="refused"), preparing_start(config, Intent.ADOPT):
        raise ValueError("refused")
    assert resume(original, "train.steps=6") == 0 and saved_steps(remote) == [2, 4, 6]


@pytest.mark.parametrize(
    ("steps", "copy", "moved"),
    [
        ("cp -r a copy", "copy", "a"),
        ("cp -a a copy && mv a moved", "copy", "moved"),
        ("cp -al a copy && mv a moved", "copy", "moved"),
        ("mv a moved && cp -a moved a", "a", "moved"),
        ("cp -a a copy && mv a moved && mv copy a", "a", "moved"),
    ],
)
def test_a_copy_cannot_touch_its_originals_remote(steps, copy, moved, original, remote, tmp_path):
    first_id = RunDir(original).identity().id
    before = contents(remote)
    shell(tmp_path, steps)
    copy = tmp_path / copy
    moved = tmp_path / moved
    with pytest.raises(ValueError, match="is a copy of"):
        resume(copy, "optim.lr=0.03", "train.steps=8")
    with pytest.raises(ValueError, match="is a copy of"):
        control.upload(RunDir(copy))
    prune_to_one(copy)
    assert contents(remote) == before and saved_steps(copy) == [4]
    assert RunDir(copy).identity().id != first_id == RunDir(moved).identity().id


def test_a_copy_goes_on_with_a_remote_of_its_own_and_the_moved_original_with_its(original, remote, tmp_path):
    shell(tmp_path, "cp -r a copy && mv a moved")
    assert resume(tmp_path / "copy", "optim.lr=0.03", "train.steps=8", f"checkpoint.remote={tmp_path}/other") == 0
    with pytest.raises(ValueError, match="is a copy of"):
        resume(tmp_path / "copy", f"checkpoint.remote={remote}")
    assert resume(tmp_path / "moved", "train.steps=6") == 0
    assert [(event["step"], event["tier"]) for event in events(tmp_path / "moved", "resume")] == [(4, "shared")]
    assert saved_steps(remote) == [2, 4, 6] and saved_steps(tmp_path / "other") == [4, 6, 8]


def test_a_copy_does_not_take_a_remote_that_its_original_has_yet_to_reach(config_of, remote, tmp_path):
    make_unreachable(remote)
    config = config_of(tmp_path / "a", f"checkpoint.remote={remote}", "checkpoint.remote_timeout_seconds=0.1")
    assert start(config) == 0
    make_reachable(remote)
    shell(tmp_path, "cp -r a copy")
    with pytest.raises(ValueError, match="is a copy of"):
        resume(tmp_path / "copy")
    assert not remote.exists()


def test_after_a_move_to_another_file_system_one_command_takes_the_remote_along(original, remote, tmp_path):
    shell(tmp_path, "cp -a a moved && rm -r a")
    said = refusal("resume", tmp_path / "moved", "train.steps=6")
    assert f"k3 resume {remote} run.dir={tmp_path}/moved" in said
    assert adopt(remote, tmp_path / "moved", "train.steps=6") == 0 and resume(tmp_path / "moved", "train.steps=8") == 0
    assert saved_steps(remote) == [4, 6, 8]


def test_a_backup_restored_in_place_is_not_taken_for_the_run_that_went_on(original, remote, tmp_path):
    shell(tmp_path, "cp -a a backup")
    resume(original, "optim.lr=0.03", "train.steps=6")
    shell(tmp_path, "rm -r a/* && cp -a backup/* a")
    with pytest.raises(ValueError, match="holds the checkpoints of another run"):
        resume(original, "train.steps=8")


def test_a_run_with_no_inode_on_record_is_still_told_from_its_copy(original, remote, tmp_path):
    """As the first release left it."""
    stored = json.loads((original / "run.json").read_text())
    (original / "run.json").write_text(json.dumps({k: stored[k] for k in ("format", "version", "time", "dir", "id")}))
    time.sleep(0.05)
    Lease(RunDir(original), None, None, 0).release("stopped", None)
    time.sleep(0.05)
    shell(tmp_path, "cp -a a copy && mv a moved")
    with pytest.raises(ValueError, match="is a copy of"):
        resume(tmp_path / "copy", "train.steps=6")
    assert resume(tmp_path / "moved", "train.steps=6") == 0 and saved_steps(remote) == [2, 4, 6]
    assert RunDir(tmp_path / "moved").identity().id == stored["id"]


def mend_at_step_2(remote, module):
    step = module.forward_backward

    def forward_backward():
        if module.step == 1:
            make_reachable(remote)
        return step()

    module.forward_backward = forward_backward


def test_a_run_that_could_not_reach_its_remote_checks_the_owner_before_it_uploads(
    original, remote, config_of, tmp_path
):
    before = contents(remote)
    make_unreachable(remote)
    settings = f"checkpoint.remote={remote}", "checkpoint.remote_timeout_seconds=1.5", "train.steps=6"
    assert start(config_of(tmp_path / "b", *settings), prepare=partial(mend_at_step_2, remote)) == 0
    assert saved_steps(tmp_path / "b") == [2, 4, 6] and not events(tmp_path / "b", "resume")
    assert "another run" in events(tmp_path / "b", "checkpoint_failed")[-1]["reason"] and contents(remote) == before


def test_a_copy_of_a_live_run_neither_waits_for_its_job_nor_stops_it(config_of, tmp_path):
    run = RunDir(tmp_path / "a")
    run.create()
    run.save_config(config_of(run))
    record_job(run, "7", 0)
    lease = Lease(run, None, "7", 0)
    copy = RunDir(shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns(".*")))
    for _ in ("before its first start", "after it"):
        assert current_job(copy) is None and last_job(copy).id == "7"
        assert status(copy, pytest.fail)["state"] == "stopped"
        copy.create()
    assert current_job(run).id == "7"
    lease.release("stopped", None)


@pytest.mark.xdist_group("s3")
def test_in_s3_too_only_the_owner_touches_the_folder(s3, config_of, tmp_path):
    endpoint = {"environment": {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}}
    assert start(config_of(tmp_path / "a", f"checkpoint.remote={s3}"), **endpoint) == 0
    before = dict(locate(s3).walk())
    with pytest.raises(ValueError, match="holds the checkpoints of another run"):
        start(config_of(tmp_path / "b", f"checkpoint.remote={s3}/"))
    shell(tmp_path, "cp -r a copy")
    assert "the remote tier is left out" in k3("checkpoint", "prune", tmp_path / "copy", "--keep", 1).stderr
    assert dict(locate(s3).walk()) == before
    assert adopt(s3, tmp_path / "b", **endpoint) == 0
    assert differing(saved_tensors(tmp_path / "a"), saved_tensors(tmp_path / "b")) == []
