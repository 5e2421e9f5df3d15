"""Commands that show a run's history: as a report, or in MLflow. None of them loads torch."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, print_json, say, typed, warn
from k3train.errors import InputError

Uri = Annotated[str | None, typer.Option(help="Another MLflow than the run's own, such as sqlite:///mine.db.")]


def report(
    run: RunPath,
    json: Json = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as one HTML file.")] = None,
) -> None:
    """Show where a run's time went, its incidents and its curves."""
    from k3train.monitoring.history import RunHistory
    from k3train.monitoring.report.report import Report
    from k3train.monitoring.report.text import as_text
    from k3train.monitoring.state import RunState
    from k3train.oncall.status import status
    from k3train.rundir.salvage import find_run

    folder = find_run(run)
    if html and html.is_dir():
        raise InputError(f"--html {html} is a folder. Name a file, such as {html / 'report.html'}.")
    if (
        html
        and html.exists()
        and html.suffix not in (".html", ".htm")
        and html.resolve().is_relative_to(folder.path.resolve())
    ):
        raise InputError(f"--html {html} would overwrite a file of the run. Name another, such as report.html.")
    now = status(folder)
    for note in now["unreadable"]:
        warn(f"warning: {note}")
    found = Report(RunHistory(folder).update(), RunState(now["state"], now["reason"]))
    if html:
        from k3train.monitoring.report.html import as_html

        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(as_html(found), encoding="utf-8")
    if json:
        print_json(found.summary())
    else:
        say(as_text(found, shutil.get_terminal_size((110, 0)).columns, unicode="utf" in sys.stdout.encoding.lower()))
        if html:
            say(f"\nThe report is in {typed(html)}")


def ui(
    run: RunPath,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default, 5000 or the next free.")] = None,
    uri: Uri = None,
) -> None:
    """Open a run in MLflow, serving its database if it has no server."""
    from k3train.oncall.ui import show
    from k3train.rundir import RunDir

    show(RunDir.open(run), port, say, uri)


def sync(run: RunPath, uri: Uri = None, json: Json = False) -> None:
    """Send MLflow and checkpoint.remote whatever they lack of a run."""
    from k3train.config.secrets import redact
    from k3train.monitoring.mlflow.client import is_server
    from k3train.oncall import control, ui
    from k3train.rundir import RunDir

    folder = RunDir.open(run)
    sent = dict[str, Any]()
    server = redact(ui.destination(folder, uri))
    try:
        steps = sent["uploaded_steps"] = control.upload(folder)
        if steps is not None and not json:
            say("checkpoint.remote is up to date" + (f", with steps {', '.join(map(str, steps))}" if steps else ""))
    finally:
        mirror = ui.sync(folder, uri)
        sent |= {"mlflow_run_id": mirror.run_id, "mlflow_url": mirror.page(server) if is_server(server) else None}
        if not json:
            say(f"MLflow run {mirror.run_id} is up to date")
    if json:
        print_json(sent)
