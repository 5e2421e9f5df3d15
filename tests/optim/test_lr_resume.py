"""The learning rate across resumes."""

import itertools
import random

import pytest

from k3train import load_config
from k3train.optim.lr_resume import ResumableSchedule, resumed_schedule
from k3train.optim.lr_schedule import schedule_at

BASE = load_config("tiny", ["optim.lr=1", "optim.warmup_steps=4", "train.steps=40"])


def changed(config, steps=None, **optim):
    return config.replace(train={"steps": steps or config.train.steps}, optim=optim)


def rates(first, *resumes):
    """Returns the rates by step. Each resume is the step of a checkpoint, and the config that goes on from it."""
    found = {}
    config = first
    detour = None
    for step in itertools.count(1):
        for new in [new for at, new in resumes if at == step - 1]:
            earlier = ResumableSchedule.at(config, step - 1, detour)
            detour = resumed_schedule(earlier, config.optim.rewarm_steps, new, step - 1).detour
            config = new
        if step > config.train.steps:
            return found
        found[step] = ResumableSchedule.at(config, step, detour).rate(step)


def test_a_finished_run_goes_on_at_its_floor():
    found = rates(BASE, (40, changed(BASE, 60)))
    assert {found[step] for step in range(40, 61)} == {0.1}


def test_a_cool_down_holds_the_rate_and_then_falls_in_a_line_to_the_floor():
    found = rates(BASE, (25, changed(BASE, schedule="wsd", min_lr_ratio=0.0)))
    assert [found[step] / found[25] for step in (26, 32, 36, 40)] == pytest.approx([1, 1, 0.5, 0])


@pytest.mark.parametrize(("schedule", "step"), [("constant", 40), ("wsd", 32), ("cosine", 3)])
def test_the_same_rates_so_far_give_the_unbroken_longer_run(schedule, step):
    short = changed(BASE, schedule=schedule)
    assert rates(short, (step, changed(short, 90))) == rates(changed(short, 90))


def test_half_the_peak_is_half_the_rate_on_and_off_the_schedule():
    assert rates(BASE, (20, changed(BASE, lr=0.5)))[30] == rates(BASE)[30] / 2
    longer = changed(BASE, 90)
    whole = rates(BASE, (30, longer))
    halved = rates(BASE, (30, longer), (35, changed(longer, lr=0.5)))
    assert [halved[step] for step in (36, 60, 90)] == pytest.approx([whole[step] / 2 for step in (36, 60, 90)])


def test_a_second_warm_up_is_a_line_to_the_schedule():
    longer = changed(BASE, 90, rewarm_steps=10)
    found = rates(BASE, (40, longer), (45, longer))
    planned = rates(longer)
    assert found[45] == pytest.approx((0.1 + planned[50]) / 2)
    assert all(found[step] == planned[step] for step in range(50, 91))
    assert rates(BASE, (40, changed(longer, rewarm_steps=0)))[41] == planned[41]


def test_a_warm_up_under_way_is_not_cut_short_by_a_jump():
    slow = changed(BASE, schedule="constant", warmup_steps=20)
    assert rates(slow, (5, changed(slow, warmup_steps=0))) == pytest.approx(rates(slow))


def test_a_drafts_tuning_has_a_schedule_of_its_own():
    first = load_config("tiny-draft", ["optim.lr=1"])
    longer = changed(first, 400)
    found = rates(first, (100, changed(first, schedule="constant")), (200, first), (300, longer))
    assert found[200] == pytest.approx(found[100])
    assert [found[step] for step in (201, 205, 300, 301, 400)] == pytest.approx([0.2, 1, 0.1, 0.1, 0.1])


def test_the_long_context_recipes_have_their_documented_rates():
    configs = [load_config(name, ["data.sources=[/x]"]) for name in ("k3-pretrain", "k3-64k", "k3-256k", "k3-1m")]
    schedule = ResumableSchedule(schedule_at(configs[0], 1))
    found = []
    for before, config in itertools.pairwise(configs):
        schedule = resumed_schedule(schedule, None, config, before.train.steps)
        found += [schedule.rate(before.train.steps + 1), schedule.rate(config.train.steps)]
    assert found == pytest.approx([2e-5, 2e-5, 2e-5, 5e-6, 5e-6, 0], rel=0.002)


@pytest.mark.parametrize("seed", range(40))
def test_no_series_of_changes_makes_the_rate_rise_after_its_warm_up(seed):
    generator = random.Random(seed)
    resumes = []
    step = 4
    config = BASE
    for _ in range(4):
        step = generator.randint(step, config.train.steps)
        config = changed(
            config,
            step + generator.randint(1, 30),
            schedule=generator.choice(["cosine", "wsd", "constant"]),
            warmup_steps=generator.choice([None, 0, 4, 50]),
            decay_fraction=generator.choice([0.1, 0.9]),
            min_lr_ratio=generator.choice([0, 0.1, 0.8]),
        )
        resumes.append((step, config))
    found = rates(BASE, *resumes)
    assert all(found[step + 1] <= found[step] * (1 + 1e-9) for step in range(4, len(found)))
    if config.optim.schedule != "constant" and config.optim.warmup_steps != 50:
        assert found[len(found)] <= config.optim.min_lr_ratio + 1e-9
