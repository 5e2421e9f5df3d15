"""Checks a change of a live or queued run: as a resume is checked, and against what its job has fixed."""

from __future__ import annotations

import os
from contextlib import suppress

from k3train.checkpoint.store.base import Base
from k3train.checkpoint.store.resume_checks import check_continues, check_same_tokenizer
from k3train.config import Config
from k3train.config.deferred import MARKER, texts_in
from k3train.config.engine_layout import engine_nodes, started_replicas
from k3train.config.parallel_checks import check_layout, fit_to_ranks, world_size
from k3train.config.private import SHELL_KEYS, lies_under
from k3train.config.secrets import without_credentials
from k3train.config.serialize import as_dict, as_written
from k3train.data.sources import check_sources, data_warnings, named_sources, prepared
from k3train.errors import InputError, some
from k3train.launch.activity import RunActivity
from k3train.launch.benchmarks.job_config import check_side_job
from k3train.launch.config_warnings import config_warnings_for
from k3train.launch.engines.checks import check_on_this_machine, check_servers
from k3train.launch.memory_check import check_fit
from k3train.launch.slurm import user_code
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.launch.slurm.resources import node_gpus
from k3train.launch.supervisor.sidecars import check_mlflow_and_webhook
from k3train.launch.supervisor.topology import split_groups
from k3train.launch.validate import check_run
from k3train.orchestrator.pretrained_source import pretrained_if_readable
from k3train.rundir import RunDir
from k3train.rundir.changes import differing_settings, settings_of
from k3train.rundir.experiment import Intent
from k3train.rundir.lease import attempt_folder
from k3train.rundir.rollbacks import current_metrics_record

# What Slurm was asked for, and what the job's own processes have read or checked at their start. Each is a prefix.
_FIXED_KEYS = (
    "slurm.",
    "run.name",
    "train.device",
    "checkpoint.local_dir",
    "resilience.link_timeout_seconds",
    "resilience.lost_mount_seconds",
)


class NeedsNewJob(InputError):
    """A change that only a stop and a resume can make. The caller adds that command to the message."""


def changed_keys(old: Config, new: Config) -> list[str]:
    """Returns the settings that differ, each as ``section.field``."""
    return list(differing_settings(old, new)[1])


def fit_to_job(old: Config, new: Config) -> Config:
    """Returns `new` with the ``parallel.dp`` that uses the job's ranks. Raises `NeedsNewJob` if it needs another."""
    if fixed := [key for key in changed_keys(old, new) if key.startswith(_FIXED_KEYS)]:
        raise NeedsNewJob(f"a job cannot change {some(fixed)}")
    if (started_replicas(old), engine_nodes(old)) != (started_replicas(new), engine_nodes(new)):
        raise NeedsNewJob("a job cannot change rl.engine.replicas or rl.engine.nodes")
    uri = new.mlflow.uri
    if uri and new.was_typed("mlflow.uri") and uri != without_credentials(uri):
        raise NeedsNewJob("a password in mlflow.uri reaches a job only through its environment")
    try:
        return fit_to_ranks(new, world_size(old), "the run's job")
    except InputError as error:
        raise NeedsNewJob(str(error).rstrip(".")) from None


def check_change(old: Config, new: Config, now: RunActivity, *, gpu: str | None, force: bool) -> list[str]:
    """Raises `InputError` unless the job can go from `old` to `new`, which is fitted to it. Returns warnings."""
    run = RunDir(new.run.dir)
    keys = changed_keys(old, new)
    _check_private_values(run, old, new, now)
    if now.state != "queued":
        _check_steps_so_far(run, old, new)
    code = CodeSnapshot.of_last_job(run) if now.job else None
    warnings = _check_user_code(code, old, new) if code else []
    with user_code.importing_from(code.user_folder if code else None):
        if any(key.startswith(("mlflow.", "alerts.")) for key in keys):
            check_mlflow_and_webhook(new)
        warnings += _check_as_resume(new)
    if any(key.startswith("benchmarks.") for key in keys):
        check_side_job(new, on_slurm=now.job is not None)
    if not now.job:
        check_on_this_machine(new, world_size(new))
    elif started_replicas(new):
        check_servers(new, node_gpus(_without_unknown_options(new)))
    warnings += config_warnings_for(new)
    if now.job:
        ranks = world_size(new) // new.slurm.nodes
        warnings += split_groups(new.parallel, new.slurm.nodes, ranks)
        warnings += [] if force else check_fit(_without_unknown_options(new), ranks, gpu)
    if any(key.startswith(("data.", "stages")) for key in keys):
        warnings += [warning["reason"] for warning in data_warnings(new, pretrained_if_readable(new))]
        for _, path in named_sources(new):
            prepared(path)
    return warnings


def _check_as_resume(config: Config) -> list[str]:
    """Does `check_run`, as far as that needs none of a colleague's private values. Returns warnings."""
    texts = texts_in("", as_written(config))
    unknown = [key for key, text in texts.items() if MARKER.search(text) and not lies_under(key, SHELL_KEYS)]
    if not unknown:
        return check_run(config, Intent.RESUME).warnings
    if any(key.startswith("rl.") for key in unknown):
        check_layout(config)
    else:
        check_run(config, Intent.RESUME, in_job=True)
    return [f"{some(unknown)} is private to a colleague, so some checks are left to the job"]


def _check_steps_so_far(run: RunDir, old: Config, new: Config) -> None:
    """Checks `new` against the checkpoint that the live ranks will save, since the run may have none yet."""
    step = current_metrics_record(run).get("step", 0)
    if new.train.steps < step:
        raise InputError(f"train.steps={new.train.steps} is before step {step}, which the run has made. Use k3 stop.")
    state = {"step": step, "config": as_dict(old), **({"rl": {}} if old.rl.tasks else {})}
    if old.lora:  # The base is loaded, so its place and its values need no check.
        packed = bool(old.lora.packed_base)
        state |= Base(None, None, old.run.seed, old.model.initializer_range, old.train.dtype, packed, {}).as_state()
    try:
        check_continues(new, state)
        if not old.rl.tasks and named_sources(old) != named_sources(new):
            _check_tokenizer(old, new, step)
    except InputError as error:
        raise InputError(str(error).replace("has a checkpoint of step", "is at step")) from None


def _check_tokenizer(old: Config, new: Config, step: int) -> None:
    wanted = check_sources(new)
    used = None
    with suppress(InputError, OSError):  # The old data may be what has gone wrong.
        used = check_sources(old)
    if used:
        state = {"step": step, "tokenizer": {"name": used.name, "fingerprint": used.fingerprint}}
        check_same_tokenizer(state, wanted.name, wanted.fingerprint)


def _check_private_values(run: RunDir, old: Config, new: Config, now: RunActivity) -> None:
    """Refuses new private values for a colleague's job, which could not read this user's file of them."""
    has_started = now.attempt is not None and (now.job is None or now.attempt.job == now.job.id)
    if now.attempt and has_started:
        made_by_job = attempt_folder(run, now.attempt.number)
    else:
        made_by_job = max(run.path.glob("jobs/[0-9]*.json"))
    if made_by_job.stat().st_uid == os.geteuid():
        return
    known = set(MARKER.findall(str(as_dict(old))))
    private = [key for key, value in settings_of(new).items() if set(MARKER.findall(str(value))) - known]
    if new.alerts.webhook and new.alerts.webhook != old.alerts.webhook:
        private.append("alerts.webhook")
    if private:
        raise NeedsNewJob(f"{some(list(dict.fromkeys(private)))} stays private to you, and the job is a colleague's")


def _check_user_code(code: CodeSnapshot, old: Config, new: Config) -> list[str]:
    """Refuses classes of the user's whose modules the job's copy of the code lacks. Returns warnings."""
    if new.plugin_classes == old.plugin_classes:
        return []
    found = user_code.collect(new.plugin_classes, code.user_folder)
    if missing := [str(path) for path in found.files if not os.path.lexists(code.user_folder / path)]:
        raise NeedsNewJob(f"the job's copy of your code lacks {some(missing)}")
    return found.warnings


def _without_unknown_options(config: Config) -> Config:
    """Returns the config without those Slurm settings that are a colleague's private values, or need variables."""
    try:
        config.slurm.resolved()
    except InputError:
        return config.replace(slurm={"setup": (), "options": {}, "srun_options": {}})
    return config
