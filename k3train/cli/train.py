"""``k3 train``, ``k3 submit``, ``k3 resume`` and ``k3 config``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from k3train.cli.common import ConfigName, Json, Overrides, inform, print_fields, print_json, say, shell_path, warn
from k3train.errors import EXIT_STOPPED

if TYPE_CHECKING:
    from k3train.api import SubmitOutput, Submitted, Trained

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check, print the batch script, and submit nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Submit even a job that does not fit its GPUs or nodes.")]
NewCode = Annotated[
    bool,
    typer.Option(
        "--new-code", help="On Slurm, run this k3train and your modules as they are now, not the run's own copy."
    ),
]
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
    from k3train.api import run_locally
    from k3train.checkpoint.store.pretrained import load_config
    from k3train.rundir.experiment import Intent

    report_training(run_locally(load_config(config, overrides or ()), Intent.TRAIN, warn))


def submit(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    gpu: Gpu = None,
    force: Force = False,
    new_code: NewCode = False,
) -> None:
    """Check a config, and that the job fits its GPUs, then submit it to Slurm."""
    from k3train.api import SubmitOptions, submit_to_slurm
    from k3train.checkpoint.store.pretrained import load_config
    from k3train.rundir.experiment import Intent

    options = SubmitOptions(dry_run=dry_run, gpu=gpu, force=force, new_code=new_code)
    report_submission(submit_to_slurm(load_config(config, overrides or ()), Intent.TRAIN, options, warn, inform))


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
    from k3train.api import AlreadyFinished, SubmitOptions, Trained, adopt_run, resume_run
    from k3train.checkpoint.store.catalog import is_remote_folder
    from k3train.rundir import RunDir

    options = SubmitOptions(dry_run=dry_run, gpu=gpu, force=force, new_code=new_code)
    if is_remote_folder(run):
        result = adopt_run(run, overrides or (), options, warn, inform, slurm=slurm, new_data=new_data)
    else:
        result = resume_run(RunDir.open(run), overrides or (), options, warn, inform, slurm=slurm, new_data=new_data)
    if isinstance(result, AlreadyFinished):
        path = shell_path(RunDir(run).path)
        say(f"it finished at step {result.step}. To go further: k3 resume {path} train.steps=N")
    elif isinstance(result, Trained):
        report_training(result)
    else:
        report_submission(result)


def config(
    config: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="A YAML file, a recipe or a run.")] = None,
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Print a config with every default filled in, or list the recipes."""
    from k3train.config import recipes
    from k3train.config.flops import parameters
    from k3train.config.serialize import as_written, as_yaml
    from k3train.workflows.config_source import load_config_or_run

    if config is None:
        if json:
            print_json(recipes())
        else:
            print_fields(recipes())
        return
    loaded = load_config_or_run(config, overrides or (), needs_data=False)
    if json:
        print_json(as_written(loaded))
    else:
        counts = parameters(loaded.model)
        mtp = f", and {counts.mtp:,} in the MTP layer" if counts.mtp else ""
        say(f"# {counts.total:,} parameters, {counts.active:,} of them active{mtp}")
        if not (loaded.data.sources or loaded.rl.tasks):
            say("# To train it, set data.sources.")
        say(as_yaml(loaded).rstrip())


def report_training(result: Trained) -> None:
    """Prints what to do next, and exits with `EXIT_STOPPED` if the run was stopped before its last step."""
    run = shell_path(result.config.run.dir)
    if result.is_rank_zero:
        if result.stopped:
            say(f"To go on: k3 resume {run}")
        elif result.config.mlflow.enabled:
            say(f"To see it in MLflow: k3 ui {run}")
        else:
            say(f"To see its curves: k3 report {run}")
    if result.stopped:
        raise typer.Exit(EXIT_STOPPED)


def report_submission(result: Submitted | SubmitOutput) -> None:
    """Prints the job's size and how to watch it; or, after a dry run, its batch script."""
    from k3train.api import SubmitOutput
    from k3train.config.engine_layout import engine_nodes

    if isinstance(result, SubmitOutput):
        print(result.text, end="")
        return
    slurm = result.config.slurm
    run = shell_path(result.config.run.dir)
    hardware = f"{result.gpus_per_node} GPUs a node" if result.gpus_per_node else "CPUs"
    size = f"{slurm.nodes} x {result.ranks_per_node}"
    spares = f", with {slurm.spare_nodes} to spare" if slurm.spare_nodes else ""
    engines = f", {engine_nodes(result.config)} more nodes for engines" if engine_nodes(result.config) else ""
    limit = f"{slurm.time} min" if slurm.time.isdigit() else slurm.time
    curves = "ui" if result.config.mlflow.enabled else "report"
    say(f"submitted job {result.job_id}: {size} ranks on {hardware}{engines}{spares}, limit {limit}")
    say(f"To watch it: k3 status {run}; k3 logs {run}; k3 {curves} {run}")
