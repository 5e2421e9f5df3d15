"""``k3 rollback`` and ``k3 profile``, for a run whose loss has spiked or that has become slow. Neither loads torch."""

from __future__ import annotations

import os
import re
import time
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, inform, print_json, print_table, say, shell_path, warn
from k3train.errors import InputError
from k3train.oncall.user import user_name

Wait = Annotated[bool, typer.Option("--wait/--no-wait", help="Return once a live run has done it, or at once.")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds to wait.")]
_RANKS_SHOWN = 16


def _parse_skip(text: str) -> tuple[int, int]:
    """Parses ``--skip A:B``, or ``--skip A``, into the first and the last step."""
    if match := re.fullmatch(r"\s*(\d{1,12})(?::(\d{1,12}))?\s*", text):
        first = int(match[1])
        last = int(match[2] or match[1])
        if 0 < first <= last:
            return first, last
    raise InputError(f"--skip {text} is not a first and a last step, such as 120:135. Steps count from 1.")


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
    """Go back to a checkpoint, and go on without some batches. The undone steps' checkpoints are kept."""
    from k3train.launch.activity import ACTIVE
    from k3train.monitoring.format import batches
    from k3train.oncall.rollback import roll_back
    from k3train.rundir import RunDir

    why = f"k3 rollback by {user_name()}" + (f": {' '.join(reason.split())}" if reason else "")
    folder = RunDir.open(run)
    skipped_steps = None if skip is None else _parse_skip(skip)
    outcome = roll_back(folder, to, skipped_steps, why, timeout if wait else 0, inform)
    if json:
        print_json(outcome)
        return
    skipping = f", skipping {batches(*outcome['skip'])}" if outcome["skip"] else ""
    if not outcome["done"]:
        when = "when its job starts" if outcome["state"] == "queued" else "at the end of its step"
        say(f"it will go back to step {to} {when}{skipping}")
        return
    say(f"rolled back from step {outcome['from_step']} to {to}{skipping}")
    if outcome["kept"]:
        say(f"the undone steps' checkpoints are kept in {shell_path(os.path.dirname(outcome['kept'][0]['path']))}")
    if outcome["state"] not in ACTIVE:
        say(f"To go on: k3 resume {shell_path(outcome['dir'])}")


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
    from k3train.monitoring.format import step_range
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
            warn(f"tracing failed on {error}")
        files = traced["files"]
        path = os.path.dirname(files[0]) if len(files) > 1 else files[0]
        traced_steps = step_range(traced["step"], traced["step"] + traced["steps"] - 1)
        say(f"traced {traced_steps} into {shell_path(path)}. Perfetto opens such a file.")
    elif steps:
        say(f"it will trace its next steps into {shell_path(folder.path / 'profiles')}")
    elif not timing:
        say("no step has been timed: see resilience.timing_every_steps")


def _print_times(timing: dict[str, Any], ranks: list[int] | None) -> None:
    """Prints the compute, waiting and data times of `ranks`, or by default of the slowest ranks."""
    from k3train.monitoring.format import duration

    columns = timing["ranks"]  # Each column has one value for each rank.
    all_ranks = range(len(columns["node"]))
    longest_compute = max(columns["compute"], default=0) or 1

    def slowness(rank: int) -> float:
        # The rank's compute time relative to its pipeline stage's median, plus its wait for data on a like scale.
        return columns["ratio"][rank] + columns["data"][rank] / longest_compute

    if ranks is None:
        shown = sorted(all_ranks, key=slowness, reverse=True)[:_RANKS_SHOWN]
    else:
        shown = [rank for rank in ranks if rank in all_ranks]
    say(f"step {timing['step']}, {duration(time.time() - timing['time'])} ago: {timing['summary']}")
    header = ["rank", "node", "stage", "compute", "waiting", "data", "compute/peers", "expert load"]
    rows = []
    for rank in shown:
        seconds = [f"{columns[name][rank]:.3f} s" for name in ("compute", "wait", "data")]
        ratios = [f"{columns[name][rank]:.2f}" for name in ("ratio", "expert_load")]
        rows.append([rank, columns["node"][rank], columns["stage"][rank], *seconds, *ratios])
    print_table([header, *rows], right=range(len(header)))
    if ranks is None and len(all_ranks) > _RANKS_SHOWN:
        say(f"and {len(all_ranks) - _RANKS_SHOWN} faster ranks: see --ranks or --json")
