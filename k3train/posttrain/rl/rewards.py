"""Computes rewards and advantages from the verifier's scores, the judge's scores and the effort budgets.

The verifier is the environment's own check of an answer, and the judge is a model that compares answers in pairs
(*matches*). An effort budget limits an answer's tokens to a multiple of its problem's reference length. An answer's
advantage is its reward minus the mean reward of its group, which is all the answers to the same prompt.
"""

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
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.holders import total
from k3train.posttrain.rl.reference_lengths import ReferenceLengths
from k3train.posttrain.rl.rollout import Rollout

if TYPE_CHECKING:
    from k3train.posttrain.judge.tournament import Judge

_POLL_SECONDS = 0.2
# In order: matches sent to the judge, retries, matches that got no verdict, matches with a winner, and matches won by
# the answer that was shown first.
JUDGE_COUNTS = ("asked", "retried", "lost", "decided", "first_won")


@dataclass
class JudgeScores:
    """The judge's results for one round of sampling."""

    scores: np.ndarray  # [prompts, answers], on every rank. NaN for a judged answer with no decided match.
    counts: Counter[str] = field(default_factory=Counter)  # `JUDGE_COUNTS`, summed over all ranks.
    rollouts: list[Rollout] = field(default_factory=list)  # Those whose tournaments this rank ran.
    reason: str | None = None  # Why this rank's first lost match got no verdict.


@dataclass(frozen=True)
class Rewards:
    """The rewards of the finished groups, the same on every rank."""

    values: np.ndarray  # [prompts, answers]. NaN if the environment or the judge failed, which leaves the answer out.
    over_budget: np.ndarray  # [prompts, answers]. These answers have the reward -1.
    judged: JudgeScores
    # What the verifier, the judge and the effort budget each add to `values`. It is empty if only the verifier counts.
    terms: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def known(self) -> np.ndarray:
        """[prompts, answers]: whether each answer has a reward."""
        return ~np.isnan(self.values)

    @property
    def has_advantage(self) -> np.ndarray:
        """[prompts]: whether the rewards in each group differ."""
        return np.fmax.reduce(self.values, 1) > np.fmin.reduce(self.values, 1)

    def advantages(self) -> np.ndarray:
        """Returns each reward minus its group's mean. Equal rewards give exactly 0, however the mean rounds."""
        counts = np.maximum(self.known.sum(1, keepdims=True), 1)
        return (self.values - np.nansum(self.values, 1, keepdims=True) / counts) * self.has_advantage[:, None]


def rewards_of(groups: FinishedGroups, config: Config, judged: JudgeScores) -> Rewards:
    """Mixes the verifier's and the judge's scores by ``judge_weight``. An answer over its budget gets -1."""
    tasks = [config.rl.tasks[prompt_ref.task] for prompt_ref in groups.prompt_refs]
    judge_weights = np.array([task.judge_weight for task in tasks])[:, None]
    # A score with weight 0 is left out instead of multiplied, since it may be NaN.
    from_verifier = np.where(judge_weights < 1, (1 - judge_weights) * groups.score, 0)
    from_judge = np.where(judge_weights > 0, judge_weights * judged.scores, 0)
    budgets = np.array([config.rl.budget_of(task) or np.nan for task in tasks])[:, None]
    # Without a budget or a reference length the limit is NaN, which nothing exceeds.
    over = groups.done & (groups.length > budgets * groups.reference)
    values = np.where(over, -1.0, np.where(groups.done, from_verifier + from_judge, np.nan))
    from_judge = np.nan_to_num(from_judge)  # An answer over its budget has a reward even without a verdict.
    terms = {}
    if any(task.judge_weight for task in config.rl.tasks):
        terms["judge"] = from_judge
    if any(map(config.rl.budget_of, config.rl.tasks)):
        terms["budget"] = np.where(over, -1.0 - from_verifier - from_judge, 0)
    return Rewards(values, over, judged, {"verifier": from_verifier} | terms if terms else {})


def with_verdicts(groups: FinishedGroups, rewards: Rewards, config: Config) -> list[Rollout]:
    """Returns this rank's share of the rollouts, in which a judged one is on the rank that has its verdicts."""
    unjudged = [rollout for rollout in groups.own if not _is_judged(rollout, groups, config)]
    return [*unjudged, *rewards.judged.rollouts]


def _is_judged(rollout: Rollout, groups: FinishedGroups, config: Config) -> bool:
    return bool(config.rl.tasks[rollout.prompt_ref.task].judge_weight and groups.done[groups.place(rollout)])


def has_learning_signal(rewards: Rewards, config: Config) -> bool:
    """Returns whether the rewards give anything to learn from.

    With no advantage, the log-ratio penalty alone would give a gradient of rounding noise, which Muon would scale up to
    a full update.
    """
    return bool(rewards.known.any() if config.distill.teachers else rewards.has_advantage.any())


def start_judge(config: Config) -> Judge | None:
    """Starts a `Judge` if any task needs one."""
    if not any(task.judge_weight for task in config.rl.tasks):
        return None
    from k3train.posttrain.judge.tournament import Judge  # Importing aiohttp would slow every restart.

    return Judge(config.judge)


def judge_groups(
    groups: FinishedGroups,
    config: Config,
    mesh: Mesh,
    judge: Judge | None,
    references: ReferenceLengths,
    heartbeat: Callable[[], None],
) -> JudgeScores:
    """Runs a tournament for each judged group. All ranks call it together, and the groups are dealt to them in turn."""
    result = JudgeScores(np.zeros(groups.done.shape))
    if judge is None:
        return result
    from k3train.posttrain.judge.tournament import Entry

    wanted = [rollout for rollout in groups.own if _is_judged(rollout, groups, config)]
    result.rollouts = send_rollouts(mesh, ((groups.place(r)[0] % mesh.world.size, r) for r in wanted))
    own_groups = [
        list(group) for _, group in itertools.groupby(result.rollouts, lambda rollout: rollout.prompt_ref.serial)
    ]
    tournaments = []
    for group in own_groups:
        entries = [Entry(rollout.messages, rollout.generated) for rollout in group]
        seed = salted(config.run.seed, group[0].prompt_ref.serial)
        tournaments.append(judge.rank(group[0].prompt, entries, references.of_generated(group[0]), seed))
    while True:  # Until no rank has a tournament under way.
        unfinished = len(wait(tournaments, _POLL_SECONDS).not_done)
        if not mesh.world.all_max(torch.tensor(unfinished, device=mesh.device)):
            break
        heartbeat()
    counts: Counter[str] = Counter()
    for group, tournament in zip(own_groups, tournaments, strict=True):
        standings = tournament.result()
        for entry, (rollout, score) in enumerate(zip(group, standings.scores, strict=True)):
            rollout.review = {"entry": entry, "verdicts": [v for v in standings.verdicts if entry in (v["a"], v["b"])]}
            result.scores[groups.place(rollout)] = np.nan if score is None else score
        decided = [verdict for verdict in standings.verdicts if verdict["winner"] is not None]
        first_won = sum(verdict["winner"] == verdict["a"] for verdict in decided)
        counts.update(
            asked=standings.asked,
            retried=standings.retried,
            lost=standings.lost,
            decided=len(decided),
            first_won=first_won,
        )
        result.reason = result.reason or standings.reason
    result.scores = total(mesh, result.scores)
    totals = total(mesh, np.array([counts[name] for name in JUDGE_COUNTS], np.int64))
    result.counts = Counter(dict(zip(JUDGE_COUNTS, totals.tolist(), strict=True)))
    return result
