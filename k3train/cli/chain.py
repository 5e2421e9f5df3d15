"""``k3 chain``: several runs, one after the other."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from k3train.cli import checkpoint, train
from k3train.cli.common import print_rows, say, typed, warn
from k3train.errors import EXIT_STOPPED, InputError, K3Error, did_you_mean

if TYPE_CHECKING:
    from k3train.config.chain import ChainStep, TrainStep


def chain(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE] [KEY=VALUE]...", help="A YAML file of stages, and settings for all of them."),
    ] = None,
    dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Holds the stages. By default runs/chain, or runs/FILE's name.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="End with this stage.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit each stage in turn, and wait for it.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and print each stage's own command.")] = False,
) -> None:
    """Run stages that build on each other. By default a small pre-training, SFT, RL, distillation, draft and export.

    The same command again skips what has finished, and resumes the rest.
    """
    from k3train.config.chain import BUILTIN_FOLDER, ExportStep, TrainStep, read_chain
    from k3train.launch.job_environment import JobEnvironment
    from k3train.workflows.chain.runner import about, check_ahead, foresee, remaining

    overrides = list(words or ())
    file = overrides.pop(0) if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])) else None
    folder = dir or (f"runs/{os.path.splitext(os.path.basename(file))[0]}" if file else BUILTIN_FOLDER)
    stages = read_chain(file, folder, overrides)
    if until:
        if until not in (names := [stage.name for stage in stages]):
            raise InputError(f"--until {until} is not one of {', '.join(names)}.{did_you_mean(until, names)}")
        stages = stages[: names.index(until) + 1]
    if JobEnvironment.inherited():
        raise InputError("k3 chain starts each stage's ranks itself. Run it once, without torchrun or srun.")
    configs = foresee(stages)
    left = stages if dry_run else remaining(stages, configs, warn)
    check_ahead(left, configs, slurm=slurm)
    if dry_run:
        for stage in stages:
            say(shlex.join(["k3", *_words(stage, slurm)]))
        return
    for number, stage in enumerate(stages, 1):
        say(f"== {stage.name}, stage {number} of {len(stages)}" + ("" if stage in left else ": finished earlier"))
        if stage in left and isinstance(stage, ExportStep):
            with about(stage):
                checkpoint.export(stage.source, _shown(stage), checkpoint.Format(stage.format))
        elif stage in left and isinstance(stage, TrainStep) and not (_submit if slurm else _train)(stage):
            say("To go on: run the same command again")
            raise typer.Exit(EXIT_STOPPED)
    _conclude(stages)


def _shown(stage: ChainStep) -> str:
    return shlex.split(typed(stage.folder.path))[0]


def _words(stage: ChainStep, slurm: bool) -> list[str]:
    from k3train.config.chain import ExportStep, TrainStep

    if isinstance(stage, TrainStep):
        return stage.words("submit" if slurm else "train")
    assert isinstance(stage, ExportStep)
    return ["checkpoint", "export", stage.source, "--out", _shown(stage), "--format", stage.format]


def _train(stage: TrainStep) -> bool:
    """Gives whether the chain goes on."""
    from k3train.api import train_here
    from k3train.workflows.chain.runner import about, config_of, was_signalled

    train.warn_before_start(config := config_of(stage))
    with about(stage):
        return train_here(config) == "finished" and not was_signalled(stage)


def _submit(stage: TrainStep) -> bool:
    """A job that an earlier call has left in the queue is only waited for."""
    from k3train.api import Run
    from k3train.oncall.status import ACTIVE
    from k3train.rundir import RunDir
    from k3train.rundir.experiment import Intent
    from k3train.workflows.chain.runner import about, config_of

    run = Run(stage.folder.path)
    if not (RunDir(run.dir).config_file.is_file() and run.status()["state"] in ACTIVE):
        config = config_of(stage)
        with about(stage):
            train.submit_config(config, Intent.TRAIN, dry_run=False, gpu=None, force=False, new_code=False)
    try:
        now = run.wait()
    except KeyboardInterrupt:
        say(f"The job of stage {stage.name} goes on. To stop it: k3 stop {typed(run.dir)}")
        return False
    if now["state"] == "failed":
        raise K3Error(f"stage {stage.name} failed: {now['reason']}. See k3 why {typed(run.dir)}")
    say(f"{now['state']} at step {now['step']}")
    return now["state"] == "finished"


def _conclude(stages: Sequence[ChainStep]) -> None:
    from k3train.config.chain import ExportStep
    from k3train.workflows.chain.results import matches, results

    found = results(stages)
    rows = dict[str, str]()
    for name, result in found.items():
        figures = []
        for key in result.figures():
            moved = key in result.first and result.first != result.last
            figures.append(f"{key} " + (f"{result.first[key]:.2f} -> " if moved else "") + f"{result.last[key]:.2f}")
        rows[name] = ", ".join(figures) or "not validated"
    if rows:
        say("\nOn held-out data, from each stage's first validation to its last:")
        print_rows(rows)
    for match in matches(found):
        share = f"{match.ours / match.theirs:.0%} of" if match.theirs > 0 else "against"
        teacher = f"the {match.theirs:.2f} of its teacher, {match.teacher}"
        say(f"On the domain {match.domain}, {match.student} has {match.ours:.2f}: {share} {teacher}")
    last = stages[-1]
    prompt = last.prompt if isinstance(last, ExportStep) and last.prompt else None
    say(f"\nTo try it: k3 generate {typed(last.folder.path)} {shlex.quote(prompt) if prompt else 'PROMPT'}")
