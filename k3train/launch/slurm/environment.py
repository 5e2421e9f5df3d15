"""Filters the environment that a job inherits from the submitting shell, removing what would change the job."""

from __future__ import annotations

import os

from k3train.config.slurm import SlurmConfig
from k3train.errors import InputError, some

_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_")
# How Slurm's commands reach the cluster.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
# Sites tell their users to export these, as SBATCH_ACCOUNT and so on. Each is kept unless the config sets that option.
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation", "wckey")
# What Slurm sets in a job besides its own variables.
_OUTER_JOB_PREFIXES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "PMI_", "PMIX_")


def partition_of(slurm: SlurmConfig) -> str | None:
    """Returns the partition that the job will be submitted to, or None for Slurm's default."""
    return slurm.partition or os.environ.get("SBATCH_PARTITION") or None


def withheld(slurm: SlurmConfig) -> list[str]:
    """Returns the names of the variables that sbatch must not get. They would override the script, or reach srun."""
    unset = [name for name in _SITE_DEFAULTS if not (getattr(slurm, name, None) or name in slurm.options)]
    kept = {*_CLUSTER_VARIABLES, *(f"SBATCH_{name.upper()}" for name in unset)}
    prefixes = (*_PREFIXES, *_OUTER_JOB_PREFIXES) if "SLURM_JOB_ID" in os.environ else _PREFIXES
    return sorted(name for name in os.environ if name.startswith(prefixes) and name not in kept)


def for_sbatch(slurm: SlurmConfig) -> dict[str, str]:
    """Returns the environment in which to call sbatch."""
    names = withheld(slurm)
    return {name: value for name, value in os.environ.items() if name not in names}


def check_environment(slurm: SlurmConfig) -> list[str]:
    """Returns a warning if the shell's variables ask sbatch for something that the job will not get."""
    if os.environ.get("SBATCH_CLUSTERS"):
        raise InputError(
            "SBATCH_CLUSTERS names another cluster, where k3train could not follow the job. "
            "Unset it, and submit from that cluster's login node."
        )
    ignored = [name for name in withheld(slurm) if name.startswith("SBATCH_")]
    return [f"the job ignores {some(ignored)}. Ask for that in the config's slurm section"] if ignored else []
