"""``k3 chain``: several runs, one after the other.

What the code calls a step (`ChainStep`) is a whole training run or export, not an optimizer step. Messages and the YAML
file call it a stage.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from k3train.cli import checkpoint, train
from k3train.cli.common import inform, print_fields, say, shell_path, warn
from k3train.errors import EXIT_STOPPED, K3Error

if TYPE_CHECKING:
    from k3train.config.chain import ChainStep, TrainStep
    from k3train.workflows.chain.results import StepScore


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
    from k3train.workflows.chain.checks import check_steps, predict_configs, unfinished_steps
    from k3train.workflows.chain.runner import load_steps

    overrides = list(words or ())
    file = None
    if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])):
        file = overrides.pop(0)
    steps = load_steps(file, dir, overrides, until)
    configs = predict_configs(steps)
    to_do = steps if dry_run else unfinished_steps(steps, configs, warn)
    check_steps(to_do, configs, slurm=slurm)
    if dry_run:
        for step in steps:
            say(shlex.join(["k3", *_command_of(step, slurm)]))
        return
    for number, step in enumerate(steps, 1):
        say(f"== {step.name}, stage {number} of {len(steps)}" + ("" if step in to_do else ": finished earlier"))
        if step in to_do and not _run_step(step, slurm):
            say("To go on: run the same command again")
            raise typer.Exit(EXIT_STOPPED)
    _print_results(steps)


def _relative_folder(step: ChainStep) -> str:
    """Returns the step's folder as `shell_path` does, but without quotes."""
    return shlex.split(shell_path(step.folder.path))[0]


def _command_of(step: ChainStep, slurm: bool) -> list[str]:
    """Returns the arguments of the ``k3`` command that would do this step alone."""
    from k3train.config.chain import ExportStep, TrainStep

    if isinstance(step, TrainStep):
        return step.words("submit" if slurm else "train")
    assert isinstance(step, ExportStep)
    return ["checkpoint", "export", step.source, "--out", _relative_folder(step), "--format", step.format]


def _run_step(step: ChainStep, slurm: bool) -> bool:
    """Runs one training run or export of the chain, and returns whether the chain should go on."""
    from k3train.config.chain import ExportStep, TrainStep
    from k3train.workflows.chain.checks import errors_naming
    from k3train.workflows.chain.runner import run_step_locally, submit_step

    if isinstance(step, ExportStep):
        with errors_naming(step):
            checkpoint.export(step.source, _relative_folder(step), checkpoint.Format(step.format))
        return True
    assert isinstance(step, TrainStep)
    if not slurm:
        return run_step_locally(step, warn)
    if submitted := submit_step(step, warn, inform):
        train.report_submission(submitted)
    return _wait_for_job(step)


def _wait_for_job(step: TrainStep) -> bool:
    """Waits for a step's Slurm job, and returns whether it finished. Ctrl-C ends the wait, and not the job."""
    from k3train.api import Run

    run = Run(step.folder.path)
    try:
        now = run.wait()
    except KeyboardInterrupt:
        say(f"The job of stage {step.name} goes on. To stop it: k3 stop {shell_path(run.dir)}")
        return False
    if now["state"] == "failed":
        raise K3Error(f"stage {step.name} failed: {now['reason']}. See k3 why {shell_path(run.dir)}")
    say(f"{now['state']} at step {now['step']}")
    return now["state"] == "finished"


def _print_results(steps: Sequence[ChainStep]) -> None:
    """Prints each step's validation metrics, each student beside its teachers, and a command to try the last model."""
    from k3train.config.chain import ExportStep
    from k3train.workflows.chain.results import compare_with_teachers, step_scores

    scores = step_scores(steps)
    if scores:
        say("\nOn held-out data, from each stage's first validation to its last:")
        print_fields({name: _score_text(score) for name, score in scores.items()})
    for pair in compare_with_teachers(scores):
        share = f"{pair.student_reward / pair.teacher_reward:.0%} of" if pair.teacher_reward > 0 else "against"
        teacher = f"the {pair.teacher_reward:.2f} of its teacher, {pair.teacher}"
        say(f"On the domain {pair.domain}, {pair.student} has {pair.student_reward:.2f}: {share} {teacher}")
    last = steps[-1]
    prompt = shlex.quote(last.prompt) if isinstance(last, ExportStep) and last.prompt else "PROMPT"
    say(f"\nTo try it: k3 generate {shell_path(last.folder.path)} {prompt}")


def _score_text(score: StepScore) -> str:
    parts = []
    for name in score.main_metrics():
        has_changed = name in score.first and score.first != score.last
        before = f"{score.first[name]:.2f} -> " if has_changed else ""
        parts.append(f"{name} {before}{score.last[name]:.2f}")
    return ", ".join(parts) or "not validated"
