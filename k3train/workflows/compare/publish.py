"""Puts a comparison on the MLflow page of each group that its runs belong to."""

from __future__ import annotations

import json
import tempfile
import time
from pathlib import Path

from k3train.config.secrets import redact
from k3train.errors import InputError, K3Error
from k3train.monitoring.mlflow.client import artifact_root, connect, tracking_uri
from k3train.monitoring.mlflow.run import find_or_create_experiment, group_run
from k3train.workflows.compare.comparison import Comparison
from k3train.workflows.compare.plot import render


def publish(comparison: Comparison, text: str) -> list[str]:
    """Uploads the plot, the JSON and the printed `text` as artifacts, over earlier ones. Returns the groups' names."""
    configs = [run.result.config for run in comparison.runs]
    pages = {(tracking_uri(each), each.mlflow.experiment, each.mlflow.group) for each in configs if each.mlflow.group}
    if not pages:
        raise InputError("--mlflow needs runs with an mlflow.group, as those of k3 sweep have")
    files = {
        "compare.png": render(comparison, "png"),
        "compare.json": json.dumps(comparison.as_json(), indent=2).encode(),
        "compare.txt": text.encode(errors="backslashreplace"),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        for uri, experiment_name, group in pages:
            try:
                client = connect(uri)
                experiment = find_or_create_experiment(client, experiment_name, artifact_root(uri))
                client.log_artifacts(group_run(client, experiment, group, time.time()).id, folder)
            except Exception as error:  # MLflow passes on the errors of whichever store it uses.
                raise K3Error(f"MLflow at {redact(uri)} did not take the comparison: {error}") from None
    return sorted({group for _, _, group in pages})
