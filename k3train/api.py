"""The Python API: `train`, `submit`, and `Run`, a handle on a run directory.

Every start of a run goes through one of five functions here: `run_locally`, `submit_to_slurm`, `resume_run`,
`adopt_run` and `branch_run`. They are not public. The public functions and the ``k3`` commands both call them, and
differ only in how they show warnings and results.
"""

from __future__ import annotations

import inspect
import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.fingerprints import accepting
from k3train.checkpoint.store.pretrained import load_run_config, override_run_config
from k3train.checkpoint.store.remote import RemoteTier
from k3train.checkpoint.store.tiers import newest_state
from k3train.config import Config
from k3train.config.loader import with_overrides
from k3train.config.parallel_checks import fit_to_ranks, world_size
from k3train.errors import InputError
from k3train.launch.job_environment import JobEnvironment
from k3train.oncall import control
from k3train.oncall.status import status
from k3train.optim.lr_schedule import schedules_of
from k3train.rundir import RunDir, changes
from k3train.rundir.experiment import Intent
from k3train.rundir.jobs import last_job
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.salvage import find_run
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.launch.branch.folder import Progress

Notify = Callable[[str], None]


@dataclass(frozen=True)
class SubmitOptions:
    """The flags of ``k3 submit``, which ``k3 resume`` takes too."""

    dry_run: bool = False  # Check the job and return its batch script, but submit nothing.
    gpu: str | None = None  # The kind of GPU that the job will get, for a cluster where Slurm does not say.
    force: bool = False  # Skip the check that the job fits its GPUs and nodes.
    new_code: bool = False  # Take a new snapshot of k3train and the user's modules, in place of the run's own.


@dataclass(frozen=True)
class Trained:
    """The result of training on this machine, or as one rank of a torchrun or srun job."""

    config: Config
    stopped: bool  # It was stopped before its last step, and can be resumed.
    is_rank_zero: bool  # False in the other processes of a torchrun or srun job, which should print nothing.


@dataclass(frozen=True)
class Submitted:
    """A job that is now in Slurm's queue."""

    config: Config
    job_id: str
    gpus_per_node: int
    ranks_per_node: int


@dataclass(frozen=True)
class SubmitOutput:
    """Text to show as it is: a dry run's batch script, or what the run's own code snapshot printed as it submitted."""

    text: str


@dataclass(frozen=True)
class AlreadyFinished:
    """The result of resuming a finished run on Slurm with no change. No job was submitted."""

    step: int


StartResult = Trained | Submitted | SubmitOutput | AlreadyFinished


class Run:
    """A handle on a run directory. It works whoever started the run, and wherever it runs."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self._run = RunDir(dir)

    def __repr__(self) -> str:
        return f"Run({str(self._run)!r})"

    @property
    def dir(self) -> Path:
        """The run directory."""
        return self._run.path

    def status(self) -> dict[str, Any]:
        """Returns the run's status, as ``k3 status --json`` prints it."""
        return status(find_run(self.dir))

    def metrics(self) -> list[dict[str, Any]]:
        """Returns one record of ``metrics.jsonl`` for each step, in order.

        A step that was re-run after a restart has its last record. Steps that a rollback has undone are left out.
        """
        run = RunDir.open(self.dir)
        records: list[dict[str, Any]] = []
        for record in filter(RollbackHistory.of(run).contains, run.metrics.entries()):
            while records and records[-1]["step"] >= record["step"]:
                records.pop()
            records.append(record)
        return records

    def rollouts(self, step: int | None = None, *, all_attempts: bool = False) -> Iterator[dict[str, Any]]:
        """Yields the dumped rollouts (``rl.dump_rollouts``) of `step` or of all steps, as ``k3 rollouts`` does.

        Those of steps that were re-run, rolled back or not finished come only with `all_attempts`.
        """
        from k3train.rundir.rollout_dump import read_dump

        return read_dump(RunDir.open(self.dir), _warn_caller, step=step, all_attempts=all_attempts)

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits until the run has finished, stopped or failed, and returns its status.

        Raises `TimeoutError` after `timeout` seconds.
        """
        return control.wait(find_run(self.dir), timeout)

    def stop(self) -> dict[str, Any]:
        """Makes the run save and stay stopped, waits for that, and returns its status."""
        return control.stop(find_run(self.dir), None)

    def change(
        self, overrides: Iterable[str] = (), *, now: bool = False, gpu: str | None = None, force: bool = False
    ) -> dict[str, Any]:
        """Changes settings of the live or queued run at its next save, in the same job, as ``k3 change`` does.

        It returns what ``k3 change --json`` prints. With `now`, a live run saves at the end of its step, and the call
        waits for a step with the change. Raises `ValueError` if the change is refused, and another exception if the
        ranks cannot start with it. `gpu` and `force` are those of `submit`.
        """
        from k3train.oncall import change

        run = RunDir.open(self.dir)
        settings = [overrides] if isinstance(overrides, str) else list(overrides)
        answer = change.request(run, settings, resumed_config, _warn_caller, now=now, gpu=gpu, force=force)
        return change.wait(run, answer["id"], None) if now and answer["id"] and answer["state"] != "queued" else answer

    def cancel_changes(self) -> dict[str, Any]:
        """Withdraws the pending changes, as ``k3 change --cancel`` does."""
        from k3train.oncall import change

        return change.cancel(RunDir.open(self.dir), _warn_caller)

    def resume(
        self,
        overrides: Iterable[str] = (),
        *,
        slurm: bool | None = None,
        gpu: str | None = None,
        force: bool = False,
        new_code: bool = False,
        new_data: bool = False,
    ) -> Run:
        """Continues the run from its saved config and newest checkpoint, as ``k3 resume`` does.

        `overrides` are ``key=value`` settings. `slurm` says where to run: by default, where the run last ran. On this
        machine the call blocks as `train` does, and on Slurm it returns at once as `submit` does. `new_data` accepts
        data that has changed under its path. The other arguments are those of `submit`.
        """
        options = SubmitOptions(gpu=gpu, force=force, new_code=new_code)
        result = resume_run(RunDir.open(self.dir), overrides, options, _warn_caller, slurm=slurm, new_data=new_data)
        if isinstance(result, AlreadyFinished):
            _warn_caller(f"{self.dir} finished at step {result.step}. To go further, resume it with train.steps=N")
        return self

    def branch(
        self,
        overrides: Iterable[str],
        *,
        step: int | None = None,
        slurm: bool | None = None,
        gpu: str | None = None,
        force: bool = False,
        new_code: bool = False,
        new_data: bool = False,
    ) -> Run:
        """Starts a new run from the checkpoint of `step`, by default the newest, as ``k3 branch`` does. Returns it.

        `overrides` must have the new ``run.dir``. The other arguments are those of `resume`.
        """
        options = SubmitOptions(gpu=gpu, force=force, new_code=new_code)
        config, _ = branch_run(str(self._run), step, overrides, options, _warn_caller, slurm=slurm, new_data=new_data)
        return Run(config.run.dir)


def train(config: Config) -> Run:
    """Trains in new processes on this machine until the run finishes or is stopped.

    It continues from the newest checkpoint if there is one. A ``run.dir`` that holds another experiment is refused:
    use `Run.resume` to change a run on purpose. Raises `ValueError` for bad input, and another exception if the run
    fails.
    """
    run_locally(config, Intent.TRAIN, _warn_caller)
    return Run(config.run.dir)


def submit(config: Config, *, gpu: str | None = None, force: bool = False, new_code: bool = False) -> Run:
    """Checks the config, submits it to Slurm and returns at once.

    Raises `ValueError` for bad input, and, unless `force` is set, for a job that does not fit its GPUs. `gpu` names
    their kind where Slurm does not. A run that has trained on Slurm keeps its snapshot of k3train and of the user's
    modules, unless `new_code` is set.
    """
    submit_to_slurm(config, Intent.TRAIN, SubmitOptions(gpu=gpu, force=force, new_code=new_code), _warn_caller)
    return Run(config.run.dir)


def _warn_caller(message: str) -> None:
    """Issues a Python warning that points at the line which called into k3train."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame and frame.f_globals.get("__name__", "").startswith("k3train."):
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, stacklevel=stacklevel)


def run_locally(config: Config, intent: Intent, warn: Notify) -> Trained:
    """Trains on this machine, or as one rank of the torchrun or srun job that started this process.

    `intent` says whether the user asked to train, resume or adopt, which decides what may differ from the run that the
    directory already holds.
    """
    from k3train.launch.config_warnings import config_warnings_for
    from k3train.launch.supervisor.local_launcher import LocalLauncher, follow
    from k3train.launch.supervisor.supervisor import Supervisor

    fitted, job_env = fit_to_environment(config)
    if job_env.leads:  # Rank 0 runs the supervisor. Any other task of the job only runs an agent under it.
        for message in config_warnings_for(config, adopts=intent == Intent.ADOPT):
            warn(message)
        outcome = Supervisor(fitted, LocalLauncher(job_env), intent=intent).run()
    else:
        outcome = follow(job_env, Path(fitted.run.dir), fitted.parallel.timeout_seconds)
    return Trained(config, stopped=outcome == "stopped", is_rank_zero=job_env.leads)


def submit_to_slurm(
    config: Config, intent: Intent, options: SubmitOptions, warn: Notify, inform: Notify | None = None
) -> Submitted | SubmitOutput:
    """Checks a job and submits it to Slurm. `inform` gets the previews of the data that the run will train on.

    A run that is pinned to a snapshot of another k3train version is submitted by that snapshot instead.
    """
    from k3train.launch.config_warnings import config_warnings_for
    from k3train.launch.memory_check import check_fit
    from k3train.launch.slurm.submit import Submission

    submission = Submission(config, intent, new_code=options.new_code)
    if inform:
        for preview in submission.previews:
            inform(preview)
    for message in config_warnings_for(config, adopts=intent == Intent.ADOPT):
        warn(message)
    memory_warnings = [] if options.force else check_fit(submission.config, submission.ranks_per_node, options.gpu)
    for message in (*submission.warnings, *memory_warnings):
        warn(message)
    if submission.own_code:
        return SubmitOutput(submission.hand_over(warn, dry_run=options.dry_run))
    if options.dry_run:
        return SubmitOutput(submission.script())
    return Submitted(config, submission.submit(warn), submission.gpus, submission.ranks_per_node)


def resume_run(
    run: RunDir,
    overrides: Iterable[str],
    options: SubmitOptions,
    warn: Notify,
    inform: Notify | None = None,
    *,
    slurm: bool | None,
    new_data: bool,
) -> StartResult:
    """Continues a run from its saved config. If `slurm` is None, it runs where it last ran."""
    overrides = list(overrides)
    config = resumed_config(run, overrides)
    if slurm is None:
        slurm = last_job(run) is not None
    if not (overrides or changes.pending(run)) and (slurm or options.dry_run):
        now = status(run)
        if now["state"] == "finished":
            return AlreadyFinished(now["step"])
        if not options.gpu and last_job(run) is not None:
            options = replace(options, force=True)  # This job was submitted before, so skip the check that it fits.
    return _start(config, Intent.RESUME, options, warn, inform, slurm=slurm, new_data=new_data)


def adopt_run(
    url: str,
    overrides: Iterable[str],
    options: SubmitOptions,
    warn: Notify,
    inform: Notify,
    *,
    slurm: bool | None,
    new_data: bool,
) -> StartResult:
    """Takes over a ``checkpoint.remote`` folder, and continues its run in a new run directory; by default, locally."""
    config = adopted_config(url, overrides, inform)
    return _start(config, Intent.ADOPT, options, warn, inform, slurm=bool(slurm), new_data=new_data)


def branch_run(
    parent: str,
    step: int | None,
    overrides: Iterable[str],
    options: SubmitOptions,
    warn: Notify,
    inform: Notify | None = None,
    progress: Progress | None = None,
    *,
    slurm: bool | None,
    new_data: bool,
) -> tuple[Config, Trained | Submitted | SubmitOutput]:
    """Makes a new run from a checkpoint of `parent`, and starts it. If `slurm` is None, it runs where that last ran."""
    from k3train.launch.branch.folder import BranchFolder
    from k3train.launch.branch.point import BranchPoint
    from k3train.launch.branch.settings import branch_config, changed_settings, warn_of_settings
    from k3train.launch.validate import check_run

    point = BranchPoint(parent, step, inform or warn)
    inherited, config = branch_config(point, [overrides] if isinstance(overrides, str) else list(overrides))
    config = _without_earlier_rewarm(config, inherited)
    joined = JobEnvironment.inherited()
    if joined and not joined.leads:  # Rank 0 makes the run directory.
        return config, run_locally(config, Intent.RESUME, warn)
    on_slurm = options.dry_run or (point.ran_on_slurm and not joined if slurm is None else slurm)
    changes = changed_settings(inherited, config)
    if point.ran_on_slurm and not (changes or options.gpu):
        options = replace(options, force=True)  # This job was submitted before, so skip the check that it fits.

    def check() -> None:
        with accepting_new_data(config, dry_run=True) if new_data else nullcontext():
            if on_slurm:
                submit_to_slurm(config, Intent.RESUME, replace(options, dry_run=True), lambda _: None)
            else:
                check_run(fit_to_environment(config)[0], Intent.RESUME)

    folder = BranchFolder(point, config, changes, warn)
    with folder.making(dry_run=options.dry_run):
        warn_of_settings(point, config, warn)
        folder.take_code(inherit=on_slurm and not options.new_code)
        if not options.dry_run:
            folder.take_checkpoint(check, inform, progress)
        with folder.checking() if options.dry_run else nullcontext():
            return config, _start(config, Intent.RESUME, options, warn, inform, slurm=on_slurm, new_data=new_data)


def _start(
    config: Config,
    intent: Intent,
    options: SubmitOptions,
    warn: Notify,
    inform: Notify | None,
    *,
    slurm: bool,
    new_data: bool,
) -> Trained | Submitted | SubmitOutput:
    with accepting_new_data(config, dry_run=options.dry_run) if new_data else nullcontext():
        if slurm or options.dry_run:
            return submit_to_slurm(config, intent, options, warn, inform)
        return run_locally(config, intent, warn)


def resumed_config(run: RunDir, overrides: Iterable[str]) -> Config:
    """Returns the config with which a run resumes: the saved one, with its pending changes and then `overrides`."""
    planned = changes.planned_config(run) if changes.pending(run) else None
    config = override_run_config(planned, overrides) if planned else load_run_config(run, overrides)
    if config.run.dir != str(run):
        command = shlex.join(["k3", "branch", str(run), f"run.dir={config.run.dir}"])
        raise InputError(f"run.dir cannot be changed by a resume. To go on in a new directory: {command}")
    return _without_earlier_rewarm(config, planned or run.saved_config())


def _without_earlier_rewarm(config: Config, saved: Config | None) -> Config:
    """Drops a saved ``optim.rewarm_steps`` if the schedule has changed, since it was meant for the old schedule."""
    # `was_typed` means that the user gave the key, and that it did not come from the saved config.
    if config.was_typed("optim.rewarm_steps") or (saved and schedules_of(saved) == schedules_of(config)):
        return config
    return config.replace(optim={"rewarm_steps": None})


def accepting_new_data(config: Config, *, dry_run: bool = False) -> AbstractContextManager[None]:
    """Returns a context in which the run accepts data that has changed under its configured paths (``--new-data``).

    The acceptance is kept afterwards, unless the start inside the block is refused or this is a `dry_run`. Only rank 0
    records it.
    """
    from k3train.data.sources import current_fingerprints

    if not (JobEnvironment.inherited() or JobEnvironment.local(1)).leads:
        return nullcontext()
    return accepting(RunDir(config.run.dir), current_fingerprints(config), keep=not dry_run)


def adopted_config(url: str, overrides: Iterable[str], warn: Callable[[str], None]) -> Config:
    """Returns the config for a run that takes over a remote folder: that of its newest checkpoint, with `overrides`."""
    remote = str(locate(url))
    saved = Catalog(url, warn).config()
    config = with_overrides(
        saved, overrides, find_state=lambda _: newest_state(RemoteTier.published(locate(url)).committed())
    )
    config = _without_earlier_rewarm(config, saved)
    if not config.was_typed("run.dir"):
        raise InputError(f"the run needs a directory on this cluster: k3 resume {url} run.dir=runs/{config.run.name}")
    if config.was_typed("checkpoint.remote") and config.checkpoint.remote != remote:
        raise InputError(
            f"k3 resume {url} takes that folder over, so checkpoint.remote cannot name another. To start from its "
            f"weights and leave it alone, give a new run model.pretrained={url}."
        )
    return config.replace(checkpoint={"remote": remote})


def fit_to_environment(config: Config) -> tuple[Config, JobEnvironment]:
    """Returns the config fitted to the number of ranks, and the job that this process is part of.

    That is the job of torchrun or srun if there is one. Otherwise all ranks run on this machine.
    """
    if not isinstance(config, Config):
        raise InputError(f"expected a config from k3train.load_config, not a {type(config).__name__}")
    job_env = JobEnvironment.inherited() or JobEnvironment.local(world_size(config))
    launcher = "srun" if job_env.kind == "slurm" else job_env.kind
    return fit_to_ranks(config, job_env.world_size, launcher), job_env
