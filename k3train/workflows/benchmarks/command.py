"""``k3 eval --tasks``: scores a checkpoint or an export, here or in a Slurm job.

Of a run's own ``benchmarks`` section it takes only the resources, and the folder of tasks if the run is the user's. So
a checkpoint can neither name code to run nor allow a model's code to run.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from k3train.api import fit_to_environment
from k3train.checkpoint.store.catalog import choose, suspect_warnings
from k3train.checkpoint.store.holds import hold_for_benchmarks
from k3train.checkpoint.store.tiers import Checkpoint, Tier
from k3train.config import Config, load_config
from k3train.config.benchmarks import SCORE_KEYS, BenchmarksConfig
from k3train.config.loader import with_overrides
from k3train.config.parallel import ParallelConfig
from k3train.errors import InputError
from k3train.launch.benchmarks import slurm_job
from k3train.launch.benchmarks.job_config import check_side_job, side_job_config, with_checked_layout, with_model
from k3train.launch.benchmarks.scheduler import advance, held_checkpoints
from k3train.launch.common.messages import RunBenchmarks
from k3train.launch.slurm.environment import check_environment
from k3train.monitoring.state import state_of
from k3train.orchestrator.benchmarks.task_files import check_tasks
from k3train.orchestrator.benchmarks.text import ModelText
from k3train.orchestrator.pretrained_source import PretrainedSource
from k3train.rundir import RunDir
from k3train.rundir.jobs import last_job
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.side_jobs import last_side_jobs
from k3train.storage import locate
from k3train.workflows.benchmarks.scoring import as_evaluation, score_in_job, store
from k3train.workflows.evaluation_source import run_on_ranks

_TASK_KEYS = ("tasks", "include_path", *SCORE_KEYS, "confirm_run_unsafe_code", "batch_tokens", "batch_size")
# The beginnings of the overrides that have an effect.
_USED_OVERRIDES = (
    *(f"benchmarks.{key}=" for key in _TASK_KEYS),
    *("parallel.", "kernels.", "train.device=", "train.dtype=", "train.qat="),
    *("resilience.hang_timeout_seconds=", "resilience.start_timeout_seconds="),
)
_JOB_MODULE = "k3train.cli.benchmarks"


@dataclass(frozen=True)
class Request:
    """The arguments of ``k3 eval --tasks``. The harness's options are among the `overrides`."""

    source: str
    step: int | None
    overrides: Sequence[str]
    samples: str | None = None
    record: bool = False
    on_slurm: bool = False


class Benchmarking:
    """A request that is about to be carried out. Constructing it checks all that it can, and changes nothing."""

    def __init__(self, request: Request, warn: Callable[[str], None]) -> None:
        self._request = request
        self._warn = warn
        self._source = _open(request.source, request.step)
        self._source.check_files()
        checkpoint = self._source.checkpoint
        self._step = checkpoint.step if checkpoint else None
        self._run = _run_of(request.source, checkpoint)
        self._course = RollbackHistory.of(self._run).course_of(self._step or 0) if self._run else 0
        may_record = self._run is not None and os.access(self._run.path, os.W_OK)
        if request.record and not may_record:
            raise InputError(
                f"--record needs a checkpoint of a run that you can write in, and {request.source} is none"
            )
        self._records = may_record and (request.record or request.on_slurm)
        self._config = self._build_config()
        check_tasks(self._config.benchmarks)
        if request.samples:
            locate(request.samples).parent.check_writable()
        text = ModelText(self._source)
        if self._config.benchmarks.apply_chat_template:
            text.check_chat()
            if self._source.style is None:
                warn(f"{request.source} records no chat format that it was tuned on, so it gets the released K3's")
        for warning in suspect_warnings(checkpoint) if checkpoint else ():
            warn(warning)

    def _build_config(self) -> Config:
        request = self._request
        for override in request.overrides:
            if override.startswith("slurm.") and not request.on_slurm:
                raise InputError(f"{override.partition('=')[0]} would have no effect without --slurm")
            if not override.startswith((*_USED_OVERRIDES, "slurm.")):
                raise InputError(
                    f"{override.partition('=')[0]} would have no effect with --tasks. The window is --max-length, and "
                    "the layout and the job's size are parallel.KEY and slurm.KEY."
                )
        run_config = self._run.config() if self._run else load_config("tiny", ["train.device=auto"])
        config = side_job_config(run_config, on_slurm=True)
        is_own = self._run is not None and self._run.config_file.stat().st_uid == os.getuid()
        settings = BenchmarksConfig(include_path=run_config.benchmarks.include_path if is_own else None)
        config = with_model(config.model_copy(update={"benchmarks": settings}), self._source)
        if not request.on_slurm:
            device = "cpu" if run_config.train.device == "cpu" else "auto"
            config = config.model_copy(update={"parallel": ParallelConfig()}).replace(train={"device": device})
        config = with_overrides(config, request.overrides)
        if not config.benchmarks.tasks:
            raise InputError("--tasks names no task. Give some of lm-evaluation-harness, as in --tasks hellaswag,mmlu")
        return config

    def run(self) -> dict[str, Any] | None:
        """Scores the model, and returns what ``--json`` prints. Under torchrun or srun only rank 0's task gets that."""
        task = RunBenchmarks(self._request.samples and str(locate(self._request.samples)))
        result: dict[str, Any] | None
        if self._request.on_slurm:
            result = score_in_job(self._config, task, self._logs(os.environ["SLURM_JOB_ID"]), on_slurm=True)
        else:
            config, job_env = fit_to_environment(self._config)
            result = run_on_ranks(with_checked_layout(config), job_env, task)
        if result is None:
            return None
        settings = self._config.benchmarks
        of_run = self._run.config().benchmarks if self._run else settings
        evaluation = as_evaluation(result, self._step or 0, self._course, settings, of_run)
        if self._run and self._records:
            store(self._run, evaluation)
        return {"step": self._step, **result, "settings": evaluation.settings}

    def _logs(self, job_id: str) -> Path:
        """Returns the folder of a Slurm job's ranks' logs. The job's own log is beside it."""
        folder = self._run.path / "benchmarks" / "logs" if self._run and self._records else Path.cwd()
        return folder / f"k3-eval-{job_id}"

    def submit(self) -> dict[str, Any]:
        """Submits a job that calls `run`, and returns its id and log."""
        if not shutil.which("sbatch"):
            raise InputError("sbatch is not on the PATH. Submit from a Slurm login node, or leave --slurm out.")
        for warning in check_environment(self._config.slurm):
            self._warn(warning)
        checkpoint = self._source.checkpoint
        is_kept = checkpoint is None or checkpoint.is_pinned() or checkpoint.is_milestone()
        if self._run and not is_kept and state_of(self._run).name in ("running", "stalled", "queued"):
            self._warn(f"the run may prune step {self._step} before the job reads it. k3 checkpoint pin keeps it")
        log = self._logs("%j").with_suffix(".log")
        log.parent.mkdir(parents=True, exist_ok=True)
        request = json.dumps(asdict(self._request) | {"step": self._step})
        job_id = slurm_job.submit(self._config, ["-P", "-m", _JOB_MODULE], log, {"job-name": "k3-eval"}, request)
        log = self._logs(job_id).with_suffix(".log")
        return {"step": self._step, "job_id": job_id, "log": str(log), "recorded": self._records}


def _open(source: str, step: int | None) -> PretrainedSource:
    if not (locate(source) / "config.json").is_file():
        return PretrainedSource.of_checkpoint(choose(source, step))
    if step is not None:
        raise InputError(f"--step {step} applies to a run, and {source} is an export")
    return PretrainedSource.of_hf_folder(locate(source))


def _run_of(source: str, checkpoint: Checkpoint | None) -> RunDir | None:
    """Returns the run that `source` is, or of which it is a current checkpoint."""
    if checkpoint is None or source.startswith("s3://"):
        return None
    in_checkpoints = checkpoint.folder.parent.name == "checkpoints"
    runs = [RunDir(source), *([RunDir(checkpoint.folder.parent.parent.path)] if in_checkpoints else [])]
    return next((run for run in runs if run.exists() and run.config_file.is_file()), None)


def request_side_job(path: str, step: int | None) -> dict[str, Any]:
    """Holds a checkpoint for its scores, and starts its side job where the run last ran, unless it has one."""
    run = RunDir.open(path)
    config = run.config()
    if not config.benchmarks.tasks:
        raise InputError(f"{run} has no benchmarks.tasks for a side job. Name tasks with --tasks instead.")
    on_slurm = last_job(run) is not None
    check_side_job(config, on_slurm=on_slurm)
    step = choose(path, step).step
    checkpoint = Tier.shared(run).at(step)
    if not checkpoint.is_committed():
        raise InputError(f"step {step} is only in checkpoint.remote. Score it with --tasks and --record.")
    key = step, RollbackHistory.of(run).course_of(step)
    advance(run, on_slurm=on_slurm)
    if key not in held_checkpoints(run):
        earlier = last_side_jobs(run).get(key)
        hold_for_benchmarks(checkpoint, earlier.number if earlier else 0)
        advance(run, on_slurm=on_slurm)
    job = last_side_jobs(run).get(key)
    end = job.end() if job else None
    start = job.start() if job else None
    if end and end.reason and not (start and start.name):
        raise InputError(f"step {step}: {end.reason}")
    if job and start and not end:
        return {"step": step, "job": start.name, "log": str(job.log)}
    return {"step": step, "job": None, "log": None}
