import pytest

import k3train
from k3train.config.flops import parameters
from k3train.config.sweep import read_sweep
from k3train.rundir import RunDir
from k3train.workflows.sweep.members import members_of
from tests.support.commands import QUICK, events, k3, k3_json, refusal
from tests.support.written_runs import FakeRun

LADDER = """\
extends: tiny
model.attn_res: false
train.steps: 7
tokens_per_parameter: 2
seeds: 2
grid:
  optim: {lr: [1e-3, 3e-3]}
ladder:
  0.3m: {model.preset: tiny}
  big: {model.preset: demo, train.steps: 5}
"""


def members(folder, *words, source="tiny", seeds=None):
    return {member.name: member for member in members_of(read_sweep(str(source), words, seeds, str(folder)))}


def finish(member):
    """Writes a run as if it had been trained."""
    fake = FakeRun(member.run.path)
    fake.config = member.config
    fake.run.save_config(member.config)
    fake.start().steps(1, member.config.train.steps).end("finished")


def test_a_grid_has_a_run_for_each_combination(tmp_path):
    found = members(tmp_path / "s", "optim.lr=1e-3,3e-3", "optim.adam_betas=[0.9,0.95],[0.8,0.9]", "train.steps=3")
    assert list(found) == [f"lr-{lr}_adam_betas-{b}" for lr in ("1e-3", "3e-3") for b in ("0.9-0.95", "0.8-0.9")]
    config = found["lr-3e-3_adam_betas-0.8-0.9"].config
    assert (config.optim.lr, config.optim.adam_betas, config.train.steps) == (3e-3, (0.8, 0.9), 3)
    assert (config.run.name, config.mlflow.group) == ("s-lr-3e-3_adam_betas-0.8-0.9", "s")
    assert not list(tmp_path.iterdir())


def test_a_comma_that_belongs_to_a_value_makes_no_axis(tmp_path):
    found = members(tmp_path, "slurm.partition=a,b", "mlflow.notes=Rates, again", "slurm.qos='x,y'", seeds=2)
    assert list(found) == ["seed-0", "seed-1"]
    slurm = found["seed-1"].config.slurm
    assert (slurm.partition, slurm.qos) == ("a,b", "x,y")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_ladder_s_rungs_get_their_sizes_and_lengths(tmp_path, encoding):
    file = tmp_path / "ladder.yaml"
    file.write_text(LADDER, encoding=encoding, newline="\r\n")
    found = members(tmp_path / "s", source=file)
    assert list(found) == [f"{r}_lr-{lr}_seed-{s}" for s in (0, 1) for r in ("0.3m", "big") for lr in ("1e-3", "3e-3")]
    small, big = (found[f"{rung}_lr-1e-3_seed-1"].config for rung in ("0.3m", "big"))
    assert small.train.tokens == 2 * parameters(small.model).active and big.train.steps == 5
    assert (big.model.hidden_size, big.model.attn_res, big.run.seed) == (128, False, 1)
    assert list(members(tmp_path / "s", "optim.lr=3e-3", source=file, seeds=1)) == [
        "0.3m_lr-3e-3_seed-0",
        "big_lr-3e-3_seed-0",
    ]


@pytest.mark.parametrize("remote", ["s3://bucket/sweeps/", "s3://bucket/sweeps/${run.name}"])
def test_each_run_has_a_remote_folder_of_its_own(tmp_path, remote):
    found = members(tmp_path / "s", f"checkpoint.remote={remote}", seeds=2)
    assert [each.config.checkpoint.remote for each in found.values()] == [
        f"s3://bucket/sweeps/s-seed-{seed}" for seed in (0, 1)
    ]


def test_a_value_that_may_be_secret_is_in_no_name(tmp_path):
    found = members(tmp_path, "train.loss=my:Loss", "train.loss.options.key=s3cr3t,other")
    assert list(found) == ["key-1", "key-2"]


def test_a_run_is_known_by_its_settings_whatever_the_grid_calls_it(tmp_path):
    finish(members(tmp_path, "optim.lr=1e-3,3e-3")["lr-1e-3"])
    found = members(tmp_path, "optim.lr=0.001,0.01", "checkpoint.every_steps=5", seeds=2)
    assert {name: member.state for name, member in found.items()} == {
        "lr-1e-3": "finished",
        "lr-0.01_seed-0": "new",
        "lr-0.001_seed-1": "new",
        "lr-0.01_seed-1": "new",
    }


def test_a_rung_s_layout_may_be_corrected_unless_it_is_what_varies(tmp_path):
    file = tmp_path / "ladder.yaml"
    ladder = "extends: tiny\nladder:\n  a: {model.hidden_size: 64}\n  b: {model.hidden_size: %d, train.micro_batch: %d}"
    file.write_text(ladder % (32, 2))
    finish(members(tmp_path / "sizes", source=file)["b"])
    file.write_text(ladder % (32, 4))
    assert members(tmp_path / "sizes", source=file)["b"].state == "finished"
    file.write_text(ladder % (64, 4))
    finish(members(tmp_path / "layouts", source=file)["b"])
    assert [member.state for member in members(tmp_path / "layouts", source=file).values()] == ["new", "finished"]


@pytest.mark.parametrize("change", ["optim.weight_decay=0", "train.steps=30", "model.attn_res=false"])
def test_a_changed_sweep_never_takes_another_experiment_s_folder(tmp_path, change):
    finish(members(tmp_path, "optim.lr=1e-3,3e-3")["lr-3e-3"])
    with pytest.raises(ValueError, match=rf"lr-3e-3 holds another experiment: {change.partition('=')[0]}: "):
        members(tmp_path, "optim.lr=1e-3,3e-3", change)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optim.lr=1e-3", "nothing varies"),
        ("optim.lr=[1e-3,3e-3]", "as in optim.lr=1e-3,3e-3"),
        ("optim.lr=1e-3,", "optim.lr has an empty value"),
        ("optim.lrr=1,2", "unknown key optim.lrr. Did you mean optim.lr"),
        ("optim.lr=1e-3,fast", "run lr-fast: .*optim.lr='fast'"),
        ("optim.lr=1e-3,0.001", "lr-1e-3 and lr-0.001 would have the same settings"),
        ("optim.lr=1,2 tokens_per_parameter=0", "must be a number above 0"),
        ("train.steps=10,20 tokens_per_parameter=2", "would have the same settings"),
        (" ".join(f"optim.{key}={'1,' * 10}2" for key in ("lr", "momentum", "qk_clip")), "has 1,331 runs"),
    ],
)
def test_a_wrong_sweep_is_refused(tmp_path, words, message):
    with pytest.raises(ValueError, match=message):
        members(tmp_path, *words.split())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("extends", "config", "needs 'extends: RECIPE_OR_FILE'"),
        ("[1e-3, 3e-3]", "1e-3", r"yaml:7: grid gives each key a list"),
        ("{model.preset: tiny}", "tiny", r"yaml:9: ladder has a line for each size"),
        ("train.steps: 5", "optim.lr: 5", "optim.lr is set by both"),
        ("big", "a/b", "names a folder"),
        ("seeds: 2", "seeds: 0", "a number of seeds"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, old, new, message):
    (tmp_path / "ladder.yaml").write_text(LADDER.replace(old, new))
    with pytest.raises(ValueError, match=message):
        members(tmp_path / "s", source=tmp_path / "ladder.yaml")


@pytest.mark.parametrize("where", ["--local", "--slurm"])
def test_one_wrong_run_keeps_all_from_starting(tmp_path, where):
    said = refusal("sweep", "tiny", "train.micro_batch=2,3", "slurm.nodes=1", "--dir", tmp_path / "s", where)
    assert "run micro_batch-3: " in said and not list(tmp_path.iterdir())


def test_a_dry_run_lists_the_runs_and_warns_of_what_a_preset_replaces(tmp_path):
    (tmp_path / "plain.yaml").write_text("extends: small\nmodel.attn_res: false\n")
    done = k3("sweep", "plain.yaml", "model.preset=tiny,demo", "--dry-run", "--local", cwd=tmp_path)
    assert "model.preset replaces these settings of plain.yaml: model.attn_res." in done.stderr
    assert "2 of 2 runs to train here, in turn, in runs/plain-sweep" in done.stdout
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_local_sweep_outlasts_a_failed_run_and_repeats_nothing(tmp_path, text_data):
    settings = [*QUICK, f"data.sources=[{text_data}]", "train.steps=6", "mlflow.enabled=false", f"run.dir={tmp_path}"]
    said = k3("sweep", "tiny", *settings, "optim.lr=1e30,1e-3", "--local", status=1).stderr
    assert "1 of 2 runs failed: lr-1e30" in said
    assert "1 of 2 runs to train here" in k3("sweep", "tiny", *settings, "optim.lr=1e-3,1e-2").stdout
    assert len(events(tmp_path / "lr-1e-3", "ready")) == 1
    runs = k3_json("compare", tmp_path)["runs"]
    assert [(run["settings"], run["state"], bool(run["diverged"])) for run in runs] == [
        ({"optim.lr": 1e-3}, "finished", False),
        ({"optim.lr": 1e-2}, "finished", False),
        ({"optim.lr": 1e30}, "failed", True),
    ]
    assert runs[0]["val_loss"] == k3train.Run(tmp_path / "lr-1e-3").metrics()[-1]["val_loss"]


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_on_slurm_a_sweep_is_submitted_once_and_nested_in_mlflow(cluster, tmp_path, text_data):
    from k3train.monitoring.mlflow.client import connect

    folder = tmp_path / "rates"
    settings = [*QUICK, f"data.sources=[{text_data}]", "train.steps=2", "slurm.nodes=1", "slurm.gpus_per_node=0"]
    command = ["sweep", "tiny", *settings, "--dir", folder]
    assert k3_json(*command, "optim.lr=1e-3,3e-3", "--dry-run")["slurm"] and not folder.exists()
    first = k3_json(*command, "optim.lr=1e-3,3e-3")["runs"]
    assert all(run["job_id"] for run in first)
    assert not any(run["job_id"] for run in k3_json(*command, "optim.lr=1e-3,3e-3")["runs"])
    for run in first:
        assert k3train.Run(run["dir"]).wait(240)["state"] == "finished"
        assert len(list((RunDir(run["dir"]).path / "jobs").glob("0*.json"))) == 1
        k3("sync", run["dir"])
    k3("compare", folder, "--mlflow")
    client = connect(f"sqlite:///{folder}/mlflow.db")
    pages = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("k3train").experiment_id])
    }
    group = pages.pop("rates").info.run_id
    assert {name: run.data.tags["mlflow.parentRunId"] for name, run in pages.items()} == {
        "rates-lr-1e-3": group,
        "rates-lr-3e-3": group,
    }
    assert {file.path for file in client.list_artifacts(group)} == {"compare.png", "compare.json", "compare.txt"}
