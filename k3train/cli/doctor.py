"""``k3 doctor``: checks this machine and its kernels, or with ``--cluster`` whether a cluster is fit for a job."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from k3train.cli.common import Json, Overrides, inform, print_fields, print_json, print_table, say, shell_path
from k3train.errors import EXIT_FAILED

if TYPE_CHECKING:
    from k3train.config import Config
    from k3train.rundir.cluster_check import Finding

_DEFAULT_RECIPE = "small"


def doctor(
    config: Annotated[
        str, typer.Argument(metavar="[CONFIG]", help="A YAML file, a recipe or a run, for its sizes.")
    ] = _DEFAULT_RECIPE,
    overrides: Overrides = None,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Check the cluster instead, by a short job on two nodes.")
    ] = False,
    json: Json = False,
) -> None:
    """Describe this machine, and check and time the kernels on it.

    With --cluster, submit a job with the config's slurm settings and wait for it. It measures each link, compares
    parallel layouts with one process, and kills a rank to see it resume.

    The exit status is 1 if a check fails.
    """
    from k3train.workflows.doctor import load_doctor_config

    overrides = overrides or []
    if "=" in config and not os.path.exists(config):  # No config was named, and this is the first override.
        overrides = [config, *overrides]
        config = _DEFAULT_RECIPE
    loaded = load_doctor_config(config, overrides)
    if cluster:
        _check_cluster(loaded, keep_time=any(word.startswith("slurm.time=") for word in overrides), json=json)
    else:
        _check_machine(loaded, json=json)


def _check_machine(config: Config, *, json: bool) -> None:
    from k3train.workflows.doctor import check_kernels, describe_machine

    machine = describe_machine()
    if not json:  # At once, since the kernels take a while.
        print_fields({name: _machine_text(name, value) for name, value in machine.items()})
    result = check_kernels(config)
    if json:
        print_json({"machine": machine} | result)
    else:
        sizes = result["sizes"]
        tokens = f"{sizes['rows']} x {sizes['length']} tokens in {sizes['dtype']}"
        say(f"\nForward and backward on {result['device']}, {tokens}:")
        header = ["operator", "candidate", "error", "time", ""]
        print_table([header, *map(_kernel_row, result["kernels"])], right=[header.index("time")])
    if failed := [f"{row['backend']} {row['operator']}" for row in result["kernels"] if row["failed"]]:
        inform(f"error: these kernels failed their check: {', '.join(failed)}")
        raise typer.Exit(EXIT_FAILED)


def _check_cluster(user_config: Config, *, keep_time: bool, json: bool) -> None:
    from k3train.workflows.cluster_check.job import check_cluster, cluster_check_config

    config = cluster_check_config(user_config, keep_time=keep_time)
    job_id, findings = check_cluster(config, inform)
    failed = [finding.name for finding in findings if finding.status == "failed"]
    if json:
        checks = [asdict(finding) for finding in findings]
        print_json({"passed": not failed, "job_id": job_id, "dir": config.run.dir, "checks": checks})
    else:
        print_table([["check", "", "result", "measured", ""], *map(_finding_row, findings)])
    if failed:
        inform(f"error: these checks failed: {', '.join(failed)}. See k3 logs {shell_path(config.run.dir)}")
        raise typer.Exit(EXIT_FAILED)


def _finding_row(finding: Finding) -> list[str]:
    from k3train.monitoring.format import amount

    measured = ""
    if finding.bytes_per_second:
        measured = f"{amount(finding.bytes_per_second, 'B')}/s a rank"
    elif finding.error is not None:
        measured = f"error {finding.error:.1e}"
    return [finding.check, finding.name, finding.status.replace("failed", "FAILED"), measured, finding.detail]


def _machine_text(name: str, value: Any) -> str:
    """Formats one entry of `describe_machine`."""
    from k3train.monitoring.format import amount

    if name == "gpus":
        kinds = Counter(f"{gpu['name']} ({gpu['capability']}, {amount(gpu['bytes'], 'B')})" for gpu in value)
        return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "none"
    if name == "slurm":
        missing = [command for command, path in value.items() if not path]
        return f"not on PATH: {', '.join(missing)}" if missing else ", ".join(value)
    return value or "not installed"


def _kernel_row(row: dict[str, Any]) -> list[str]:
    error = "-" if row["error"] is None else f"{row['error']:.1e}"
    if row["backend"] == "torch":
        error = "reference"
    time = "-" if row["seconds"] is None else f"{1000 * row['seconds']:.3f} ms"
    if row["chosen"]:
        verdict = "chosen"
    elif row["failed"]:
        verdict = f"FAILED: {row['why_not']}"
    else:
        verdict = row["why_not"]
    return [row["operator"], row["backend"], error, time, verdict]
