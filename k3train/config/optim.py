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
    """The learning-rate schedule. `wsd` is warm-up, stable, linear decay."""
    warmup_steps: Count | None = None
    """By default, 1% of the steps."""
    rewarm_steps: Count | None = None
    """Given to a resume, the steps in which the rate [rises to the schedule again](runs.md#the-learning-rate). It acts
    once.
    """
    decay_fraction: Annotated[Share, Field(gt=0)] = 0.2
    """The share of the steps over which `wsd` decays."""
    min_lr_ratio: Share = 0.1
    """The last step's rate divided by the peak."""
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
