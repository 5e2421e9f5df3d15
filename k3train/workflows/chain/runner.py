"""Reads a chain, and runs its training steps on this machine or on Slurm.

A step here is one whole training run or export of ``k3 chain``. Chain files and messages call it a stage.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from k3train.api import Notify, Run, SubmitOptions, SubmitOutput, Submitted, submit_to_slurm
from k3train.config.chain import BUILTIN_FOLDER, ChainStep, TrainStep, read_chain
from k3train.errors import InputError, did_you_mean
from k3train.launch.activity import ACTIVE
from k3train.launch.job_environment import JobEnvironment
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from k3train.workflows.chain.checks import errors_naming, load_step_config
from k3train.workflows.local_run import train_to_end


def load_steps(file: str | None, folder: str | None, overrides: Sequence[str], until: str | None) -> list[ChainStep]:
    """Returns the steps of a chain file, or of the built-in chain, up to and including the one named `until`."""
    if not folder:
        folder = f"runs/{os.path.splitext(os.path.basename(file))[0]}" if file else BUILTIN_FOLDER
    steps = read_chain(file, folder, overrides)
    if until:
        names = [step.name for step in steps]
        if until not in names:
            raise InputError(f"--until {until} is not one of {', '.join(names)}.{did_you_mean(until, names)}")
        steps = steps[: names.index(until) + 1]
    if JobEnvironment.inherited():
        raise InputError("k3 chain starts each stage's ranks itself. Run it once, without torchrun or srun.")
    return steps


def run_step_locally(step: TrainStep, warn: Notify) -> bool:
    """Trains a step on this machine, and returns whether the chain should go on."""
    config = load_step_config(step)
    with errors_naming(step):
        return train_to_end(config, warn)


def submit_step(step: TrainStep, warn: Notify, inform: Notify) -> Submitted | SubmitOutput | None:
    """Submits a step to Slurm. Returns None if its job from an earlier ``k3 chain`` is still queued or running."""
    has_started = RunDir(step.folder.path).config_file.is_file()
    if has_started and Run(step.folder.path).status()["state"] in ACTIVE:
        return None
    config = load_step_config(step)
    with errors_naming(step):
        return submit_to_slurm(config, Intent.TRAIN, SubmitOptions(), warn, inform)
