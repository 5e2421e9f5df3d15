"""The files of a run's MLflow page."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path

from k3train.config.saving import as_public_yaml
from k3train.monitoring import rollouts
from k3train.monitoring.report import Report
from k3train.monitoring.tracked import Tracked
from k3train.rundir import RunDir
from k3train.rundir.events import Profiled, StacksSaved
from k3train.rundir.samples import Samples

_NOTE = "last-failed-upload.txt"


def send_pictures(tracked: Tracked, report: Report) -> None:
    """Each replaces the last of its name."""
    files: dict[str, bytes | None] = {"config.yaml": as_public_yaml(report.config).encode()}
    if report.history.events:
        from k3train.monitoring import figures
        from k3train.monitoring.page import as_html

        pictures = {"timeline": figures.timeline, "expert_load": figures.expert_load, "attn_res": figures.attn_res}
        files |= {f"{name}.png": figures.draw(picture, report, "png") for name, picture in pictures.items()}
        files["report.html"] = as_html(report).encode()
    for name, content in files.items():
        if content:
            _send_content(tracked, name, content)


def send_samples(tracked: Tracked, samples: Samples, name: str) -> None:
    _send_content(tracked, f"rollouts/step-{samples.step:08d}.html", rollouts.as_html(samples, name).encode())


def send_attached(tracked: Tracked, run: RunDir, event: Profiled | StacksSaved) -> None:
    """Only files of the run itself: the journal may be a colleague's, and the server is read by others."""
    root = run.path.resolve()
    section = "profiles" if isinstance(event, Profiled) else "stacks"
    for name in event.files if isinstance(event, Profiled) else [event.file]:
        file = (root / name).resolve()
        if file.is_relative_to(root) and file.is_file():
            _send(tracked, file, f"{section}/{file.parent.name}")


def _send_content(tracked: Tracked, path: str, content: bytes) -> None:
    section, _, name = path.rpartition("/")
    with tempfile.TemporaryDirectory(prefix="k3-artifacts-") as folder:
        file = Path(folder, name)
        file.write_bytes(content)
        _send(tracked, file, section or None)


def _send(tracked: Tracked, file: Path, section: str | None) -> None:
    """A file that the server refuses while it takes others, as a proxy does a large one, is left out and named."""
    with suppress(Exception):  # MLflow passes on the errors of HTTP and of artifact stores as they are.
        return tracked.client.log_artifact(tracked.id, str(file), section)
    name = f"{section}/{file.name}" if section else file.name
    tracked.client.log_text(tracked.id, f"{name} failed once. If it is not here, the server refuses it.\n", _NOTE)
    try:
        tracked.client.log_artifact(tracked.id, str(file), section)
    except Exception:
        # This raises if the server has gone meanwhile, and the file is then sent again.
        tracked.client.log_text(tracked.id, f"The server refuses {name}. The run directory has it.\n", _NOTE)
        tracked.tag({"k3.refused_artifact": name})
