"""Samples answers outside a training run, for ``k3 lengths`` and ``k3 eval``. Rank 0 reports each answer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from k3train.config import Config
from k3train.errors import InputError
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.exchange import send_rollouts
from k3train.posttrain.rl.holders import open_environments
from k3train.posttrain.rl.open_sampler import open_sampler
from k3train.posttrain.rl.prompt_sampler import PromptRef, PromptSampler, TaskSplit
from k3train.posttrain.rl.rollout import Rollout
from k3train.posttrain.rl.transcript import Transcript
from k3train.rundir.events import Answered, Progressed
from k3train.rundir.reporter import RankReporter

_ANSWERS_IN_A_MESSAGE = 256


def _prompts_for_lengths(config: Config, sizes: Sequence[int], limit: int | None) -> tuple[int, Iterator[PromptRef]]:
    """Returns the number of prompts for ``k3 lengths``, and the prompts: up to `limit` of each task, evenly spaced.

    Each has its task's highest thinking effort, so that all of a task's reference lengths are comparable. Their serial
    numbers are negative, which marks a prompt that is not for training.
    """
    counts = [min(size, limit or size) for size in sizes]
    efforts = [max(task.effort, key=("low", "high", "max").index, default=None) for task in config.rl.tasks]
    chosen = ((task, n * sizes[task] // count) for task, count in enumerate(counts) for n in range(count))
    return sum(counts), (PromptRef(-1 - n, task, problem, efforts[task]) for n, (task, problem) in enumerate(chosen))


def _prompts_for_scores(
    config: Config, sizes: Sequence[int], limit: int | None, new: list[int]
) -> tuple[int, Iterator[PromptRef]]:
    """Returns the number of prompts for ``k3 eval``, and the prompts.

    They are the held-out problems, and all problems of the `new` tasks, on which the model was not trained. With a
    `limit`, they are the prompts on which a run with ``train.eval_sequences=limit`` validates. `sizes` has each task's
    number of problems.
    """
    sampler = PromptSampler(config, sizes)
    splits = [TaskSplit(size, config.data.holdout) for size in sizes]
    usable = [sizes[task] if task in new else split.held_out for task, split in enumerate(splits)]
    available = {task: count for task, count in enumerate(usable) if count}
    if not available:
        raise InputError(f"data.holdout={config.data.holdout:g} held no problem out, so name some: rl.tasks=[FILE]")
    counts = {task: max(1, limit // len(available)) if limit else count for task, count in available.items()}
    spaced = ((task, n * available[task] // count) for task, count in counts.items() for n in range(count))
    chosen = ((task, index if task in new else splits[task].for_validation(index)) for task, index in spaced)
    prompts = (sampler.prompt_for(-1 - n, task, problem) for n, (task, problem) in enumerate(chosen))
    return sum(counts.values()), prompts


def _without_content(rollout: Rollout) -> Rollout:
    """Drops a rollout's tokens and messages, since rank 0 could not hold those of every rank."""
    del rollout.tokens[:], rollout.log_probs[:], rollout.steps[:]
    return replace(rollout, prompt="", messages=[], state=None)


def _row(rollout: Rollout) -> dict[str, Any]:
    names = ("id", "length", "counts_thinking", "generated", "truncated", "score", "parts", "fault")
    prompt_ref = rollout.prompt_ref
    return {"task": prompt_ref.task, "serial": prompt_ref.serial} | {name: getattr(rollout, name) for name in names}


def survey(
    config: Config,
    mesh: Mesh,
    reporter: RankReporter,
    answers: int,
    limit: int | None,
    new: list[int] | None,
    done: int,
) -> dict[str, Any]:
    """Samples `answers` answers to each prompt from ``model.pretrained``, and reports them as events.

    For ``k3 eval``, `new` lists the tasks that the model was not trained on. For ``k3 lengths`` it is None. The first
    `done` prompts are skipped, since an earlier command has answered them.
    """

    def report(event: Answered | Progressed) -> None:
        if mesh.world.rank == 0:
            reporter.record(event)

    settings = config.rl
    timeout = config.resilience.hang_timeout(warming_up=True)
    with ExitStack() as stack:
        pool, sizes = open_environments(config, mesh)
        if pool:
            stack.callback(pool.close)
        if new is None:
            count, prompt_refs = _prompts_for_lengths(config, sizes, limit)
        else:
            count, prompt_refs = _prompts_for_scores(config, sizes, limit, new)
        prompt_refs = itertools.islice(prompt_refs, done, None)
        report(Progressed(done=done, problems=count))
        KernelSelection(config, mesh, reporter, in_run=False).settle(None)
        model = ParallelModel(config, mesh)
        fill_first_weights(model)
        episodes = EpisodeRunner(config, pool, Transcript.at_first(config))
        sampler = open_sampler(model, episodes, reporter, lambda: reporter.set_deadline("main", "answers", timeout))
        stack.callback(sampler.close)
        temperature = None if new is None else settings.eval_temperature
        # A wave has as many rollouts as a training step. Rank 0 gathers and reports each wave before the next begins.
        while wave := list(itertools.islice(prompt_refs, max(1, settings.prompts * settings.answers // answers))):
            own = [rollout for rollouts in sampler.complete(wave, answers, temperature) for rollout in rollouts]
            rows = [
                _row(rollout) for rollout in send_rollouts(mesh, ((0, _without_content(rollout)) for rollout in own))
            ]
            for first in range(0, len(rows), _ANSWERS_IN_A_MESSAGE):
                report(Answered(rows=rows[first : first + _ANSWERS_IN_A_MESSAGE]))
            done += len(wave)
            report(Progressed(done=done, problems=count))
    return {}
