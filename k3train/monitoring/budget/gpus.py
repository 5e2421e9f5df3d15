"""Counts the GPUs that a run holds, which is what its GPU-hours are charged for."""

from __future__ import annotations

from contextlib import suppress

from k3train.config import Config
from k3train.config.engine_layout import engine_nodes, started_replicas
from k3train.config.loader import from_dict
from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder
from k3train.storage import locate
from k3train.storage.records import UNREADABLE

HOUR_SECONDS = 3600


def gpus_held(config: Config, ranks: int, *, submitted: bool) -> int:
    """Returns the GPUs that an attempt of `ranks` ranks holds, with its engines'. On CPUs, each rank counts as one.

    A job that ``k3 submit`` has `submitted` also holds its spare nodes, and any GPUs of a node that get no rank.
    """
    slurm = config.slurm
    if not submitted:
        replicas = started_replicas(config)
        return ranks + replicas * (config.rl.engine.tp or 1) * config.rl.engine.pp
    per_node = max(slurm.gres_gpus or slurm.gpus_per_node or 0, ranks / slurm.nodes)
    return round((slurm.nodes + engine_nodes(config) + slurm.spare_nodes) * per_node)


def attempt_config(run: RunDir, attempt: int) -> Config | None:
    """Returns the config with which an attempt ran, or None if its copy cannot be read."""
    with suppress(*UNREADABLE):
        return from_dict(locate(attempt_folder(run, attempt) / "config.json").read_json())
    return None
