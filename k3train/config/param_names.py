"""Finds the tensors that training leaves frozen, from the patterns in ``train.freeze`` and ``train.unfreeze``."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re

from k3train.config.architecture import ModelConfig
from k3train.config.parameters import parameter_specs

# The one parameter that a draft adds to the MTP layer.
DRAFT_INPUT = "mtp.feature_proj.weight"


def tensor_names(model: ModelConfig) -> list[str]:
    return list(parameter_specs(model))


def matching_names(key: str, patterns: tuple[str, ...], aliases: dict[str, str], adjective: str) -> set[str]:
    """Returns the tensors of `aliases` that any of `patterns` matches, and refuses a pattern that matches none.

    A pattern matches any run of whole dotted parts, of our name or of its alias, such as the Hugging Face name. `key`
    is the setting that the patterns are from and `adjective` describes the tensors, both for the error message.
    """
    matching = set()
    for pattern in patterns:
        matches = re.compile(fnmatch.translate(f"*.{pattern.strip('. ')}.*")).match
        found = {name for name, alias in aliases.items() if matches(f".{name}.") or matches(f".{alias}.")}
        if not found:
            parts = sorted({part for pair in aliases.items() for name in pair for part in name.split(".")})
            near = difflib.get_close_matches(pattern, parts, n=1)
            hint = f"Did you mean {near[0]}?" if near else "A pattern is such as experts, layers.3 or self_attn.*_proj."
            raise ValueError(f"{key} has {pattern!r}, which fits none of the {adjective} tensors. {hint}")
        matching |= found
    return matching


@functools.lru_cache(maxsize=8)
def frozen_backbone(model: ModelConfig) -> frozenset[str]:
    """Returns the tensors that are frozen while a draft is tuned: all but the MTP layer's."""
    return frozenset(name for name in parameter_specs(model) if not name.startswith("mtp."))


@functools.lru_cache(maxsize=8)
def frozen_names(model: ModelConfig, freeze: tuple[str, ...], unfreeze: tuple[str, ...]) -> frozenset[str]:
    """Returns the tensors that match a pattern of `freeze` and none of `unfreeze`."""
    if not freeze and not unfreeze:
        return frozenset()
    specs = parameter_specs(model)
    hf_names = {name: spec.hf_name for name, spec in specs.items()}
    frozen = matching_names("train.freeze", freeze, hf_names, "model's")
    frozen -= matching_names("train.unfreeze", unfreeze, {name: hf_names[name] for name in frozen}, "frozen")
    if all(name in frozen or spec.is_buffer for name, spec in specs.items()):
        raise ValueError("train.freeze leaves no weight to train. Name some in train.unfreeze.")
    return frozenset(frozen)
