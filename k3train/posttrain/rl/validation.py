"""Validation for RL: the verifier's mean score on held-out problems, its named parts, and pass@k."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.metrics import means, part_metrics
from k3train.posttrain.rl.pass_at_k import pass_at_k, reported_ks
from k3train.posttrain.rl.prompt_sampler import PromptSampler
from k3train.posttrain.rl.sampler import Sampler


def validation_metrics(
    config: Config,
    mesh: Mesh,
    sampler: Sampler,
    prompt_sampler: PromptSampler,
    on_progress: Callable[[int, int, str], None],
    dump: Callable[[FinishedGroups], dict[str, int]] = lambda _: {},
) -> dict[str, float]:
    """Samples answers to about ``train.eval_sequences`` held-out prompts, and returns the means.

    The random numbers are the same at every validation. No judge or effort budget applies. `dump` gets the rollouts,
    and returns further metrics.
    """
    prompt_refs = prompt_sampler.validation(config.train.eval_sequences)
    if not prompt_refs:
        return {}
    settings = config.rl
    answers = settings.validation_answers
    own = []
    wave_size = max(1, settings.prompts * settings.answers // answers)
    for waves, rollouts in enumerate(sampler.complete(prompt_refs, answers, settings.eval_temperature), 1):
        own += rollouts
        on_progress(min(waves * wave_size, len(prompt_refs)), len(prompt_refs), "problems")
    groups = FinishedGroups(mesh, prompt_refs, answers, own, lambda _: None)
    metrics = means(prompt_refs, config, groups.done, val_reward=groups.score, val_length=groups.generated)
    metrics |= part_metrics([groups], config, groups.done, "val_")
    return metrics | _pass_metrics(groups, config) | dump(groups)


def _pass_metrics(groups: FinishedGroups, config: Config) -> dict[str, float]:
    """Returns pass@k for each k, as the mean over the prompts that have at least k scored answers."""
    estimates = [pass_at_k(scores[~np.isnan(scores)].tolist(), config.rl) for scores in groups.score]
    columns = {
        f"val_pass@{k}": np.array([[estimate.get(k, np.nan)] for estimate in estimates]) for k in reported_ks(config.rl)
    }
    return means(groups.prompt_refs, config, np.ones((len(estimates), 1), bool), **columns)
