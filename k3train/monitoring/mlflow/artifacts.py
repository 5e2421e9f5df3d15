"""Uploads a run's artifacts to MLflow: the config, the report, plots, sample rollouts, traces and stack dumps."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from k3train.config.serialize import as_public_yaml
from k3train.monitoring.mlflow.run import MlflowRun
from k3train.monitoring.report.report import Report
from k3train.rundir import RunDir
from k3train.rundir.events import Profiled, StacksSaved
from k3train.rundir.samples import Samples

_FAILURE_NOTE = "last-failed-upload.txt"
_FAILING_TAG = "k3.failing_artifact"  # Its value is the number of failed tries, a space, and the artifact's path.
_MAX_TRIES = 5  # Each sync tries a failing file once.
_TOO_LARGE = re.compile(r"\b413 Client Error")


def upload_report(mlflow_run: MlflowRun, report: Report) -> None:
    """Uploads the config, the plots and the HTML report. Each replaces the earlier file of its name."""
    files: dict[str, bytes | None] = {"config.yaml": as_public_yaml(report.config).encode()}
    if report.history.events:
        from k3train.monitoring.report import plots
        from k3train.monitoring.report.html import as_html

        files["timeline.png"] = plots.render(plots.timeline, report, "png")
        files["expert_load.png"] = plots.render(plots.expert_load, report, "png")
        files["attn_res.png"] = plots.render(plots.attn_res, report, "png")
        files["report.html"] = as_html(report).encode()
    for name, content in files.items():
        if content:
            _upload_bytes(mlflow_run, name, content)


def upload_samples(mlflow_run: MlflowRun, samples: Samples, run_name: str) -> None:
    """Uploads one step's sample rollouts as an HTML page."""
    from k3train.monitoring.report.html import rollouts_as_html

    _upload_bytes(mlflow_run, f"rollouts/step-{samples.step:08d}.html", rollouts_as_html(samples, run_name).encode())


def upload_event_files(mlflow_run: MlflowRun, run: RunDir, event: Profiled | StacksSaved) -> None:
    """Uploads the traces or the stack dump that an event names.

    Files outside the run directory are skipped: the event log may be a colleague's, and others can read the server.
    """
    root = run.path.resolve()
    folder = "profiles" if isinstance(event, Profiled) else "stacks"
    names = event.files if isinstance(event, Profiled) else [event.file]
    for name in names:
        file = (root / name).resolve()
        if file.is_relative_to(root) and file.is_file():
            _upload_file(mlflow_run, file, f"{folder}/{file.parent.name}")


def _upload_bytes(mlflow_run: MlflowRun, path: str, content: bytes) -> None:
    folder, _, name = path.rpartition("/")
    with tempfile.TemporaryDirectory(prefix="k3-artifacts-") as scratch:
        file = Path(scratch, name)
        file.write_bytes(content)
        _upload_file(mlflow_run, file, folder or None)


def _upload_file(mlflow_run: MlflowRun, file: Path, folder: str | None) -> None:
    """Uploads a file into `folder` of the run's artifacts.

    If the server takes other files but keeps refusing this one, as a proxy does with a large file, it is skipped and
    named in a tag.
    """
    path = f"{folder}/{file.name}" if folder else file.name
    try:
        mlflow_run.client.log_artifact(mlflow_run.id, str(file), folder)
    except Exception as error:  # MLflow passes on the errors of HTTP and of artifact stores as they are.
        # Upload a small note as a probe. If that raises too, the store is down, and the failure does not count
        # against this file.
        note = f"{path} could not be uploaded. The run directory has it.\n"
        mlflow_run.client.log_text(mlflow_run.id, note, _FAILURE_NOTE)
        earlier_tries, _, failing_path = mlflow_run.tags.get(_FAILING_TAG, "0 ").partition(" ")
        tries = int(earlier_tries) + 1 if failing_path == path else 1
        if tries < _MAX_TRIES and not _TOO_LARGE.search(str(error)):
            mlflow_run.set_tags({_FAILING_TAG: f"{tries} {path}"})
            raise
        mlflow_run.delete_tag(_FAILING_TAG)
        mlflow_run.set_tags({"k3.refused_artifact": path})
