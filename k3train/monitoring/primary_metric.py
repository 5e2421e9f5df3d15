"""The figure by which a run is judged. The loss of reinforcement learning hovers around 0, and says nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from k3train.config import Config

# Of a step's line. Only some methods have them, and a step whose rollouts all failed has no means.
FIGURES = (
    *("reward", "val_reward", "length", "staleness", "teacher_gap"),
    *("accepted_length", "val_accepted_length"),
)


def headline(config: Config) -> str:
    return "reward" if config.rl.tasks else "loss"


def has_rollouts(line: Mapping[str, Any]) -> bool:
    return "rollouts" in line


def reward_words(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.3f}"


def beside_headline(figures: Mapping[str, Any]) -> list[str]:
    forms = {
        "length": "length {:,.1f}",
        "staleness": "staleness {:.2f}",
        "teacher_gap": "teacher gap {:.3f}",
        "accepted_length": "accepted length {:.2f}",
    }
    return _filled(forms, figures)


def of_validation(figures: Mapping[str, Any]) -> list[str]:
    forms = {"val_reward": "validation reward {:.3f}", "val_accepted_length": "validation accepted length {:.2f}"}
    return _filled(forms, figures)


def _filled(forms: dict[str, str], figures: Mapping[str, Any]) -> list[str]:
    return [form.format(figures[key]) for key, form in forms.items() if figures.get(key) is not None]
