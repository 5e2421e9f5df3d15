"""Runs the ranks that score a model, and stores the scores with its run."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.benchmarks import SCORE_KEYS, BenchmarksConfig
from k3train.config.parallel_checks import world_size
from k3train.launch.benchmarks.job_config import fit_to_slurm, with_checked_layout
from k3train.launch.benchmarks.slurm_job import ScoringLauncher
from k3train.launch.common.messages import RunBenchmarks
from k3train.launch.job_environment import JobEnvironment
from k3train.launch.run_task import run_once
from k3train.launch.supervisor.sidecars import feeds_mlflow
from k3train.monitoring.mlflow.client import tracking_uri
from k3train.monitoring.progress import ProgressDisplay
from k3train.rundir import RunDir
from k3train.rundir.events import Answered, Evaluating, Progressed
from k3train.rundir.scores import Evaluation, Score, write_evaluation

_RECORDED_KEYS = {"tasks", "include_path", *SCORE_KEYS}


def score_in_job(config: Config, task: RunBenchmarks, logs: Path, *, on_slurm: bool) -> dict[str, Any]:
    """Runs the ranks on the nodes of this Slurm job, or else on this machine. Returns rank 0's result."""
    launcher = None
    if on_slurm:
        config, _, ranks_per_node = fit_to_slurm(config)
        launcher = ScoringLauncher(config, ranks_per_node)
    else:
        config = with_checked_layout(config.replace(parallel={"dp": config.parallel.dp or 1}))
    job_env = launcher.job_env if launcher else JobEnvironment.local(world_size(config))
    os.makedirs(logs, exist_ok=True)
    with ProgressDisplay() as display:

        def show(event: Answered | Progressed | Evaluating) -> None:
            if isinstance(event, Evaluating):
                display.update(event.done, event.total, event.unit)

        return run_once(config, job_env, task, show, launcher=launcher, logs=logs)


def as_evaluation(
    result: dict[str, Any], step: int, course: int, settings: BenchmarksConfig, of_run: BenchmarksConfig
) -> Evaluation:
    """Returns rank 0's result as a record. Its variant names the `settings` that differ from the run's own."""
    differing = {key: getattr(settings, key) for key in SCORE_KEYS if getattr(settings, key) != getattr(of_run, key)}
    variant = ".".join(
        f"{key}_{'default' if value is None else str(value).lower()}" for key, value in differing.items()
    )
    scores = [Score(**score) for score in result["scores"]]
    recorded = settings.model_dump(mode="json", include=_RECORDED_KEYS)
    return Evaluation(step, course, time.time(), scores, variant, recorded, result["harness"])


def store(run: RunDir, evaluation: Evaluation) -> None:
    """Writes the scores into the run directory, and sends them to MLflow, which a run that has ended would not."""
    write_evaluation(run, evaluation)
    config = run.config()
    if not feeds_mlflow(config):
        return

    from k3train.monitoring.mlflow.sidecar import describe_mlflow_error
    from k3train.monitoring.mlflow.sync import MlflowSync

    uri = ""
    try:
        uri = tracking_uri(config)
        MlflowSync(run, uri).send_scores()
    except Exception as error:  # MLflow passes on the errors of HTTP and SQL as they are.
        reason = describe_mlflow_error(error, uri)
        print(f"warning: MLflow lacks the scores until the run or k3 sync sends them: {reason}", file=sys.stderr)
