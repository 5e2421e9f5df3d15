"""k3 train goes on only with the same experiment, and a run holds the checkpoint that it starts from."""

import itertools
import shlex
import shutil

import pytest

from k3train import load_config
from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.config.errors import known_keys
from k3train.launch.prepare_run import preparing_start
from k3train.launch.validate import check_run
from k3train.oncall.release import release
from k3train.oncall.rollback import roll_back
from k3train.rundir import RunDir, experiment
from k3train.rundir.experiment import Intent, check_same_experiment
from tests.support.commands import refusal, training
from tests.support.corpora import prepare, sentences, write_jsonl
from tests.support.training import contents, differing, quick, resume, saved_steps, saved_weights, start


@pytest.fixture(scope="module")
def trained(text_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    assert start(quick(run, text_data, "train.steps=2")) == 0
    return run


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    return prepare(write_jsonl(folder / "text.jsonl", sentences(300)), folder / "text").folder


@pytest.mark.parametrize(
    "change",
    [
        "run.seed=1",
        "optim.lr=0.5",
        "optim.schedule=wsd",
        "optim.weight_decay=0",
        "data.seq_len=16",
        "train.global_batch=4",
        "train.dtype=bfloat16",
        "train.freeze=[lm_head.weight]",
        "data.sources=[OTHER]",
        "stages=[{steps: 4, seq_len: 16}]",
    ],
)
def test_another_experiment_is_refused_with_a_command_that_makes_the_change(change, trained, text_data, other_data):
    config = quick(trained, text_data, "train.steps=4", change.replace("OTHER", str(other_data)))
    with pytest.raises(ValueError, match="holds another experiment, at step 2") as refused:
        check_run(config)
    message, _, command = str(refused.value).partition("on purpose: ")
    assert f"{change.partition('=')[0]}: " in message and "a new run.dir" in message
    words = shlex.split(command)
    assert words[:3] == ["k3", "resume", str(trained)] and load_run_config(RunDir(trained), words[3:]) == config
    check_run(config, Intent.RESUME)


def test_the_refusal_exits_with_2_and_changes_nothing(trained, text_data):
    before = contents(trained)
    _, *arguments = training(trained, text_data, "train.steps=2", "run.seed=1")
    for command in (["train"], ["submit", "--dry-run"]):
        assert "run.seed: 0 -> 1" in refusal(*command, *arguments)
    assert contents(trained) == before


def test_steps_layout_operational_settings_and_the_datas_place_may_differ(trained, text_data, tmp_path):
    moved = shutil.copytree(text_data, tmp_path / "moved")
    free = ["train.steps=9", "parallel.dp=2", "memory.activations=recompute", "checkpoint.keep=1", "slurm.nodes=2"]
    check_run(quick(trained, moved, *free, "train.eval_every_steps=3", "resilience.preflight=false", "run.name=new"))


def test_each_key_that_may_differ_is_a_real_one():
    listed = {f"{section}.{key}" for section, keys in experiment._OPERATIONAL_KEYS.items() for key in keys}
    assert listed <= set(known_keys())


def test_a_directory_without_a_step_takes_any_experiment(config_of, tmp_path):
    with preparing_start(config_of(tmp_path), Intent.TRAIN):
        pass
    assert start(config_of(tmp_path, "run.seed=1")) == 0


def compare(saved, config, step):
    check_same_experiment(saved, config, step, str, str)


def test_stages_may_grow_at_the_end_but_not_change():
    def staged(*stages):
        return load_config("tiny", [f"stages=[{', '.join(stages)}]"])

    saved = staged("{steps: 4}", "{steps: 4, seq_len: 16}")
    compare(saved, staged("{steps: 4}", "{steps: 9, seq_len: 16}", "{steps: 2, seq_len: 8}"), 6)
    compare(saved, staged("{steps: 6}", "{steps: 4, seq_len: 16}"), 2)
    for config, step in [
        (staged("{steps: 5}", "{steps: 4, seq_len: 16}"), 6),
        (staged("{steps: 4}", "{steps: 4, seq_len: 8}"), 2),
    ]:
        with pytest.raises(ValueError, match="stages: "):
            compare(saved, config, step)


def test_each_long_context_recipe_goes_on_from_the_finished_one_before():
    names = ["k3-pretrain", "k3-64k", "k3-256k", "k3-1m"]
    for before, name in itertools.pairwise(names):
        saved = load_config(before, [f"data.sources=[/{before}]"])
        config = load_config(name, [f"data.sources=[/{name}]"])
        compare(saved, config, saved.train.steps)
        with pytest.raises(ValueError, match="A next stage begins once the run has reached"):
            compare(saved, config, saved.train.steps - 1)
        with pytest.raises(ValueError, match=r"run\.seed: 0 -> 1\. "):
            compare(saved, config.replace(run={"seed": 1}), saved.train.steps)
        with pytest.raises(ValueError, match=r"optim\.lr"):
            compare(config, config.replace(optim={"lr": 1.0}), saved.train.steps + 1)


@pytest.fixture
def parent(config_of, tmp_path):
    assert start(config_of(tmp_path / "parent", "checkpoint.keep=1", "train.steps=2", "run.seed=1")) == 0
    return tmp_path / "parent"


def submitted_child(config_of, parent):
    config = config_of(parent.with_name("child"), f"model.pretrained={parent}", "optim.lr=0", "train.balancing=off")
    check_run(config)
    with preparing_start(config, Intent.TRAIN):
        return parent.with_name("child")


def test_other_first_weights_are_refused_by_train_and_by_resume(parent, config_of, tmp_path):
    trained = tmp_path / "other"
    start(config_of(trained, "train.steps=1"))
    child = submitted_child(config_of, parent)
    resume(child)
    with pytest.raises(ValueError, match="would never be read"):
        start(config_of(child, f"model.pretrained={trained}", "train.steps=6"))
    with pytest.raises(ValueError, match="would never be read"):
        resume(child, f"model.pretrained={trained}", "train.steps=6")
    with pytest.raises(ValueError, match="It began from other weights"):
        start(config_of(child, "optim.lr=0", "train.balancing=off", "train.steps=6"))
    assert RunDir(child).config().model.pretrained == f"{parent}/checkpoints/step-00000002"


def test_a_child_holds_its_first_weights_until_it_has_a_checkpoint(parent, config_of):
    first = saved_weights(parent)
    child = submitted_child(config_of, parent)
    resume(parent, "train.steps=6")
    assert saved_steps(parent) == [2, 6]
    assert [row["held_for"] for row in Catalog(str(parent), print).rows()] == [[str(child)], []]
    assert resume(child) == 0 and differing(saved_weights(child), first) == []
    resume(parent, "train.steps=8")
    assert saved_steps(parent) == [8]
    with pytest.raises(ValueError, match="step-00000002 is gone"):
        roll_back(RunDir(child), 0, None, "a test", 5, print)
    assert saved_steps(child) == [2, 4]


def test_a_child_finds_its_first_weights_after_the_parent_is_rolled_back(parent, config_of):
    first = saved_weights(parent)
    child = submitted_child(config_of, parent)
    roll_back(RunDir(parent), 0, (1, 1), "a test", 5, print)
    resume(parent)
    assert saved_steps(parent) == [2] and differing(saved_weights(parent), first)
    assert resume(child) == 0 and differing(saved_weights(child), first) == []


def test_a_person_can_release_the_hold_of_a_child_that_was_given_up(parent, config_of):
    child = submitted_child(config_of, parent)
    with pytest.raises(ValueError, match="--step 2"):
        release(str(parent), None, print)
    assert release(str(parent), 2, print)["holders"] == [str(child)]
    resume(parent, "train.steps=4")
    assert saved_steps(parent) == [4]
