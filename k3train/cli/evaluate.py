"""The ``k3 eval`` command."""

from __future__ import annotations

import math
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, Step, print_fields, print_json
from k3train.errors import InputError


def _print_rewards(result: dict[str, Any]) -> None:
    """Prints the result of evaluating an RL run: the reward, also by domain if there are several, and the counts."""
    rewards = {"reward": result["reward"]}
    if len(result["domains"]) > 1:
        rewards |= {f"reward/{domain}": metrics["reward"] for domain, metrics in result["domains"].items()}
    fields = {"step": result["step"]}
    for name, reward in rewards.items():
        fields[name] = "none: no verifier scored it" if reward is None else f"{reward:.4f}"
    fields["length"] = f"{result['length']:.1f}"
    fields |= {name: f"{result[name]:,}" for name in ("answers", "truncated", "failed") if result[name]}
    print_fields(fields)


def evaluate(
    source: Annotated[str, typer.Argument(metavar="RUN", help="A run, one of its checkpoints, or an exported model.")],
    rest: Annotated[
        list[str] | None, typer.Argument(metavar="[DATASET | KEY=VALUE]...", help="Such as parallel.dp=8.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="A prepared dataset. By default, what the run validates on.")
    ] = None,
    step: Step = None,
    sequences: Annotated[int | None, typer.Option(min=1, help="How many, evenly spaced. By default, all.")] = None,
    json: Json = False,
) -> None:
    """Give a checkpoint's loss on any dataset, or its reward on the problems that RL held out."""
    import k3train.workflows.evaluate
    from k3train.storage import locate

    # A word with "=" is an override, unless a folder has that name.
    overrides = [word for word in rest or () if "=" in word and not locate(word).names()]
    datasets = [*(data or ()), *(word for word in rest or () if word not in overrides)]
    result = k3train.workflows.evaluate.evaluate(source, step, datasets, overrides, sequences)
    if result is None:  # Under torchrun or srun, only rank 0 gets the result.
        return
    if "reward" not in result and not math.isfinite(result["loss"]):
        raise InputError(f"the loss of {source} is not finite: its weights hold NaN or have diverged")
    if json:
        print_json(result)
    elif "reward" in result:
        _print_rewards(result)
    else:
        print_fields({"step": result["step"], "loss": f"{result['loss']:.4f}", "tokens": f"{result['tokens']:,}"})
