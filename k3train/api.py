"""Starting a run from Python, and a handle on it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.config import Config
from k3train.config.loader import with_overrides
from k3train.config.parallel_checks import fit_to_ranks, world_size
from k3train.errors import InputError
from k3train.launch.job_environment import JobEnvironment
from k3train.oncall import control
from k3train.oncall.status import status
from k3train.optim.lr_schedule import schedules_of
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from k3train.rundir.fingerprints import accepting
from k3train.rundir.jobs import last_job
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.salvage import find_run
from k3train.storage import locate


class Run:
    """A run directory, whoever started the run and wherever it runs."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self._run = RunDir(dir)

    def __repr__(self) -> str:
        return f"Run({str(self._run)!r})"

    @property
    def dir(self) -> Path:
        return self._run.path

    def status(self) -> dict[str, Any]:
        """What ``k3 status --json`` prints."""
        return status(find_run(self.dir))

    def metrics(self) -> list[dict[str, Any]]:
        """One line of ``metrics.jsonl`` for each step, in order. Of a replayed step, the last.

        Steps that a rollback has undone are left out.
        """
        run = RunDir.open(self.dir)
        lines = list[dict[str, Any]]()
        for line in filter(RollbackHistory.of(run).has, run.metrics.entries()):
            while lines and lines[-1]["step"] >= line["step"]:
                lines.pop()
            lines.append(line)
        return lines

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """The status, once the run has finished, stopped or failed. Raises `TimeoutError` after `timeout` seconds."""
        return control.wait(find_run(self.dir), timeout)

    def stop(self) -> dict[str, Any]:
        """Makes the run save and stay stopped, and gives the status once it has."""
        return control.stop(find_run(self.dir), None)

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
        """Goes on from the saved config under ``key=value`` overrides, by default where the run last ran.

        It returns as `train` does, or on Slurm as `submit` does. `new_data` is ``k3 resume --new-data``.
        """
        run = RunDir.open(self.dir)
        config = resumed_config(run, overrides)
        on_slurm = last_job(run) is not None if slurm is None else slurm
        with accepting_new_data(config) if new_data else nullcontext():
            if on_slurm:
                _submit(config, Intent.RESUME, gpu, force, new_code)
            else:
                _train(config, Intent.RESUME)
        return self


def resumed_config(run: RunDir, overrides: Iterable[str]) -> Config:
    config = load_run_config(run, overrides)
    if config.run.dir != str(run):
        raise InputError(f"run.dir cannot be changed by a resume. Copy {run} there, and resume the copy.")
    return _without_earlier_rewarm(config, run.saved_config())


def _without_earlier_rewarm(config: Config, saved: Config | None) -> Config:
    """A saved ``optim.rewarm_steps`` was asked for with the saved schedule, so a new schedule does not inherit it."""
    if config.was_typed("optim.rewarm_steps") or (saved and schedules_of(saved) == schedules_of(config)):
        return config
    return config.replace(optim={"rewarm_steps": None})


def accepting_new_data(config: Config, *, dry_run: bool = False) -> AbstractContextManager[None]:
    """Lets the run take the data that its paths now hold. That lasts, unless the block is refused or a `dry_run`."""
    from k3train.data.sources import current_fingerprints

    if not (JobEnvironment.inherited() or JobEnvironment.local(1)).leads:
        return nullcontext()
    return accepting(RunDir(config.run.dir), current_fingerprints(config), keep=not dry_run)


def adopted_config(url: str, overrides: Iterable[str], warn: Callable[[str], None]) -> Config:
    """The config of the newest checkpoint in a remote folder, for a run that takes the folder over."""
    remote = str(locate(url))
    saved = Catalog(url, warn).config()
    config = _without_earlier_rewarm(with_overrides(saved, overrides), saved)
    if not config.was_typed("run.dir"):
        raise InputError(f"the run needs a directory on this cluster: k3 resume {url} run.dir=runs/{config.run.name}")
    if config.was_typed("checkpoint.remote") and config.checkpoint.remote != remote:
        raise InputError(
            f"k3 resume {url} takes that folder over, so checkpoint.remote cannot name another. To start from its "
            f"weights and leave it alone, give a new run model.pretrained={url}."
        )
    return config.replace(checkpoint={"remote": remote})


def place(config: Config) -> tuple[Config, JobEnvironment]:
    """Joins the job of torchrun or srun if there is one; otherwise all ranks run here."""
    if not isinstance(config, Config):
        raise InputError(f"expected a config from k3train.load_config, not a {type(config).__name__}")
    placement = JobEnvironment.inherited() or JobEnvironment.local(world_size(config))
    return fit_to_ranks(
        config, placement.world_size, "srun" if placement.kind == "slurm" else placement.kind
    ), placement


def train_here(config: Config, intent: Intent = Intent.TRAIN) -> str:
    """How the attempt ended: finished or stopped."""
    from k3train.launch.follower import follow
    from k3train.launch.supervisor.local_launcher import LocalLauncher
    from k3train.launch.supervisor.supervisor import Supervisor

    config, placement = place(config)
    if placement.leads:
        return Supervisor(config, LocalLauncher(placement), intent=intent).run()
    return follow(placement, Path(config.run.dir), config.parallel.timeout_seconds)


def train(config: Config) -> Run:
    """Trains in new processes on this machine, from the newest checkpoint if there is one, until finished or stopped.

    A ``run.dir`` that holds another experiment is refused: `Run.resume` changes a run on purpose.
    Raises `ValueError` for bad input, and another exception if the run fails.
    """
    _train(config, Intent.TRAIN)
    return Run(config.run.dir)


def _train(config: Config, intent: Intent) -> None:
    from k3train.launch.config_warnings import cautions

    if place(config)[1].leads:
        for message in cautions(config):
            warnings.warn(message, stacklevel=3)
    train_here(config, intent)


def submit(config: Config, *, gpu: str | None = None, force: bool = False, new_code: bool = False) -> Run:
    """Checks the config, submits it to Slurm and returns at once.

    Raises `ValueError` for bad input, and unless `force` for a job that its GPUs cannot hold. `gpu` names their kind
    where Slurm does not. A run that has trained on Slurm keeps its copy of k3train, unless `new_code`.
    """
    _submit(config, Intent.TRAIN, gpu, force, new_code)
    return Run(config.run.dir)


def _submit(config: Config, intent: Intent, gpu: str | None, force: bool, new_code: bool) -> None:
    from k3train.launch.config_warnings import cautions
    from k3train.launch.memory_check import check_fit
    from k3train.launch.slurm.submit import Submission

    submission = Submission(config, intent, new_code=new_code)
    tight = [] if force else check_fit(submission.config, submission.ranks_per_node, gpu)
    for message in (*cautions(config), *submission.warnings, *tight):
        warnings.warn(message, stacklevel=3)
    if submission.own_code:
        submission.hand_over(warnings.warn)
    else:
        submission.submit(warnings.warn)
