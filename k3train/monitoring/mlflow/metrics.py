"""The metrics that MLflow gets. Its page groups them by what comes before the slash."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.monitoring.goodput import LOSSES, TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.rundir.events import Saved
from k3train.rundir.journal import Entry

METRIC_NAMES = {
    "loss": "loss/train",
    "val_loss": "loss/validation",
    "mtp_loss": "loss/mtp",
    "reward": "reward/train",
    "val_reward": "reward/validation",
    "score": "reward/verifier_score",
    "length": "length/mean",
    "max_length": "length/max",
    "val_length": "length/validation",
    "staleness": "staleness/mean",
    "max_staleness": "staleness/max",
    "rollouts": "rollouts/trained",
    **{key: f"rollouts/{key}" for key in ("paused", "failed", "truncated", "over_budget", "sampling_rounds")},
    "groups": "groups/sampled",
    "groups_without_advantage": "groups/without_advantage",
    "tool_calls": "tools/calls",
    "malformed_calls": "tools/malformed_calls",
    "tool_errors": "tools/errors",
    **{key: f"policy/{key}" for key in ("entropy", "clipped", "log_prob_gap", "teacher_gap")},
    **{f"judge_{key}": f"judge/{key}" for key in ("asked", "retried", "lost", "first_wins")},
    "accepted_length": "draft/accepted_length",
    "val_accepted_length": "draft/validation_accepted_length",
    "generated_tokens": "data/generated_tokens",
    "rollout_seconds": "speed/rollout_seconds",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "max_attention_score": "optimizer/max_attention_score",
    "tokens_per_second": "speed/tokens_per_second",
    "mfu": "speed/mfu",
    "seconds": "speed/step_seconds",
    **{key: f"speed/{key}" for key in ("compute_seconds", "wait_seconds", "data_seconds", "slowest_rank_ratio")},
    "expert_load": "experts/load_max_over_mean",
    "idle_experts": "experts/idle_share",
    "expert_rank_load": "experts/rank_load_max_over_mean",
    "tokens_seen": "data/tokens_seen",
    "seq_len": "data/seq_len",
    **{key: f"system/{key}" for key in ("rank_memory_gib", "host_memory_percent", "rank_cpu_percent")},
    **{key: f"system/{key}" for key in ("gpu_memory_gib", "gpu_reserved_gib", "gpu_busy_percent", "gpu_celsius")},
}
_BY_DOMAIN = {"reward": "reward/by_domain", "val_reward": "reward/validation_by_domain", "length": "length/by_domain"}
GOODPUT = "goodput/share"
# The page sorts its groups by name, and would open on checkpoints. So a few charts are also in a first group.
_FIRST = {"loss/train": "loss", "speed/tokens_per_second": "tokens_per_second", GOODPUT: "goodput"}
_FIRST |= {METRIC_NAMES[key]: key for key in ("reward", "length", "staleness", "accepted_length")}
FIRST_GROUP = "at_a_glance/"
SAVES_GROUP = "checkpoints/"


class Point(NamedTuple):
    """The arguments of MLflow's `Metric`. Each has the journal's own time."""

    key: str
    value: float
    timestamp: int
    step: int


def with_first_group(points: Sequence[Point]) -> list[Point]:
    sampled = any(point.key == METRIC_NAMES["rollouts"] for point in points)
    first = {key: name for key, name in _FIRST.items() if not (sampled and name == "loss")}
    return [*(p._replace(key=FIRST_GROUP + first[p.key]) for p in points if p.key in first), *points]


def of_step(line: Entry) -> list[Point]:
    parts = (key.partition("/") for key in line if "/" in key)
    by_domain = {
        f"{key}/{domain}": f"{_BY_DOMAIN[key]}/{domain[:200]}" for key, _, domain in parts if key in _BY_DOMAIN
    }
    return _named(line, METRIC_NAMES | by_domain if by_domain else METRIC_NAMES)


def _named(line: Entry, names: dict[str, str]) -> list[Point]:
    values = {name: math.nan if line[key] is None else line[key] for key, name in names.items() if key in line}
    return [Point(name, value, int(1000 * line["time"]), line["step"]) for name, value in values.items()]


def of_replay(line: Entry, history: RunHistory) -> list[Point]:
    """A step keeps its first values. A replay that gives another loss is charted apart, under its attempt."""
    columns = history.columns
    earlier = columns["loss"][(columns["step"] == line["step"]) & (columns["branch"] == line.get("branch", 0))]
    same = len(earlier) and (earlier[0] == line["loss"] or (line["loss"] is None and math.isnan(earlier[0])))
    return [] if same else _named(line, {key: f"replay/attempt_{line['attempt']}/{key}" for key in ("loss", "reward")})


def of_save(save: Saved) -> list[Point]:
    values: dict[str, float | None] = {f"{save.tier}_seconds": save.seconds}
    if save.tier == "shared":
        values |= {"stall_seconds": save.stall_seconds, "gigabytes": save.bytes / 1e9}
    when = int(1000 * save.time), save.step
    return [Point(SAVES_GROUP + name, value, *when) for name, value in values.items() if value is not None]


def of_goodput(history: RunHistory, account: TimeBreakdown, rows: np.ndarray) -> list[Point]:
    """Over the run's whole life, up to each of these lines. A cause appears once it has cost something."""
    times = history.columns["time"][rows]
    steps = history.columns["step"][rows]
    spent = account.until(times)
    meant = np.maximum(times - account.began - spent["stopped"], 1e-9)
    series = {f"goodput/lost_{cause}_seconds": spent[cause].round(1) for cause in LOSSES}
    series[GOODPUT] = np.minimum(spent["training"] / meant, 1).round(4)
    return [
        Point(name, float(values[at]), int(1000 * times[at]), int(steps[at]))
        for at in range(len(rows))
        for name, values in series.items()
        if values[at] or name == GOODPUT
    ]
