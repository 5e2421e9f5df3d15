"""A resume changes nothing unasked: not the learning rate, the data or the validation set."""

import functools
import json
import os
import shutil
import warnings
from contextlib import closing
from pathlib import Path

import pytest

import k3train
from k3train.api import accepting_new_data, resumed_config
from k3train.checkpoint.store.fingerprints import check_same_data
from k3train.data.loader import Loader
from k3train.data.state import DataState
from k3train.launch.config_warnings import config_warnings_for
from k3train.launch.validate import check_run
from k3train.oncall.rollback import roll_back
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from k3train.storage import locate
from tests.support.commands import events, exact, k3, refusal, words_of
from tests.support.corpora import prepare, sentences, write_jsonl
from tests.support.training import adopt, quick, resume, run_loop, saved_steps, start

FROZEN = Path(__file__).parents[1] / "frozen" / "v1"


def column(run, key):
    return [line.get(key) for line in k3train.Run(run).metrics()]


def dataset(folder, seed=0):
    """Made anew in `folder`. All have the same size."""
    shutil.rmtree(folder, ignore_errors=True)
    texts = [f"{seed} {number:04d} {seed} {number * 7:05d}" for number in range(300)]
    return Path(prepare(write_jsonl(folder.with_suffix(".jsonl"), texts), folder).folder.path)


def test_the_rate_rises_only_when_a_resume_asks_for_it(config_of, tmp_path):
    start(config_of(tmp_path))
    resume(tmp_path, "train.steps=6")
    assert column(tmp_path, "lr")[3:] == pytest.approx([3e-4] * 3)
    assert "optim.rewarm_steps=N" in words_of(*events(tmp_path, "rate_changed"))
    resume(tmp_path, "train.steps=20", "optim.rewarm_steps=2", stop_after=7)
    assert RunDir(tmp_path).config().optim.rewarm_steps == 2
    assert resumed_config(RunDir(tmp_path), ["train.steps=99", "optim.rewarm_steps=2"]).optim.rewarm_steps == 2
    resume(tmp_path, stop_after=9)
    resume(tmp_path, "train.steps=99", stop_after=10)
    rates = column(tmp_path, "lr")
    assert rates[6] == pytest.approx((rates[5] + rates[7]) / 2) and rates[7] > 2e-3
    assert rates[9] < rates[8] < rates[7]
    assert [event["step"] for event in events(tmp_path, "rate_changed")] == [5, 7, 10]


@pytest.mark.slow
def test_a_changed_rate_outlasts_a_rollback_and_an_adoption(config_of, tmp_path):
    run = tmp_path / "run"
    start(config_of(run, "train.steps=6", f"checkpoint.remote={tmp_path}/remote", "checkpoint.keep=9"), stop_after=4)
    resume(run, "train.steps=12", stop_after=8)
    first = k3train.Run(run).metrics()
    roll_back(RunDir(run), 4, None, "a test", 5, print)
    resume(run, stop_after=6)
    adopt(tmp_path / "remote", tmp_path / "new", stop_after=8)
    assert exact(k3train.Run(run).metrics() + k3train.Run(tmp_path / "new").metrics()) == exact(first)
    assert first[4]["lr"] < first[3]["lr"]


def test_a_changed_dataset_is_refused_until_it_is_accepted(config_of, tmp_path):
    run = tmp_path / "run"
    first, later, held = (dataset(tmp_path / name, seed) for seed, name in enumerate(("first", "later", "held")))
    stages = f"stages=[{{steps: 3}}, {{steps: 1, sources: [{later}]}}]"
    config = config_of(run, f"data.sources=[{first}]", stages, f"data.validation=[{held}]")
    start(config, stop_after=2)
    for seed, folder in enumerate((first, later, held)):
        dataset(folder, 9)
        for intent in (Intent.TRAIN, Intent.RESUME):
            with pytest.raises(ValueError, match=f"changed under its path .*{folder}.* --new-data"):
                check_run(config, intent)
        dataset(folder, seed)
        check_run(config)

    dataset(first, 9)
    assert "changed under its path" in run_loop(config), "a restart's ranks check it too"
    assert "#SBATCH" in k3("resume", run, "--dry-run", "--new-data").stdout
    assert "changed under its path" in refusal("resume", run)
    with accepting_new_data(config):
        pass
    dataset(first, 8)
    with pytest.raises(ValueError, match="changed under its path"):
        check_run(config)
    dataset(first, 9)
    assert resume(run) == 0
    assert [(event["step"], event["path"]) for event in events(run, "data_changed")] == [(3, str(first))]


def test_a_checkpoint_without_fingerprints_knows_its_sources(config_of, tmp_path):
    state = json.loads((FROZEN / "run/checkpoints/step-00000002/state.json").read_text())
    with pytest.raises(ValueError, match="2b46935d -> other"):
        check_same_data(config_of(tmp_path), state, {"/srv/sample/dataset": "other"})
    state["config"]["data"]["sources"] = ["builtin:python-stdlib"]
    with pytest.raises(ValueError, match=r"version of Python\. The run read it from /srv/sample/dataset"):
        check_same_data(config_of(tmp_path), state, {"builtin:python-stdlib": "other"})


def swap_before_step_3(folder, other, module):
    forward_backward = module.forward_backward

    def step():
        if module.step == 2 and module.mesh.world.rank == 0:
            os.rename(folder, f"{folder}-earlier")
            os.rename(other, folder)
        return forward_backward()

    module.forward_backward = step


@pytest.mark.parametrize("layout", ["parallel.tp=2", pytest.param("parallel.dp=2", marks=pytest.mark.slow)])
def test_a_live_run_saves_and_stops_before_it_trains_on_a_swapped_dataset(layout, config_of, tmp_path):
    folder = dataset(tmp_path / "data")
    run = tmp_path / "run"
    config = config_of(run, f"data.sources=[{folder}]", "train.steps=9", "checkpoint.every_steps=99", layout)
    said = start(config, prepare=functools.partial(swap_before_step_3, folder, dataset(tmp_path / "other", 1)))
    hashes = column(run, "batch_hash")
    assert "has changed while it was in use" in said and 2 <= len(hashes) < 9 and saved_steps(run) == [len(hashes)]
    start(config_of(tmp_path / "whole", f"data.sources=[{folder}-earlier]", "train.steps=9"))
    assert hashes == column(tmp_path / "whole", "batch_hash")[: len(hashes)]


def overwrite(folder, other, *, manifest):
    for name, _ in locate(other).walk():
        if manifest or name != "manifest.json":
            (locate(folder) / name).write_bytes((locate(other) / name).read_bytes())


def batches_of(folder):
    config = k3train.load_config("tiny", [f"data.sources=[{folder}]", "train.steps=1"])
    return closing(Loader(config, DataState(), 0))


def test_shards_that_are_overwritten_before_the_manifest_are_noticed_and_equal_ones_are_no_change(tmp_path):
    folder = dataset(tmp_path / "data")
    with batches_of(folder) as reading, batches_of(folder) as idle:
        first = reading.batch(1)
        overwrite(folder, dataset(tmp_path / "equal"), manifest=True)
        assert (reading.batch(1).ids == first.ids).all()
        overwrite(folder, dataset(tmp_path / "other", 1), manifest=False)
        for loader in (reading, idle):
            with pytest.raises(ValueError, match="was overwritten"):
                loader.batch(1)


@pytest.mark.slow
@pytest.mark.xdist_group("s3")
def test_a_swap_in_s3_is_noticed_with_and_without_the_cache(s3, tmp_path):
    overwrite(s3, dataset(tmp_path / "data"), manifest=True)
    with batches_of(s3) as cached, batches_of(s3) as idle:
        first = cached.batch(1)
        overwrite(s3, dataset(tmp_path / "other", 1), manifest=True)
        with pytest.raises(ValueError, match="has changed while it was in use"):
            idle.batch(1)
        with pytest.raises(ValueError, match="has changed while it was in use"):
            for _ in range(10_000):
                assert (cached.batch(1).ids == first.ids).all()


def test_the_validation_set_stays_until_an_event_says_otherwise(config_of, tmp_path):
    run = tmp_path / "run"
    first = dataset(tmp_path / "first")
    other = prepare(write_jsonl(tmp_path / "other.jsonl", sentences(300)), tmp_path / "other").folder
    still = "optim.lr=0", "train.balancing=off", "train.eval_sequences=2", "train.eval_every_steps=1"
    start(config_of(run, f"data.sources=[{first}]", f"stages=[{{steps: 1}}, {{steps: 1, sources: [{other}]}}]", *still))
    resume(run, f"data.sources=[{other}]", "train.steps=3")
    assert len(set(column(run, "val_loss"))) == 1 and not events(run, "validation_changed")
    shutil.rmtree(first)
    resume(run, "stages=[{steps: 4}, {steps: 1, seq_len: 8}]")
    assert len(set(column(run, "val_loss"))) == 3
    gone, shorter = events(run, "validation_changed")
    assert gone["step"] == 4 and f"not the held-out end of {first}" in gone["reason"]
    assert (shorter["step"], shorter["reason"]) == (5, "sequences of 8 tokens, not 16")


def test_swapped_validation_data_costs_only_the_validation(config_of, tmp_path):
    held = dataset(tmp_path / "held")
    run = tmp_path / "run"
    config = config_of(run, f"data.validation=[{held}]", "train.eval_sequences=2", "train.eval_every_steps=2")
    assert start(config, prepare=functools.partial(swap_before_step_3, held, dataset(tmp_path / "other", 1))) == 0
    assert [loss is not None for loss in column(run, "val_loss")] == [False, True, False, False]
    assert [event["step"] for event in events(run, "validation_skipped")] == [4]


def test_a_child_goes_on_in_the_data_where_its_parent_stood(config_of, tmp_path):
    parent = tmp_path / "parent"
    start(config_of(parent, "stages=[{steps: 1, seq_len: 8}, {steps: 1}]"))
    child = config_of(tmp_path / "child", f"model.pretrained={parent}", "train.steps=2")
    assert [start(child, stop_after=1), resume(tmp_path / "child")] == [75, 0]
    start(config_of(tmp_path / "grandchild", f"model.pretrained={tmp_path}/child", "train.steps=1"))
    resume(parent, "train.steps=5")
    hashes = [*column(tmp_path / "child", "batch_hash"), *column(tmp_path / "grandchild", "batch_hash")]
    assert hashes == column(parent, "batch_hash")[2:]


@pytest.mark.slow
def test_rl_refuses_changed_problems_and_a_child_draws_new_ones(tmp_path):
    def problems(answer):
        return write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"{n}>", "answer": answer} for n in range(50)])

    def config(run, *more):
        task = f"rl.tasks=[{{path: {problems('1')}, options: {{chat: false}}, max_new_tokens: 2}}]"
        small = "rl.prompts=2", "rl.answers=2", "train.micro_batch=4", "train.eval_sequences=0", "train.steps=1"
        # Random weights earn no reward, so a step would sample on through more rounds of prompts.
        return k3train.load_config("tiny-rl", [f"run.dir={tmp_path / run}", task, "rl.max_rounds=1", *small, *more])

    def drawn(run):
        return json.loads(max(tmp_path.glob(f"{run}/checkpoints/*/state.json")).read_text())["rl"]["order"]["serial"]

    start(config("parent"))
    start(config("child", f"model.pretrained={tmp_path}/parent"))
    assert (drawn("parent"), drawn("child")) == (2, 4)
    problems("2")
    with pytest.raises(ValueError, match=r"changed under its path .*tasks\.jsonl"):
        resume(tmp_path / "parent", "train.steps=2")
    with accepting_new_data(RunDir(tmp_path / "parent").config()):
        assert resume(tmp_path / "parent", "train.steps=2") == 0
    assert len(events(tmp_path / "parent", "data_changed")) == 1


def test_what_is_told_before_the_queue(tmp_path):
    folder = dataset(tmp_path / "data")

    def told(*overrides):
        return " ".join(config_warnings_for(quick(tmp_path / "run", folder, "data.holdout=0", *overrides)))

    assert told("train.steps=70") == ""
    assert f"{folder} is repeated: by step 1125 the model will have had 16 epochs" in told("train.steps=1125")
    assert "also training data" in told(f"data.validation=[{shutil.copytree(folder, tmp_path / 'copy')}]")
    assert told(f"data.validation=[{dataset(tmp_path / 'other', 1)}]") == ""
    assert "at 0.001 of optim.lr" in told("train.steps=2", "optim.warmup_steps=2000")
    assert "optim.warmup_steps=2 " in told("train.steps=2", "optim.warmup_steps=2")


@pytest.mark.parametrize("recipe", ["tiny", "demo", "small", "tiny-vision", "tiny-sft", "tiny-draft", "tiny-rl"])
def test_a_recipe_is_quiet(recipe, tmp_path):
    assert config_warnings_for(k3train.load_config(recipe, [f"run.dir={tmp_path}/run"])) == []


def test_python_and_the_commands_tell_it_at_a_resume(config_of, tmp_path):
    start(config_of(tmp_path, "train.steps=2", "optim.min_lr_ratio=0"))
    said = k3("resume", tmp_path, "train.steps=9999", "--dry-run").stderr
    assert "is repeated" in said and "has decayed to 0" in said
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="has decayed to 0"):
        k3train.Run(tmp_path).resume(["train.steps=3"])
