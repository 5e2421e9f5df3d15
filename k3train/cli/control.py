"""``k3 logs``, ``k3 save`` and ``k3 stop``. None of them loads torch."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from k3train.cli.common import RunPath, inform, say, shell_path, warn

Wait = Annotated[bool, typer.Option("--wait/--no-wait", help="Return once it is done, or at once.")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds to wait.")]


def logs(
    run: RunPath,
    follow: Annotated[
        bool | None, typer.Option("--follow/--no-follow", "-f", help="By default, on a terminal.")
    ] = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many of the last lines to begin with.")] = 200,
    attempt: Annotated[int | None, typer.Option(min=1, help="By default, the last.")] = None,
    node: Annotated[str | None, typer.Option(help="A host name. By default, that of the supervisor.")] = None,
) -> None:
    """Print a run's log, and follow it until the run ends."""
    from k3train.monitoring.format import printable
    from k3train.oncall.logs import read_log
    from k3train.rundir.salvage import find_run

    if follow is None:
        follow = sys.stdout.isatty()
    printed = False
    for text in read_log(find_run(run), attempt, node, lines, follow):
        print(printable(text), end="", flush=True)
        printed = True
    if not printed:
        inform(f"{run} has no log yet")


def save(run: RunPath, wait: Wait = True, timeout: Timeout = 1800) -> None:
    """Save a checkpoint at the end of this step, and go on."""
    from k3train.oncall import control
    from k3train.rundir.salvage import find_run

    now = control.save(find_run(run), timeout if wait else 0)
    say(f"saved step {now['shared_checkpoint_step']}" if wait else "it will save at the end of its step")


def stop(run: RunPath, wait: Wait = True, timeout: Timeout = 1800) -> None:
    """Save at the end of this step, and stay stopped until k3 resume."""
    from k3train.launch.activity import ACTIVE
    from k3train.oncall import control
    from k3train.rundir.salvage import find_run

    now = control.stop(find_run(run), timeout if wait else 0)
    if now["state"] == "queued":
        say(f"it will not train again. If job {now['job_id']} is still in the queue, it ends as soon as it starts")
    elif now["state"] in ACTIVE:
        say("it will save and stop at the end of its step")
    else:
        saved = "no checkpoint" if now["checkpoint_step"] is None else f"a checkpoint of step {now['checkpoint_step']}"
        hint = "" if now["state"] == "finished" else f" To go on: k3 resume {shell_path(now['dir'])}"
        say(f"{now['state']}, with {saved}.{hint}")
        if now.get("upload_backlog"):
            say(f"checkpoint.remote is behind. To upload the rest: k3 sync {shell_path(now['dir'])}")
    for note in now["unreadable"]:
        warn(note)
