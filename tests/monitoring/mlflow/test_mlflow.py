"""MLflow across attempts and outages, and k3 ui."""

import json
import math
import re
import signal
import socket

import pytest

from k3train import load_config
from k3train.config.serialize import as_dict
from k3train.monitoring.mlflow.sidecar import follow
from k3train.monitoring.mlflow.sync import MlflowSync
from k3train.rundir import RunDir
from k3train.rundir.lease import Lease
from k3train.storage import locate
from tests.support.commands import QUICK, events, k3, started
from tests.support.mlflow_runs import tracked
from tests.support.ports import listeners
from tests.support.services import answers, free_ports, wait_for


def write_attempt(run, losses, *overrides, state="failed"):
    """Writes one attempt, with these losses by step, as a launcher and a trainer would."""
    config = load_config("tiny", [f"run.dir={run}", f"mlflow.experiment={run.path.name}", *overrides])
    run.create()
    run.save_config(config)
    lease = Lease(run, lambda _: True, None, 0)
    locate(lease.folder / "config.json").write_json(as_dict(config))
    for step, loss in losses.items():
        run.metrics.append(
            {"attempt": lease.number, "step": step, "loss": loss, "seconds": lease.number, "time": 1e9 + lease.number}
        )
    lease.release(state, None)


@pytest.mark.xdist_group("slurm")
def test_three_attempts_are_one_run_with_one_value_a_step(mlflow_server, tmp_path):
    run = RunDir(tmp_path)
    write_attempt(run, {1: 5.0, 2: 4.0, 3: 3.0})
    live = MlflowSync(run, mlflow_server)
    live.sync()
    assert tracked(mlflow_server, tmp_path.name)[1].info.status == "FAILED"
    write_attempt(run, {2: 4.0, 3: 3.0, 4: 2.0})
    write_attempt(run, {4: 2.5, 5: 1.0, 6: math.nan}, "optim.lr=0.5", state="finished")
    MlflowSync(run, mlflow_server).sync()
    live.sync()  # It sends the same again.

    client, found, history = tracked(mlflow_server, tmp_path.name)
    assert history("loss/train")[:5] == [(1, 5), (2, 4), (3, 3), (4, 2), (5, 1)]
    assert math.isnan(history("loss/train")[5][1])
    assert history("speed/step_seconds") == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 3), (6, 3)]
    assert (history("replay/attempt_2/loss"), history("replay/attempt_3/loss")) == ([], [(4, 2.5)])
    assert (found.info.status, found.data.params["optim.lr"]) == ("FINISHED", "0.003")
    assert found.data.tags["k3.changes.attempt_3"] == "optim.lr: 0.003 -> 0.5"
    assert [artifact.path for artifact in client.list_artifacts(found.info.run_id)] == ["config.yaml"]


@pytest.mark.xdist_group("slurm")
def test_an_outage_is_reported_once_and_loses_nothing(mlflow_server, tmp_path, monkeypatch):
    run = RunDir(tmp_path)
    reports = []
    rounds = []
    sync = MlflowSync.sync
    write_attempt(run, {step: 1 / step for step in range(1, 1200)})

    def flaky(self):
        if len(rounds) < 3:
            raise ConnectionError("http://me:hunter2@host is down")
        sync(self)

    monkeypatch.setattr(MlflowSync, "sync", flaky)
    assert follow(run, mlflow_server, lambda delay: rounds.append(delay) or len(rounds) == 3, reports.append)
    assert (reports, rounds) == (["http://host is down"], [4, 8, 16])
    assert len(tracked(mlflow_server, tmp_path.name)[2]("loss/train")) == 1199


@pytest.mark.slow
def test_a_server_that_never_answers_holds_up_no_step(text_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = [*QUICK, f"run.dir={tmp_path}", f"data.sources=[{text_data}]", "train.steps=3", f"mlflow.uri={uri}"]
        assert "MLflow is behind" in k3("train", "tiny", *settings, env={"MLFLOW_HTTP_REQUEST_TIMEOUT": "1"}).stdout
    assert events(tmp_path, "finished")[0]["step"] == 3
    assert "cannot be filled" in k3("sync", tmp_path, status=1).stderr


@pytest.mark.slow
def test_k3_ui_fills_a_database_serves_it_and_follows(tmp_path):
    run = RunDir(tmp_path / "first")
    port = free_ports(0)
    write_attempt(run, {1: 5.0})
    with started("ui", run, "--port", port) as ui:
        run_id = re.search(rf"http://127.0.0.1:{port}/#/experiments/\d+/runs/(\w+)", ui.stdout.readline())[1]
        url = f"http://127.0.0.1:{port}/api/2.0/mlflow/metrics/get-history?run_id={run_id}&metric_key=loss/train&max_results=9"
        write_attempt(run, {2: 4.0})
        wait_for(lambda: len(json.loads(answers(url))["metrics"]) == 2, "the second step")
        assert b"preset: tiny" in answers(f"http://127.0.0.1:{port}/get-artifact?run_id={run_id}&path=config.yaml")
        assert listeners(ui.pid) == [("127.0.0.1", port)] == listeners(ui.pid, with_children=False)
        ui.send_signal(signal.SIGINT)
        assert ui.wait(60) == 0
    wait_for(lambda: not answers(f"http://127.0.0.1:{port}/health"), "the server to end", seconds=10)
    assert (tmp_path / "mlflow.db").is_file()
