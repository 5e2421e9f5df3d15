"""The ``optim`` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from k3train.config.fields import (
    Count,
    Decay,
    Positive,
    PositiveReal,
    Real,
    Section,
    Share,
    TokenCount,
    Tokens,
)


class OptimConfig(Section):
    """The ``optim`` section: the learning-rate schedule, Muon, AdamW and clipping."""

    lr: Real = 2e-4
    """The peak learning rate, for Muon and AdamW alike."""
    weight_decay: Real = 0.1
    """It applies to matrices."""
    clip_grad_norm: Real | None = 1.0
    """The largest norm of the gradient. `null` or 0 turns clipping off."""
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    """The learning-rate [schedule](schedules.md). `wsd` is warm-up, stable, decay."""
    warmup_steps: Count | None = None
    """By default, 1% of the steps."""
    warmup_tokens: TokenCount | None = None
    """The warm-up in [tokens](schedules.md#lengths-in-tokens), in place of `warmup_steps`."""
    rewarm_steps: Count | None = None
    """Given to a resume, the steps in which the rate [rises to the schedule again](runs.md#the-learning-rate). It acts
    once.
    """
    decay_fraction: Annotated[Share, Field(gt=0)] = 0.2
    """The share of the steps over which `wsd` decays, unless the decay is given a start or a length."""
    decay_start_step: Count | None = None
    """The last step before [the decay](schedules.md#the-decay). It selects `wsd`, as the next three do."""
    decay_start_tokens: TokenCount | None = None
    """The tokens before the decay, in place of `decay_start_step`."""
    decay_steps: Positive | None = None
    """The length of the decay. Given to `k3 branch`, it makes the branch [an anneal](schedules.md#an-anneal)."""
    decay_tokens: Tokens | None = None
    """The length of the decay in tokens, in place of `decay_steps`."""
    decay_shape: Literal["linear", "cosine", "1-sqrt", "exponential"] = "linear"
    """The [shape](schedules.md#the-decay) of the decay of `wsd`."""
    min_lr_ratio: Share = 0.1
    """The floor, at which the decay ends, divided by the peak."""
    momentum: Decay = 0.95
    """Muon's momentum."""
    nesterov: bool = True
    """Whether Muon uses Nesterov momentum."""
    newton_schulz_steps: Positive = 5
    """The iterations in which Muon orthogonalizes an update."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.95)
    """AdamW's decay rates."""
    adam_eps: PositiveReal = 1e-8
    """AdamW's epsilon."""
    qk_clip: Real | None = 100.0
    """The largest attention score that a head keeps. `null` or 0 turns QK-Clip off, with its extra pass."""
    max_skipped_steps: Count = 3
    """A step whose gradient is not finite changes nothing. More than this many in a row fail the run."""
