"""Refuses the changes of config that a resume or a branch cannot make."""

from __future__ import annotations

from typing import Any

from k3train.config import Config, ModelConfig
from k3train.config.serialize import describe, differences
from k3train.errors import InputError


def check_continues(config: Config, state: dict[str, Any], *, is_branch: bool = False) -> None:
    """Raises `InputError` unless `config` can continue from a checkpoint's `state`.

    The architecture, the initial weights, the held-out data and whether the run is RL must all be unchanged.
    """
    saved = state["config"]
    before = {"model": ModelConfig.model_validate(saved["model"]).architecture}
    place = f"{'the parent' if is_branch else f'run.dir={config.run.dir}'} has a checkpoint of step {state['step']}"
    action = "a branch" if is_branch else "a resume"
    fix = "Leave the setting out." if is_branch else "Restore the setting, or start a new run.dir."
    if changes := differences(before, {"model": config.model.architecture}):
        raise InputError(f"{place}, and {action} cannot change the model: {describe(changes)}. {fix}")
    began_from = saved["model"].get("pretrained")
    if config.was_typed("model.pretrained") and config.model.pretrained not in (None, began_from):
        raise InputError(
            f"{place}, which began from {began_from or 'random weights'}, so model.pretrained="
            f"{config.model.pretrained} would never be read. Start from those weights in a new run.dir."
        )
    if ("rl" in state) != bool(config.rl.tasks):
        raise InputError(
            f"{place}, and {action} cannot add rl.tasks or remove them. "
            f"Start a new run.dir from its weights, with model.pretrained={'PARENT' if is_branch else config.run.dir}."
        )
    if saved["data"]["holdout"] != config.data.holdout:
        change = f"data.holdout: {saved['data']['holdout']} -> {config.data.holdout}"
        raise InputError(f"{place}, and {action} cannot change which tokens are held out: {change}. {fix}")


def check_same_tokenizer(state: dict[str, Any], name: str, fingerprint: str) -> None:
    """Raises `InputError` unless the data's tokenizer, given by `name` and `fingerprint`, is the checkpoint's."""
    if state["tokenizer"]["fingerprint"] != fingerprint:
        raise InputError(
            f"the checkpoint of step {state['step']} was trained with the tokenizer {state['tokenizer']['name']}, but "
            f"data.sources has another: {name}. Prepare the data with the run's tokenizer."
        )
