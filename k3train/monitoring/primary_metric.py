"""Chooses and formats the metric by which a run is judged: the loss, or the reward in reinforcement learning (RL).

The loss of RL stays near 0, and says nothing about progress.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from k3train.config import Config

# The keys of a metrics record that only RL, distillation or draft tuning write. A step whose rollouts all failed
# lacks those that are means over its rollouts.
POSTTRAINING_METRICS = (
    "reward",
    "val_reward",
    "length",  # The mean number of generated tokens in a rollout.
    "staleness",  # The mean number of weight updates since a trained token was sampled.
    "teacher_gap",  # A token's log-probability minus the teacher's, which estimates their KL divergence.
    "accepted_length",  # The expected tokens for each pass of the model, in speculative decoding with the draft.
    "val_accepted_length",
)
_SECONDARY_FORMATS = {
    "length": "length {:,.1f}",
    "staleness": "staleness {:.2f}",
    "teacher_gap": "teacher gap {:.3f}",
    "accepted_length": "accepted length {:.2f}",
}
_VALIDATION_FORMATS = {
    "val_reward": "validation reward {:.3f}",
    "val_accepted_length": "validation accepted length {:.2f}",
}


def primary_metric_key(config: Config) -> str:
    """Returns the key of the run's primary metric."""
    return "reward" if config.rl.tasks else "loss"


def has_rollouts(record: Mapping[str, Any]) -> bool:
    """Returns whether a metrics record comes from a step of RL or distillation."""
    return "rollouts" in record


def reward_text(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.3f}"


def secondary_metric_phrases(metrics: Mapping[str, Any]) -> list[str]:
    """Returns a phrase, such as "length 12.5", for each metric that is shown next to the primary one."""
    return _phrases(_SECONDARY_FORMATS, metrics)


def validation_phrases(metrics: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each validation metric other than the loss."""
    return _phrases(_VALIDATION_FORMATS, metrics)


def _phrases(formats: dict[str, str], metrics: Mapping[str, Any]) -> list[str]:
    return [template.format(metrics[key]) for key, template in formats.items() if metrics.get(key) is not None]
