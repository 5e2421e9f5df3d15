"""Validation for RL: the verifier's mean score on held-out problems."""

from __future__ import annotations

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.engine import RolloutEngine
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.metrics import means
from k3train.posttrain.rl.prompt_sampler import PromptSampler


def validation_metrics(
    config: Config, mesh: Mesh, engine: RolloutEngine, sampler: PromptSampler, count: int
) -> dict[str, float]:
    """Samples one answer to each of about `count` held-out prompts, and returns the mean score and length.

    The random numbers are the same at every validation. No judge or effort budget applies.
    """
    prompt_refs = sampler.validation(count)
    if not prompt_refs:
        return {}
    own = [rollout for wave in engine.complete(prompt_refs) for rollout in wave]
    groups = FinishedGroups(mesh, prompt_refs, 1, own, lambda _: None)
    return means(groups.prompt_refs, config, groups.done, val_reward=groups.score, val_length=groups.generated)
