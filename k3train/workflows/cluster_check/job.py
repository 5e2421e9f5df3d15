"""Submits the check with the user's own Slurm settings, and follows it to its end."""

from __future__ import annotations

import os
import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from k3train.config import Config, load_config
from k3train.errors import InputError, K3Error
from k3train.launch.slurm.client import cancel
from k3train.launch.slurm.submit import Submission
from k3train.oncall.status import ACTIVE, status
from k3train.rundir import RunDir
from k3train.rundir.cluster_check import CHECKUP, RUN_NAME, Finding
from k3train.workflows.cluster_check.findings import findings, verdict

NODES = 2
TIME = "00:30:00"
_LONGEST_PAUSE = 5.0
# Wide initial weights leave no term of the model too small to show a mistake.
_SMALL_RUN = [
    "model.num_hidden_layers=4",
    "model.attn_res_block_size=2",
    "model.num_experts=16",
    "model.initializer_range=0.1",
    "data.seq_len=32",
    "train.steps=4",
    "train.eval_sequences=0",
    "train.deterministic=true",
    "optim.lr=0.01",
    "optim.schedule=constant",
    "optim.warmup_steps=0",
    "checkpoint.every_steps=null",
    "resilience.hang_timeout_seconds=300",
    "resilience.max_restarts_without_progress=2",
    "mlflow.enabled=false",
]


def checkup_config(user: Config, *, keep_time: bool) -> Config:
    """Of the `user`'s config it takes where and how a job runs, and a folder beside ``run.dir``."""
    slurm = user.slurm
    device = user.train.device
    gpus = slurm.resolved().gres_gpus or slurm.gpus_per_node
    if device == "cpu" and gpus and not user.was_typed("train.device"):
        device = "auto"
    name = f"doctor-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    short = {} if keep_time else {"time": TIME, "signal_seconds": None}
    return load_config("tiny", _SMALL_RUN).replace(
        run={"name": RUN_NAME, "dir": str(Path(user.run.dir).parent / name)},
        train={
            "device": device,
            "dtype": user.train.dtype,
            "global_batch": 2 * NODES * (slurm.ranks_per_node or gpus or 8),
        },
        kernels={"backend": user.kernels.backend},
        slurm=dict(slurm) | {"nodes": NODES, "spare_nodes": 0, "watchdog": False} | short,
    )


def check_cluster(config: Config, progress: Callable[[str], None]) -> tuple[str, list[Finding]]:
    """Gives the job's id and what it found. An interruption cancels the job."""
    run = RunDir(config.run.dir)
    submission = Submission(config)
    run.create()
    run.request(CHECKUP)
    try:
        job = submission.submit(warnings.warn)
    except InputError:
        shutil.rmtree(run.path)
        raise
    progress(f"Submitted job {job}: {NODES} nodes of {submission.ranks_per_node} ranks, in {run}")
    try:
        return job, verdict(run, _follow(run, progress))
    except BaseException:
        with suppress(K3Error):
            cancel(job)
        raise


def _follow(run: RunDir, progress: Callable[[str], None]) -> str | None:
    """Gives the reason, if the job did not finish."""
    last = None
    told = 0
    pause = 0.5
    while (now := status(run))["state"] in ACTIVE:
        if (state := now["state"] + (f" ({now['reason']})" if now["reason"] else "")) != last:
            progress(f"The job is {(last := state)}")
        found = findings(run)
        for finding in found[told:]:
            progress(f"{finding.status}: {finding.check} {finding.name}")
        told = len(found)
        time.sleep(pause := min(1.1 * pause, _LONGEST_PAUSE))
    return None if now["state"] == "finished" else f"{now['state']}: {now['reason']}"
