"""Validation for RL: the verifier's mean score on held-out problems."""

from __future__ import annotations

from collections.abc import Callable

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.metrics import means
from k3train.posttrain.rl.prompt_sampler import PromptSampler
from k3train.posttrain.rl.sampler import Sampler


def validation_metrics(
    config: Config,
    mesh: Mesh,
    engine: Sampler,
    sampler: PromptSampler,
    on_progress: Callable[[int, int, str], None],
) -> dict[str, float]:
    """Samples one answer to each of about ``train.eval_sequences`` held-out prompts, and returns the means.

    The random numbers are the same at every validation. No judge or effort budget applies.
    """
    prompt_refs = sampler.validation(config.train.eval_sequences)
    if not prompt_refs:
        return {}
    own = []
    wave_size = config.rl.prompts * config.rl.answers
    for waves, rollouts in enumerate(engine.complete(prompt_refs), 1):
        own += rollouts
        on_progress(min(waves * wave_size, len(prompt_refs)), len(prompt_refs), "problems")
    groups = FinishedGroups(mesh, prompt_refs, 1, own, lambda _: None)
    return means(groups.prompt_refs, config, groups.done, val_reward=groups.score, val_length=groups.generated)
