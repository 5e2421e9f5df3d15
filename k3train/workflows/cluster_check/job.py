"""Submits the cluster check with the user's own Slurm settings, and waits for its results."""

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
from k3train.launch.activity import ACTIVE
from k3train.launch.slurm.client import cancel
from k3train.launch.slurm.submit import Submission
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.cluster_check import CHECKUP, RUN_NAME, Finding
from k3train.workflows.cluster_check.findings import all_findings, rank_findings

NODES = 2
TIME = "00:30:00"
_MAX_POLL_SECONDS = 5.0
# The run that the check trains. Its initial weights are large, so that every term of the model matters to the loss,
# and a mistake in any of them shows.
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


def cluster_check_config(user_config: Config, *, keep_time: bool) -> Config:
    """Returns the config of the check: a tiny model on two nodes, in a new folder beside the user's ``run.dir``.

    The Slurm settings, device, dtype and kernel backend come from `user_config`. Its time limit is kept only with
    `keep_time`.
    """
    slurm = user_config.slurm
    device = user_config.train.device
    gpus = slurm.resolved().gres_gpus or slurm.gpus_per_node
    # As in k3 submit, asking Slurm for GPUs overrules a recipe's train.device=cpu.
    if device == "cpu" and gpus and not user_config.was_typed("train.device"):
        device = "auto"
    name = f"doctor-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    time_limit = {} if keep_time else {"time": TIME, "signal_seconds": None}
    return load_config("tiny", _SMALL_RUN).replace(
        run={"name": RUN_NAME, "dir": str(Path(user_config.run.dir).parent / name)},
        train={
            "device": device,
            "dtype": user_config.train.dtype,
            # Two sequences for each rank. A node of unknown size is taken to have 8 ranks.
            "global_batch": 2 * NODES * (slurm.ranks_per_node or gpus or 8),
        },
        kernels={"backend": user_config.kernels.backend},
        slurm=dict(slurm) | {"nodes": NODES, "spare_nodes": 0, "watchdog": False} | time_limit,
    )


def check_cluster(config: Config, progress: Callable[[str], None]) -> tuple[str, list[Finding]]:
    """Submits the check and waits for it. Returns the job's id and the findings. Ctrl-C cancels the job."""
    run = RunDir(config.run.dir)
    submission = Submission(config)
    run.create()
    run.request(CHECKUP)  # Marks the run as a check of the cluster.
    try:
        job_id = submission.submit(warnings.warn)
    except InputError:
        shutil.rmtree(run.path)
        raise
    progress(f"Submitted job {job_id}: {NODES} nodes of {submission.ranks_per_node} ranks, in {run}")
    try:
        return job_id, all_findings(run, _wait_for_job(run, progress))
    except BaseException:
        with suppress(K3Error):
            cancel(job_id)
        raise


def _wait_for_job(run: RunDir, progress: Callable[[str], None]) -> str | None:
    """Reports the job's state and each finding until the job ends. Returns why it did not finish, or None if it did."""
    last_state = None
    reported = 0
    delay = 0.5
    while (now := status(run))["state"] in ACTIVE:
        state = now["state"] + (f" ({now['reason']})" if now["reason"] else "")
        if state != last_state:
            progress(f"The job is {state}")
            last_state = state
        findings = rank_findings(run)
        for finding in findings[reported:]:
            progress(f"{finding.status}: {finding.check} {finding.name}")
        reported = len(findings)
        delay = min(1.1 * delay, _MAX_POLL_SECONDS)
        time.sleep(delay)
    return None if now["state"] == "finished" else f"{now['state']}: {now['reason']}"
