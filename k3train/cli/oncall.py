"""The questions of the person on call. None of them loads torch."""

from __future__ import annotations

import json as json_module
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

import typer

from k3train.cli.common import Json, RunPath, print_json, say, typed, warn
from k3train.errors import InputError

_CLEAR = "\x1b[H\x1b[2J"
Timeout = Annotated[float, typer.Option(min=1, help="Seconds to wait for a live run's answer.")]


def _show(lines: Iterable[str]) -> None:
    from k3train.cli.render.oncall import text_of

    say(text_of(lines))


def status(
    run: RunPath,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Go on until the run ends.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between the looks of --watch.")] = 5,
) -> None:
    """Show whether a run is advancing, and how far it is."""
    from k3train.cli.render.oncall import status_lines
    from k3train.launch.activity import ACTIVE
    from k3train.oncall import status as states
    from k3train.rundir.salvage import find_run

    folder = find_run(run)
    if not watch:
        now = states.status(folder)
        return print_json(now) if json else _show(status_lines(now))
    with suppress(KeyboardInterrupt):
        while True:
            try:
                now = states.status(folder)
            except OSError as error:  # A file system that is away for a moment.
                if isinstance(error, FileNotFoundError):
                    find_run(run)
                warn(f"warning: {error}")
            else:
                if json:
                    print(json_module.dumps(now), flush=True)
                else:
                    print((_CLEAR if sys.stdout.isatty() else "\n") + time.strftime("%Y-%m-%d %H:%M:%S %Z"))
                    _show(status_lines(now))
                if now["state"] not in ACTIVE:
                    return None
            time.sleep(interval)


def list_runs(
    folder: Annotated[str, typer.Argument(metavar="[FOLDER]", help="By default, the current one.")] = ".",
    depth: Annotated[int, typer.Option(min=0, help="How many levels down to look.")] = 4,
    json: Json = False,
) -> None:
    """List the runs under a folder, those in trouble first."""
    from k3train.cli.render.oncall import list_lines
    from k3train.oncall import list_runs as listing

    runs = listing.list_runs(folder, depth)
    if json:
        print_json(runs)
    else:
        _show(list_lines(runs) if runs else [f"There is no run within {depth} levels of {typed(folder)}"])


def why(run: RunPath, json: Json = False) -> None:
    """Say why a run stopped: the first failing rank, what was done, and what to do now."""
    from k3train.cli.render.oncall import why_lines
    from k3train.oncall.why import why as explain
    from k3train.rundir.salvage import find_run

    answer = explain(find_run(run))
    print_json(answer) if json else _show(why_lines(answer))


def stacks(
    run: RunPath,
    attempt: Annotated[int | None, typer.Option(min=1, help="Show what was saved in that attempt.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every group, thread and frame.")] = False,
    timeout: Timeout = 25,
    json: Json = False,
) -> None:
    """Show who is hanging: the ranks grouped by stack, the odd ones first.

    Asking live ranks needs write access to the run. Without it, or once the run has ended, the newest saved stacks
    are shown.
    """
    from k3train.cli.render.oncall import stacks_lines
    from k3train.oncall import stacks as hanging
    from k3train.rundir.salvage import find_run

    answer = hanging.stacks(find_run(run), attempt, timeout)
    print_json(answer) if json else _show(stacks_lines(answer, everything))


def exclude(
    run: RunPath,
    nodes: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...", help="With none, list them.")] = None,
    remove: Annotated[bool, typer.Option("--remove", "--undo", help="Let the nodes back in.")] = False,
    now: Annotated[bool, typer.Option("--now", help="End the ranks without a save. With no spare, requeue.")] = False,
    reason: Annotated[str | None, typer.Option(help="For those who come after you.")] = None,
    timeout: Timeout = 15,
    json: Json = False,
) -> None:
    """Keep a run off a node, through all restarts and requeues.

    A live job saves its step, and a spare takes the node's place. It needs write access to the run.
    """
    from k3train.cli.render.oncall import exclude_lines
    from k3train.oncall import exclude as exclusions
    from k3train.rundir.salvage import find_run

    folder = find_run(run)
    if remove and (now or reason):
        raise InputError("--remove lets a node back in, so it takes neither --now nor --reason")
    if not nodes and (remove or now or reason):
        raise InputError(f"name a node: k3 exclude {typed(folder.path)} NODE")
    if not nodes:
        answer = exclusions.listing(folder)
    elif remove:
        answer = exclusions.readmit(folder, nodes)
    else:
        answer = exclusions.exclude(folder, nodes, reason, now=now, timeout=timeout)
    print_json(answer) if json else _show(exclude_lines(answer))
