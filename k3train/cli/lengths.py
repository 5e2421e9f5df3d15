"""``k3 lengths``."""

from __future__ import annotations

from typing import Annotated

import typer

from k3train.cli.common import ConfigName, Json, Overrides, print_json, say, typed


def lengths(
    config: ConfigName,
    out: Annotated[str, typer.Option(metavar="FILE", help="What rl.reference_lengths will name.")],
    overrides: Overrides = None,
    answers: Annotated[int, typer.Option(min=1, help="For each problem. Its reference is their median.")] = 4,
    problems: Annotated[
        int | None, typer.Option(min=1, help="Of each task, evenly spaced; the rest get their median. By default, all.")
    ] = None,
    json: Json = False,
) -> None:
    """Estimate the reference length of each problem in rl.tasks, from the answers of model.pretrained.

    Under torchrun or srun, join that job as one rank.
    """
    from k3train.checkpoint.store.pretrained import load_without_run
    from k3train.workflows import eval_rollouts

    if (result := eval_rollouts.lengths(load_without_run(config, overrides or ()), out, answers, problems)) is None:
        return
    if json:
        return print_json(result)
    for group in result["groups"]:
        spread = "{least:g} to {most:g} {counts} tokens, with a median of {median:g}".format(**group)
        say(f"{group['domain']}: {group['problems']:,} problems of {spread}")
    say(f"To use them: rl.reference_lengths={out if '://' in out else typed(result['out'])}")
