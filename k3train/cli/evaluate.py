"""The ``k3 eval`` command."""

from __future__ import annotations

import math
from typing import Annotated, Any

import typer

from k3train.cli import benchmarks
from k3train.cli.common import Json, Step, print_fields, print_json, print_table, say
from k3train.errors import InputError


def _print_rewards(result: dict[str, Any]) -> None:
    """Prints the result of evaluating an RL run: the reward, its parts and pass@k, also by domain, and the counts."""
    scopes = {"": result}  # By the suffix of the name.
    if len(result["domains"]) > 1:
        scopes |= {f"/{domain}": metrics for domain, metrics in result["domains"].items()}
    rewards = {f"reward{suffix}": metrics["reward"] for suffix, metrics in scopes.items()}
    for key, prefix in (("parts", "reward_part/"), ("pass_at", "pass@")):
        for suffix, metrics in scopes.items():
            rewards |= {f"{prefix}{name}{suffix}": value for name, value in metrics[key].items()}
    fields = {"step": result["step"]}
    for name, reward in rewards.items():
        fields[name] = "none: no verifier scored it" if reward is None else f"{reward:.4f}"
    fields["length"] = f"{result['length']:.1f}"
    fields |= {name: f"{result[name]:,}" for name in ("answers", "truncated", "failed") if result[name]}
    print_fields(fields)


def _loss_fields(score: dict[str, Any]) -> dict[str, str | None]:
    """Formats the loss of the mixture or of one dataset. What it lacks is None."""
    formats = {"loss": ".4f", "tokens": ",", "bits_per_byte": ".4f"}
    return {name: None if score[name] is None else format(score[name], spec) for name, spec in formats.items()}


def _print_losses(result: dict[str, Any]) -> None:
    """Prints the loss over all datasets and, if there are several, a table of their own."""
    fields = _loss_fields(result)
    print_fields({"step": result["step"], **fields})
    if len(result["datasets"]) > 1 or result["loss"] is None:
        rows = [["dataset", *fields]]
        for name, score in result["datasets"].items():
            rows.append([name, *(text or "" for text in _loss_fields(score).values())])
        say("")
        print_table(rows, right=(1, 2, 3))


def evaluate(
    source: Annotated[str, typer.Argument(metavar="RUN", help="A run, one of its checkpoints, or an exported model.")],
    rest: Annotated[
        list[str] | None, typer.Argument(metavar="[DATASET | KEY=VALUE]...", help="Such as parallel.dp=8.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(help="A prepared dataset. It may be repeated. By default, what the run validates on."),
    ] = None,
    step: Step = None,
    sequences: Annotated[
        int | None, typer.Option(min=1, help="How many, evenly spaced, in all and for each dataset. By default, all.")
    ] = None,
    tasks: benchmarks.Tasks = None,
    include_path: benchmarks.IncludePath = None,
    num_fewshot: benchmarks.NumFewshot = None,
    limit: benchmarks.Limit = None,
    max_length: benchmarks.MaxLength = None,
    apply_chat_template: benchmarks.ApplyChatTemplate = False,
    confirm_run_unsafe_code: benchmarks.ConfirmRunUnsafeCode = False,
    samples: benchmarks.Samples = None,
    record: benchmarks.Record = False,
    slurm: benchmarks.Slurm = False,
    side_job: benchmarks.SideJob = False,
    json: Json = False,
) -> None:
    """Give a checkpoint's loss on any dataset, its scores on benchmarks, or its reward on RL's held-out problems."""
    from k3train.storage import locate

    # A word with "=" is an override, unless a folder has that name.
    overrides = [word for word in rest or () if "=" in word and not locate(word).names()]
    datasets = [*(data or ()), *(word for word in rest or () if word not in overrides)]
    settings = {
        "tasks": tasks,
        "include_path": include_path,
        "num_fewshot": num_fewshot,
        "limit": limit,
        "max_length": max_length,
        "apply_chat_template": apply_chat_template,
        "confirm_run_unsafe_code": confirm_run_unsafe_code,
    }
    modes = {"record": record, "slurm": slurm, "side_job": side_job, "has_loss_options": bool(datasets or sequences)}
    if benchmarks.evaluate_tasks(source, step, overrides, settings, samples=samples, as_json=json, **modes):
        return
    import k3train.workflows.evaluate  # Only here, since --slurm is for a login node.

    result = k3train.workflows.evaluate.evaluate(source, step, datasets, overrides, sequences)
    if result is None:  # Under torchrun or srun, only rank 0 gets the result.
        return
    scores = () if "reward" in result else (result, *result["datasets"].values())
    if any(score["tokens"] and not math.isfinite(score["loss"]) for score in scores):
        raise InputError(f"the loss of {source} is not finite: its weights hold NaN or have diverged")
    if json:
        print_json(result)
    elif "reward" in result:
        _print_rewards(result)
    else:
        _print_losses(result)
