"""k3 chain."""

import shlex
import shutil
import signal

import pytest

import k3train
from k3train.config.chain import read_chain
from k3train.data.synthetic.sorting import numbers, sorting_records
from k3train.launch.validate import check_run
from k3train.posttrain.rl.prompt_sampler import TaskSplit
from k3train.workflows.chain.checks import check_steps, load_step_config, predict_configs, unfinished_steps
from k3train.workflows.chain.results import compare_with_teachers, step_scores
from tests.support.commands import events, k3, k3_json, refusal, started, wait_for_step
from tests.support.training import run_loop

CHAIN = """\
first: &both
  config: small.yaml
  train.steps: 2
second:
  <<: *both
  model.pretrained: ${first}
  run.name: it's ${train.steps}, [really]
  slurm.setup: ["echo ${HOME}, 'a: b'", "null"]
out:
  export: ${second}
  prompt: it's
"""
SMALL = """\
extends: tiny
model: {num_hidden_layers: 2, attn_res_block_size: 1}
data.seq_len: 32
train: {global_batch: 2, eval_sequences: 2}
mlflow.enabled: false
"""


@pytest.fixture
def file(tmp_path, text_data):
    (tmp_path / "small.yaml").write_text(f"{SMALL}data.sources: {text_data}\n")
    (tmp_path / "mine.yaml").write_text(CHAIN)
    return tmp_path / "mine.yaml"


def left(file, folder, *overrides, warn=pytest.fail):
    steps = read_chain(str(file), str(folder), overrides)
    configs = predict_configs(steps)
    check_steps(steps, configs, slurm=False)
    return [step.name for step in unfinished_steps(steps, configs, warn)]


def test_a_chain_skips_what_has_finished_and_resumes_the_rest(file, tmp_path):
    folder = tmp_path / "runs/mine"
    first, second, _ = read_chain(str(file), str(folder))
    assert left(file, folder, "checkpoint.remote=/tmp/${run.name}") == ["first", "second", "out"]
    assert run_loop(load_step_config(first)) == 0 and run_loop(load_step_config(second), stop_after=1) == 75
    said = k3("chain", "mine.yaml", cwd=tmp_path).stdout
    assert "first, stage 1 of 3: finished earlier" in said and len(events(first.folder.path, "ready")) == 1
    assert [event["step"] for event in events(second.folder.path, "ready")] == [0, 1]
    loss = k3train.Run(second.folder.path).metrics()[-1]["val_loss"]
    assert f"second  val_loss {loss:.2f}\n" in said and (folder / "out/tokenizer.json").is_file()
    assert shlex.split(said.splitlines()[-1])[3:] == ["k3", "generate", "runs/mine/out", "it's"]
    assert left(file, folder) == []

    # The commands of a dry run give the same configs.
    commands = k3("chain", file, "--dir", folder, "--dry-run").stdout.splitlines()
    for step, (_, verb, config, *overrides) in zip((first, second), map(shlex.split, commands), strict=False):
        assert verb == "train" and k3train.load_config(config, overrides) == load_step_config(step)

    warnings = []
    assert left(file, folder, "optim.lr=1", warn=warnings.append) == [] and "optim.lr: 0.003 -> 1.0" in warnings[0]
    with pytest.raises(ValueError, match=r"stage second was made from stage first.*mine/second \S+mine/out$"):
        left(file, folder, "train.steps=3")
    shutil.rmtree(folder / "first")
    assert run_loop(load_step_config(first)) == 0
    with pytest.raises(ValueError, match="stage second was made from stage first, which has changed"):
        left(file, folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("${first}", "${frist}", r"mine.yaml:6: \$\{frist\} is none of the stages before this one.*mean first"),
        ("${first}", "${out}", "none of the stages before this one"),
        ("train.steps", "train.stpes", "mine.yaml:3: unknown key train.stpes"),
        ("run.name", "optim.lr", "stage second: .*mine.yaml:7: optim.lr="),
        ("run.name: it's ${train.steps}, [really]", "parallel.dp: 3", "stage second: train.global_batch=2 does not"),
        ("run.name: it's ${train.steps}, [really]", "rl.tasks: no.jsonl", "stage second: rl.tasks.0.*no.jsonl"),
        ("run.name", "run.dir", "each stage's run.dir is the folder of its name"),
        ("  config: small.yaml\n", "", "the stage first needs 'config: "),
        ("small.yaml", "tiyn", "mine.yaml:2: tiyn is not a recipe, and .* is not a file. Did you mean tiny"),
        ("train.steps: 2", "data.sources: nowhere", "stage first: data.sources: "),
        ("train.steps: 2", "checkpoint.remote: /tmp/one", "stage second: checkpoint.remote=/tmp/one is an earlier"),
        ("prompt: it's", "format: fp4", "mine.yaml:11: format=fp4 is not one of"),
        ("prompt: it's", "train.steps: 1", "train.steps does not fit"),
        ("out:", "a/b:", "names a folder"),
        (CHAIN, SMALL, "extends is not a stage.*for k3 train"),
        (CHAIN, "", "has no stage"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_the_first(old, new, message, file, tmp_path):
    file.write_text(CHAIN.replace(old, new))
    with pytest.raises(ValueError, match=message):
        left(file, tmp_path / "runs")


def test_the_builtin_chain_makes_what_its_recipes_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"needs runs/chain/sft, runs/chain/up, .*: k3 chain --until down$"):
        check_run(k3train.load_config("tiny-mopd"))
    ours = predict_configs(read_chain(None, "runs/chain"))
    recipe = k3train.load_config("tiny-mopd")
    assert ours["sft"].model.architecture == recipe.model.architecture and ours["distil"].distill == recipe.distill
    assert "Did you mean down?" in refusal("chain", "--until", "dwon", cwd=tmp_path)


def test_the_builtin_conversations_leave_out_just_what_rl_validates_on():
    split = TaskSplit(len(numbers()), k3train.load_config("tiny-expert").data.holdout)
    every = numbers()
    held_out = {every[split.for_validation(index)] for index in range(split.held_out)}
    assert set(every) - {record["messages"][0]["content"][-3:] for record in sorting_records()} == held_out


@pytest.mark.slow
def test_ctrl_c_stops_the_chain_and_not_only_its_stage(file, tmp_path):
    with started("chain", file, "--dir", tmp_path, "train.steps=100000") as process:
        wait_for_step(tmp_path / "first", 1)
        process.send_signal(signal.SIGINT)
        assert "To go on" in process.communicate(timeout=120)[0] and process.returncode == 75
    assert not (tmp_path / "second").exists()


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_on_slurm_each_stage_waits_for_the_last(cluster, file, tmp_path):
    file.write_text(CHAIN.replace(', "null"', ""))
    k3("chain", file, "--dir", tmp_path, "--slurm", "slurm.nodes=1", "slurm.gpus_per_node=0")
    first, second = (k3_json("status", tmp_path / name) for name in ("first", "second"))
    assert first["state"] == second["state"] == "finished" and int(first["job_id"]) < int(second["job_id"])
    assert (tmp_path / "out/config.json").is_file()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_builtin_chain_learns(tmp_path):
    said = k3("chain", "--dir", tmp_path).stdout
    found = step_scores(read_chain(None, str(tmp_path)))
    for own, other in (("up", "down"), ("down", "up")):
        expert = found[own]
        assert expert.reward(own) > max(0.8, expert.first[f"val_reward/{own}"] + 0.3)
        assert expert.reward(other) < 0.6 * found[other].reward(other)
    pairs = compare_with_teachers(found)
    assert [(match.student, match.teacher) for match in pairs] == [("distil", "up"), ("distil", "down")]
    assert all(match.student_reward >= 0.9 * match.teacher_reward for match in pairs)
    reply = k3_json(*shlex.split(said.splitlines()[-1])[4:])
    assert reply["message"]["content"] == "down 732" and reply["accepted_length"] > 3
