"""``k3 branch``."""

from __future__ import annotations

from typing import Annotated

import typer

from k3train.cli.common import Overrides, Step, byte_progress, inform, warn
from k3train.cli.train import DryRun, Force, Gpu, NewCode, NewData, report_submission, report_training


def branch(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run directory, its checkpoint.remote, or its rolled-back-N.")
    ],
    overrides: Overrides = None,
    step: Step = None,
    slurm: Annotated[bool | None, typer.Option("--slurm/--local", help="By default, where RUN last ran.")] = None,
    dry_run: DryRun = False,
    gpu: Gpu = None,
    force: Force = False,
    new_code: NewCode = False,
    new_data: NewData = False,
) -> None:
    """Start a new run from a checkpoint, with its optimizer state and data position.

    As in: k3 branch runs/first --step 1000 run.dir=runs/second optim.lr=1e-4
    """
    from k3train.api import SubmitOptions, Trained, branch_run

    options = SubmitOptions(dry_run=dry_run, gpu=gpu, force=force, new_code=new_code)
    _, result = branch_run(
        run, step, overrides or (), options, warn, inform, byte_progress, slurm=slurm, new_data=new_data
    )
    if isinstance(result, Trained):
        report_training(result)
    else:
        report_submission(result)
