"""From the verifier's scores to rewards: the judge's share, and then the effort budget."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from k3train.config import Config
from k3train.data.sampler import salted
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.exchange import send_rollouts
from k3train.posttrain.rl.finished_groups import FinishedGroups, summed
from k3train.posttrain.rl.reference_lengths import ReferenceLengths
from k3train.posttrain.rl.rollout import Rollout

if TYPE_CHECKING:
    from k3train.posttrain.judge.tournament import Judge

_POLL_SECONDS = 0.2
# Matches; further requests for them; those with no verdict; those with a winner; and those that the first answer won.
JUDGE_COUNTS = ("asked", "retried", "lost", "decided", "first_won")


@dataclass
class Judged:
    """The judge's results. `counts` has `JUDGE_COUNTS` over all ranks, and the rest is of this rank's prompts."""

    scores: np.ndarray
    counts: Counter[str] = field(default_factory=Counter)
    rollouts: list[Rollout] = field(default_factory=list)
    reason: str | None = None


@dataclass(frozen=True)
class Rewards:
    """[prompts, answers]. An answer whose environment or judge failed has NaN, and is left out of its group."""

    values: np.ndarray
    over_budget: np.ndarray
    judged: Judged

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @property
    def has_advantage(self) -> np.ndarray:
        """For each prompt, whether its answers' rewards differ."""
        return np.fmax.reduce(self.values, 1) > np.fmin.reduce(self.values, 1)

    def advantages(self) -> np.ndarray:
        """Each reward less its prompt's mean. Among equal rewards it is exactly 0, whatever the mean's rounding."""
        counts = np.maximum(self.known.sum(1, keepdims=True), 1)
        return (self.values - np.nansum(self.values, 1, keepdims=True) / counts) * self.has_advantage[:, None]


def rewards_of(harvest: FinishedGroups, config: Config, judged: Judged) -> Rewards:
    tasks = [config.rl.tasks[draw.task] for draw in harvest.draws]
    share = np.array([task.judge_weight for task in tasks])[:, None]
    values = np.where(share < 1, (1 - share) * harvest.score, 0) + np.where(share > 0, share * judged.scores, 0)
    budgets = np.array([config.rl.budget_of(task) or np.nan for task in tasks])[:, None]
    over = harvest.done & (harvest.length > budgets * harvest.reference)
    return Rewards(np.where(over, -1.0, np.where(harvest.done, values, np.nan)), over, judged)


def teaches(rewards: Rewards, config: Config) -> bool:
    """Whether there is anything to learn. With no advantage, the penalty alone gives a gradient of mere rounding."""
    return bool(rewards.known.any() if config.distill.teachers else rewards.has_advantage.any())


def judge_for(config: Config) -> Judge | None:
    if not any(task.judge_weight for task in config.rl.tasks):
        return None
    from k3train.posttrain.judge.tournament import Judge  # Its HTTP client would slow every restart.

    return Judge(config.judge)


def judge_harvest(
    harvest: FinishedGroups,
    config: Config,
    mesh: Mesh,
    judge: Judge | None,
    references: ReferenceLengths,
    beat: Callable[[], None],
) -> Judged:
    """The ranks take turns to hold a prompt's tournament."""
    result = Judged(np.zeros(harvest.done.shape))
    if judge is None:
        return result
    from k3train.posttrain.judge.tournament import Entry

    wanted = [r for r in harvest.own if config.rl.tasks[r.draw.task].judge_weight and harvest.done[harvest.place(r)]]
    result.rollouts = send_rollouts(mesh, ((harvest.place(r)[0] % mesh.dp.size, r) for r in wanted))
    groups = [list(group) for _, group in itertools.groupby(result.rollouts, lambda rollout: rollout.draw.serial)]
    tournaments = []
    for group in groups:
        entries = [Entry(rollout.messages, rollout.generated) for rollout in group]
        seed = salted(config.run.seed, group[0].draw.serial)
        tournaments.append(judge.rank(group[0].prompt, entries, references.of_generated(group[0]), seed))
    while mesh.dp.all_max(torch.tensor(len(wait(tournaments, _POLL_SECONDS).not_done), device=mesh.device)):
        beat()
    counts = np.zeros(len(JUDGE_COUNTS), np.int64)
    for group, tournament in zip(groups, tournaments, strict=True):
        standings = tournament.result()
        for entry, (rollout, score) in enumerate(zip(group, standings.scores, strict=True)):
            rollout.review = {"entry": entry, "verdicts": [v for v in standings.verdicts if entry in (v["a"], v["b"])]}
            result.scores[harvest.place(rollout)] = np.nan if score is None else score
        decided = [verdict for verdict in standings.verdicts if verdict["winner"] is not None]
        first_won = sum(verdict["winner"] == verdict["a"] for verdict in decided)
        counts += standings.asked, standings.retried, standings.lost, len(decided), first_won
        result.reason = result.reason or standings.reason
    result.scores = summed(mesh, result.scores)
    result.counts = Counter(dict(zip(JUDGE_COUNTS, summed(mesh, counts).tolist(), strict=True)))
    return result
