"""What this machine has, and which kernels a run would use on it; or whether a cluster is fit for a job."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from k3train.checkpoint.store.pretrained import load_run_config
from k3train.cli.common import Json, Overrides, print_json, print_rows, say, typed, warn
from k3train.errors import EXIT_FAILED, K3Error

if TYPE_CHECKING:
    import torch

    from k3train.config import Config

_DEFAULT_RECIPE = "small"
_SLURM_COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "scancel")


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
    loaded = _load(config, overrides or [])
    if cluster:
        _check_cluster(loaded, any(word.startswith("slurm.time=") for word in (config, *(overrides or ()))), json)
        return

    from k3train.launch.common.compile_caches import use_local_caches

    use_local_caches()
    machine = _machine()
    if not json:
        print_rows({name: _in_words(name, value) for name, value in machine.items()})

    from k3train.config.backends import check_backend
    from k3train.kernels.autoselect import affordable
    from k3train.orchestrator.distributed import choose_device
    from k3train.orchestrator.kernel_candidates import device_name, rank_sizes

    device = choose_device(loaded, 0)
    check_backend(loaded, on_cpu=device.type == "cpu")
    sizes = affordable(rank_sizes(loaded), device)
    rows = _trials(loaded, device)
    if json:
        print_json({"machine": machine, "device": device_name(device), "sizes": asdict(sizes), "kernels": rows})
    else:
        say(f"\nForward and backward on {device_name(device)}, {sizes.rows} x {sizes.length} tokens in {sizes.dtype}:")
        _print_table(rows)
    if failed := [f"{row['backend']} {row['operator']}" for row in rows if row["failed"]]:
        warn(f"error: these kernels failed their check: {', '.join(failed)}")
        raise typer.Exit(EXIT_FAILED)


def _check_cluster(user: Config, keep_time: bool, json: bool) -> None:
    from k3train.monitoring.format import amount
    from k3train.workflows.cluster_check.job import check_cluster, checkup_config

    config = checkup_config(user, keep_time=keep_time)
    job, found = check_cluster(config, warn)
    failed = [finding.name for finding in found if finding.status == "failed"]
    if json:
        checks = [asdict(finding) for finding in found]
        print_json({"passed": not failed, "job_id": job, "dir": config.run.dir, "checks": checks})
    else:
        lines = [("check", "", "result", "measured", "")]
        for finding in found:
            rate = finding.bytes_per_second
            error = finding.error
            figure = f"{amount(rate, 'B')}/s a rank" if rate else "" if error is None else f"error {error:.1e}"
            lines.append(
                (finding.check, finding.name, finding.status.replace("failed", "FAILED"), figure, finding.detail)
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
    if failed:
        warn(f"error: these checks failed: {', '.join(failed)}. See k3 logs {typed(config.run.dir)}")
        raise typer.Exit(EXIT_FAILED)


def _load(name: str, overrides: list[str]) -> Config:
    import os

    from k3train.checkpoint.store.pretrained import load_config
    from k3train.config import recipes
    from k3train.config.parallel_checks import check_layout
    from k3train.rundir import RunDir

    if "=" in name and not os.path.exists(name):
        name, overrides = _DEFAULT_RECIPE, [name, *overrides]
    if name not in recipes() and RunDir(name).exists():
        config = load_run_config(RunDir.open(name), overrides)
    else:  # No data is read, so a config need not name any.
        config = load_config(name, ["data.sources=[builtin:python-stdlib]", *overrides])
    if config.parallel.dp or config.parallel.ep == config.parallel.replicas == 1:
        check_layout(config)
    else:  # Their fit depends on the ranks of a job, and the sizes do not depend on them.
        check_layout(config.replace(parallel={"ep": 1, "replicas": 1}))
    return config


def _machine() -> dict[str, Any]:
    import platform
    import shutil

    import torch

    from k3train.orchestrator.kernel_candidates import versions

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "python": platform.python_version(),
        **versions(),
        "gpus": [{"name": g.name, "capability": f"sm_{g.major}{g.minor}", "bytes": g.total_memory} for g in gpus],
        "slurm": {command: shutil.which(command) for command in _SLURM_COMMANDS},
    }


def _in_words(name: str, value: Any) -> str:
    from collections import Counter

    from k3train.monitoring.format import amount

    if name == "gpus":
        kinds = Counter(f"{gpu['name']} ({gpu['capability']}, {amount(gpu['bytes'], 'B')})" for gpu in value)
        return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "none"
    if name == "slurm":
        missing = [command for command, path in value.items() if not path]
        return f"not on PATH: {', '.join(missing)}" if missing else ", ".join(value)
    return value or "not installed"


def _trials(config: Config, device: torch.device) -> list[dict[str, Any]]:
    import torch

    from k3train.kernels.registry import OPERATORS
    from k3train.kernels.trial_errors import TrialError
    from k3train.orchestrator.kernel_candidates import demanded, try_candidates, winner

    rows = []
    for operator in OPERATORS:
        try:
            trials = try_candidates(config, operator, device, lambda _: None)
        except torch.OutOfMemoryError:
            raise K3Error(f"the GPU has no room to try {operator}. Free it, or lower data.seq_len.") from None
        except TrialError as error:
            raise K3Error(f"{error}.") from None
        best = winner(config, trials).backend
        why = "slower"
        if wanted := demanded(config, operator):
            why = f"kernels.backend={wanted}"
        elif device.type == "cpu":
            best = "torch"
            why = "a CPU uses torch"
        for trial in trials:
            chosen = trial.backend == best and not trial.problem
            row = asdict(trial) | {"chosen": chosen, "why_not": None if chosen else trial.problem or why}
            rows.append({name: value for name, value in row.items() if name != "problem"})
    return rows


def _print_table(rows: list[dict[str, Any]]) -> None:
    lines = [("operator", "candidate", "error", "time", "")]
    for row in rows:
        error = "reference" if row["backend"] == "torch" else "-" if row["error"] is None else f"{row['error']:.1e}"
        time = "-" if row["seconds"] is None else f"{1000 * row['seconds']:.3f} ms"
        verdict = "chosen" if row["chosen"] else f"{'FAILED: ' * row['failed']}{row['why_not']}"
        lines.append((row["operator"], row["backend"], error, time, verdict))
    say("\n".join(f"{a:<12} {b:<10} {c:<9} {d:>12}  {e}".rstrip() for a, b, c, d, e in lines))
