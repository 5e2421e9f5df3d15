"""Lengths in tokens, the decay's place, the batch ramp, and what a resume or a branch makes of them."""

import pytest

from k3train.config import load_config, recipes
from k3train.config.lengths import recounted
from k3train.config.loader import from_dict, with_overrides
from k3train.config.parallel_checks import check_layout
from k3train.config.phases import phase_at, steps_by_segment, tokens_between
from k3train.config.serialize import as_dict, as_yaml
from k3train.launch.schedule_warnings import schedule_warnings
from k3train.optim.lr_resume import ResumableSchedule, resumed_schedule
from k3train.optim.lr_schedule import schedule_at
from k3train.rundir.experiment import check_same_experiment
from k3train.workflows.config_source import load_config_or_run
from tests.support.commands import k3, refusal


def tiny(*overrides):
    """A step has 100 tokens."""
    return load_config("tiny", ["data.seq_len=10", "train.global_batch=10", "optim.lr=1", *overrides])


def state_at(config, step, earlier=None):
    """The state of a checkpoint of `config`, whose run went on from the state `earlier`."""
    data = list(earlier["data"]) if earlier else []
    done = earlier["step"] if earlier else 0
    for segment, _ in steps_by_segment(config, done, step):
        sizes = {"seq_len": segment.seq_len, "global_batch": segment.global_batch}
        data.append({"first_step": max(segment.first_step, done + 1), **sizes})
    return {"step": step, "data": data, "config": as_dict(config)}


def resumed(state, *overrides):
    return with_overrides(from_dict(state["config"]), overrides, find_state=lambda _: state)


def branched(state, *overrides):
    return with_overrides(from_dict(state["config"]), overrides, branch_from=state)


def rates_after(state, config):
    schedule = resumed_schedule(ResumableSchedule.of_checkpoint(state), None, config, state["step"])
    return [schedule.rate(step) for step in range(state["step"] + 1, config.train.steps + 1)]


def batches(config):
    return [phase_at(config, step).global_batch for step in range(1, config.train.steps + 1)]


@pytest.mark.parametrize("text", ["1.5B", "1.5b", "1500M", "1.5e9", "1_500_000_000", "1,500,000,000", "0.0015T"])
def test_tokens_are_typed_as_people_do(text):
    assert tiny(f"train.tokens={text}").train.steps == 15_000_000


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.tokens=1.5", "whole number of tokens"),
        ("train.tokens=1,5B", "whole number of tokens"),
        ("train.tokens=0", "greater than 0"),
        ("train.tokens=1e30", "less than"),
        ("train.tokens=1k train.steps=10", "train.steps and train.tokens are both given"),
        ("stages=[{steps:\t1,tokens:\t1k}]", "stages.0.steps and stages.0.tokens are both"),
        ("optim.decay_steps=3 optim.decay_fraction=0.1", "both given"),
        ("optim.decay_steps=3 optim.schedule=cosine", "optim.decay_shape=cosine"),
        ("optim.decay_start_step=3 optim.warmup_steps=5", "within the warm-up"),
        ("train.batch_ramp_start=2", "needs a length"),
        ("train.batch_ramp_steps=2", "train.batch_ramp_start is missing"),
        ("train.batch_ramp_start=10 train.batch_ramp_steps=2", "must be below"),
        ("train.batch_ramp_start=1 train.batch_ramp_steps=2 train.global_batch=999", "Raise train.batch_ramp_incr"),
        ("train.tokens=1k rl.tasks=[builtin:digits]", "lengths in steps"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(ValueError, match=message):
        tiny(*overrides.split(" "))


def test_each_length_is_the_fewest_steps_that_hold_its_tokens():
    config = tiny(
        "stages=[{tokens: 950}, {tokens: 1k, seq_len: 20}]", "optim.warmup_tokens=201", "optim.decay_tokens=1.1k"
    )
    assert [phase.steps for phase in config.stages] == [10, 5]
    assert (config.train.steps, config.optim.warmup_steps, config.optim.decay_steps) == (15, 3, 6)
    assert (tokens_between(config), tokens_between(config, 9, 11)) == (2000, 300)
    assert from_dict(as_dict(config)) == config == with_overrides(config, [])


def test_a_later_unit_replaces_an_earlier_one():
    config = tiny("train.tokens=3k", "stages=[{tokens: 1k}, {steps: 5}]", "optim.decay_tokens=500")
    assert config.train.steps == 30
    in_steps = with_overrides(config, ["stages.0.steps=2", "optim.decay_fraction=0.5"])
    assert (in_steps.train.tokens, in_steps.train.steps, in_steps.optim.decay_steps) == (None, 7, None)
    assert with_overrides(in_steps, ["stages.1.tokens=900"]).train.steps == 11
    assert with_overrides(config, ["train.steps=8"]).train.steps == 8


def test_a_printed_config_loads_again_unless_its_units_disagree(tmp_path):
    config = tiny("train.tokens=3k", "optim.decay_tokens=500")
    file = tmp_path / "printed.yaml"
    file.write_text(as_yaml(config))
    assert load_config(file) == config
    assert load_config(file, ["train.global_batch=20"]).train.steps == 15
    file.write_text(as_yaml(config).replace("  steps: 30", "  steps: 40"))
    with pytest.raises(ValueError, match=r"train.steps is also given in tokens"):
        load_config(file)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optim.decay_steps=2 train.steps=6", [1, 1, 1, 1, 0.5, 0]),
        ("optim.decay_start_step=2 train.steps=6", [1, 1, 0.75, 0.5, 0.25, 0]),
        ("optim.decay_start_tokens=200 optim.decay_tokens=200", [1, 1, 0.5, 0]),
        ("optim.decay_start_step=2 optim.decay_steps=2 train.steps=5", [1, 1, 0.5, 0, 0]),
        ("optim.decay_start_step=2 optim.decay_steps=4 train.steps=3", [1, 1, 0.75]),
    ],
)
def test_the_decay_lies_where_it_is_put(overrides, expected):
    config = tiny("optim.min_lr_ratio=0", *overrides.split())
    assert [schedule_at(config, step).rate(step) for step in range(1, config.train.steps + 1)] == expected


@pytest.mark.parametrize(
    "length", ["train.tokens=4k", "stages=[{tokens: 4k}]", "optim.decay_start_tokens=3k|optim.decay_tokens=1k"]
)
def test_a_length_in_tokens_outlasts_changes_of_the_batch(length):
    first = state_at(tiny("optim.warmup_tokens=500", *length.split("|")), 10)
    doubled = resumed(first, "train.global_batch=20")
    assert (doubled.train.steps, doubled.optim.warmup_steps) == (25, 5)
    second = state_at(doubled, 15, first)
    assert resumed(second) == doubled == resumed(second, "train.global_batch=20")
    assert resumed(second, "train.global_batch=5").train.steps == 55
    # After a rollback to before the change, a branch still repeats the run.
    rolled_back = state_at(doubled, 5)
    assert branched(rolled_back) == doubled
    # A live change is checked at one checkpoint, and takes effect at a later one.
    assert recounted(doubled, state_at(from_dict(first["config"]), 20)).train.steps == 30


@pytest.mark.parametrize("parent", ["optim.schedule=cosine", "optim.schedule=wsd", "optim.warmup_steps=50"])
def test_an_anneal_falls_from_the_parents_rate(parent):
    config = tiny("train.tokens=10k", parent)
    state = state_at(config, 30)
    anneal = branched(state, "optim.decay_tokens=800", "optim.min_lr_ratio=0", "train.global_batch=20")
    rate = schedule_at(config, 30).rate(30)
    assert rates_after(state, anneal) == pytest.approx([rate * left for left in (0.75, 0.5, 0.25, 0)])
    assert schedule_warnings(anneal, state) == []


@pytest.mark.parametrize("step", [15, 20])
def test_an_anneal_stays_in_its_phase_and_takes_the_new_mixture(step):
    config = tiny("stages=[{steps: 10}, {tokens: 2k, seq_len: 20, sources: [/b]}, {steps: 10, seq_len: 40}]")
    state = state_at(config, step)
    assert branched(state) == config
    anneal = branched(state, "optim.decay_steps=12", "data.sources=[/c]")
    assert anneal.train.steps == step + 12
    phases = [phase_at(anneal, later) for later in range(step + 1, step + 13)]
    assert {(phase.seq_len, phase.sources[0].path) for phase in phases} == {(20, "/c")}
    assert resumed(state_at(anneal, step + 2, state), "optim.decay_shape=cosine").train.steps == step + 12


def test_a_resume_anneals_only_a_finished_run_at_once():
    config = tiny("train.steps=40", "optim.schedule=constant")
    assert schedule_at(resumed(state_at(config, 10), "optim.decay_steps=5"), 11).decay == range(36, 41)
    assert schedule_at(resumed(state_at(config, 40), "optim.decay_steps=5"), 41).decay == range(41, 46)


def test_warnings_of_a_decay_or_a_ramp_that_does_not_fit():
    state = state_at(tiny(), 20)
    assert "Add optim.min_lr_ratio=0" in schedule_warnings(branched(state, "optim.decay_steps=5"), state)[0]
    assert "before its decay does" in schedule_warnings(tiny("optim.decay_start_step=30"), None)[0]
    longer = tiny("optim.decay_start_step=3", "optim.decay_steps=2", "optim.min_lr_ratio=0", "train.steps=9")
    assert "floor of 0 from step 5 to 9" in schedule_warnings(longer, None)[0]
    assert "cut from 99 steps" in schedule_warnings(tiny("optim.decay_steps=99"), None)[0]
    assert "never reaches" in schedule_warnings(tiny("train.batch_ramp_start=2", "train.batch_ramp_steps=99"), None)[0]


def test_a_ramp_rises_in_equal_parts_across_phases():
    ramp = ["train.batch_ramp_start=2", "train.batch_ramp_increment=3"]
    assert batches(tiny(*ramp, "train.batch_ramp_steps=6", "train.steps=7")) == [2, 2, 5, 5, 8, 8, 10]
    assert batches(tiny(*ramp, "train.batch_ramp_steps=2", "train.steps=3")) == [2, 5, 10]
    phases = "stages=[{tokens: 90}, {steps: 4, global_batch: 6}]"
    assert batches(tiny(*ramp, "train.batch_ramp_steps=6", phases)) == [2, 2, 5, 5, 6, 6, 6]


@pytest.mark.parametrize("tokens", [1, 299, 300, 301, 777])
def test_a_ramp_in_tokens_is_the_same_from_every_checkpoint(tokens):
    config = tiny("train.batch_ramp_start=2", f"train.batch_ramp_tokens={tokens}", "train.tokens=1500")
    assert tokens <= tokens_between(config, 0, config.train.batch_ramp_steps) < tokens + 100
    assert 1500 <= tokens_between(config) == 10 * sum(batches(config)) < 1600
    assert all(recounted(config, state_at(config, step)) == config for step in range(1, config.train.steps + 1))


def test_a_layout_must_run_each_batch_of_a_ramp():
    ramp = ["train.batch_ramp_start=2", "train.batch_ramp_increment=3", "train.batch_ramp_steps=6"]
    config = tiny(*ramp, "parallel.dp=2")
    with pytest.raises(ValueError, match=r"increment=3 gives a batch of 5 at step 3.* multiples of 2"):
        check_layout(config)
    check_layout(with_overrides(config, ["train.batch_ramp_start=null"]))
    with pytest.raises(ValueError, match="batch of 5 at step 3, which an interleaved schedule"):
        check_layout(tiny(*ramp, "parallel.pp=2", "parallel.virtual_stages=2"))


def test_the_unit_does_not_make_another_experiment():
    saved = tiny("optim.warmup_steps=2", "optim.schedule=wsd", "optim.decay_fraction=0.25")
    check_same_experiment(saved, tiny("train.tokens=2k", "optim.warmup_tokens=200", "optim.decay_steps=5"), 3, str, str)
    with pytest.raises(ValueError, match="another experiment") as error:
        check_same_experiment(saved, tiny("train.tokens=3k", "optim.warmup_tokens=400"), 3, str, str)
    changed = with_overrides(saved, [word for word in str(error.value).split("k3 resume ")[1].split() if "=" in word])
    assert (changed.train.steps, changed.optim.warmup_steps) == (30, 4)


def test_every_recipe_is_shown_without_data_but_not_trained(tmp_path):
    for name in recipes():
        assert load_config_or_run(name, [], needs_data=False).run.name == name
    assert "set data.sources" in k3("config", "k3-sft", cwd=tmp_path).stdout
    assert "data.sources needs at least one dataset" in refusal("submit", "k3-pretrain", cwd=tmp_path)
