"""Validates a run with ``draft.tune`` before a process starts or a job queues. It does not import torch."""

from __future__ import annotations

from typing import Any

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.config.param_names import frozen_backbone, tensor_names
from k3train.config.phases import key_of, phases_of
from k3train.errors import InputError


def check_draft(config: Config, state: dict[str, Any] | None) -> None:
    """Raises `InputError` if the draft cannot be tuned. `state` is that of the checkpoint to resume, if any."""
    if not (config.model.pretrained or config.draft.pretrain_steps):
        raise InputError(
            "draft.tune=true freezes the model, which would have only its random weights. Name a trained one in "
            "model.pretrained, or let this run train one in its first draft.pretrain_steps."
        )
    for phase in phases_of(config):
        if phase.seq_len <= config.draft.unroll:
            raise InputError(
                f"{key_of(config, phase, 'seq_len')}={phase.seq_len} cannot hold a chain of "
                f"draft.unroll={config.draft.unroll} steps. Set it to {config.draft.unroll + 1} or more."
            )
    tuned = set(tensor_names(config.model)) - frozen_backbone(config.model) - config.frozen
    # That is the router's load-balancing bias, which does not count as a weight to tune.
    if all(name.endswith("e_score_correction_bias") for name in tuned):
        raise InputError("train.freeze leaves draft.tune=true no weight of the MTP layer. Add mtp to train.unfreeze.")
    if state:
        step = state["step"]
        before = from_dict(state["config"]).steps_before_draft
        if min(step, before) != min(step, config.steps_before_draft):
            raise InputError(
                f"run.dir={config.run.dir} has a checkpoint of step {step}, with {min(step, before)} steps before the "
                "draft's tuning, which a resume cannot change. Restore draft.pretrain_steps and model.pretrained."
            )
