"""The built-in sinks with their real libraries, and the checks before the queue."""

import json
import math
import os
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from k3train import load_config
from k3train.errors import InputError
from k3train.monitoring.sinks.delivery import SinkDelivery
from k3train.monitoring.sinks.registry import check_sinks, configured_sinks
from k3train.monitoring.sinks.sidecar import sync_sinks
from tests.support.ports import listeners
from tests.support.services import answers, free_ports
from tests.support.sinks import sinks_setting, tensorboard_chart, wandb_records
from tests.support.written_runs import FakeRun


def gauges(text):
    """Returns each sample's value by its name and its `metric` label."""
    families = text_string_to_metric_families(text)
    return {(sample.name, sample.labels["metric"]): sample.value for family in families for sample in family.samples}


def test_tensorboard_has_one_value_a_step_and_a_folder_for_each_branch(tmp_path):
    fake = FakeRun(tmp_path / "run", "monitoring.sinks=tensorboard").start().steps(1, 3)
    sync_sinks(fake.run)
    cursor = fake.run.path / "sinks/tensorboard.json"
    earlier_cursor = cursor.read_bytes()
    fake.steps(4, 5)
    sync_sinks(fake.run)
    cursor.write_bytes(earlier_cursor)  # As if the sidecar had been killed between its flush and its cursor.
    fake.fault("crash").start().steps(5, 6, huge=1e90, broken=math.nan).rollback(2).steps(3, 4)
    assert sync_sinks(fake.run) == {}

    first, second = sorted((fake.run.path / "tensorboard").iterdir())
    assert second.name == f"{first.name}-rollback-1"
    assert tensorboard_chart(first, "loss/train") == [(step, pytest.approx(1 / step)) for step in range(1, 7)]
    assert tensorboard_chart(second, "loss/train") == [(step, pytest.approx(1 + 1 / step)) for step in (3, 4)]
    assert math.isnan(dict(tensorboard_chart(first, "custom/broken"))[6])


def test_wandb_has_a_run_for_each_branch_and_its_key_is_in_no_file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    key = "s3cr3t" * 6 + "abcd"
    options = {"mode": "offline", "project": "tests", "api_key": key, "base_url": f"http://127.0.0.1:{free_ports(0)}"}
    fake = FakeRun(tmp_path / "run", sinks_setting(("wandb", options))).start().steps(1, 3)
    fake.fault("crash").start().steps(3, 4, broken=math.nan).rollback(2).steps(3, 3)
    assert sync_sinks(fake.run) == {}

    charts = {}
    for file in (fake.run.path / "wandb").glob("offline-run-*/*.wandb"):
        records = list(wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        assert run.project == "tests" and "optim" in [item.key for item in run.config.update]
        histories = [record.history for record in records if record.HasField("history")]
        rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in h.item} for h in histories]
        charts[run.run_id, run.display_name] = [(row["_step"], row["loss/train"]) for row in rows]
    run_id = fake.run.identity().id
    assert charts == {
        (run_id, "run"): [(step, 1 / step) for step in range(1, 5)],
        (f"{run_id}-1", "run (rollback 1)"): [(3, 1 + 1 / 3)],
    }
    leaks = [file.name for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]
    assert leaks == [f"private-{os.getuid()}.json"]


def test_prometheus_serves_the_newest_values_on_loopback(tmp_path):
    port = free_ports(0)
    url = f"http://127.0.0.1:{port}/metrics"
    fake = FakeRun(tmp_path / "run", sinks_setting(("prometheus", {"port": port}))).start()
    fake.steps(1, 1, val_loss=3.0, **{"a/b.c": 1, "a/b-c": 2}).steps(2, 4)
    config = fake.run.config()
    delivery = SinkDelivery(fake.run, config, configured_sinks(config)[0])
    try:
        delivery.deliver(close=False)
        assert [host for host, number in listeners(os.getpid()) if number == port] == ["127.0.0.1"]
        expected = {("k3_step", "step"): 4, ("k3_loss_train", "loss/train"): 0.25}
        expected |= {("k3_loss_validation", "loss/validation"): 3, ("k3_a_b_c", "a/b.c"): 1, ("k3_a_b_c", "a/b-c"): 2}
        assert expected.items() <= gauges(answers(url).decode()).items()
        fake.rollback(1).steps(2, 2)
        delivery.deliver(close=False)
        assert {("k3_step", "step"): 2, ("k3_rollbacks", "rollbacks"): 1}.items() <= gauges(
            answers(url).decode()
        ).items()
    finally:
        delivery.deliver(close=True)
    assert answers(url) is None


def test_prometheus_writes_a_textfile_without_listening(tmp_path):
    file = tmp_path / "k3.prom"
    fake = FakeRun(tmp_path / "run", sinks_setting(("prometheus", {"textfile": file}))).start().steps(1, 2)
    config = fake.run.config()
    delivery = SinkDelivery(fake.run, config, configured_sinks(config)[0])
    before = listeners(os.getpid())
    delivery.deliver(close=False)
    after = listeners(os.getpid())
    delivery.deliver(close=True)
    assert gauges(file.read_text())["k3_loss_train", "loss/train"] == 0.5 and after == before


@pytest.mark.parametrize(
    ("sink", "message"),
    [
        ("tensorbord", "must be tensorboard, wandb, prometheus or package.module:Class.*tensorboard"),
        ("no_such_module:Sink", "there is no module no_such_module"),
        ("json:JSONDecoder", "not a subclass of k3train.MetricSink"),
        (("wandb", {"projct": "s3cr3t"}), "options.projct is unknown.*project"),
        (("wandb", {"mode": "s3cr3t"}), "options.mode: .*'online' or 'offline'"),
        (("prometheus", {"port": 70000}), "options.port: .*65535"),
        (("prometheus", {"textfile": "s3cr3t.txt"}), "must end in .prom"),
        (("prometheus", {"textfile": "a.prom", "host": "127.0.0.1"}), "Give port too"),
        (("wandb", {"api_key": "${oc.env:K3_TEST_UNSET}"}), "K3_TEST_UNSET, which is not set"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(sink, message):
    with pytest.raises(InputError, match=f"monitoring.sinks.1.*{message}") as refused:
        check_sinks(load_config("tiny", [sinks_setting("tensorboard", sink)]))
    assert "s3cr3t" not in str(refused.value)


@pytest.mark.parametrize(
    ("sink", "module"), [("tensorboard", "tensorboard"), ("wandb", "wandb"), ("prometheus", "prometheus_client")]
)
def test_a_missing_extra_is_refused_with_its_install_command(sink, module, monkeypatch):
    config = load_config("tiny", [f"monitoring.sinks={sink}"])
    check_sinks(config)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'k3train\[{sink}\]'"):
        check_sinks(config)
