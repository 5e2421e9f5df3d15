"""Checks that a config describes the same experiment as the run directory that it names already holds.

Two configs are the same experiment if they agree on every setting that decides what the model learns. The others, such
as the parallel layout and the checkpoint intervals, are *operational*. The config's ``stages`` are training phases, and
not pipeline stages.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from k3train.config import Config
from k3train.config.deferred import MARKER
from k3train.config.serialize import as_dict, describe, differences
from k3train.config.units import has_same_decay_length, in_given_units
from k3train.errors import InputError


class Intent(Enum):
    """What the user has asked of a run directory that may hold work already."""

    TRAIN = auto()  # k3 train or k3 submit: it goes on only with the same experiment.
    RESUME = auto()  # k3 resume RUN: the user has named each change.
    ADOPT = auto()  # k3 resume URL: it also takes over checkpoint.remote.


# Operational settings may differ within one experiment. Any key in neither list counts as deciding what the run
# learns, so a setting that is added later is protected by default.
_OPERATIONAL_SECTIONS = (
    "parallel",
    "memory",
    "kernels",
    "checkpoint",
    "resilience",
    "slurm",
    "mlflow",
    "monitoring",
    "alerts",
    "benchmarks",
    "budget",
)
_OPERATIONAL_KEYS = {
    "run": {"name", "dir", "next_stage", "group"},
    "model": {"preset"},
    "data": {"validation", "cache_mb"},
    "train": {
        "steps",
        "tokens",
        "batch_ramp_tokens",
        "micro_batch",
        "device",
        "deterministic",
        "eval_every_steps",
        "eval_sequences",
        "eval_source_sequences",
        "peak_tflops",
    },
    "optim": {"max_skipped_steps", "rewarm_steps", "warmup_tokens", "decay_start_tokens", "decay_tokens"},
    "rl": {
        "prefill_tokens",
        "workers",
        "call_timeout_seconds",
        "patience_seconds",
        "snapshot_kb",
        "samples",
        "engine",
        "dump_rollouts",
        "eval_temperature",
        "eval_answers",
        "pass_at",
        "pass_score",
    },
    "judge": {"url", "key_variable", "timeout_seconds", "retries", "concurrency"},
    "distill": {"keep_on_host"},
}
# The keys of rl.engine that change what is learnt. Its others say where and how the engines run.
_DEFINING_ENGINE_KEYS = ("max_staleness", "replay_experts", "max_patches")
# What a config with run.next_stage may change when it continues a finished run. Each is a prefix of keys.
_NEXT_STAGE_KEYS = ("data.sources", "data.seq_len", "train.global_batch", "train.batch_ramp_", "stages", "optim.")
# Returns a dataset's fingerprint from its path, or the path if it is not known.
Fingerprints = Callable[[str], str]


def is_operational(key: str) -> bool:
    """Returns whether a dotted key may differ within one experiment."""
    if key.removeprefix("rl.engine.") in _DEFINING_ENGINE_KEYS:
        return False
    section, name, *_ = (*key.split("."), "")
    return section in _OPERATIONAL_SECTIONS or name in _OPERATIONAL_KEYS.get(section, ())


def check_same_experiment(
    saved: Config, config: Config, step: int, saved_fingerprint: Fingerprints, new_fingerprint: Fingerprints
) -> None:
    """Raises `InputError` if `config` would continue the run from `step` as another experiment than `saved`.

    Datasets are compared by their contents, so they may have moved. The two functions give the fingerprints of the
    paths in `saved` and in `config`.
    """
    common_phases = min(len(saved.stages), len(config.stages))
    before = _defining_settings(saved, step, common_phases, saved_fingerprint)
    after = _defining_settings(config, step, common_phases, new_fingerprint)
    keys = list(differences(before, after))
    if has_same_decay_length(saved, config):
        keys = [key for key in keys if key not in ("optim.decay_fraction", "optim.decay_steps")]
    is_finished = saved.train.steps <= step < config.train.steps
    if config.run.next_stage and is_finished:
        keys = [key for key in keys if not key.startswith(_NEXT_STAGE_KEYS)]
    if not keys:
        return
    all_changes = differences(as_dict(saved), as_dict(config))
    changes = {key: all_changes[key] for key in keys if key in all_changes}
    if not changes:
        return  # Only a dataset's contents differ, which the check of the data explains.
    problem = f"run.dir={config.run.dir} holds another experiment, at step {step}: {describe(changes)}."
    if config.run.next_stage and step < saved.train.steps:
        problem += f" A next stage begins once the run has reached its train.steps={saved.train.steps}."
    if any(key.startswith("model.") for key in changes):
        raise InputError(f"{problem} It began from other weights, so give the new experiment a new run.dir.")
    values = {key: new for key, (_, new) in all_changes.items() if key in changes or config.was_typed(key)}
    wanted = [_override(key, value) for key, value in in_given_units(values, config).items()]
    command = shlex.join(["k3", "resume", config.run.dir, *wanted])
    # A secret value appears only as a <private:…> marker, and the run cannot resolve a marker that is new to it.
    if set(MARKER.findall(command)) - set(MARKER.findall(str(as_dict(saved)))):
        problem += " Values are not shown, so write each changed one in place of its <private:…>."
    raise InputError(f"{problem} Give the new experiment a new run.dir, or change this run on purpose: {command}")


def _defining_settings(config: Config, step: int, common_phases: int, fingerprint: Fingerprints) -> dict[str, Any]:
    """Returns the settings that decide what the run has learnt by `step`, and what it learns next."""
    values = {name: section for name, section in as_dict(config).items() if name not in _OPERATIONAL_SECTIONS}
    for name, keys in _OPERATIONAL_KEYS.items():
        values[name] = {key: value for key, value in values[name].items() if key not in keys}
    values["rl"]["engine"] = {key: getattr(config.rl.engine, key) for key in _DEFINING_ENGINE_KEYS}
    values["stages"] = _defining_phases(values["stages"], step, common_phases)
    for section in (values["data"], *values["stages"]):
        if section["sources"]:
            section["sources"] = [(fingerprint(source["path"]), source["weight"]) for source in section["sources"]]
    return values


def _defining_phases(phases: list[dict[str, Any]], step: int, count: int) -> list[dict[str, Any]]:
    """Returns the training phases that have begun by `step`, and any others among the first `count`.

    Their lengths are left out. So phases may be added or dropped at the end, and one that is not over may change its
    length.
    """
    found = []
    first_step = 1
    for index, phase in enumerate(phases):
        settings = {key: value for key, value in phase.items() if key not in ("steps", "tokens", "micro_batch")}
        if first_step <= step:
            found.append(settings | {"first_step": first_step})
        elif index < count:
            found.append(settings)
        first_step += phase["steps"]
    return found


def _override(key: str, value: Any) -> str:
    """Formats a setting as a ``key=value`` argument."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"
