"""Checks the runs of a sweep, and starts them on Slurm or on this machine."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import replace

from k3train.api import Notify, SubmitOptions, Submitted, fit_to_environment, submit_to_slurm
from k3train.checkpoint.store.pretrained import load_config
from k3train.config.serialize import as_written, flatten
from k3train.config.sweep import Sweep
from k3train.errors import InputError, K3Error, some
from k3train.launch.config_warnings import config_warnings_for
from k3train.launch.job_environment import JobEnvironment
from k3train.launch.supervisor.sidecars import check_mlflow_and_webhook
from k3train.launch.validate import check_run
from k3train.rundir.experiment import Intent
from k3train.rundir.jobs import last_job
from k3train.workflows.local_run import train_to_end
from k3train.workflows.sweep.members import NEW, Member, errors_naming


def belongs_on_slurm(members: Sequence[Member]) -> bool:
    """Returns whether the sweep ran on Slurm before or, for a new one, whether this machine can submit jobs."""
    started = [member for member in members if member.state != NEW]
    return any(last_job(member.run) for member in started) if started else bool(shutil.which("sbatch"))


def check_members(sweep: Sweep, members: Sequence[Member], options: SubmitOptions, *, slurm: bool) -> list[str]:
    """Checks each run as its start would, and changes nothing. Returns each warning once, with its runs' names."""
    if JobEnvironment.inherited():
        raise InputError("k3 sweep starts each run's ranks itself. Run it once, without torchrun or srun.")
    names_by_warning: dict[str, list[str]] = {}
    for member in members:
        warnings = _dropped_model_settings(sweep, member)
        with errors_naming(member.name):
            if slurm:
                submit_to_slurm(member.config, Intent.TRAIN, replace(options, dry_run=True), warnings.append)
            else:
                fitted, _ = fit_to_environment(member.config)
                check_mlflow_and_webhook(fitted)
                check_run(fitted)
                warnings += config_warnings_for(member.config)
        for warning in warnings:
            names_by_warning.setdefault(warning, []).append(member.name)
    return [
        warning if len(names) == len(members) else f"{some(names, 3)}: {warning}"
        for warning, names in names_by_warning.items()
    ]


def check_own_engines(members: Sequence[Member]) -> None:
    """Refuses runs that would sample on one server at the same time, since each gives it its own weights."""
    users: dict[str, str] = {}
    for member in members:
        for url in member.config.rl.engine.urls if member.config.rl.tasks and member.state != "finished" else ():
            if users.setdefault(url, member.name) != member.name:
                raise InputError(
                    f"the runs {users[url]} and {member.name} would replace each other's weights on {url}. Let each "
                    "job start its own servers with rl.engine.replicas, or train the runs in turn with --local."
                )


def _dropped_model_settings(sweep: Sweep, member: Member) -> list[str]:
    """Warns if a preset on an axis has replaced model settings of the config file, as any later preset does."""
    if "model.preset" not in sweep.varied_keys:
        return []
    given = {setting.key for setting in (*sweep.settings, *sweep.overrides)} | sweep.varied_keys
    values = flatten(as_written(member.config))
    keys = [key for key in values if key.startswith("model.") and key not in given and member.config.was_typed(key)]
    if not keys:
        return []
    in_file = flatten(as_written(load_config(sweep.config, ["data.sources=[unused]"])))
    dropped = [key for key in keys if in_file.get(key) != values[key]]
    advice = "To keep them, give them to k3 sweep or in the sweep's file"
    return [f"model.preset replaces these settings of {sweep.config}: {some(dropped)}. {advice}"] if dropped else []


def submit_member(member: Member, options: SubmitOptions, warn: Notify) -> str | None:
    """Submits a run, and returns its job's id, or None if the run's own copy of k3train has submitted it."""
    with errors_naming(member.name):
        result = submit_to_slurm(member.config, Intent.TRAIN, options, warn)
    return result.job_id if isinstance(result, Submitted) else None


def train_member(member: Member, warn: Notify) -> str:
    """Trains a run on this machine, and returns ``finished``, ``stopped`` or ``failed``. A failure is a warning."""
    try:
        return "finished" if train_to_end(member.config, lambda _: None) else "stopped"
    except K3Error as error:
        warn(f"{member.name} failed: {error}")
        return "failed"
