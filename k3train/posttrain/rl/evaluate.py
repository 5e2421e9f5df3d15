"""Has a model answer problems outside any run, for ``k3 lengths`` and ``k3 eval``. Rank 0 reports each answer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from k3train.config import Config
from k3train.errors import InputError
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.orchestrator.kernel_selection import KernelSelection
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.environments.pool import EnvironmentPool
from k3train.posttrain.rl.engine import RolloutEngine
from k3train.posttrain.rl.exchange import send_rollouts
from k3train.posttrain.rl.prompt_sampler import PromptRef, PromptSampler, Split
from k3train.posttrain.rl.rollout import Rollout
from k3train.posttrain.rl.transcript import Transcript
from k3train.rundir.events import Answered, Progressed
from k3train.rundir.reporter import RankReporter

_ANSWERS_IN_A_MESSAGE = 256


def _for_lengths(config: Config, sizes: Sequence[int], limit: int | None) -> tuple[int, Iterator[PromptRef]]:
    """Each at its task's highest effort, so that all of a task's references are alike."""
    counts = [min(size, limit or size) for size in sizes]
    efforts = [max(task.effort, key=("low", "high", "max").index, default=None) for task in config.rl.tasks]
    chosen = ((task, n * sizes[task] // count) for task, count in enumerate(counts) for n in range(count))
    return sum(counts), (PromptRef(-1 - n, task, problem, efforts[task]) for n, (task, problem) in enumerate(chosen))


def _for_scores(
    config: Config, sizes: Sequence[int], limit: int | None, new: list[int]
) -> tuple[int, Iterator[PromptRef]]:
    """What is held out, and all of the `new` tasks. With a `limit`, what a run of that many would validate on."""
    syllabus = PromptSampler(config, sizes)
    splits = [Split(size, config.data.holdout) for size in sizes]
    there = {
        task: count for task, split in enumerate(splits) if (count := sizes[task] if task in new else split.held_out)
    }
    if not there:
        raise InputError(f"data.holdout={config.data.holdout:g} held no problem out, so name some: rl.tasks=[FILE]")
    counts = {task: max(1, limit // len(there)) if limit else count for task, count in there.items()}
    spaced = ((task, n * there[task] // count) for task, count in counts.items() for n in range(count))
    chosen = ((task, index if task in new else splits[task].for_validation(index)) for task, index in spaced)
    return sum(counts.values()), (syllabus.draw(-1 - n, *place) for n, place in enumerate(chosen))


def _bare(rollout: Rollout) -> Rollout:
    """Rank 0 could not hold every rank's tokens."""
    del rollout.tokens[:], rollout.log_probs[:], rollout.steps[:]
    return replace(rollout, prompt="", messages=[], state=None)


def _row(rollout: Rollout) -> dict[str, Any]:
    names = ("id", "length", "counts_thinking", "generated", "truncated", "score", "fault")
    return {"task": rollout.draw.task} | {name: getattr(rollout, name) for name in names}


def survey(
    config: Config, mesh: Mesh, link: RankReporter, answers: int, limit: int | None, new: list[int] | None, done: int
) -> dict[str, Any]:
    """With ``model.pretrained``. Without `new` it is for lengths, of all problems but the first `done`."""

    def report(event: Answered | Progressed) -> None:
        if mesh.world.rank == 0:
            link.record(event)

    settings = config.rl
    allowance = max(config.resilience.start_timeout_seconds, config.resilience.hang_timeout_seconds)
    with closing(EnvironmentPool(settings.tasks, settings.workers, settings.call_timeout_seconds)) as pool:
        if new is None:
            count, draws = _for_lengths(config, pool.sizes, limit)
        else:
            count, draws = _for_scores(config, pool.sizes, limit, new)
        draws = itertools.islice(draws, done, None)
        report(Progressed(done=done, problems=count))
        KernelSelection(config, mesh, link, in_run=False).settle(None)
        model = ParallelModel(config, mesh)
        fill_first_weights(model)
        sampler = RolloutEngine(
            model, pool, Transcript.at_first(config), lambda: link.set_deadline("main", "answers", allowance)
        )
        while wave := list(itertools.islice(draws, max(1, settings.prompts * settings.answers // answers))):
            own = [rollout for rollouts in sampler.complete(wave, answers) for rollout in rollouts]
            rows = [_row(rollout) for rollout in send_rollouts(mesh, ((0, _bare(rollout)) for rollout in own))]
            for first in range(0, len(rows), _ANSWERS_IN_A_MESSAGE):
                report(Answered(rows=rows[first : first + _ANSWERS_IN_A_MESSAGE]))
            done += len(wave)
            report(Progressed(done=done, problems=count))
    return {}
