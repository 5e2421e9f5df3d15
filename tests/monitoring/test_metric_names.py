"""The names under which a record's numbers reach MLflow and the sinks."""

import math
from pathlib import Path

from k3train.monitoring.metric_names import named_metrics
from k3train.monitoring.mlflow import artifacts
from k3train.monitoring.mlflow.sync import MlflowSync
from k3train.rundir import RunDir
from tests.support.mlflow_servers import runs_of
from tests.support.written_runs import FakeRun

FROZEN = Path(__file__).parents[1] / "frozen" / "v1"


def test_unknown_keys_are_custom_unless_they_have_a_slash():
    bookkeeping = {"step": 1, "time": 2.0, "attempt": 1, "branch": 1, "stage": 0, "tokens": 8, "skipped": True}
    record = bookkeeping | {
        "loss": 2.0,
        "z_loss": 0.3,
        "val_loss/code": 4,
        "loss/train": 5,
        "entropy": 6,
        "reward/x": 7,
    }
    common = {"loss/train": 2, "custom/z_loss": 0.3, "val_loss/code": 4, "custom/loss/train": 5}
    assert named_metrics(record) == common | {"custom/entropy": 6, "reward/x": 7}
    rl_names = {"rollouts/trained": 8, "policy/entropy": 6, "reward/by_domain/x": 7}
    assert named_metrics(record | {"rollouts": 8}) == common | rl_names


def test_no_key_of_a_real_run_is_custom():
    records = [record for file in FROZEN.rglob("metrics.jsonl") for record in RunDir(file.parent).metrics.entries()]
    assert records and not [name for record in records for name in named_metrics(record) if name.startswith("custom/")]


def test_mlflow_takes_sparse_odd_and_non_finite_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "upload_report", lambda *_: None)
    odd_keys = ["pass@1", "pass_1", "pass#1", "", "/", "../x", "a//b/./", "x" * 300, "x" * 301, "a\nb", "\udcff", "é"]
    odd = {key: number for number, key in enumerate(odd_keys)}
    fake = FakeRun(tmp_path / "run").start().steps(1, 1).steps(2, 2, sparse=7, note="text", **odd).steps(3, 3)
    fake.steps(4, 4, sparse=math.inf, huge=10**19).end("finished")
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    MlflowSync(fake.run, uri).sync()

    (run,), chart = runs_of(uri, fake)
    assert len(chart(run, "loss/train")) == 4 and chart(run, "custom/pass_1") == [(2, 1)]
    first, second = chart(run, "custom/sparse")
    assert first == (2, 7) and second[0] == 4 and math.isnan(second[1])
    custom = {name: value for name, value in run.data.metrics.items() if name.startswith(("custom/", "_/", "a/"))}
    del custom["custom/sparse"]
    assert sorted(custom.values()) == [*odd.values(), 1e19]
