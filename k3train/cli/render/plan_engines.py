"""The lines of ``k3 plan`` about an RL run's engines. `engines` is that part of what ``k3 plan --json`` prints."""

from __future__ import annotations

from typing import Any

from k3train.monitoring.format import amount, significant_duration

Values = dict[str, Any]


def engines_heading(plan: Values) -> str:
    """Says which GPUs sample, beside those that train."""
    engines = plan["engines"]
    replicas = f"{engines['replicas']:,} x {engines['replica_gpus']:,}"
    if not engines["gpus"]:
        return f"The servers of rl.engine.urls are taken to have {replicas} such GPUs, which GPU-hours leave out."
    return (
        f"Engines sample on {engines['gpus']:,} more ({replicas}), so the job has {plan['gpus'] + engines['gpus']:,}."
    )


def engine_facts(plan: Values) -> dict[str, str]:
    """Returns the named sentences about the engines' memory, their sampling, and the update of their weights."""
    engines = plan["engines"]
    degrees = " ".join(f"{name}={engines[name]}" for name in ("tp", "pp", "dp"))
    rounds = f"{engines['rounds']:,} round{'s' if engines['rounds'] > 1 else ''}"
    overlap = "Nothing of it overlaps training, which takes rl.engine.max_staleness of 1 or more"
    if engines["max_staleness"]:
        overlap = "One round runs on while the trainer steps"
    return {
        "Engines": f"a replica has {degrees}. A GPU holds {engines['weights_gib']:,.1f} GiB of weights in "
        f"{engines['format']} and {engines['cache_gib']:,.1f} GiB of cache. A replica takes {engines['capacity']:,} "
        "rollouts of full length at a time",
        "Sampling": f"{significant_duration(engines['token_seconds'])} a token, or "
        f"{significant_duration(engines['answer_seconds'])} for an answer of {engines['max_new_tokens']:,}. A step's "
        f"rollouts take {significant_duration(engines['sampling_seconds'])} with their prompts, in {rounds} of "
        f"{engines['rollouts_per_round']:,.0f} on each replica. {overlap}. Environments take no time",
        "New weights": f"{amount(engines['update_bytes'], 'B')}, written once and read by all replicas at "
        f"{plan['assumptions']['storage_bandwidth']:g} GB/s in all: {significant_duration(engines['update_seconds'])}",
    }
