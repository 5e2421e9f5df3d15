"""The ``k3 rollouts`` command."""

from __future__ import annotations

import itertools
import json as json_module
from enum import StrEnum
from typing import Annotated

import typer

from k3train.cli.common import RunPath, inform, say, warn
from k3train.cli.data import print_transcript


class Split(StrEnum):
    TRAIN = "train"
    VALIDATION = "validation"


def rollouts(
    run: RunPath,
    step: Annotated[int | None, typer.Option(min=1, help="Only those of this step.")] = None,
    split: Annotated[Split | None, typer.Option(help="Only those of training, or of validation.")] = None,
    domain: Annotated[str | None, typer.Option(help="Only those of this domain.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many.")] = None,
    all_attempts: Annotated[
        bool, typer.Option("--all-attempts", help="Also those of steps that were re-run, rolled back or not finished.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each.")] = False,
) -> None:
    """Print the rollouts that an RL run has dumped under rl.dump_rollouts=true."""
    from k3train.monitoring.format import one_line
    from k3train.monitoring.report.rollouts import sample_summary
    from k3train.rundir import RunDir
    from k3train.rundir.rollout_dump import read_dump

    records = read_dump(RunDir.open(run), warn, step=step, all_attempts=all_attempts)
    wanted = (r for r in records if split in (None, r.get("split")) and domain in (None, r.get("domain")))
    count = 0
    for record in itertools.islice(wanted, limit):
        count += 1
        if json:
            print(json_module.dumps(record))
            continue
        status = "" if record["status"] == "kept" else f" of attempt {record['attempt']} ({record['status']})"
        place = f"step {record['step']}{status}, {record.get('split')}, group {record['group']}"
        say(one_line(f"{place}, answer {record['answer']}: {sample_summary(record)}"))
        print_transcript(record)
        say("")
    if not count:
        inform("no rollout in the dump matches")
