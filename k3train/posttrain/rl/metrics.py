"""What the journal says of a step's rollouts, and the few that are kept to be read."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from k3train.config import Config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.exchange import send_rollouts
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rewards import Rewards
from k3train.posttrain.rl.rollout import Rollout

_LONGEST_REASON = 1000


def means(draws: Sequence[PromptRef], config: Config, among: np.ndarray, **values: np.ndarray) -> dict[str, float]:
    """The mean of each of the `values` that is known, over all answers `among`; and by domain if there are several."""
    domains = np.array([config.rl.tasks[draw.task].domain for draw in draws])[:, None]
    several = len({task.domain for task in config.rl.tasks}) > 1
    chosen = {"": among} | {f"/{name}": among & (domains == name) for name in sorted(set(domains[:, 0])) if several}
    found = {name + suffix: x[mask & ~np.isnan(x)] for name, x in values.items() for suffix, mask in chosen.items()}
    return {name: float(x.mean()) for name, x in found.items() if x.size}


def figures(rounds: Sequence[tuple[FinishedGroups, Rewards]], config: Config) -> dict[str, float]:
    """The figures of all of a step's rounds of sampling, of which it trains on the last.

    The last alone would give too high a reward while most prompts fail, and too low a one once most are solved.
    """
    harvests = [harvest for harvest, _ in rounds]
    rewards = [reward for _, reward in rounds]

    def joined(sources: Sequence[Any], name: str) -> np.ndarray:
        return np.concatenate([getattr(source, name) for source in sources])

    known = joined(rewards, "known")
    generated = joined(harvests, "generated")
    draws = [draw for harvest in harvests for draw in harvest.draws]
    line = means(draws, config, known, reward=joined(rewards, "values"), length=generated)
    scores = joined(harvests, "score")[known]
    if not np.isnan(scores).all():
        line["score"] = float(np.nanmean(scores))
    line["max_length"] = int(generated[known].max())
    line["rollouts"] = int(rewards[-1].known.sum())
    line["truncated"] = float(joined(harvests, "truncated")[known].mean())
    if any(map(config.rl.budget_of, config.rl.tasks)):
        line["over_budget"] = float(joined(rewards, "over_budget")[known].mean())
    if not config.distill.teachers:
        line["sampling_rounds"] = len(rounds)
        line["groups"] = int(known.any(1).sum())
        line["groups_without_advantage"] = line["groups"] - int(joined(rewards, "has_advantage").sum())
    if calls := int(joined(harvests, "calls").sum()):
        line["tool_calls"] = calls
        line |= {name: int(joined(harvests, name).sum()) for name in ("malformed_calls", "tool_errors")}
    return line | _judge_figures(sum((reward.judged.counts for reward in rewards), Counter()), config)


def _judge_figures(counts: Counter[str], config: Config) -> dict[str, float]:
    if not any(task.judge_weight for task in config.rl.tasks):
        return {}
    line: dict[str, float] = {f"judge_{name}": counts[name] for name in ("asked", "retried", "lost")}
    if counts["decided"]:
        line["judge_first_wins"] = counts["first_won"] / counts["decided"]
    return line


def first_said(mesh: Mesh, own: Any) -> Any:
    """The JSON value of the lowest rank that has one, on every rank."""
    ranks = mesh.dp
    text = json.dumps(own).encode() if own else b""
    sizes = ranks.stack(torch.tensor(len(text), device=mesh.device)).tolist()
    if (speaker := next((rank for rank, size in enumerate(sizes) if size), None)) is None:
        return None
    values = torch.tensor(list(text) if speaker == ranks.rank else [0] * sizes[speaker], device=mesh.device)
    return json.loads(bytes(ranks.all_reduce(values).tolist()))


def first_fault(mesh: Mesh, config: Config, rollouts: Sequence[Rollout]) -> dict[str, str]:
    failed = next((rollout for rollout in rollouts if rollout.fault), None)
    own = failed and {"domain": config.rl.tasks[failed.draw.task].domain, "reason": str(failed.fault)[:_LONGEST_REASON]}
    return first_said(mesh, own)


def samples(harvest: FinishedGroups, rewards: Rewards, config: Config, mesh: Mesh, step: int) -> list[dict[str, Any]]:
    """On rank 0: the best and the worst answer of some prompts, with the domains in turn."""
    turns = list[tuple[int, int]]()
    seen = dict[str, int]()
    for prompt in np.flatnonzero(rewards.known.any(1)).tolist():
        domain = config.rl.tasks[harvest.draws[prompt].task].domain
        turns.append((seen.setdefault(domain, 0), prompt))
        seen[domain] += 1
    pairs = [(p, int(pick(rewards.values[p]))) for _, p in sorted(turns) for pick in (np.nanargmax, np.nanargmin)]
    wanted = set(list(dict.fromkeys(pairs))[: config.rl.samples])
    unjudged = [rollout for rollout in harvest.own if not config.rl.tasks[rollout.draw.task].judge_weight]
    kept = []
    here = [*unjudged, *rewards.judged.rollouts]
    for rollout in send_rollouts(mesh, ((0, r) for r in here if harvest.place(r) in wanted)):
        sample = {
            "domain": config.rl.tasks[rollout.draw.task].domain,
            "effort": rollout.draw.effort,
            "problem": rollout.id,
            "prompt": rollout.prompt,
            "messages": rollout.messages,
            "reward": float(rewards.values[harvest.place(rollout)]),
            "score": rollout.score,
            "length": rollout.generated,
            "staleness": step - next(made for made in rollout.steps if made),
            "finish": "length" if rollout.truncated else "stop",
        }
        kept.append(sample | rollout.review)
    return kept
