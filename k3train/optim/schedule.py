"""The learning rate as a function of the step alone, by Megatron's scheduler."""

from __future__ import annotations

from types import SimpleNamespace

from k3train.config.schema import OptimConfig
from k3train.parallel.megatron import OptimizerParamScheduler

_WARMUP_SHARE = 0.01
_STYLES = {"cosine": "cosine", "wsd": "WSD", "constant": "constant"}


def learning_rate(settings: OptimConfig, steps: int, step: int) -> float:
    """For step `step` of 1 to `steps`. It reaches the peak at the end of the warm-up and the floor at the last step."""
    warmup = round(_WARMUP_SHARE * steps) if settings.warmup_steps is None else settings.warmup_steps
    end = max(steps, warmup + 1)
    scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),
        init_lr=0.0,
        max_lr=settings.lr,
        min_lr=settings.lr * settings.min_lr_ratio,
        lr_warmup_steps=warmup,
        lr_decay_steps=end,
        lr_decay_style=_STYLES[settings.schedule],
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=min(max(1, round(settings.decay_fraction * steps)), end - warmup),
        lr_wsd_decay_style="linear",
    )
    scheduler.num_steps = step
    return scheduler.get_lr({})
