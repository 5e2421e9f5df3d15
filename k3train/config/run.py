"""The ``run`` section."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator

from k3train.config.fields import (
    Count,
    Line,
    LocalPath,
    Section,
)


def _number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


class RunConfig(Section):
    """The ``run`` section: the run's name, directory and seed."""

    name: Line
    """Names the Slurm job and the MLflow run. By default, the name of `run.dir` or of the config."""
    dir: LocalPath
    """The run directory, on a file system that all nodes share. By default, `runs/NAME`."""
    seed: Count = 0
    """Seeds the initial weights and the order of the data."""
    next_stage: bool = False
    """Lets `k3 train` and `k3 submit` [go on from a finished run](runs.md#the-same-experiment) with other data and
    `optim` settings. The long-context recipes set it.
    """
    group: Annotated[Line, BeforeValidator(_number_as_text)] | None = None
    """A Unix group, by name or number, whose members may
    [stop, save, change, resume and prune](runbook.md#handing-a-run-over) the run.
    """
