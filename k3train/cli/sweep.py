"""``k3 sweep``: a grid or a ladder of runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from k3train.cli.common import Json, inform, print_json, print_table, say, shell_path, warn
from k3train.cli.train import Force, Gpu
from k3train.errors import EXIT_STOPPED, InputError, K3Error, some

if TYPE_CHECKING:
    from k3train.api import SubmitOptions
    from k3train.workflows.sweep.members import Member


def sweep(
    source: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A recipe, a config file, or a file with a grid or a ladder.")
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=A,B,...] [KEY=VALUE]...",
            help="The values to try, such as optim.lr=1e-3,3e-3, and the settings of all runs.",
        ),
    ] = None,
    dir: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Holds the runs. By default runs/CONFIG-sweep, or runs/FILE's name."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Repeat each run with the seeds 0 to N-1.")] = None,
    tokens_per_parameter: Annotated[
        str | None, typer.Option(metavar="N", help="Train each run on N tokens for each active parameter.")
    ] = None,
    slurm: Annotated[
        bool | None,
        typer.Option(
            "--slurm/--local",
            help="Submit all, or train them in turn here. By default, as before; at first, Slurm if there is sbatch.",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, and start none.")] = False,
    gpu: Gpu = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Check a grid of settings or a ladder of sizes, then start a run for each.

    \b
    A grid:    k3 sweep tiny optim.lr=1e-3,3e-3 --seeds 2
    A ladder:  k3 sweep tiny model.hidden_size=32,48,64,96 --tokens-per-parameter 2

    The same command again skips what has finished or is in the queue, and resumes the rest.
    """
    from k3train.api import SubmitOptions
    from k3train.config.sweep import TOKENS_PER_PARAMETER, read_sweep
    from k3train.workflows.sweep.members import folder_of, members_of
    from k3train.workflows.sweep.runner import belongs_on_slurm, check_members, check_own_engines

    length = [] if tokens_per_parameter is None else [f"{TOKENS_PER_PARAMETER}={tokens_per_parameter}"]
    spec = read_sweep(source, [*(words or ()), *length], seeds, dir)
    members = members_of(spec)
    if slurm is None:
        slurm = belongs_on_slurm(members)
    if json and not (slurm or dry_run):
        raise InputError("--json goes with --slurm or --dry-run, since training here prints its steps")
    if (gpu or force) and not slurm:
        raise InputError("--gpu and --force are for jobs on Slurm. Add --slurm, or leave them out.")
    if slurm:
        check_own_engines(members)
    to_start = [member for member in members if member.needs_start]
    options = SubmitOptions(gpu=gpu, force=force)
    warnings = check_members(spec, to_start, options, slurm=slurm)
    for warning in warnings:
        warn(warning)
    rows = {member.name: _row(member) for member in members}
    folder = folder_of(spec)
    if not json:
        _print_runs(list(rows.values()))
        where = "to submit to Slurm" if slurm else "to train here, in turn"
        say(f"{len(to_start)} of {len(members)} runs {where}, in {shell_path(folder)}")
    if slurm and not dry_run:
        for name, job in _submit(to_start, options, warnings).items():
            rows[name] |= {"state": "queued", "job_id": job}
    elif not dry_run:
        _train(to_start)
    if json:
        print_json({"dir": str(folder), "slurm": slurm, "runs": list(rows.values())})
    elif not dry_run:
        in_mlflow = f"; k3 ui {shell_path(members[0].run.path)}" if members[0].config.mlflow.enabled else ""
        say(f"To see the results: k3 compare {shell_path(folder)}{in_mlflow}")


def _row(member: Member) -> dict[str, Any]:
    from k3train.config.flops import parameters
    from k3train.config.phases import tokens_between
    from k3train.workflows.compare.results import training_flops

    config = member.config
    return {
        "name": member.name,
        "dir": config.run.dir,
        "state": member.state,
        "job_id": None,
        "active_parameters": parameters(config.model).active,
        "steps": config.train.steps,
        "tokens": None if config.rl.tasks else tokens_between(config),
        "flops": training_flops(config, config.train.steps),
    }


def _print_runs(rows: Sequence[dict[str, Any]]) -> None:
    from k3train.monitoring.format import amount

    lines = [("run", "state", "active", "steps", "tokens", "FLOPs")]
    for row in rows:
        work = (amount(row["tokens"]), f"{row['flops']:.2e}") if row["flops"] else ("-", "-")
        lines.append((row["name"], row["state"], amount(row["active_parameters"]), f"{row['steps']:,}", *work))
    print_table(lines, right=range(2, 6))


def _submit(members: Sequence[Member], options: SubmitOptions, warned: Sequence[str]) -> dict[str, str | None]:
    """Submits the runs, and returns their jobs by name. The warnings in `warned` are not repeated."""
    from k3train.workflows.sweep.runner import submit_member

    def warn_if_new(text: str) -> None:
        if not any(earlier.endswith(text) for earlier in warned):
            warn(text)

    jobs: dict[str, str | None] = {}
    for member in members:
        try:
            job = submit_member(member, options, warn_if_new)
        except K3Error:
            if jobs:
                inform(f"{len(jobs)} of {len(members)} are in the queue. The same command again submits the rest.")
            else:
                inform("Nothing was submitted. To train on this machine, add --local.")
            raise
        jobs[member.name] = job
        inform(f"submitted {member.name}" + (f" as job {job}" if job else ""))
    return jobs


def _train(members: Sequence[Member]) -> None:
    """Trains the runs in turn. One that fails does not keep the others from their turn."""
    from k3train.workflows.sweep.runner import train_member

    failed = []
    for number, member in enumerate(members, 1):
        say(f"== {member.name}, run {number} of {len(members)}")
        outcome = train_member(member, warn)
        if outcome == "stopped":
            say("To go on: run the same command again")
            raise typer.Exit(EXIT_STOPPED)
        if outcome == "failed":
            failed.append(member)
    if failed:
        path = failed[0].run.path
        raise K3Error(
            f"{len(failed)} of {len(members)} runs failed: {some(member.name for member in failed)}. "
            f"See k3 why {shell_path(path)}, and k3 compare {shell_path(path.parent)}"
        )
