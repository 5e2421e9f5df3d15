"""What a job inherits from the shell that submits it: all but the variables by which Slurm would change the job."""

from __future__ import annotations

import os

from k3train.config.slurm import SlurmConfig
from k3train.errors import InputError, some

_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_")
# How Slurm's commands reach the cluster.
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
# Sites tell their users to export these. Each counts if the config does not set it.
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation", "wckey")
# What Slurm sets in a job besides its own variables.
_OF_AN_OUTER_JOB = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "PMI_", "PMIX_")


def partition_of(slurm: SlurmConfig) -> str | None:
    return slurm.partition or os.environ.get("SBATCH_PARTITION") or None


def withheld(slurm: SlurmConfig) -> list[str]:
    """The names of the variables that sbatch does not get. They would beat the script, or reach the job's srun."""
    unset = [name for name in _SITE_DEFAULTS if not (getattr(slurm, name, None) or name in slurm.options)]
    kept = {*_OF_THE_CLUSTER, *(f"SBATCH_{name.upper()}" for name in unset)}
    prefixes = (*_PREFIXES, *_OF_AN_OUTER_JOB) if "SLURM_JOB_ID" in os.environ else _PREFIXES
    return sorted(name for name in os.environ if name.startswith(prefixes) and name not in kept)


def for_sbatch(slurm: SlurmConfig) -> dict[str, str]:
    names = withheld(slurm)
    return {name: value for name, value in os.environ.items() if name not in names}


def check_environment(slurm: SlurmConfig) -> list[str]:
    """Gives a warning if the shell asks sbatch for something that the job will not get."""
    if os.environ.get("SBATCH_CLUSTERS"):
        raise InputError(
            "SBATCH_CLUSTERS names another cluster, where k3train could not follow the job. "
            "Unset it, and submit from that cluster's login node."
        )
    ignored = [name for name in withheld(slurm) if name.startswith("SBATCH_")]
    return [f"the job ignores {some(ignored)}. Ask for that in the config's slurm section"] if ignored else []
