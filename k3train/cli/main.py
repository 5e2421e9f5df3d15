"""The entry point of ``k3``. It lists the commands, and turns an error into one message and an exit status."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from k3train.cli import (
    branch,
    chain,
    checkpoint,
    compare,
    control,
    data,
    debug,
    doctor,
    evaluate,
    generate,
    lengths,
    oncall,
    plan,
    report,
    rollouts,
    sweep,
    train,
)
from k3train.cli.common import group, inform
from k3train.errors import EXIT_BAD_INPUT, EXIT_FAILED, K3Error

app = group(
    "Train Kimi K3, here or on Slurm. Try: k3 train tiny\n\n"
    "Exit status: 0 done, 1 failed, 2 bad input, 75 stopped cleanly and resumable."
)
_COMMANDS: list[Callable[..., None]] = [
    plan.plan,
    train.train,
    train.submit,
    train.resume,
    branch.branch,
    chain.chain,
    sweep.sweep,
    compare.compare,
    oncall.status,
    oncall.why,
    oncall.stacks,
    oncall.exclude,
    debug.profile,
    debug.rollback,
    control.logs,
    control.save,
    control.change,
    control.stop,
    report.report,
    report.ui,
    report.sync,
    generate.generate,
    lengths.lengths,
    rollouts.rollouts,
    train.config,
    doctor.doctor,
]
for command in _COMMANDS:
    app.command()(command)
app.command("list")(oncall.list_runs)
app.command("eval")(evaluate.evaluate)
app.add_typer(data.app, name="data")
app.add_typer(checkpoint.app, name="checkpoint")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"k3train {version('k3train')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass  # Typer takes the options that come before a command from this signature.


def _skip_garbage_collection_at_exit() -> None:
    """Skips the interpreter's last garbage collections, which take over a second with torch or MLflow loaded.

    With Triton loaded they are kept, because it prints a report of the objects that they would have freed.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Runs the command in ``sys.argv``. An expected error is printed without a traceback, and without secrets."""
    atexit.register(_skip_garbage_collection_at_exit)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="k3")
    except BrokenPipeError:  # As in `k3 logs | head`. A normal exit would flush stdout and fail again.
        os._exit(EXIT_FAILED)
    except (K3Error, OSError) as error:
        from k3train.config.secrets import redact
        from k3train.rundir.group import advice_for_refusal

        advice = advice_for_refusal(error.filename) if isinstance(error, PermissionError) else ""
        inform(f"error: {redact(str(error))}{advice and '.'}{advice}")
        if isinstance(error, K3Error):
            sys.exit(error.exit_code)
        bad_path = FileNotFoundError | NotADirectoryError | IsADirectoryError | PermissionError | FileExistsError
        sys.exit(EXIT_BAD_INPUT if isinstance(error, bad_path) else EXIT_FAILED)
