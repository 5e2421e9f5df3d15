"""The monitoring files that earlier releases stored."""

import json
import shutil
from pathlib import Path

from k3train.monitoring.alerts import Alerts
from k3train.monitoring.mlflow.url import mlflow_link
from k3train.monitoring.provenance import read_origin
from k3train.rundir import RunDir
from k3train.rundir.model_stats import read_model_stats
from tests.support.training import pass_for_the_original

FROZEN = Path(__file__).parents[1] / "frozen" / "v1"


def test_the_files_of_version_1_are_read(tmp_path):
    for sample in ("run", "monitoring"):
        shutil.copytree(FROZEN / sample, tmp_path, dirs_exist_ok=True)
    pass_for_the_original(tmp_path)
    run = RunDir(tmp_path)
    stats = read_model_stats(RunDir(tmp_path))
    assert (stats.step, stats.expert_layers, sum(stats.expert_load[0]), len(stats.attn_res)) == (
        100,
        [1],
        128,
        5,
    )
    assert mlflow_link(run).startswith("http://mlflow:5000/#/experiments/")
    assert {"commit", "launched"} <= read_origin(run, 1).keys()
    Alerts(run, 0)
    assert json.loads((tmp_path / "alerts.json").read_text()) == json.loads(
        (FROZEN / "monitoring/alerts.json").read_text()
    )
