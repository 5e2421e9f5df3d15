"""Maps the keys of a metrics record (a line of ``metrics.jsonl``) to the names that MLflow and the metric sinks show.

A name has the form ``group/metric``. MLflow, TensorBoard and W&B all group their charts by the part before the slash.
"""

from __future__ import annotations

import functools
import math
import re
import zlib

from k3train.monitoring.primary_metric import has_rollouts
from k3train.rundir.journal import Entry

GOODPUT = "goodput/share"
_TRAINING_NAMES = {
    "loss": "loss/train",
    "val_loss": "loss/validation",
    "val_bits_per_byte": "loss/validation_bits_per_byte",
    "mtp_loss": "loss/mtp",
    "accepted_length": "draft/accepted_length",
    "val_accepted_length": "draft/validation_accepted_length",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "max_attention_score": "optimizer/max_attention_score",
    "tokens_per_second": "speed/tokens_per_second",
    "mfu": "speed/mfu",
    "seconds": "speed/step_seconds",
    "compute_seconds": "speed/compute_seconds",
    "wait_seconds": "speed/wait_seconds",
    "data_seconds": "speed/data_seconds",
    "slowest_rank_ratio": "speed/slowest_rank_ratio",
    "expert_load": "experts/load_max_over_mean",
    "idle_experts": "experts/idle_share",
    "expert_rank_load": "experts/rank_load_max_over_mean",
    "tokens_seen": "data/tokens_seen",
    "seq_len": "data/seq_len",
    "global_batch": "data/global_batch",
    "rank_memory_gib": "system/rank_memory_gib",
    "host_memory_percent": "system/host_memory_percent",
    "rank_cpu_percent": "system/rank_cpu_percent",
    "gpu_memory_gib": "system/gpu_memory_gib",
    "gpu_reserved_gib": "system/gpu_reserved_gib",
    "gpu_busy_percent": "system/gpu_busy_percent",
    "gpu_celsius": "system/gpu_celsius",
}
# These apply to reinforcement learning only. In other runs, a key such as "entropy" is the user's own.
_RL_NAMES = {
    "reward": "reward/train",
    "val_reward": "reward/validation",
    "score": "reward/verifier_score",
    "length": "length/mean",
    "max_length": "length/max",
    "val_length": "length/validation",
    "staleness": "staleness/mean",
    "max_staleness": "staleness/max",
    "rollouts": "rollouts/trained",
    "paused": "rollouts/paused",
    "failed": "rollouts/failed",
    "truncated": "rollouts/truncated",
    "over_budget": "rollouts/over_budget",
    "sampling_rounds": "rollouts/sampling_rounds",
    "dump_lines": "rollouts/dumped",
    "val_dump_lines": "rollouts/dumped_in_validation",
    "uncharted_parts": "rollouts/uncharted_parts",
    "val_uncharted_parts": "rollouts/uncharted_parts_in_validation",
    "groups": "groups/sampled",
    "groups_without_advantage": "groups/without_advantage",
    "tool_calls": "tools/calls",
    "malformed_calls": "tools/malformed_calls",
    "tool_errors": "tools/errors",
    "entropy": "policy/entropy",
    "clipped": "policy/clipped",
    "log_prob_gap": "policy/log_prob_gap",
    "teacher_gap": "policy/teacher_gap",
    "expert_mismatch": "policy/expert_mismatch",
    "replayed_tokens": "policy/replayed_tokens",
    "judge_asked": "judge/asked",
    "judge_retried": "judge/retried",
    "judge_lost": "judge/lost",
    "judge_first_wins": "judge/first_wins",
    "generated_tokens": "data/generated_tokens",
    "rollout_seconds": "speed/rollout_seconds",
    "engine_replicas": "engine/replicas",
    "engine_cache_use": "engine/cache_use",
    "engine_failed_requests": "engine/failed_requests",
    "engine_update_seconds": "engine/update_seconds",
    "engine_write_seconds": "engine/write_seconds",
    "engine_probe_gap": "engine/probe_gap",
}
METRIC_NAMES = _TRAINING_NAMES | _RL_NAMES
# For the keys "reward/DOMAIN" and so on, of an RL run with several domains.
_DOMAIN_GROUPS = {
    "reward": "reward/by_domain",
    "val_reward": "reward/validation_by_domain",
    "length": "length/by_domain",
}
# For the keys "reward_part/NAME" and "reward_part/NAME/DOMAIN", and so on.
_PART_GROUPS = {
    "reward_part": "reward_parts",
    "val_reward_part": "reward_parts_validation",
    "reward_term": "reward_terms",
}
# The fields that identify a step or its batch. They are not charted.
_BOOKKEEPING = frozenset({"step", "time", "attempt", "branch", "stage", "tokens", "batch_hash", "skipped"})
_RESERVED_NAMES = frozenset({*METRIC_NAMES.values(), GOODPUT})
_LONGEST_DOMAIN = 200
_LONGEST_NAME = 240  # MLflow's limit is 250, and a suffix may be added.


def named_metrics(record: Entry) -> dict[str, float]:
    """Returns the metrics of a record by their display names. A value that was not finite is NaN.

    A key that k3train does not know, such as a callback's, becomes ``custom/KEY``. If it has a slash it keeps its
    name, unless a built-in metric has that name. Characters that MLflow refuses become underscores.
    """
    is_rl = has_rollouts(record)
    names = {key: _display_name(key, is_rl) for key in record if key not in _BOOKKEEPING}
    metrics = {}
    # Keys that need no cleaning go first, so that they keep their names if two keys are cleaned to the same one.
    for key in sorted(names, key=lambda key: not names[key].endswith(key)):
        name = names[key]
        if name in metrics:
            name += f"_{zlib.crc32(ascii(key).encode()):08x}"
        metrics[name] = math.nan if record[key] is None else float(record[key])
    return metrics


@functools.lru_cache(maxsize=4096)
def _display_name(key: str, is_rl: bool) -> str:
    builtin = METRIC_NAMES if is_rl else _TRAINING_NAMES
    if key in builtin:
        return builtin[key]
    group, slash, domain = key.partition("/")
    if is_rl and slash and group in _DOMAIN_GROUPS:
        return _cleaned(f"{_DOMAIN_GROUPS[group]}/{domain[:_LONGEST_DOMAIN]}")
    if is_rl and slash and group in _PART_GROUPS:
        part, _, domain = domain.partition("/")
        by_domain = f"_by_domain/{domain[: _LONGEST_DOMAIN // 2]}" if domain else ""
        return _cleaned(f"{_PART_GROUPS[group]}{by_domain}/{part}")
    if is_rl and group.startswith("val_pass@"):  # MLflow refuses "@".
        by_domain = f"_by_domain/{domain[:_LONGEST_DOMAIN]}" if domain else ""
        return _cleaned(f"pass_at_k{by_domain}/pass_at_{group.removeprefix('val_pass@')}")
    name = _cleaned(key)
    return name if slash and name not in _RESERVED_NAMES else _cleaned(f"custom/{key}")


def _cleaned(name: str) -> str:
    """Returns a name that MLflow accepts. It refuses a whole batch of metrics if one name is not a plain path."""
    # Refused characters become "_", and so do path parts that are empty, "." or begin with "..".
    parts = re.sub(r"[^\w/.: -]", "_", name[:_LONGEST_NAME]).split("/")
    return "/".join("_" if not part or part == "." or part.startswith("..") else part for part in parts)
