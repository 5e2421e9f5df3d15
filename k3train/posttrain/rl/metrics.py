"""Computes the metrics of a step's rollouts, and picks a few sample rollouts for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.exchange import send_rollouts
from k3train.posttrain.rl.finished_groups import FinishedGroups, first_of_any_rank
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rewards import Rewards, with_verdicts
from k3train.posttrain.rl.rollout import Rollout

_LONGEST_REASON = 1000


def means(
    prompt_refs: Sequence[PromptRef], config: Config, among: np.ndarray, **values: np.ndarray
) -> dict[str, float]:
    """Returns the mean of each array [prompts, answers] in `values` over the mask `among`, leaving out NaN.

    If the run has several domains, it also returns each mean by domain, as ``NAME/DOMAIN``.
    """
    domains = np.array([config.rl.tasks[prompt_ref.task].domain for prompt_ref in prompt_refs])[:, None]
    masks = {"": among}  # By the suffix of the metric's name.
    if len({task.domain for task in config.rl.tasks}) > 1:
        masks |= {f"/{domain}": among & (domains == domain) for domain in sorted(set(domains[:, 0]))}
    found = {}
    for name, array in values.items():
        for suffix, mask in masks.items():
            selected = array[mask & ~np.isnan(array)]
            if selected.size:
                found[name + suffix] = float(selected.mean())
    return found


def part_metrics(
    rounds: Sequence[FinishedGroups], config: Config, among: np.ndarray, prefix: str = ""
) -> dict[str, float]:
    """Returns the mean of each named part of the score, over the rollouts of the mask `among` that have that part."""
    values = {}
    for name in sorted({name for groups in rounds for name in groups.parts}):
        by_round = [groups.parts.get(name, np.full(groups.done.shape, np.nan)) for groups in rounds]
        values[f"{prefix}reward_part/{name}"] = np.concatenate(by_round)
    metrics = means([prompt_ref for groups in rounds for prompt_ref in groups.prompt_refs], config, among, **values)
    given = sum(int(groups.part_counts.sum()) for groups in rounds)
    if uncharted := given - sum(int((~np.isnan(array)).sum()) for array in values.values()):
        metrics[f"{prefix}uncharted_parts"] = uncharted
    return metrics


def step_metrics(rounds: Sequence[tuple[FinishedGroups, Rewards]], config: Config) -> dict[str, float]:
    """Returns the metrics of all of a step's rounds of sampling, although the step trains only on the last.

    A step samples another round if no group's rewards differ. So the last round alone would give too high a reward
    while most prompts fail, and too low a one once most are solved.
    """
    all_groups = [groups for groups, _ in rounds]
    rewards = [reward for _, reward in rounds]

    def joined(sources: Sequence[Any], name: str) -> np.ndarray:
        return np.concatenate([getattr(source, name) for source in sources])

    known = joined(rewards, "known")
    generated = joined(all_groups, "generated")
    prompt_refs = [prompt_ref for groups in all_groups for prompt_ref in groups.prompt_refs]
    metrics = means(prompt_refs, config, known, reward=joined(rewards, "values"), length=generated)
    terms = {
        f"reward_term/{name}": np.concatenate([reward.terms[name] for reward in rewards]) for name in rewards[0].terms
    }
    metrics |= means(prompt_refs, config, known, **terms) | part_metrics(all_groups, config, known)
    scores = joined(all_groups, "score")[known]
    if not np.isnan(scores).all():
        metrics["score"] = float(np.nanmean(scores))
    metrics["max_length"] = int(generated[known].max())
    metrics["rollouts"] = int(rewards[-1].known.sum())
    metrics["truncated"] = float(joined(all_groups, "truncated")[known].mean())
    if any(map(config.rl.budget_of, config.rl.tasks)):
        metrics["over_budget"] = float(joined(rewards, "over_budget")[known].mean())
    if not config.distill.teachers:
        metrics["sampling_rounds"] = len(rounds)
        metrics["groups"] = int(known.any(1).sum())
        metrics["groups_without_advantage"] = metrics["groups"] - int(joined(rewards, "has_advantage").sum())
    if calls := int(joined(all_groups, "calls").sum()):
        metrics["tool_calls"] = calls
        metrics |= {name: int(joined(all_groups, name).sum()) for name in ("malformed_calls", "tool_errors")}
    return metrics | _judge_metrics(sum((reward.judged.counts for reward in rewards), Counter()), config)


def _judge_metrics(counts: Counter[str], config: Config) -> dict[str, float]:
    if not any(task.judge_weight for task in config.rl.tasks):
        return {}
    metrics: dict[str, float] = {f"judge_{name}": counts[name] for name in ("asked", "retried", "lost")}
    if counts["decided"]:
        metrics["judge_first_wins"] = counts["first_won"] / counts["decided"]
    return metrics


def first_fault(mesh: Mesh, config: Config, rollouts: Sequence[Rollout]) -> dict[str, str]:
    """Returns, on every rank, the domain and the reason of the first failed rollout of any rank."""
    failed = next((rollout for rollout in rollouts if rollout.fault), None)
    own = None
    if failed:
        own = {"domain": config.rl.tasks[failed.prompt_ref.task].domain, "reason": str(failed.fault)[:_LONGEST_REASON]}
    return first_of_any_rank(mesh, own)


def _choose_samples(groups: FinishedGroups, rewards: Rewards, config: Config) -> set[tuple[int, int]]:
    """Returns the (prompt, answer) indices of up to ``rl.samples`` rollouts to show.

    They are the best and the worst answer of some prompts, which are taken from each domain in turn.
    """
    seen: Counter[str] = Counter()
    order = []  # (number of earlier prompts in its domain, prompt). Sorting it interleaves the domains.
    for prompt in np.flatnonzero(rewards.known.any(1)).tolist():
        domain = config.rl.tasks[groups.prompt_refs[prompt].task].domain
        order.append((seen[domain], prompt))
        seen[domain] += 1
    places = [
        (prompt, int(pick(rewards.values[prompt])))
        for _, prompt in sorted(order)
        for pick in (np.nanargmax, np.nanargmin)
    ]
    return set(list(dict.fromkeys(places))[: config.rl.samples])


def samples(groups: FinishedGroups, rewards: Rewards, config: Config, mesh: Mesh, step: int) -> list[dict[str, Any]]:
    """Gathers the step's sample rollouts on rank 0, as JSON records. The other ranks get an empty list."""
    chosen = _choose_samples(groups, rewards, config)
    outgoing = ((0, rollout) for rollout in with_verdicts(groups, rewards, config) if groups.place(rollout) in chosen)
    return [rollout_record(rollout, groups, rewards, config, step) for rollout in send_rollouts(mesh, outgoing)]


def rollout_record(
    rollout: Rollout, groups: FinishedGroups, rewards: Rewards | None, config: Config, step: int
) -> dict[str, Any]:
    """Describes a rollout that ended in `step`, for the samples and the dump. Without `rewards`, its score counts."""
    place = groups.place(rollout)
    reward = rollout.score
    terms = {}
    if rewards:
        reward = float(rewards.values[place]) if rewards.known[place] else None
        terms = {name: float(values[place]) for name, values in rewards.terms.items() if reward is not None}
    first_step = rollout.first_step
    finish = "length" if rollout.truncated else "stop"
    record = {
        "domain": config.rl.tasks[rollout.prompt_ref.task].domain,
        "effort": rollout.prompt_ref.effort,
        "problem": rollout.id,
        "prompt": rollout.prompt,
        "messages": rollout.messages,
        "reward": reward,
        "terms": terms,
        "score": rollout.score,
        "parts": rollout.parts,
        "length": rollout.generated,
        "staleness": None if first_step is None else step - first_step,  # The updates since its first token.
        "finish": "failed" if rollout.fault else finish,
    }
    return record | rollout.review
