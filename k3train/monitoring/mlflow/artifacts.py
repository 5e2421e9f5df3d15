"""The files of a run's MLflow page."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from k3train.config.serialize import as_public_yaml
from k3train.monitoring.mlflow.run import MlflowRun
from k3train.monitoring.report import rollouts
from k3train.monitoring.report.report import Report
from k3train.rundir import RunDir
from k3train.rundir.events import Profiled, StacksSaved
from k3train.rundir.samples import Samples

_NOTE = "last-failed-upload.txt"
_FAILING_TAG = "k3.failing_artifact"
_MOST_TRIES = 5  # Each in a sync of its own.
_TOO_LARGE = re.compile(r"\b413 Client Error")


def send_pictures(tracked: MlflowRun, report: Report) -> None:
    """Each replaces the last of its name."""
    files: dict[str, bytes | None] = {"config.yaml": as_public_yaml(report.config).encode()}
    if report.history.events:
        from k3train.monitoring.report import plots
        from k3train.monitoring.report.html import as_html

        pictures = {"timeline": plots.timeline, "expert_load": plots.expert_load, "attn_res": plots.attn_res}
        files |= {f"{name}.png": plots.draw(picture, report, "png") for name, picture in pictures.items()}
        files["report.html"] = as_html(report).encode()
    for name, content in files.items():
        if content:
            _send_content(tracked, name, content)


def send_samples(tracked: MlflowRun, samples: Samples, name: str) -> None:
    _send_content(tracked, f"rollouts/step-{samples.step:08d}.html", rollouts.as_html(samples, name).encode())


def send_attached(tracked: MlflowRun, run: RunDir, event: Profiled | StacksSaved) -> None:
    """Only files of the run itself: the journal may be a colleague's, and the server is read by others."""
    root = run.path.resolve()
    section = "profiles" if isinstance(event, Profiled) else "stacks"
    for name in event.files if isinstance(event, Profiled) else [event.file]:
        file = (root / name).resolve()
        if file.is_relative_to(root) and file.is_file():
            _send(tracked, file, f"{section}/{file.parent.name}")


def _send_content(tracked: MlflowRun, path: str, content: bytes) -> None:
    section, _, name = path.rpartition("/")
    with tempfile.TemporaryDirectory(prefix="k3-artifacts-") as folder:
        file = Path(folder, name)
        file.write_bytes(content)
        _send(tracked, file, section or None)


def _send(tracked: MlflowRun, file: Path, section: str | None) -> None:
    """A file that the server refuses while it takes others, as a proxy does a large one, is left out and named."""
    name = f"{section}/{file.name}" if section else file.name
    try:
        tracked.client.log_artifact(tracked.id, str(file), section)
    except Exception as error:  # MLflow passes on the errors of HTTP and of artifact stores as they are.
        # This raises if the store takes no file at all, and then none is given up.
        tracked.client.log_text(tracked.id, f"{name} could not be uploaded. The run directory has it.\n", _NOTE)
        tries, _, failed = tracked.tags.get(_FAILING_TAG, "0 ").partition(" ")
        count = int(tries) + 1 if failed == name else 1
        if count < _MOST_TRIES and not _TOO_LARGE.search(str(error)):
            tracked.tag({_FAILING_TAG: f"{count} {name}"})
            raise
        tracked.untag(_FAILING_TAG)
        tracked.tag({"k3.refused_artifact": name})
