"""The ``slurm`` section: what is asked of the scheduler."""

from __future__ import annotations

import re
import shlex
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from k3train.config.deferred import check_complete, for_the_shell, resolved, texts_in
from k3train.config.fields import Count, Line, Positive, Section, listed
from k3train.config.secrets import assigned_secret
from k3train.errors import InputError

# sbatch options that k3train has to control, and the setting to use in their place.
_RESERVED = {
    "nodes": "slurm.nodes",
    "ntasks": "slurm.ranks_per_node",
    "ntasks-per-node": "slurm.ranks_per_node",
    "gpus-per-node": "slurm.gpus_per_node",
    "gpus": "slurm.gpus_per_node",
    "gpus-per-task": "slurm.gpus_per_node",
    "time": "slurm.time",
    "signal": "slurm.signal_seconds",
    "partition": "slurm.partition",
    "account": "slurm.account",
    "qos": "slurm.qos",
    "array": "one k3 submit for each run",
    "no-kill": "slurm.spare_nodes",
    "no-requeue": "k3 stop to end a run",
}
_CONTAINER = ("container", "no-container")


def time_limit_minutes(text: str) -> int:
    """Reads a time as sbatch does: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Seconds round up."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip(), re.ASCII)
    if match:
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
        if seconds:
            return -(-seconds // 60)
    raise ValueError("must be a time above zero in one of Slurm's forms, such as 90 (minutes), 12:00:00 or 2-00:00:00")


def _time_limit(text: str) -> str:
    time_limit_minutes(text)
    return text.strip()


def _parse_options(value: Any) -> Any:
    """Accepts ``{mem: 4G}`` and ``[--mem=4G]`` alike."""
    if not isinstance(value, dict):
        pairs: list[list[str]] = []
        for word in (word for item in listed(value) for word in shlex.split(str(item))):
            if pairs and len(pairs[-1]) == 1 and not word.startswith("-"):
                pairs[-1].append(word)  # The value of the flag before it, as in "--mem 4G".
            else:
                pairs.append(word.split("=", 1))
        value = {pair[0]: pair[1] if len(pair) == 2 else "true" for pair in pairs}
    return {name.lstrip("-").replace("_", "-"): "true" if item is None else item for name, item in value.items()}


def _flags(options: dict[str, str]) -> dict[str, str | bool]:
    """Returns the options with True for a flag that takes no value, and without those that are set to false."""
    given = {name: value for name, value in options.items() if value.lower() != "false"}
    return {name: True if value.lower() == "true" else value for name, value in given.items()}


class SlurmConfig(Section):
    """The resources, time limit and environment of the Slurm job."""

    nodes: Positive = 1
    """The nodes that train."""
    spare_nodes: Count = 0
    """More nodes, which wait to take the place of one that fails."""
    gpus_per_node: Count | None = None
    """By default, 0 for `train.device=cpu`; else `ranks_per_node`, or 8."""
    ranks_per_node: Positive | None = None
    """By default, one for each GPU, or 1."""
    cpus_per_rank: Positive | None = None
    """By default, up to 8 with GPUs, or 1. A job on whole nodes gets all their CPUs."""
    partition: Line | None = None
    """By default, Slurm's."""
    account: Line | None = None
    """By default, Slurm's."""
    qos: Line | None = None
    """By default, Slurm's."""
    time: Annotated[str, AfterValidator(_time_limit)] = "04:00:00"
    """The time limit of one job, in any of sbatch's forms. A bare number is minutes."""
    signal_seconds: Positive | None = None
    """How long before the limit to save. It must cover a step and a save. By default, a third of `time`, at most 600.
    """
    setup: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Shell lines to run first, such as `module load cuda`. They are [private](#secrets). One that assigns a literal to
    a variable such as `HF_TOKEN` is refused.
    """
    options: Annotated[dict[str, Line], BeforeValidator(_parse_options)] = {}  # noqa: RUF012
    """Other sbatch options by their long names: `{mem: 0, exclusive: true}` or `[--mem=0, --exclusive]`. `gres:
    gpu:h100:8` may stand for `gpus_per_node`. Memory and `exclusive` [have defaults](clusters.md#what-a-job-asks-for).
    Container options go to srun.
    """
    srun_options: Annotated[dict[str, Line], BeforeValidator(_parse_options)] = {}  # noqa: RUF012
    """The same for the srun that starts the agents."""
    python: Line | None = None
    """The interpreter that the agents run, as in a container. By default, the one that submits."""
    watchdog: bool = True
    """Whether a [second, small job](clusters.md#the-watchdog) watches this one."""

    @field_validator("setup")
    @classmethod
    def _no_secrets(cls, lines: tuple[str, ...]) -> tuple[str, ...]:
        if name := assigned_secret("\n".join(lines)):
            raise ValueError(
                f"sets {name}, and these lines are saved with the run. Export it in your shell, "
                "which the job inherits, or read it from a file with $(cat FILE)"
            )
        return lines

    @field_validator("options", "srun_options")
    @classmethod
    def _known_options(cls, options: dict[str, str]) -> dict[str, str]:
        for name, value in options.items():
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"takes Slurm's long option names, such as mem or constraint, not {name!r}")
            if name in _RESERVED:
                raise ValueError(f"cannot set {name}: use {_RESERVED[name]}")
            if secret := assigned_secret(value):
                raise ValueError(f"sets {secret}, and options are saved with the run. Export it in your shell")
        return options

    @model_validator(mode="after")
    def _check(self) -> Self:
        # sbatch's --signal takes at most 65535 seconds.
        if self.warning_seconds >= min(60 * time_limit_minutes(self.time), 65536):
            raise ValueError(
                f"slurm.signal_seconds={self.signal_seconds} must be less than slurm.time={self.time} and than 65536"
            )
        if self.gres_gpus and self.gpus_per_node not in (None, self.gres_gpus):
            raise ValueError(
                f"slurm.gpus_per_node={self.gpus_per_node} is not the {self.gres_gpus} of slurm.options.gres"
            )
        if self.gpus_per_node and self.ranks_per_node and self.ranks_per_node > self.gpus_per_node:
            raise ValueError(
                f"slurm.ranks_per_node={self.ranks_per_node} is more than slurm.gpus_per_node={self.gpus_per_node}: "
                "each rank needs a GPU of its own"
            )
        return self

    def resolved(self) -> Self:
        """Returns the section with its variables filled in, as Slurm and the shell get it. It is never saved."""
        written = {"options": self.options, "srun_options": self.srun_options}
        check_complete("slurm", written | {"setup": self.setup})
        filled = resolved("slurm", written)
        for key, value in texts_in("slurm", filled).items():
            if not value.isprintable():
                raise InputError(f"{key}, with its variables filled in, must be one line of printable text")
        # A variable that is empty or null turns its option off.
        given = {key: {name: value or "false" for name, value in options.items()} for key, options in filled.items()}
        return self.model_copy(update=given | {"setup": tuple(map(for_the_shell, self.setup))})

    @property
    def gres_gpus(self) -> int | None:
        """The number of GPUs on a node that ``options.gres`` asks for, as in ``gpu:h100:8``, or None."""
        # Matches gpu[:TYPE][:COUNT] in a comma-separated list. A TYPE cannot be all digits.
        match = re.search(r"(?:^|,)gpu(?::(?!\d+(?:,|$))[^:,]+)?(?::(\d+))?(?:,|$)", self.options.get("gres", ""))
        return int(match[1] or 1) if match else None

    @property
    def sbatch_flags(self) -> dict[str, str | bool]:
        """The options for sbatch, without those that describe a container."""
        return {name: value for name, value in _flags(self.options).items() if not name.startswith(_CONTAINER)}

    @property
    def srun_flags(self) -> dict[str, str | bool]:
        """The options for the srun that starts the agents, with those that describe a container.

        Only the agents run in the container. The batch script stays outside, where Slurm's commands are.
        """
        container = {name: value for name, value in self.options.items() if name.startswith(_CONTAINER)}
        return _flags(container | self.srun_options)

    @property
    def warning_seconds(self) -> int:
        """How long before its time limit a job starts its last save."""
        return self.signal_seconds or min(600, 60 * time_limit_minutes(self.time) // 3)
