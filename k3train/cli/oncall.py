"""``k3 status``, ``list``, ``why``, ``stacks`` and ``exclude``, for the person on call. None of them loads torch."""

from __future__ import annotations

import json as json_module
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, print_json, say, shell_path, warn
from k3train.cli.options import Price
from k3train.errors import InputError

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
Timeout = Annotated[float, typer.Option(min=1, help="Seconds to wait for a live run's answer.")]


def _print_answer(answer: Any, render: Callable[[Any], Iterable[str]], json: bool) -> None:
    """Prints an answer as JSON, or as the lines that `render` makes of it."""
    from k3train.cli.render.oncall import text_of

    if json:
        print_json(answer)
    else:
        say(text_of(render(answer)))


def _at_price(now: dict[str, Any], price: float | None) -> dict[str, Any]:
    """Returns a status with its cost at `price`, if there is one."""
    gpu_hours = now["gpu_hours_left"]
    return now if price is None or gpu_hours is None else now | {"cost_left": price * gpu_hours}


def status(
    run: RunPath,
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Go on until the run ends.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between the updates of --watch.")] = 5,
    price: Price = None,
) -> None:
    """Show whether a run is advancing, how far it is, and when it will end."""
    import k3train.oncall.status
    from k3train.cli.render.oncall import status_lines
    from k3train.oncall.control import watch_status
    from k3train.rundir.salvage import find_run

    folder = find_run(run)
    if not watch:
        _print_answer(_at_price(k3train.oncall.status.status(folder), price), status_lines, json)
        return
    with suppress(KeyboardInterrupt):
        for update in watch_status(folder, interval, warn):
            now = _at_price(update, price)
            if json:
                print(json_module.dumps(now), flush=True)
            else:
                print((_CLEAR_SCREEN if sys.stdout.isatty() else "\n") + time.strftime("%Y-%m-%d %H:%M:%S %Z"))
                _print_answer(now, status_lines, json=False)


def list_runs(
    folder: Annotated[str, typer.Argument(metavar="[FOLDER]", help="By default, the current one.")] = ".",
    depth: Annotated[int, typer.Option(min=0, help="How many levels down to look.")] = 4,
    json: Json = False,
) -> None:
    """List the runs under a folder, those in trouble first."""
    import k3train.oncall.list_runs
    from k3train.cli.render.oncall import list_lines

    runs = k3train.oncall.list_runs.list_runs(folder, depth)
    if runs or json:
        _print_answer(runs, list_lines, json)
    else:
        say(f"There is no run within {depth} levels of {shell_path(folder)}")


def why(run: RunPath, json: Json = False) -> None:
    """Say why a run stopped: the first failing rank, what was done, and what to do now."""
    import k3train.oncall.why
    from k3train.cli.render.oncall import why_lines
    from k3train.rundir.salvage import find_run

    _print_answer(k3train.oncall.why.why(find_run(run)), why_lines, json)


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
    import k3train.oncall.stacks
    from k3train.cli.render.oncall import stacks_lines
    from k3train.rundir.salvage import find_run

    answer = k3train.oncall.stacks.stacks(find_run(run), attempt, timeout)
    _print_answer(answer, lambda stacks: stacks_lines(stacks, everything), json)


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
    from k3train.oncall.exclude import exclude_nodes, list_excluded, readmit_nodes
    from k3train.rundir.salvage import find_run

    folder = find_run(run)
    if remove and (now or reason):
        raise InputError("--remove lets a node back in, so it takes neither --now nor --reason")
    if not nodes and (remove or now or reason):
        raise InputError(f"name a node: k3 exclude {shell_path(folder.path)} NODE")
    if not nodes:
        answer = list_excluded(folder)
    elif remove:
        answer = readmit_nodes(folder, nodes)
    else:
        answer = exclude_nodes(folder, nodes, reason, now=now, timeout=timeout)
    _print_answer(answer, exclude_lines, json)
