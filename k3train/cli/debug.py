"""Commands for a run that has become slow or whose loss has spiked. Neither loads torch."""

from __future__ import annotations

import os
import re
import time
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, print_json, say, typed, warn
from k3train.errors import InputError
from k3train.oncall.user import user_name

Wait = Annotated[bool, typer.Option("--wait/--no-wait", help="Return once a live run has done it, or at once.")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds to wait.")]
_RANKS_SHOWN = 16


def _skip(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,12})(?::(\d{1,12}))?\s*", text)
    if not match or not 0 < (first := int(match[1])) <= (last := int(match[2] or match[1])):
        raise InputError(f"--skip {text} is not a first and a last step, such as 120:135. Steps count from 1.")
    return first, last


def rollback(
    run: RunPath,
    to: Annotated[int, typer.Option(metavar="STEP", min=0, help="A checkpoint's step, or 0 for the start.")],
    skip: Annotated[
        str | None, typer.Option(metavar="A:B", help="Leave out the batches that steps A to B had, both included.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the record.")] = None,
    wait: Wait = True,
    timeout: Timeout = 1800,
    json: Json = False,
) -> None:
    """Go back to a checkpoint, and go on without some batches. The old branch is kept."""
    from k3train.launch.activity import ACTIVE
    from k3train.monitoring.format import batches
    from k3train.oncall.rollback import roll_back
    from k3train.rundir import RunDir

    why = f"k3 rollback by {user_name()}" + (f": {' '.join(reason.split())}" if reason else "")
    done = roll_back(RunDir.open(run), to, None if skip is None else _skip(skip), why, timeout if wait else 0, warn)
    if json:
        return print_json(done)
    skipping = f", skipping {batches(*done['skip'])}" if done["skip"] else ""
    if not done["done"]:
        when = "when its job starts" if done["state"] == "queued" else "at the end of its step"
        return say(f"it will go back to step {to} {when}{skipping}")
    say(f"rolled back from step {done['from_step']} to {to}{skipping}")
    if done["kept"]:
        say(f"the old branch's checkpoints are kept in {typed(os.path.dirname(done['kept'][0]['path']))}")
    if done["state"] not in ACTIVE:
        say(f"To go on: k3 resume {typed(done['dir'])}")


def profile(
    run: RunPath,
    steps: Annotated[int, typer.Option(min=0, max=100, help="How many steps to trace. 0 only shows the times.")] = 2,
    ranks: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Such as 0,8-15, or all. By default the first, and the slowest."),
    ] = None,
    wait: Wait = True,
    timeout: Timeout = 1800,
    json: Json = False,
) -> None:
    """Show each rank's time in compute, waiting and data, and trace the next steps."""
    from k3train.oncall.profile import choose_ranks, trace
    from k3train.rundir.salvage import find_run
    from k3train.rundir.timing import read_timing

    folder = find_run(run)
    chosen = choose_ranks(folder, ranks)
    timing = read_timing(folder)
    if timing and not json:
        _print_times(timing, None if ranks is None else chosen)
    traced = trace(folder, steps, chosen, timeout if wait else 0) if steps else None
    if json:
        print_json({"timing": timing, "trace": traced})
    elif traced:
        for error in traced["errors"]:
            warn(f"warning: tracing failed on {error}")
        files = traced["files"]
        place = os.path.dirname(files[0]) if files[1:] else files[0]
        first = traced["step"]
        last = traced["step"] + traced["steps"] - 1
        which = f"steps {first} to {last}" if last > first else f"step {first}"
        say(f"traced {which} into {typed(place)}. Perfetto opens such a file.")
    elif steps:
        say(f"it will trace its next steps into {typed(folder.path / 'profiles')}")
    elif not timing:
        say("no step has been timed: see resilience.timing_every_steps")


def _print_times(timing: dict[str, Any], ranks: list[int] | None) -> None:
    """Without `ranks`, the slowest."""
    from k3train.monitoring.format import duration

    table = timing["ranks"]
    everyone = range(len(table["node"]))
    longest = max(table["compute"], default=0) or 1
    worst = sorted(everyone, key=lambda rank: -table["ratio"][rank] - table["data"][rank] / longest)
    shown = worst[:_RANKS_SHOWN] if ranks is None else [rank for rank in ranks if rank in everyone]
    say(f"step {timing['step']}, {duration(time.time() - timing['time'])} ago: {timing['summary']}")
    rows = [["rank", "node", "stage", "compute", "waiting", "data", "compute/peers", "expert load"]]
    for rank in shown:
        seconds = [f"{table[name][rank]:.3f} s" for name in ("compute", "wait", "data")]
        ratios = [f"{table[name][rank]:.2f}" for name in ("ratio", "expert_load")]
        rows.append([str(rank), table["node"][rank], str(table["stage"][rank]), *seconds, *ratios])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows))
    if ranks is None and worst[_RANKS_SHOWN:]:
        say(f"and {len(worst) - _RANKS_SHOWN} faster ranks: see --ranks or --json")
