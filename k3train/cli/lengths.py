"""``k3 lengths``: measures the reference lengths on which RL's length budgets are based."""

from __future__ import annotations

from typing import Annotated

import typer

from k3train.cli.common import ConfigName, Json, Overrides, print_json, say, shell_path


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

    result = eval_rollouts.lengths(load_without_run(config, overrides or ()), out, answers, problems)
    if result is None:  # Under torchrun or srun, only rank 0 gets the result.
        return
    if json:
        print_json(result)
        return
    for group in result["groups"]:
        spread = "{least:g} to {most:g} {counts} tokens, with a median of {median:g}".format(**group)
        say(f"{group['domain']}: {group['problems']:,} problems of {spread}")
    say(f"To use them: rl.reference_lengths={out if '://' in out else shell_path(result['out'])}")
