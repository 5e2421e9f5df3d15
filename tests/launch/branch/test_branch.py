"""k3 branch on this machine: what a branch repeats, what it takes over, and what it leaves alone."""

import errno
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from k3train import Run, load_config
from k3train.checkpoint.reader import find_damage
from k3train.checkpoint.store import transfer
from k3train.checkpoint.store.holds import holders
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.checkpoint.store.tiers import committed
from k3train.launch.branch import code
from k3train.oncall.rollback import roll_back
from k3train.rundir import RunDir, anomalies, group
from k3train.rundir.parent import Parent, check_finished, read_parent
from k3train.rundir.rollbacks import RollbackHistory
from k3train.storage import locate
from tests.support.commands import exact, k3, k3_json, refusal, training
from tests.support.faults import flip
from tests.support.training import (
    adopt,
    contents,
    differing,
    prune_to_one,
    quick,
    resume,
    saved_steps,
    saved_tensors,
    start,
)

FROZEN = Path(__file__).parents[2] / "frozen" / "v1"
SHARD = "checkpoints/step-00000004/rank-00000.safetensors"


def branch(parent, step, new, *overrides, **options):
    """Returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert Run(parent).branch([f"run.dir={new}", *overrides], step=step, **options).dir == new
    return "\n".join(str(warning.message) for warning in caught)


def assert_repeats(new, parent, step):
    assert exact(Run(new).metrics()) == exact(Run(parent).metrics()[step:]) != []
    assert differing(saved_tensors(new), saved_tensors(parent)) == []


@pytest.fixture
def no_links(monkeypatch):
    def link(*_, **__):
        raise OSError(errno.EXDEV, "another file system")

    monkeypatch.setattr(transfer.os, "link", link)


def test_a_branch_repeats_its_parent_and_outlives_it(parent, tmp_path, forked):
    (parent / "checkpoints/step-00000004/pinned").touch()
    before = contents(parent)
    new = tmp_path / "new"
    assert branch(parent, 4, new) == ""
    assert_repeats(new, parent, 4)
    assert contents(parent) == before
    assert saved_steps(new) == [4, 6, 8] and (new / SHARD).samefile(parent / SHARD)
    assert not committed(RunDir(new))[0].is_pinned()
    assert RunDir(new).identity().id != RunDir(parent).identity().id and Run(new).status()["name"] == "new"

    expected = exact(Run(parent).metrics()[6:])
    shutil.rmtree(parent)
    branch(new, 6, tmp_path / "third")
    assert exact(Run(tmp_path / "third").metrics()) == expected
    assert (read_parent(RunDir(tmp_path / "third")).name, find_damage(committed(RunDir(new))[0])) == ("new", None)


def test_what_two_runs_cannot_share_stays_with_the_parent(parent, tmp_path, unstarted):
    run = RunDir(parent)
    settings = [f"checkpoint.remote={tmp_path}/remote", "mlflow.tags={team: core, sweep.lr: 1}", "mlflow.group=rates"]
    settings += ["mlflow.notes=The first", "slurm.options={job-name: first, comment: s3cr3t}", "run.name=first"]
    run.save_config(load_run_config(run, settings))
    said = branch(parent, 4, tmp_path / "new", "optim.lr=1e-4", "mlflow.tags.try=${run.name}")
    new = RunDir(tmp_path / "new")
    config = new.config()
    assert (config.run.name, config.checkpoint.remote, config.optim.lr) == ("new", None, 1e-4)
    assert (config.mlflow.tags, config.mlflow.group, config.mlflow.notes) == (
        {"team": "core", "try": "new"},
        None,
        None,
    )
    assert config.slurm.options == {"comment": "s3cr3t"} and "uploads nothing" in said
    assert [name for name, data in contents(new.path).items() if b"s3cr3t" in data] == [f"private-{os.getuid()}.json"]
    assert "optim.lr: 0.003 -> 0.0001" in read_parent(new).changes
    assert Run(new.path).status()["step"] == 4


@pytest.mark.parametrize(
    ("step", "overrides", "message"),
    [
        (3, [], "no checkpoint of step 3. The nearest are of 2, 4, 6, 8"),
        (8, [], "nothing to do. Add train.steps=N"),
        (4, ["optim.lrr=1"], "Did you mean optim.lr"),
        (4, ["model.num_hidden_layers=3"], "a branch cannot change the model"),
        (4, ["model.pretrained=elsewhere"], "never be read"),
        (4, ["data.sources=[nowhere]"], "nowhere"),
        (4, ["parallel.dp=3"], "global_batch"),
        (4, ["run.dir={parent}/inside"], "outlives its parent"),
        (4, ["checkpoint.remote={parent}/inside"], "outlives its parent"),
    ],
)
def test_a_refusal_leaves_nothing_behind(parent, tmp_path, unstarted, step, overrides, message):
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        branch(parent, step, tmp_path / "runs/new", *(override.format(parent=parent) for override in overrides))
    assert contents(tmp_path) == before and not (tmp_path / "runs").exists()


def test_a_folder_that_holds_something_is_refused(parent, tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new/notes.txt").write_text("mine")
    assert "already holds notes.txt" in refusal("branch", parent, "--step", 4, f"run.dir={tmp_path / 'new'}")
    assert contents(tmp_path / "new") == {"notes.txt": b"mine"}
    with pytest.raises(ValueError, match=r"add run\.dir="):
        Run(parent).branch([], step=4)


def test_a_dry_run_prints_the_script_without_torch_and_leaves_nothing(parent, tmp_path):
    arguments = ["branch", parent, "--step=4", f"run.dir={tmp_path / 'new'}", "slurm.gpus_per_node=0", "--dry-run"]
    command = [sys.executable, "-X", "importtime", "-m", "k3train", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--job-name=new" in done.stdout and " torch\n" not in done.stderr
    assert os.listdir(tmp_path) == ["parent"]


def test_a_copy_holds_the_checkpoint_follows_a_rollback_and_is_continued(
    parent, tmp_path, forked, no_links, monkeypatch
):
    new = tmp_path / "new"
    copy_shard = transfer.copy_shard

    def interrupted(*arguments):
        prune_to_one(parent)
        copy_shard(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr("k3train.launch.branch.folder._WORTH_KEEPING_BYTES", 1)
    monkeypatch.setattr(transfer, "copy_shard", interrupted)
    with pytest.raises(KeyboardInterrupt):
        branch(parent, 4, new)
    assert saved_steps(parent) == [4, 8] and holders(committed(RunDir(parent))[0]) == [str(new)]
    with pytest.raises(ValueError, match="give that command again"):
        Run(new).resume()

    monkeypatch.setattr(transfer, "copy_shard", None)  # The shard has arrived, and must not be copied again.
    branch(parent, 4, new)
    assert_repeats(new, parent, 4)
    assert not (new / SHARD).samefile(parent / SHARD) and holders(committed(RunDir(parent))[0]) == []
    with pytest.raises(ValueError, match="is this branch already"):
        branch(parent, 4, new)

    def after_a_rollback(*arguments):
        if saved_steps(parent):
            roll_back(RunDir(parent), 0, None, "a test", 0, print)
        copy_shard(*arguments)

    monkeypatch.setattr(transfer, "copy_shard", after_a_rollback)
    branch(parent, 4, tmp_path / "other")
    assert exact(Run(tmp_path / "other").metrics()) == exact(Run(new).metrics())
    assert not list(parent.glob("rolled-back-1/*/holds/*"))


def test_a_copy_finds_damage(parent, tmp_path, unstarted, no_links):
    flip(-1)(parent / SHARD)
    with pytest.raises(ValueError, match="does not match its checksum"):
        branch(parent, 4, tmp_path / "new")
    assert not (tmp_path / "new").exists() and holders(committed(RunDir(parent))[1]) == []


def test_a_branch_skips_what_its_parents_rollbacks_skipped(parent, tmp_path, forked):
    first_course = exact(Run(parent).metrics()[6:])
    roll_back(RunDir(parent), 4, (5, 6), "a test", 0, print)
    assert resume(parent) == 0
    branch(parent, 2, tmp_path / "new", f"checkpoint.remote={tmp_path}/remote")
    assert_repeats(tmp_path / "new", parent, 2)
    assert not any("branch" in record for record in Run(tmp_path / "new").metrics())
    assert RollbackHistory.read(locate(tmp_path / "remote")).skipped_batches() == [(5, 1), (6, 1)]

    branch(parent / "rolled-back-1", 6, tmp_path / "undone")
    assert exact(Run(tmp_path / "undone").metrics()) == first_course


def test_only_anomalies_that_are_in_the_checkpoint_come_along(parent, tmp_path, unstarted):
    log = anomalies.AnomalyLog(RunDir(parent))
    found = [anomalies.loss_anomaly("divergence", step, 0, f"it diverged at {step}") for step in (2, 3, 7)]
    for anomaly in found:
        log.add(anomaly)
    anomalies.release(locate(parent), found[:1])
    assert "step 4 is suspect: it diverged at 3" in branch(parent, 4, tmp_path / "new")
    assert [anomaly.step for anomaly in anomalies.open_anomalies(RunDir(tmp_path / "new"))] == [3]
    assert anomalies.read_released(locate(tmp_path / "new")) == [found[0].id]


@pytest.mark.slow
def test_a_step_that_only_the_remote_tier_or_the_nodes_have(tmp_path, text_data, s3, forked):
    parent = tmp_path / "parent"
    settings = ["train.steps=6", "checkpoint.every_steps=2", "checkpoint.keep_every_steps=2", "parallel.dp=2"]
    assert start(quick(parent, text_data, *settings, f"checkpoint.remote={s3}/a")) == 0
    shutil.rmtree(parent / "checkpoints/step-00000002")
    branch(parent, 2, tmp_path / "new", f"checkpoint.remote={s3}/b")
    assert_repeats(tmp_path / "new", parent, 2)
    k3("branch", f"{s3}/a", "--step=4", f"run.dir={tmp_path / 'from-url'}")
    assert_repeats(tmp_path / "from-url", parent, 4)
    locate(f"{s3}/a").remove_tree()
    assert adopt(f"{s3}/b", tmp_path / "adopted", "train.steps=7") == 0

    local = [f"checkpoint.local_dir={tmp_path}/node", "checkpoint.local_every_steps=1"]
    assert start(quick(tmp_path / "live", text_data, "train.steps=6", *local), stop_after=3) == 75
    shutil.rmtree(tmp_path / "live/checkpoints")
    branch(tmp_path / "live", 3, tmp_path / "from-node")
    assert resume(tmp_path / "live") == 0
    assert_repeats(tmp_path / "from-node", tmp_path / "live", 3)
    shutil.rmtree(tmp_path / "live/checkpoints")
    shutil.rmtree(tmp_path / "node")
    with pytest.raises(ValueError, match=r"only on the run's nodes.*k3 save"):
        branch(tmp_path / "live", 6, tmp_path / "refused", "train.steps=7")


@pytest.mark.slow
def test_a_branch_has_the_settings_of_the_parents_next_step(tmp_path, text_data):
    parent = tmp_path / "parent"
    k3(*training(parent, text_data, "train.steps=4", "checkpoint.every_steps=2", "checkpoint.keep=9"))
    k3("resume", parent, "train.steps=6", "optim.lr=1e-3")
    assert "warning" not in k3("branch", parent, "--step", 4, f"run.dir={tmp_path / 'late'}").stderr
    assert_repeats(tmp_path / "late", parent, 4)
    said = k3("branch", parent, "--step", 2, f"run.dir={tmp_path / 'early'}").stderr
    assert exact(Run(tmp_path / "early").metrics()) == exact(Run(parent).metrics()[2:4])
    assert "optim.lr: 0.003 -> 0.001" in said
    assert [row["step"] for row in k3_json("list", tmp_path) if row["name"] == "late"] == [6]
    assert k3_json("report", tmp_path / "late")["lost_seconds"]["replay"] == 0


@pytest.mark.slow
def test_an_anneal_on_another_mixture(parent, tmp_path, forked):
    other = tmp_path / "other"
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"line {n} " * 9}) + "\n" for n in range(300)))
    k3("data", "prepare", tmp_path / "text.jsonl", "--out", other, "--tokenizer", "bytes")
    anneal = ["optim.decay_steps=3", "optim.min_lr_ratio=0", f"data.sources=[{other}]"]
    branch(parent, 4, tmp_path / "anneal", *anneal)
    rates = [record["lr"] for record in (Run(parent).metrics()[3], *Run(tmp_path / "anneal").metrics())]
    assert len(rates) == 4 and rates == sorted(rates, reverse=True) and rates[-1] == 0 < rates[-2]
    sources = k3_json("data", "show", tmp_path / "anneal", "--step", 6)["sources"]
    assert [source["path"] for source in sources] == [str(other)]


@pytest.mark.slow
def test_a_branch_of_rl_goes_on_with_the_paused_rollouts_and_needs_no_pretrained_model(parent, tmp_path, forked):
    rl = tmp_path / "rl"
    settings = ["train.steps=4", "checkpoint.every_steps=2", "rl.answers=2", "train.eval_sequences=4"]
    settings += [f"run.dir={rl}", f"model.pretrained={parent}", "mlflow.enabled=false"]
    assert start(load_config("tiny-rl", settings)) == 0
    assert Run(rl).metrics()[1]["paused"]
    shutil.rmtree(parent)
    branch(rl, 2, tmp_path / "new")
    assert_repeats(tmp_path / "new", rl, 2)
    assert contents(tmp_path / "new/model-files") == contents(rl / "model-files")


def test_version_1_records_of_a_branch():
    run = RunDir(FROZEN / "branch")
    changes = "optim.lr: 0.003 -> 0.0001"
    assert read_parent(run) == Parent("5f0c19ab" * 4, "/srv/sample/first", "first", 4, 1, "k3train", changes)
    assert RollbackHistory.of(run).skipped_batches() == [(5, 2)]
    with pytest.raises(ValueError, match="give that command again"):
        check_finished(run)


def test_a_parents_older_k3train_gets_no_key_that_it_lacks_unless_that_was_changed():
    known = {"optim": {"lr": 1}, "data": {"sources": [{"path": "a"}]}}
    parents = {"optim": {"lr": 1, "new": 0, "newer": 0}, "data": {"sources": [{"path": "a", "name": None}]}, "more": {}}
    values = parents | {"optim": {"lr": 2, "new": 0, "newer": 3}, "data": {"sources": [{"path": "b", "name": None}]}}
    expected = {"optim": {"lr": 2, "newer": 3}, "data": {"sources": [{"path": "b"}]}}
    assert code._without_new_keys(values, parents, known) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to any group")
def test_a_branch_leaves_the_group_of_its_parents_files(parent, tmp_path, unstarted):
    def share(run, name):
        config = RunDir(run).config().replace(run={"group": name})
        RunDir(run).save_config(config)
        return group.apply_group(config)

    def access():
        status = (parent / SHARD).stat()
        return status.st_gid, status.st_mode

    share(parent, "61001")
    before = access()
    branch(parent, 4, tmp_path / "other", "run.group=61002")
    share(tmp_path / "other", "61002")
    assert (tmp_path / "other" / SHARD).stat().st_gid == 61002 and access() == before

    same = tmp_path / "same"
    branch(parent, 4, same)
    share(same, "61001")
    assert (same / SHARD).samefile(parent / SHARD)
    assert any("keep their group" in warning for warning in share(same, "61002"))
    share(same, None)
    assert access() == before
