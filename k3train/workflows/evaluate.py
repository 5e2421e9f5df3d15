"""``k3 eval``: the loss or the reward of a checkpoint, or of a model in Hugging Face format."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.fingerprints import changed_paths
from k3train.checkpoint.store.resume_checks import check_same_tokenizer
from k3train.config import Config
from k3train.config.data import DataSource
from k3train.config.posttrain import RLTask
from k3train.config.serialize import escape
from k3train.config.source_names import source_names
from k3train.data.manifest import Manifest
from k3train.data.sources import check_sources, current_fingerprints, data_warnings, find_dataset, prepared
from k3train.errors import InputError
from k3train.launch.common.messages import Evaluate
from k3train.launch.validate import check_pretrained
from k3train.monitoring.format import printable
from k3train.orchestrator.validation_set import saved_held_out, saved_validation_set
from k3train.workflows.eval_rollouts import evaluate_rewards
from k3train.workflows.evaluation_source import fit_layout, open_source, run_on_ranks


def evaluate(
    source: str, step: int | None, datasets: Sequence[str], overrides: Sequence[str], sequences: int | None
) -> dict[str, Any] | None:
    """Returns the loss of `source` on `datasets`, or else on what the run validates on, in all and by dataset.

    For a run with ``rl.tasks`` and no `datasets`, it returns the reward instead. Under torchrun or srun only rank 0's
    task gets the result, and the others get None.
    """
    opened = open_source(source, step)
    state = opened.state
    task = Evaluate(opened.folder, opened.step, sequences)
    for path in datasets:
        Manifest.read(prepared(path))
    if datasets:
        overrides = [f"data.sources={json.dumps(escape(list(datasets)))}", *overrides]
    config = opened.with_overrides(overrides)
    if config.rl.tasks and not (config.was_typed("data.sources") or config.was_typed("data.validation")):
        return _evaluate_rewards(config, opened.config.rl.tasks, task)
    config = config.replace(rl={"tasks": ()}, distill={"teachers": ()})
    if not config.was_typed("train.eval_source_sequences"):
        config = config.replace(train={"eval_source_sequences": None})
    warnings: list[str] = []
    config = _with_evaluated_datasets(config, state, warnings)
    if state is None and not config.data.validation:
        raise InputError(f"{source} is a model without a run, so name a dataset: k3 eval {source} --data DIR")

    config, job_env = fit_layout(config)
    tokenizer = check_sources(config)
    if state:
        check_same_tokenizer(state, tokenizer.name, tokenizer.fingerprint)
    else:
        check_pretrained(config, tokenizer)
    if job_env.leads:
        warnings += [warning["reason"] for warning in data_warnings(config) if warning.get("use") != "training"]
        changed = changed_paths(state, current_fingerprints(config)) if state else ()
        warnings += [f"{path} holds other data than when the checkpoint was saved" for path in changed]
        for warning in warnings:
            _warn(warning)
    result = run_on_ranks(config, job_env, task)
    if result is None:
        return None
    if result["loss"] is None and not result["datasets"]:
        raise InputError(f"{source} held no tokens out, so name a dataset: k3 eval {source} --data DIR")
    for path, name in source_names(config).items():
        if name not in result["datasets"] and config.train.eval_source_sequences != 0:
            _warn(f"{path} has no token to score, so it has no loss of its own")
    return result


def _warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr, flush=True)


def _with_evaluated_datasets(config: Config, state: dict[str, Any] | None, warnings: list[str]) -> Config:
    """Returns a config with only the datasets to evaluate: those that the user named, or else all of the run's."""
    data = config.data
    # `was_typed` says whether the user set a key. Sources that the user named are evaluated whole.
    if config.was_typed("data.sources") and not config.was_typed("data.validation"):
        return _with_only(config, data.sources)
    if not (state and "data" in state) or (config.was_typed("data.validation") and data.counted_validation):
        return _with_only(config, data.validation) if data.validation else config
    return _with_datasets_of_run(config, state, warnings)


def _with_only(config: Config, datasets: tuple[DataSource, ...]) -> Config:
    """Returns a config that evaluates the whole of each of `datasets`, and needs no other."""
    if all(dataset.weight == 0 for dataset in datasets):
        datasets = tuple(dataset.model_copy(update={"weight": None}) for dataset in datasets)
    return config.replace(data={"sources": datasets, "validation": datasets})


def _with_datasets_of_run(config: Config, state: dict[str, Any], warnings: list[str]) -> Config:
    """Returns a config with the mixture of the run's ``val_loss``, and at weight 0 its other datasets that remain."""
    saved = saved_validation_set(state, {})
    validation = config.data.validation
    sources = list(validation if config.data.counted_validation else _held_out_sources(config, state, warnings))
    paths = {source.path for source in (*sources, *validation)}
    in_mixture = {_fingerprint(source.path) for source in sources}
    for name, named in saved.named.items():
        if named.path in paths or named.dataset in in_mixture:
            continue
        if named.is_held_out and _fingerprint(named.path) == named.dataset:
            sources.append(DataSource(path=named.path, weight=0))
        elif named.is_held_out:
            warnings.append(f"{named.path} is gone or has changed, so there is no loss for {name}")
    by_path = {named.path: name for name, named in saved.named.items()}
    given = {source.name for source in validation}

    def named_as_in_run(source: DataSource) -> DataSource:
        name = by_path.get(source.path) or saved.names.get(_fingerprint(source.path) or "")
        return source if source.name or name in given else source.model_copy(update={"name": name})

    return config.replace(
        data={"sources": tuple(map(named_as_in_run, sources)), "validation": tuple(map(named_as_in_run, validation))}
    )


def _fingerprint(path: str) -> str | None:
    """Returns the fingerprint of the dataset that is at `path` now, if any."""
    with suppress(InputError, OSError):
        return find_dataset(path)[1].fingerprint
    return None


def _held_out_sources(config: Config, state: dict[str, Any], warnings: list[str]) -> tuple[DataSource, ...]:
    """Returns the sources whose held-out ends make the run's ``val_loss``, which may be an earlier mixture's."""
    shares = saved_held_out(state)
    candidates = [*(share.path for share in shares), *(source.path for source in config.data.sources)]
    paths = {_fingerprint(path): path for path in candidates}  # Where each dataset is now.
    if lost := [share.path for share in shares if share.dataset not in paths]:
        warnings.append(
            f"the run validated on {lost[0]}, which is gone or has changed, so this loss is on its last sources"
        )
        return config.data.sources
    return tuple(DataSource(path=paths[share.dataset], weight=share.weight) for share in shares)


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
