"""Submits a Slurm job that scores a model, and starts the agents within it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from k3train.config import Config
from k3train.config.deferred import texts_in
from k3train.config.secrets import without_values
from k3train.errors import InputError, K3Error
from k3train.launch.benchmarks.job_config import fit_to_slurm
from k3train.launch.memory_check import node_request
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.launch.slurm.environment import for_sbatch, partition_of
from k3train.launch.slurm.launcher import SlurmLauncher
from k3train.rundir import RunDir

_SCRIPT = """\
#!/bin/bash
{setup}
export PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}}
exec {command} <<'END'
{request}
END
"""


def submit(config: Config, command: Sequence[str], log: Path, options: Mapping[str, str], request: str = "") -> str:
    """Submits a job with the config's resources, and returns its id. Raises `InputError` if Slurm refuses.

    The job runs Python with the arguments `command`, and gets the line `request` as its input. `options` are sbatch
    options that the config may override. In `log`, ``%j`` stands for the job's id.
    """
    config, gpus, ranks_per_node = fit_to_slurm(config)
    slurm = config.slurm.resolved()
    node = node_request(config, gpus, ranks_per_node)
    flags: dict[str, object] = {**options, **slurm.sbatch_flags, **node.defaults()}
    if "network" not in slurm.options and client.has_slingshot():
        flags["network"] = "job_vni"
    flags.pop("requeue", None)
    flags |= {
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": node.cpus,
        "gpus-per-node": None if slurm.gres_gpus else gpus,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "exclude": exclusion.request(RunDir(config.run.dir), slurm, partition_of(slurm)).exclude,
        "job-name": options["job-name"],
        "output": f"{str(log.parent).replace('%', '%%')}/{log.name}",
        "no-requeue": True,
    }
    script = _SCRIPT.format(
        setup="\n".join(slurm.setup),
        code=shlex.quote(CodeSnapshot.running().python_path()),
        command=shlex.join([sys.executable, *command]),
        request=request,
    )
    arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items() if value]
    try:
        return client.submit(arguments, script, for_sbatch(slurm))
    except K3Error as error:
        raise InputError(without_values(str(error), texts_in("slurm.options", slurm.options))) from None


class ScoringLauncher(SlurmLauncher):
    """The launcher within such a job. It is never requeued, so its supervisor needs no monitor."""

    def _ensure_monitor(self) -> None:
        pass
