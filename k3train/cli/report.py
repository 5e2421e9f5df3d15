"""``k3 report``, ``k3 ui`` and ``k3 sync``: a run's history, as a report or in MLflow. None of them loads torch."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, print_json, say, shell_path, warn
from k3train.cli.options import Price
from k3train.errors import InputError

Uri = Annotated[str | None, typer.Option(help="Another MLflow than the run's own, such as sqlite:///mine.db.")]


def report(
    run: RunPath,
    json: Json = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as one HTML file.")] = None,
    price: Price = None,
) -> None:
    """Show where a run's time and GPU-hours went, its data, its incidents and its curves."""
    from k3train.cli.render.report import as_text
    from k3train.monitoring.history import RunHistory
    from k3train.monitoring.report.report import Report
    from k3train.monitoring.state import RunState
    from k3train.oncall.status import status
    from k3train.rundir.salvage import find_run

    folder = find_run(run)
    if html:
        _check_html_path(html, folder.path)
    now = status(folder, brief=True)
    for note in now["unreadable"]:
        warn(note)
    run_report = Report(RunHistory(folder).update(), RunState(now["state"], now["reason"]), price)
    if html:
        from k3train.monitoring.report.html import as_html

        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(as_html(run_report), encoding="utf-8")
    if json:
        print_json(run_report.summary())
    else:
        width = shutil.get_terminal_size(fallback=(110, 0)).columns
        say(as_text(run_report, width, unicode="utf" in sys.stdout.encoding.lower()))
        if html:
            say(f"\nThe report is in {shell_path(html)}")


def _check_html_path(html: Path, run_dir: Path) -> None:
    if html.is_dir():
        raise InputError(f"--html {html} is a folder. Name a file, such as {html / 'report.html'}.")
    is_file_of_run = html.exists() and html.resolve().is_relative_to(run_dir.resolve())
    if is_file_of_run and html.suffix not in (".html", ".htm"):
        raise InputError(f"--html {html} would overwrite a file of the run. Name another, such as report.html.")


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
    """Send MLflow, metric sinks and checkpoint.remote whatever they lack of a run."""
    from k3train.config.secrets import redact
    from k3train.monitoring.mlflow.client import is_server
    from k3train.oncall import control, ui
    from k3train.rundir import RunDir

    folder = RunDir.open(run)
    result: dict[str, Any] = {}
    server = redact(ui.destination(folder, uri))
    try:
        steps = control.upload(folder)
        result["uploaded_steps"] = steps
        if steps is not None and not json:
            say("checkpoint.remote is up to date" + (f", with steps {', '.join(map(str, steps))}" if steps else ""))
    finally:  # MLflow is brought up to date even if the upload fails.
        synced = ui.sync(folder, uri)
        result |= {"mlflow_run_id": synced.run_id, "mlflow_url": synced.page(server) if is_server(server) else None}
        if not json:
            say(f"MLflow run {synced.run_id} is up to date")
    ui.fill_sinks(folder)
    if json:
        print_json(result)
