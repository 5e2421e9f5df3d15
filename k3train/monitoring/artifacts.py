"""The files of a run's MLflow page."""

from __future__ import annotations

import tempfile
from pathlib import Path

from k3train.config.saving import as_public_yaml
from k3train.monitoring import rollouts
from k3train.monitoring.report import Report
from k3train.monitoring.tracked import Tracked
from k3train.rundir import RunDir
from k3train.rundir.events import Profiled, StacksSaved
from k3train.rundir.samples import Samples


def send_pictures(tracked: Tracked, report: Report) -> None:
    """Each replaces the last of its name."""
    files: dict[str, bytes | None] = {"config.yaml": as_public_yaml(report.config).encode()}
    if report.history.events:
        from k3train.monitoring import figures
        from k3train.monitoring.page import as_html

        pictures = {"timeline": figures.timeline, "expert_load": figures.expert_load, "attn_res": figures.attn_res}
        files |= {f"{name}.png": figures.draw(picture, report, "png") for name, picture in pictures.items()}
        files["report.html"] = as_html(report).encode()
    with tempfile.TemporaryDirectory(prefix="k3-artifacts-") as folder:
        for name, content in files.items():
            if content:
                Path(folder, name).write_bytes(content)
        tracked.client.log_artifacts(tracked.id, folder)


def send_samples(tracked: Tracked, samples: Samples, name: str) -> None:
    tracked.client.log_text(tracked.id, rollouts.as_html(samples, name), f"rollouts/step-{samples.step:08d}.html")


def send_attached(tracked: Tracked, run: RunDir, event: Profiled | StacksSaved) -> None:
    """Only files of the run itself: the journal may be a colleague's, and the server is read by others."""
    root = run.path.resolve()
    section = "profiles" if isinstance(event, Profiled) else "stacks"
    for name in event.files if isinstance(event, Profiled) else [event.file]:
        file = (root / name).resolve()
        if file.is_relative_to(root) and file.is_file():
            tracked.client.log_artifact(tracked.id, str(file), f"{section}/{file.parent.name}")
