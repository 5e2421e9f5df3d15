"""The configured learning rate."""

import itertools
from types import SimpleNamespace

import pytest
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from k3train.config.optim import OptimConfig
from k3train.optim.lr_schedule import learning_rate


def megatron_rates(settings, steps, warmup, decay_steps, shape="linear"):
    end = max(steps, warmup + 1)
    scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),
        init_lr=0.0,
        max_lr=settings.lr,
        min_lr=settings.lr * settings.min_lr_ratio,
        lr_warmup_steps=warmup,
        lr_decay_steps=end,
        lr_decay_style={"wsd": "WSD"}.get(settings.schedule, settings.schedule),
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=min(decay_steps, end - warmup),
        lr_wsd_decay_style=shape,
    )
    rates = []
    for step in range(steps + 5):
        scheduler.num_steps = step
        rates.append(scheduler.get_lr({}))
    return rates


@pytest.mark.parametrize("schedule", ["cosine", "wsd", "constant"])
def test_the_rates_are_megatrons_bit_for_bit(schedule):
    for steps, warmup, fraction, ratio in itertools.product((1, 7, 333), (None, 0, 5, 7), (0.01, 0.37, 1), (0, 0.13)):
        settings = OptimConfig(
            lr=7e-4, schedule=schedule, warmup_steps=warmup, decay_fraction=fraction, min_lr_ratio=ratio
        )
        warmup_steps = round(0.01 * steps) if warmup is None else warmup
        expected = megatron_rates(settings, steps, warmup_steps, max(1, round(fraction * steps)))
        assert [learning_rate(settings, steps, step) for step in range(steps + 5)] == expected


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt", "exponential"])
def test_the_shapes_of_a_decay_are_megatrons(shape):
    settings = OptimConfig(schedule="wsd", warmup_steps=3, decay_start_step=20, decay_steps=13, decay_shape=shape)
    expected = megatron_rates(settings, 33, 3, 13, shape.replace("1-", "minus_"))
    assert [learning_rate(settings, 99, step) for step in range(38)] == expected
