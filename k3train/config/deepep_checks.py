"""Refuses ``parallel.dispatcher=deepep`` where DeepEP cannot work, without importing it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from k3train.config.backends import installed_version
from k3train.config.parallel_checks import ranks_per_node_asked
from k3train.config.schema import Config
from k3train.errors import InputError

# The limits of DeepEP 2.1's kernels.
_LATENT_MULTIPLE = 256
_MOST_CHOSEN = 32
_MOST_RANKS = 1024
_MOST_EXPERTS = 2048
_MOST_EXPERTS_PER_RANK = 256
_OLDEST_DEEPEP = "2.1"
_OLDEST_NCCL = "2.30.4"


def check_deepep(config: Config) -> None:
    """Raises `InputError` with every reason why the config's DeepEP cannot be used."""
    if config.parallel.dispatcher != "deepep":
        return
    if reasons := [*_config_problems(config), *_installation_problems()]:
        raise InputError(
            f"parallel.dispatcher=deepep cannot be used: {'; '.join(reasons)}. "
            "parallel.dispatcher=all_to_all works anywhere."
        )


def _config_problems(config: Config) -> Iterator[str]:
    model = config.model
    ep = config.parallel.ep
    if ep == 1:
        yield "it needs parallel.ep=2 or more"
        return
    if config.train.device != "cuda" or config.train.dtype != "bfloat16":
        yield "it needs train.device=cuda and train.dtype=bfloat16"
    if model.routed_expert_hidden_size % _LATENT_MULTIPLE:
        yield f"model.routed_expert_hidden_size={model.routed_expert_hidden_size} is no multiple of {_LATENT_MULTIPLE}"
    if model.num_experts_per_token > _MOST_CHOSEN:
        yield f"model.num_experts_per_token={model.num_experts_per_token} is more than {_MOST_CHOSEN}"
    slots = model.num_experts * (2 if config.parallel.balanced_experts else 1)
    if ep > _MOST_RANKS or slots > _MOST_EXPERTS or slots // ep > _MOST_EXPERTS_PER_RANK:
        yield (
            f"it takes up to {_MOST_RANKS} ranks, {_MOST_EXPERTS} experts and {_MOST_EXPERTS_PER_RANK} experts a rank, "
            f"and there are {ep}, {slots} and {slots // ep} (parallel.balanced_experts doubles the last two)"
        )
    node = ranks_per_node_asked(config)
    if node and ep % node and node % ep:
        yield f"parallel.ep={ep} does not lie evenly on nodes of {node} ranks"


def _installation_problems() -> Iterator[str]:
    version = installed_version("deep_ep")
    if version is None or _numbers(version) < _numbers(_OLDEST_DEEPEP):
        yield f"it needs deep_ep {_OLDEST_DEEPEP} or later, and finds {version or 'none'} (build deepseek-ai/DeepEP)"
    for distribution in ("nvidia-nccl-cu12", "nvidia-nccl-cu13"):
        version = installed_version(distribution)
        if version and _numbers(version) < _numbers(_OLDEST_NCCL):
            yield f"it needs NCCL {_OLDEST_NCCL} or later, and finds {version} (pip install -U {distribution})"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
