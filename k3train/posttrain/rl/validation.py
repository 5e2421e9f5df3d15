"""The verifier's mean score on problems that are not trained on."""

from __future__ import annotations

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.engine import RolloutEngine
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.metrics import means
from k3train.posttrain.rl.prompt_sampler import PromptSampler


def held_out_figures(
    config: Config, mesh: Mesh, sampler: RolloutEngine, syllabus: PromptSampler, count: int
) -> dict[str, float]:
    """One answer for each prompt, always from the same random numbers. No judge or budget applies."""
    if not (draws := syllabus.validation(count)):
        return {}
    own = [rollout for wave in sampler.complete(draws) for rollout in wave]
    harvest = FinishedGroups(mesh, draws, 1, own, lambda _: None)
    return means(harvest.draws, config, harvest.done, val_reward=harvest.score, val_length=harvest.generated)
