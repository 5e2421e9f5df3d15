"""Divides the trained parameters between Muon and AdamW, as `k3train.config.parameters` says."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from k3train.config import ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import specs_with_lora


@dataclass(frozen=True)
class ParamGroups:
    """Parameters by optimizer."""

    muon: dict[str, tuple[int, ...]]  # Each one's `ParameterSpec.muon_blocks`.
    adamw: dict[str, bool]  # Whether each one has weight decay.


def param_groups(config: ModelConfig, names: Iterable[str], lora: LoraConfig | None = None) -> ParamGroups:
    """Returns the groups of the parameters `names`, each in the order given."""
    specs = specs_with_lora(config, lora)
    groups = ParamGroups(muon={}, adamw={})
    for name in names:
        spec = specs[name]
        if spec.muon_blocks:
            groups.muon[name] = spec.muon_blocks
        else:
            groups.adamw[name] = spec.weight_decay
    return groups
