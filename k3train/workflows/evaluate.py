"""``k3 eval``: evaluates a checkpoint, or a model in Hugging Face format.

It only reads a run directory, and does not take the lease by which a training job locks one.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3train.api import fit_to_environment
from k3train.checkpoint.store.catalog import choose
from k3train.checkpoint.store.fingerprints import changed_paths
from k3train.checkpoint.store.resume_checks import check_continues, check_same_tokenizer
from k3train.config import Config, load_config
from k3train.config.data import DataSource
from k3train.config.loader import from_dict, with_overrides
from k3train.config.parallel_checks import check_layout
from k3train.config.phases import phase_at
from k3train.config.posttrain import RLTask
from k3train.config.serialize import escape
from k3train.data.manifest import Manifest
from k3train.data.sources import check_sources, current_fingerprints, data_warnings, find_dataset, prepared
from k3train.errors import InputError
from k3train.launch.common.messages import Evaluate
from k3train.launch.run_task import run_once
from k3train.launch.supervisor.local_launcher import follow
from k3train.launch.validate import check_pretrained
from k3train.monitoring.format import printable
from k3train.orchestrator.validation_set import saved_held_out
from k3train.storage import locate
from k3train.workflows.eval_rollouts import evaluate_rewards


def evaluate(
    source: str, step: int | None, datasets: Sequence[str], overrides: Sequence[str], sequences: int | None
) -> dict[str, Any] | None:
    """Returns the loss of `source` on `datasets`, or else on what the run validates on.

    For a run with ``rl.tasks`` and no `datasets`, it returns the reward instead. Under torchrun or srun only rank 0's
    task gets the result, and the others get None.
    """
    task = Evaluate(sequences=sequences)
    state = None
    # A Hugging Face folder has no run config. The recipe supplies defaults, and the folder the model's sizes.
    if (locate(source) / "config.json").is_file():
        config = load_config(
            "tiny", [f"model.pretrained={json.dumps(escape(source))}", "data.seq_len=2048", "train.device=auto"]
        )
    else:
        checkpoint = choose(source, step)
        state = checkpoint.state()
        config = _single_process_config(from_dict(state["config"]), checkpoint.step)
        task = Evaluate(str(checkpoint.folder), checkpoint.step, sequences)
    for path in datasets:
        Manifest.read(prepared(path))
    if datasets:
        overrides = [f"data.sources={json.dumps(escape(list(datasets)))}", *overrides]
    trained_on = config.rl.tasks
    config = with_overrides(config, overrides, [source])
    if state and (trained_on or not config.rl.tasks):
        check_continues(config.replace(rl={"tasks": trained_on}), state)
    if config.rl.tasks and not (config.was_typed("data.sources") or config.was_typed("data.validation")):
        return _evaluate_rewards(config, trained_on, task)
    config = config.replace(rl={"tasks": ()}, distill={"teachers": ()})
    # `was_typed` says whether the user set a key. Sources that the user named are evaluated as validation sets.
    if not config.was_typed("data.validation") and config.was_typed("data.sources"):
        config = config.replace(data={"validation": config.data.sources})
    elif state is None and not config.data.validation:
        raise InputError(f"{source} is a model without a run, so name a dataset: k3 eval {source} --data DIR")
    if config.data.validation:
        config = config.replace(data={"sources": config.data.validation})
    elif state and "data" in state:
        config = _with_held_out_sources(config, state)

    config, job_env = fit_to_environment(config)
    config = config.replace(train={"global_batch": config.train.micro_batch * (config.parallel.dp or 1)})
    check_layout(config)
    tokenizer = check_sources(config)
    if state:
        check_same_tokenizer(state, tokenizer.name, tokenizer.fingerprint)
    else:
        check_pretrained(config, tokenizer)

    # Under torchrun or srun, the other tasks only run their ranks under the first task's supervisor.
    if not job_env.leads:
        follow(job_env, Path.cwd(), config.parallel.timeout_seconds)
        return None
    for warning in data_warnings(config):
        if warning.get("use") != "training":
            _warn(warning["reason"])
    for path in changed_paths(state, current_fingerprints(config)) if state else ():
        _warn(f"{path} holds other data than when the checkpoint was saved")
    result = run_once(config.replace(resilience={"preflight": False}), job_env, task)
    if result["loss"] is None:
        raise InputError(f"{source} held no tokens out, so name a dataset: k3 eval {source} --data DIR")
    return {key: result[key] for key in ("step", "loss", "tokens")}


def _warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr, flush=True)


def _with_held_out_sources(config: Config, state: dict[str, Any]) -> Config:
    """Returns the config with the sources that the run validated on, which may be an earlier mixture's."""
    shares = saved_held_out(state)
    paths = {}  # Where each dataset is now, by its fingerprint.
    for path in [*(share.path for share in shares), *(source.path for source in config.data.sources)]:
        with suppress(InputError, OSError):
            paths[find_dataset(path)[1].fingerprint] = path
    if lost := [share.path for share in shares if share.dataset not in paths]:
        _warn(f"the run validated on {lost[0]}, which is gone or has changed, so this loss is on its last sources")
        return config
    sources = tuple(DataSource(path=paths[share.dataset], weight=share.weight) for share in shares)
    return config.replace(data={"sources": sources})


def _evaluate_rewards(config: Config, trained_on: Sequence[RLTask], task: Evaluate) -> dict[str, Any] | None:
    """Returns the mean reward on the held-out problems, and on all problems of tasks that the run did not train on."""
    if task.folder:
        # The checkpoint has its tokenizer, and the place that it came from may be gone.
        tokenizer = config.rl.tokenizer if config.was_typed("rl.tokenizer") else None
        config = config.replace(model={"pretrained": task.folder}, rl={"tokenizer": tokenizer})
    known = {(old.environment, old.path) for old in trained_on}
    new = [index for index, one in enumerate(config.rl.tasks) if (one.environment, one.path) not in known]
    result = evaluate_rewards(config, new, task.sequences)
    return None if result is None else {"step": task.step} | result


def _single_process_config(config: Config, step: int) -> Config:
    """Returns the run's config as it was at `step`, for one process on whatever device is here."""
    phase = phase_at(config, step)
    config = config.model_copy(update={"stages": (), "parallel": type(config.parallel)()})
    device = "auto" if config.train.device == "cuda" else config.train.device
    return config.replace(
        data={"sources": phase.sources, "seq_len": phase.seq_len},
        train={"micro_batch": phase.micro_batch, "device": device},
    )
