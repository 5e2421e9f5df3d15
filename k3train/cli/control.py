"""``k3 logs``, ``k3 save``, ``k3 change`` and ``k3 stop``. None of them loads torch."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, Overrides, RunPath, inform, print_json, say, shell_path, warn
from k3train.cli.train import Gpu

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


def change(
    run: RunPath,
    overrides: Overrides = None,
    now: Annotated[bool, typer.Option("--now", help="Save for it at the end of this step.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Withdraw the pending changes.")] = False,
    wait: Annotated[
        bool | None, typer.Option("--wait/--no-wait", help="Return once a step has it. By default, with --now.")
    ] = None,
    timeout: Timeout = 3600,
    gpu: Gpu = None,
    force: Annotated[bool, typer.Option("--force", help="Accept settings that do not fit the job's memory.")] = False,
    json: Json = False,
) -> None:
    """Change settings of a live or queued run at its next save, in the same job. With none, list those pending."""
    from k3train.api import resumed_config
    from k3train.errors import InputError
    from k3train.oncall import change as changing
    from k3train.rundir import RunDir

    folder = RunDir.open(run)
    if cancel and (overrides or now):
        raise InputError("--cancel withdraws all pending changes, so it takes no setting and no --now")
    if cancel:
        answer = changing.cancel(folder, warn)
    elif overrides or now:
        answer = changing.request(folder, overrides or [], resumed_config, warn, now=now, gpu=gpu, force=force)
    else:
        answer = changing.describe_pending(folder)
    if answer["id"] and (now and answer["state"] != "queued" if wait is None else wait):
        inform("The change is checked. Waiting for a step with it; Ctrl-C ends only the wait.")
        answer = changing.wait(folder, answer["id"], timeout)
    if json:
        print_json(answer)
    else:
        say("\n".join(_change_lines(answer, has_settings=bool(overrides))))


def _change_lines(answer: dict[str, Any], *, has_settings: bool) -> list[str]:
    from k3train.config.serialize import describe

    lines = [f"cancelled: {describe(each['changes'])}" for each in answer.get("cancelled", ()) if each["changes"]]
    if "group" in answer:
        lines.append(f"the run is shared with {'the group ' + answer['group'] if answer['group'] else 'no group'}")
    elif "step" in answer:
        lines.append("nothing was changed" if answer["step"] is None else f"changed after step {answer['step']}")
    elif has_settings and not answer["id"]:
        lines.append("the run has those settings already, or they are pending")
    for each in answer["pending"]:
        label = "being applied" if each["on_trial"] else "pending"
        lines.append(f"{label}, from {each['user']}: {describe(each['changes']) or 'no setting'}")
    if waiting := [each for each in answer["pending"] if not each["on_trial"]]:
        run = shell_path(answer["dir"])
        latest = min((each["latest_step"] for each in waiting if each["latest_step"] is not None), default=None)
        if answer["state"] == "queued":
            when = "when the job starts"
        elif answer["state"] != "running":
            when = f"at k3 resume {run}"
        elif latest == 0:
            when = "at the end of this step"
        else:
            when = f"at the next save{f' or step {latest}' if latest else ''}, or at once by k3 change {run} --now"
        lines.append(f"It is applied {when}. To withdraw it: k3 change {run} --cancel")
    return lines or ["no change is pending"]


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
        if now["state"] == "stopped" and now.get("slurm_state") == "PENDING":
            say(f"Only its owner can cancel job {now['job_id']}. It stays in the queue, and ends as soon as it starts")
        if now.get("upload_backlog"):
            say(f"checkpoint.remote is behind. To upload the rest: k3 sync {shell_path(now['dir'])}")
    for note in now["unreadable"]:
        warn(note)
