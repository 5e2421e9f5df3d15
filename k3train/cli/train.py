"""Commands that take a config."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from k3train.checkpoint.store.pretrained import load_run_config
from k3train.cli.common import ConfigName, Json, Overrides, print_json, print_rows, say, typed, warn
from k3train.errors import EXIT_STOPPED

if TYPE_CHECKING:
    from k3train.config import Config
    from k3train.rundir.experiment import Intent

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check, print the batch script, and submit nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Submit even a job that does not fit its GPUs or nodes.")]
NewCode = Annotated[bool, typer.Option("--new-code", help="On Slurm, run this k3train instead of the run's own copy.")]
NewData = Annotated[bool, typer.Option("--new-data", help="Accept data that has changed under its path.")]
Gpu = Annotated[
    str | None,
    typer.Option(
        metavar="KIND", help="The GPUs that it will get: h100, h200, b200 or gb200. By default, what Slurm says."
    ),
]


def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train on this machine, resuming if run.dir holds the same experiment.

    Under torchrun or srun, join that job as one rank.
    """
    from k3train.checkpoint.store.pretrained import load_config
    from k3train.rundir.experiment import Intent

    _train(load_config(config, overrides or ()), Intent.TRAIN)


def submit(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    gpu: Gpu = None,
    force: Force = False,
    new_code: NewCode = False,
) -> None:
    """Check a config, and that the job fits its GPUs, then submit it to Slurm."""
    from k3train.checkpoint.store.pretrained import load_config
    from k3train.rundir.experiment import Intent

    submit_config(load_config(config, overrides or ()), Intent.TRAIN, dry_run, gpu, force, new_code)


def resume(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or a checkpoint.remote to take over.")],
    overrides: Overrides = None,
    slurm: Annotated[bool | None, typer.Option("--slurm/--local", help="By default, where it last ran.")] = None,
    dry_run: DryRun = False,
    gpu: Gpu = None,
    force: Force = False,
    new_code: NewCode = False,
    new_data: NewData = False,
) -> None:
    """Continue a run from its saved config and newest checkpoint."""
    from k3train.api import accepting_new_data, adopted_config, resumed_config
    from k3train.checkpoint.store.catalog import is_remote_folder
    from k3train.oncall.status import status
    from k3train.rundir import RunDir
    from k3train.rundir.experiment import Intent
    from k3train.rundir.jobs import last_job

    if is_remote_folder(run):
        intent = Intent.ADOPT
        config = adopted_config(run, overrides or (), warn)
        on_slurm = bool(slurm or dry_run)
    else:
        intent = Intent.RESUME
        folder = RunDir.open(run)
        config = resumed_config(folder, overrides or ())
        on_slurm = dry_run or (last_job(folder) is not None if slurm is None else slurm)
        if on_slurm and not overrides and (now := status(folder))["state"] == "finished":
            say(f"it finished at step {now['step']}. To go further: k3 resume {typed(folder.path)} train.steps=N")
            return
        # An unchanged job has been let through before.
        force = force or not (overrides or gpu or last_job(folder) is None)
    with accepting_new_data(config, dry_run=dry_run) if new_data else nullcontext():
        if on_slurm:
            submit_config(config, intent, dry_run, gpu, force, new_code)
        else:
            _train(config, intent)


def config(
    config: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="A YAML file, a recipe or a run.")] = None,
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Print a config with every default filled in, or list the recipes."""
    from k3train.checkpoint.store.pretrained import load_config
    from k3train.config import recipes
    from k3train.config.flops import parameters
    from k3train.config.serialize import as_written, as_yaml
    from k3train.rundir import RunDir

    if config is None:
        (print_json if json else print_rows)(recipes())
        return
    is_run = config not in recipes() and RunDir(config).exists()
    loaded = load_run_config(RunDir.open(config), overrides or ()) if is_run else load_config(config, overrides or ())
    if json:
        print_json(as_written(loaded))
    else:
        counts = parameters(loaded.model)
        mtp = f", and {counts.mtp:,} in the MTP layer" if counts.mtp else ""
        say(f"# {counts.total:,} parameters, {counts.active:,} of them active{mtp}\n{as_yaml(loaded).rstrip()}")


def warn_before_start(config: Config, *, adopts: bool = False) -> None:
    from k3train.launch.config_warnings import cautions

    for message in cautions(config, adopts=adopts):
        _warn(message)


def _warn(message: str) -> None:
    warn(f"warning: {message}")


def _train(config: Config, intent: Intent) -> None:
    from k3train.api import train_here
    from k3train.launch.job_environment import JobEnvironment
    from k3train.rundir.experiment import Intent

    if leads := (JobEnvironment.inherited() or JobEnvironment.local(1)).leads:
        warn_before_start(config, adopts=intent == Intent.ADOPT)
    outcome = train_here(config, intent)
    run = typed(config.run.dir)
    if leads:
        say(f"To go on: k3 resume {run}" if outcome == "stopped" else f"To see it in MLflow: k3 ui {run}")
    if outcome == "stopped":
        raise typer.Exit(EXIT_STOPPED)


def submit_config(config: Config, intent: Intent, dry_run: bool, gpu: str | None, force: bool, new_code: bool) -> None:
    from k3train.launch.memory_check import check_fit
    from k3train.launch.slurm.submit import Submission
    from k3train.rundir.experiment import Intent

    submission = Submission(config, intent, new_code=new_code)
    for preview in submission.previews:
        warn(preview)
    warn_before_start(config, adopts=intent == Intent.ADOPT)
    tight = [] if force else check_fit(submission.config, submission.ranks_per_node, gpu)
    for message in (*submission.warnings, *tight):
        _warn(message)
    if submission.own_code:
        print(submission.hand_over(_warn, dry_run=dry_run), end="")
        return
    if dry_run:
        print(submission.script(), end="")
        return
    job = submission.submit(_warn)
    slurm = config.slurm
    run = typed(config.run.dir)
    hardware = f"{submission.gpus} GPUs a node" if submission.gpus else "CPUs"
    size = f"{slurm.nodes} x {submission.ranks_per_node}"
    spares = f", with {slurm.spare_nodes} to spare" if slurm.spare_nodes else ""
    limit = f"{slurm.time} min" if slurm.time.isdigit() else slurm.time
    say(f"submitted job {job}: {size} ranks on {hardware}{spares}, limit {limit}")
    say(f"To watch it: k3 status {run}; k3 logs {run}; k3 ui {run}")
