"""Handing a run over with run.group, between real accounts whose umask is 077."""

import contextlib
import os
import stat
import subprocess

import pytest

import k3train
from k3train.monitoring.mlflow.client import connect
from k3train.rundir import RunDir
from k3train.storage import sharing
from tests.support.accounts import made_team, readable_copy
from tests.support.commands import events, training, wait_for_step
from tests.support.faults import ENDLESS
from tests.support.services import unavailable, wait_for
from tests.support.training import saved_steps


@pytest.fixture
def team():
    with made_team() as made:
        yield made


@contextlib.contextmanager
def disk_without_acls(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "ramfs", "-o", "mode=777", "k3-test", folder]).returncode:
        unavailable("this needs root, to mount a small disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_sharing_follows_no_link_widens_no_other_name_of_a_file_and_can_be_undone(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir(mode=0o700)
    for file in (tmp_path / "outside", tmp_path / "linked", folder / "own"):
        file.touch(0o600)
    (folder / "link").symlink_to(tmp_path / "outside")
    os.link(tmp_path / "linked", folder / "linked")
    assert sharing.share(folder, os.getegid()) == [] and sharing.shared_gid(folder) == os.getegid()
    assert [mode(path) for path in (folder, folder / "own", folder / "linked")] == [0o2770, 0o660, 0o640]
    assert mode(tmp_path / "outside") == 0o600
    assert sharing.unshare(folder, lambda *_: False) == [] and sharing.shared_gid(folder) is None
    assert [mode(path) for path in (folder, folder / "own")] == [0o700, 0o600]


def test_a_group_that_does_not_exist_is_refused_before_anything_is_made(config_of, tmp_path):
    with pytest.raises(ValueError, match=r"run\.group=no-such-group is not a Unix group on this machine\. Yours are"):
        k3train.train(config_of(tmp_path / "run", "run.group=no-such-group"))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("acls", [True, False])
def test_colleagues_save_change_stop_resume_and_prune(team, text_data, acls):
    alice, bob, eve = team.alice, team.bob, team.eve
    with contextlib.nullcontext(team.folder) if acls else disk_without_acls(team.folder / "disk") as root:
        run = root / "runs" / "first"
        remote = root / "remote"
        settings = [*ENDLESS, f"run.group={team.group}", "checkpoint.every_steps=null", "checkpoint.keep=9"]
        settings += [
            f"checkpoint.local_dir={root}/nodes/k3",
            f"checkpoint.remote={remote}",
            "slurm.setup=[echo hunter2]",
        ]
        arguments = training(run, readable_copy(text_data, team.folder), *settings, f"mlflow.enabled={acls}")
        with alice.started(*arguments) as launcher:
            wait_for_step(run, 2)
            assert "saved step" in bob.k3("save", run)
            assert "changed after step" in bob.k3("change", run, "optim.lr=1e-4", "--now")
            secret = "train.callbacks=[{class: tests.support.plugins:RunningLoss, options: {name: hunter3}}]"
            refused = bob.k3("change", run, secret, status=2)
            assert "stays private to you" in refused and "hunter3" not in refused
            assert f"open to the group {team.group}, of which you are not" in eve.k3("stop", run, status=2)
            assert "stopped" in bob.k3("stop", run)
            assert launcher.wait() == 75
        assert events(run, "config_changed")[0]["users"] == [bob.name]

        # The second job is killed, and leaves its node-local shards to the third.
        with bob.started("resume", run, "checkpoint.local_every_steps=1"):
            wait_for(lambda: len(events(run, "checkpoint", tier="local", attempt=3)) > 1, "local saves")
        last = RunDir(run).metrics.entries()[-1]["step"] + 2
        alice.k3("resume", run, f"train.steps={last}")
        assert events(run, "resume", attempt=4)[0]["tier"] == "local" and not list(root.glob("nodes/k3/*"))
        assert len(saved_steps(run)) == 4 and "removed step" in bob.k3("checkpoint", "prune", run, "--keep=1")
        assert saved_steps(run) == saved_steps(remote) == [last] and not list(root.glob("**/.trash-*"))
        assert not (events(run, "prune_failed") or events(run, "mlflow_behind") or events(run, "checkpoint_failed"))

        files = {str(file) for file in run.rglob("*") if file.is_file()}
        (private,) = map(str, run.glob("private-*.json"))
        assert set(bob.readable_in(run)) == files - {private} and set(alice.readable_in(run)) == files
        assert bob.run("grep", "-rs", "hunter2", root).stdout == ""
        assert eve.readable_in(root / "runs") == eve.readable_in(remote) == []
        if acls:
            client = connect(f"sqlite:///{run.parent}/mlflow.db")
            (tracked,) = client.search_runs([client.get_experiment_by_name("k3train").experiment_id])
            assert len(client.get_metric_history(tracked.info.run_id, "loss/train")) >= last
            artifacts = run.parent / "mlartifacts"
            assert sorted(bob.readable_in(artifacts)) == sorted(alice.readable_in(artifacts)) != []


@pytest.mark.slow
def test_a_refusal_says_how_to_share_and_that_works_for_an_existing_run(team, text_data):
    alice, bob = team.alice, team.bob
    run = team.folder / "run"
    alice.k3(*training(run, readable_copy(text_data, team.folder), "train.steps=3", "checkpoint.every_steps=1"))
    advice = f"owner, {alice.name}, to do this, or to share the run with a group of yours: k3 change {run} run.group="
    assert advice in bob.k3("stop", run, status=2)
    subprocess.run(["chmod", "-R", "go+rX", run], check=True)  # As under the usual umask.
    for command in (["save"], ["resume"], ["change"], ["checkpoint", "pin"], ["checkpoint", "prune", "--keep=1"]):
        said = bob.k3(*command, run, *(["optim.lr=1e-4"] if command == ["change"] else []), status=2)
        assert advice in said and "removed" not in said
    assert saved_steps(run) == [1, 2, 3]
    assert "is not one of your groups" in alice.k3("change", run, f"run.group={team.eve.name}", status=2)

    assert "is shared with the group" in alice.k3("change", run, f"run.group={team.gid}")
    assert "removed step 1" in bob.k3("checkpoint", "prune", run, "--keep=2")
    assert "Only its owner" in bob.k3("change", run, "run.group=null", status=2)
    assert "not a member" in team.eve.k3("checkpoint", "prune", run, "--keep=1", status=2)
    alice.k3("change", run, "run.group=null")
    assert advice in bob.k3("checkpoint", "prune", run, "--keep=1", status=2) and saved_steps(run) == [2, 3]
