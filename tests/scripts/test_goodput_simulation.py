"""The accounts of the simulation behind the benchmark goodput."""

import math
from dataclasses import fields, replace

import pytest

from benchmarks.simulation import DAY, Failure, Inputs, K3Train, PlainRequeue, draw_failures

CALM = Inputs(1024, spare_nodes=1, days=1, time_limit_seconds=math.inf)


@pytest.mark.parametrize("kind", [K3Train, PlainRequeue])
def test_every_second_is_counted_once_and_a_seed_repeats(kind):
    inputs = Inputs(16384, spare_nodes=2, days=3)
    run, again = (kind(inputs, draw_failures(inputs, 1)).run() for _ in range(2))
    assert sum(run.seconds.values()) == pytest.approx(3 * DAY) and min(run.seconds.values()) > 0
    assert run.seconds["kept"] == pytest.approx(run.step * inputs.step_seconds) and run.seconds == again.seconds


@pytest.mark.parametrize("kind", [K3Train, PlainRequeue])
def test_with_no_failure_goodput_is_the_closed_form(kind):
    inputs = replace(CALM, days=30, shared_every_seconds=math.inf)
    run = kind(inputs, []).run()
    step = inputs.step_seconds
    every, pause = (5, inputs.stall_seconds) if kind is K3Train else (run.every_steps, inputs.shared_seconds)
    periods, rest = divmod(30 * DAY - inputs.cold_start_seconds, every * step + pause)
    assert run.goodput == pytest.approx((periods * every + min(every, rest // step)) * step / (30 * DAY))


def test_plain_requeue_agrees_with_dalys_formula():
    inputs = replace(CALM, gpus=4096, days=600, kinds=(("gpu", 1),), notice_error_seconds=0, mfu=0.03)
    run = PlainRequeue(inputs, draw_failures(inputs, 0)).run()
    between = DAY / inputs.failures_per_gpu_day / 4096
    work = run.every_steps * inputs.step_seconds
    start = inputs.cold_start_seconds + inputs.shared_seconds
    took = (between + inputs.queue_seconds) * math.exp(start / between)
    assert run.goodput == pytest.approx(work / took / math.expm1((work + inputs.shared_seconds) / between), abs=0.005)


@pytest.mark.parametrize(
    ("failures", "actions"),
    [
        ([(9000, "gpu", 5)], {"restart": 1}),
        ([(9000, "gpu", 5), (19000, "host", 6)], {"restart": 1, "requeue": 1}),
        ([(9000, "host", 0)], {"requeue": 1}),
        ([(9000, "software", 5), (9010, "software", 5)], {"restart": 1, "fail": 1}),
    ],
    ids=["a spare", "no spare left", "the batch host", "the same bug twice"],
)
def test_the_real_policy_says_what_follows(failures, actions):
    run = K3Train(CALM, [Failure(*failure) for failure in failures]).run()
    assert run.actions == actions and (run.seconds["queue"] > 0) == (set(actions) != {"restart"})


def test_a_save_counts_only_from_its_commit():
    saved_at = CALM.cold_start_seconds + 5 * CALM.step_seconds + CALM.stall_seconds
    commit = saved_at + 2 * CALM.local_seconds
    before, after = (K3Train(CALM, [Failure(commit + delay, "gpu", 5)]).run() for delay in (-1, 1))
    assert after.step - before.step in (4, 5, 6)


def test_each_input_says_where_it_is_from():
    assert all(each.metadata["source"].startswith(("measured", "assumed")) for each in fields(Inputs)[2:])
