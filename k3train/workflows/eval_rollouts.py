"""Samples answers to a config's problems without training: for the rewards of ``k3 eval``, or for ``k3 lengths``."""

from __future__ import annotations

import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from k3train.api import fit_to_environment
from k3train.config import Config
from k3train.config.parallel_checks import check_layout
from k3train.errors import InputError, K3Error
from k3train.launch.common.messages import SampleRollouts
from k3train.launch.validate import check_pretrained
from k3train.monitoring.format import printable
from k3train.orchestrator.pretrained_source import pretrained_if_readable
from k3train.posttrain.checks import check_tasks
from k3train.posttrain.rl.reference_lengths import read_lengths, write_lengths
from k3train.storage import StoragePath, locate
from k3train.workflows.borrowed_engines import borrowed_engines
from k3train.workflows.evaluation_source import run_on_ranks
from k3train.workflows.rollout_stats import ResumableRolloutStats, RolloutStats, ScoreStats, remove_saved_stats

Stats = TypeVar("Stats", bound=RolloutStats)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _sample(config: Config, make_stats: Callable[[], Stats], task: SampleRollouts) -> Stats | None:
    """Runs the ranks that sample, and returns the statistics of their answers.

    Under torchrun or srun only rank 0's task gets them, and the others get None.
    """
    if source := pretrained_if_readable(config):
        config = source.with_its_adapters(config)
    config, job_env = fit_to_environment(config.replace(distill={"teachers": ()}))
    check_layout(config)
    # Nothing is trained, so the checks get a config without effort budgets or a judge, and with a valid rl.answers.
    bare = [task.model_copy(update={"effort_budget": None, "judge_weight": 0.0}) for task in config.rl.tasks]
    check_pretrained(config, check_tasks(config.replace(rl={"tasks": bare, "effort_budget": None, "answers": 2}), None))
    if not job_env.leads:
        run_on_ranks(config, job_env, task)
        return None
    stats = make_stats()
    if stats.done:
        _say(f"going on after {stats.done:,} of {stats.problems:,} problems")
    with borrowed_engines(config) as config:
        try:
            run_on_ranks(config, job_env, replace(task, done=stats.done), stats.add_event)
        finally:
            stats.save()
    total = stats.total
    if not total["answers"]:
        raise K3Error(f"all {total['failed']} answers failed. The first: {stats.fault}")
    if total["failed"]:
        _say(f"warning: {total['failed']:,} answers failed, and are left out. The first: {stats.fault}")
    return stats


def _metrics(sums: Counter[str]) -> dict[str, Any]:
    count = sums["answers"]
    return {
        "reward": sums["score"] / sums["scored"] if sums["scored"] else None,
        "length": sums["generated"] / count if count else None,
        **{name: int(sums[name]) for name in ("answers", "truncated", "failed")},
    }


def evaluate_rewards(config: Config, new: list[int], limit: int | None) -> dict[str, Any] | None:
    """Returns the verifier's mean score on the held-out problems, and on all problems of the `new` tasks.

    `new` are indices into ``rl.tasks``.
    """
    if config.rl.dump_rollouts and config.was_typed("rl.dump_rollouts"):
        raise InputError("rl.dump_rollouts applies to a training run, and k3 eval writes no dump. Leave it out.")
    task = SampleRollouts(answers=config.rl.validation_answers, limit=limit, new=new)
    stats = _sample(config, partial(ScoreStats, config), task)
    if stats is None:
        return None
    domains = {domain: _metrics(sums) | stats.means(domain) for domain, sums in stats.sums.items()}
    return _metrics(stats.total) | stats.means() | {"domains": domains}


def _check_writable(file: StoragePath) -> None:
    """Refuses an output file that cannot or must not be written, before hours of sampling."""
    if file.names() or os.path.isdir(str(file)):
        raise InputError(f"--out {file} is a folder. Name a file, such as lengths.json.")
    try:
        if file.is_file() and file.size():
            read_lengths(file)
    except InputError:
        raise InputError(f"--out {file} exists and is not from k3 lengths. Name another, or remove it.") from None
    probe = file.parent / f".{file.name}.{os.uname().nodename}.{os.getpid()}"
    try:
        probe.write_bytes(b"")
        probe.remove()
    except OSError as error:
        raise InputError(f"--out {file} cannot be written: {error.strerror or error}") from None


def lengths(config: Config, out: str, answers: int, limit: int | None) -> dict[str, Any] | None:
    """Writes each problem's reference length to the file `out`, and returns a summary.

    That length is the median number of tokens over `answers` sampled answers. RL's limits on length are multiples of
    it. `limit` caps the number of problems of each task.

    The answers so far are kept beside that file, so the same command continues after an interruption.
    """
    if not config.rl.tasks:
        raise InputError("the config has no rl.tasks, whose problems would be answered. Add rl.tasks=[FILE].")
    if not config.model.pretrained:
        raise InputError("the lengths come from a trained model. Add model.pretrained=RUN, or a released folder.")
    file = locate(out)
    _check_writable(file)
    unfinished = file.parent / f"{file.name}.unfinished"
    make_stats = partial(ResumableRolloutStats, config, answers, limit, unfinished)
    try:
        found = _sample(config, make_stats, SampleRollouts(answers=answers, limit=limit, new=None))
    except K3Error as error:
        if isinstance(error, InputError) or not unfinished.is_file():
            raise
        raise K3Error(f"{error}. The answers so far are in {unfinished}, and the same command goes on") from None
    if found is None:
        return None
    groups = {
        group: {name: statistics.median(each) for name, each in problems.items()}
        for group, problems in found.lengths.items()
    }
    write_lengths(file, config.model.pretrained, groups)
    remove_saved_stats(unfinished)
    total = found.total
    if total["truncated"]:
        _say(
            f"warning: {total['truncated']:,} of {total['answers']:,} answers were cut short, so their references may "
            "be too low. Raise rl.max_new_tokens or data.seq_len."
        )
    listed = []
    for (domain, thinking), medians in groups.items():
        values = sorted(medians.values())
        spread = {"least": values[0], "median": statistics.median(values), "most": values[-1]}
        counts = "thinking" if thinking else "generated"
        listed.append({"domain": domain, "counts": counts, "problems": len(values), **spread})
        if not values[-1]:
            _say(f"warning: the model hardly thinks in the domain {domain}, so that has no reference for a budget")
    return {"out": str(file), **_metrics(total), "groups": listed}
