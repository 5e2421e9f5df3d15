"""Refuses the changes of config that a resume or a branch cannot make."""

from __future__ import annotations

from typing import Any

from k3train.checkpoint.store.base import base_of, fingerprint_of, lora_of
from k3train.config import Config, ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import adapted_names
from k3train.config.serialize import describe, differences
from k3train.errors import InputError


def check_continues(config: Config, state: dict[str, Any], *, is_branch: bool = False) -> None:
    """Raises `InputError` unless `config` can continue from a checkpoint's `state`.

    The architecture, the initial weights, LoRA's adapters, the held-out data and whether the run is RL must all be
    unchanged.
    """
    saved = state["config"]
    before = {"model": ModelConfig.model_validate(saved["model"]).architecture}
    place = f"{'the parent' if is_branch else f'run.dir={config.run.dir}'} has a checkpoint of step {state['step']}"
    action = "a branch" if is_branch else "a resume"
    fix = "Leave the setting out." if is_branch else "Restore the setting, or start a new run.dir."
    if changes := differences(before, {"model": config.model.architecture}):
        raise InputError(f"{place}, and {action} cannot change the model: {describe(changes)}. {fix}")
    began_from = saved["model"].get("pretrained")
    named = config.model.pretrained
    base = base_of(state)
    if config.was_typed("model.pretrained") and named and named != began_from:
        if not (base and base.path):
            raise InputError(
                f"{place}, which began from {began_from or 'random weights'}, so model.pretrained={named} would never "
                "be read. Start from those weights in a new run.dir."
            )
        if fingerprint_of(named) != base.fingerprint:
            raise InputError(
                f"{place}, whose adapters were trained on {base.path}, and model.pretrained={named} is not a copy of "
                "that. Name the folder that it has moved to, or start a new run.dir."
            )
    lora = lora_of(state)
    if bool(lora) != bool(config.lora):
        raise InputError(
            f"{place}, and {action} cannot {'remove' if lora else 'add'} train.lora. Start a new run.dir from its "
            f"weights, with model.pretrained={'PARENT' if is_branch else config.run.dir}."
        )
    if lora and config.lora and (changed := adapter_changes(config.model, lora, config.lora)):
        if base and lora.packed_base != config.lora.packed_base:
            base.find(named, run_dir=config.run.dir)  # By default the base decides it, so the base may be the cause.
        raise InputError(f"{place}, and {action} cannot change LoRA's adapters or their base: {changed}. {fix}")
    if ("rl" in state) != bool(config.rl.tasks):
        raise InputError(
            f"{place}, and {action} cannot add rl.tasks or remove them. "
            f"Start a new run.dir from its weights, with model.pretrained={'PARENT' if is_branch else config.run.dir}."
        )
    if saved["data"]["holdout"] != config.data.holdout:
        change = f"data.holdout: {saved['data']['holdout']} -> {config.data.holdout}"
        raise InputError(f"{place}, and {action} cannot change which tokens are held out: {change}. {fix}")


def adapter_changes(model: ModelConfig, old: LoraConfig, new: LoraConfig) -> str:
    """Describes how two settings of LoRA differ in effect, or returns "" if they do not."""
    if adapted_names(model, old) == adapted_names(model, new):
        new = new.model_copy(update={"targets": old.targets})
    return describe(differences(*({"train": {"lora": lora.model_dump(mode="json")}} for lora in (old, new))))


def check_base_is_there(config: Config, state: dict[str, Any]) -> None:
    """Raises `InputError` if the checkpoint's `state` names a base, and that is gone or has changed."""
    if base := base_of(state):
        base.find(config.model.pretrained, run_dir=config.run.dir)


def check_same_tokenizer(state: dict[str, Any], name: str, fingerprint: str) -> None:
    """Raises `InputError` unless the data's tokenizer, given by `name` and `fingerprint`, is the checkpoint's."""
    if state["tokenizer"]["fingerprint"] != fingerprint:
        raise InputError(
            f"the checkpoint of step {state['step']} was trained with the tokenizer {state['tokenizer']['name']}, but "
            f"data.sources has another: {name}. Prepare the data with the run's tokenizer."
        )
