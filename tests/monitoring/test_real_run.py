"""One real run that is killed once and hangs once, and all that is shown of it."""

import os
import shutil
import time
from types import SimpleNamespace

import psutil
import pytest

import k3train
from k3train.monitoring.mlflow.client import connect
from k3train.monitoring.mlflow.url import mlflow_link
from k3train.monitoring.provenance import source_commit
from k3train.monitoring.report.html import as_html
from k3train.rundir import RunDir
from tests.support.commands import events, k3, k3_json, last_step, started, submission, training, wait_for_step
from tests.support.faults import ENDLESS, all_gone, ranks_of
from tests.support.mlflow_runs import tracked
from tests.support.mlflow_servers import runs_of
from tests.support.poisoned_data import POISONED, poisoned  # noqa: F401
from tests.support.reports import report
from tests.support.services import unavailable, wait_for
from tests.support.written_runs import HOSTILE, FakeRun, listening

pytestmark = pytest.mark.xdist_group("slurm")  # That worker has the MLflow server.
HANG_SECONDS = 4


def beyond_a_checkpoint(run, attempt):
    """Waits until the run is further than ever, and far enough past a checkpoint that a restart re-runs steps."""
    furthest = max((record["step"] for record in RunDir(run).metrics.entries()), default=0)
    wait_for_step(run, furthest // 20 * 20 + 25, attempt)


@pytest.fixture(scope="module")
def troubled(text_data, mlflow_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("troubled")
    run = folder / "run"
    with listening() as webhook, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("home")))
        settings = [*ENDLESS, "train.steps=100", "checkpoint.every_steps=20", f"alerts.webhook={webhook.url}"]
        settings += ["mlflow.enabled=true", f"mlflow.uri={mlflow_server}", "mlflow.experiment=troubled"]
        began = time.monotonic()
        with started(*training(run, text_data, *settings, f"resilience.hang_timeout_seconds={HANG_SECONDS}")) as job:
            beyond_a_checkpoint(run, 1)
            ranks_of(job.pid)[0].kill()
            beyond_a_checkpoint(run, 2)
            ranks_of(job.pid)[0].suspend()
            frozen = time.monotonic()
            wait_for(lambda: events(run, "start", attempt=3), "the third attempt", pause=0.02)
            hung = time.monotonic() - frozen
            output = job.communicate(timeout=200)[0]
            wall = time.monotonic() - began
        assert job.returncode == 0, output
        yield SimpleNamespace(run=run, wall=wall, hung=hung, output=output, webhook=webhook)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("this needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_here])


@pytest.mark.slow
@pytest.mark.same_share("the troubled run")
def test_the_times_add_up_to_a_stopwatch_and_each_is_what_it_says(troubled):
    found = k3_json("report", troubled.run)
    records = RunDir(troubled.run).metrics.entries()
    lost = found["lost_seconds"]
    assert found["training_seconds"] + sum(lost.values()) == pytest.approx(troubled.wall, rel=0.02)
    assert found["goodput"] == pytest.approx(found["training_seconds"] / troubled.wall, rel=0.02)
    assert lost["hang"] >= HANG_SECONDS and lost["hang"] == pytest.approx(troubled.hung, abs=1)
    again = [
        record for at, record in enumerate(records) if record["step"] in {earlier["step"] for earlier in records[:at]}
    ]
    assert len(again) >= 2 and 0 < lost["replay"] <= sum(record["seconds"] for record in again) + 1e-6
    assert lost["save"] > 0 and lost["startup"] > 1 and lost["queue"] == lost["down"] == 0
    assert lost["overhead"] < 0.1 * troubled.wall
    assert [(i["class"], i["rank"]) for i in found["incidents"] if i["class"]] == [("killed", 0), ("hang", 0)]


@pytest.mark.slow
@pytest.mark.same_share("the troubled run")
def test_the_webhook_hears_each_once_and_its_url_is_nowhere(troubled, mlflow_server):
    alerts = "\n".join(troubled.webhook.texts)
    assert [alerts.count(words) for words in ("fault (killed)", "stalled after", "finished at step 100")] == [1, 1, 1]
    assert mlflow_link(RunDir(troubled.run)) in alerts
    files = [file.read_bytes() for file in troubled.run.rglob("*") if file.is_file()]
    assert b"s3cr3t" not in b"".join(files) + f"{troubled.output}{tracked(mlflow_server, 'troubled')[1]}".encode()


@pytest.mark.slow
@pytest.mark.same_share("the troubled run")
def test_mlflow_has_one_run_with_all_that_its_page_needs(troubled, mlflow_server, text_data):
    client, found, history = tracked(mlflow_server, "troubled")
    assert history("loss/train") == [(record["step"], record["loss"]) for record in k3train.Run(troubled.run).metrics()]
    groups = {"at_a_glance", "loss", "speed", "experts", "system", "checkpoints", "goodput", "optimizer", "data"}
    groups |= {"budget", "val_loss", "val_bits_per_byte"}
    assert {key.partition("/")[0] for key in found.data.metrics} == groups and found.info.status == "FINISHED"
    assert [step for step, _ in history("goodput/share")] == list(range(10, 101, 10))
    assert found.data.metrics["goodput/lost_hang_seconds"] >= HANG_SECONDS
    tags = {"k3.attempt": "3", "k3.checkpoint_step": "100", "k3.layout": "dp=1 tp=1 cp=1 pp=1 ep=1"}
    assert (tags | {"k3.nodes": os.uname().nodename}).items() <= found.data.tags.items()
    assert found.data.tags.get("k3.commit", "")[:40] == (source_commit() or "")[:40]
    (source,) = client.get_run(found.info.run_id).inputs.dataset_inputs
    assert text_data in source.dataset.source and '"documents": 400' in source.dataset.profile
    files = {"config.yaml", "report.html", "timeline.png", "expert_load.png", "attn_res.png", "stacks"}
    assert {artifact.path for artifact in client.list_artifacts(found.info.run_id)} == files


@pytest.mark.slow
@pytest.mark.same_share("the troubled run")
def test_chromium_opens_on_the_loss_chart_of_the_restarted_run(troubled, browser):
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        page.set_default_timeout(180_000)
        page.goto(mlflow_link(RunDir(troubled.run)))
        card = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text="at_a_glance/loss")
        card.locator(".js-plotly-plot .scatterlayer path.js-line").first.wait_for()
        steps = card.locator(".js-plotly-plot").evaluate("plot => plot.data.find(trace => trace.x.length).x")
    assert steps == list(range(1, 101))


def test_chromium_shows_hostile_text_as_text_and_fetches_nothing(browser, tmp_path):
    fake = FakeRun(tmp_path / "run", "run.name=<b>x</b>").start(job=HOSTILE).steps(1, 5)
    fake.fault(HOSTILE, reason=HOSTILE).start().end("failed", reason=HOSTILE)
    (tmp_path / "report.html").write_text(as_html(report(fake.run)), encoding="utf-8")
    with browser.new_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url.partition(":")[0]))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("script, [onerror], h1 b").count() == 0 and set(fetched) <= {"file", "data"}
        assert page.inner_text("body").count("<script>window.ran=1</script>") >= 4
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]


@pytest.mark.slow
def test_a_killed_launcher_is_told_of_and_a_resume_finds_the_webhook(text_data, mlflow_server, tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    settings = [*ENDLESS, "mlflow.enabled=true", f"mlflow.uri={mlflow_server}", "mlflow.experiment=killed"]
    with listening() as webhook:
        with started(*training(run, text_data, *settings, f"alerts.webhook={webhook.url}")) as job:
            wait_for(lambda: last_step(run, 1) and mlflow_link(RunDir(run)), "the first sync")
            wait_for(lambda: tracked(mlflow_server, "killed")[1].data.tags.get("k3.state") == "running", "its state")
            family = psutil.Process(job.pid).children(recursive=True)
            job.kill()
            all_gone(family)
        assert tracked(mlflow_server, "killed")[1].info.status == "FAILED"
        k3("resume", run, f"train.steps={last_step(run, 1) + 1}", "mlflow.enabled=false")
    assert len(webhook.texts) == 2 and "was killed" in webhook.texts[0] and "finished" in webhook.texts[1]


@pytest.mark.slow
def test_on_slurm_the_queue_is_counted_and_the_webhook_outlives_a_requeue(cluster, text_data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    with listening() as webhook:
        k3(*submission(run, text_data, *ENDLESS, "train.steps=150", f"alerts.webhook={cluster.serve(webhook.url)}"))
        began = time.time()
        job = k3_json("status", run)["job_id"]
        wait_for_step(run, 3)
        cluster("scancel", "--batch", "--signal=USR2", job)
        wait_for(cluster.is_empty, "the job's end", seconds=300)
        wall = time.time() - began
    assert len(webhook.texts) == 1 and "finished at step 150" in webhook.texts[0]
    found = k3_json("report", run)
    assert found["training_seconds"] + sum(found["lost_seconds"].values()) == pytest.approx(wall, rel=0.02, abs=1.5)
    assert found["lost_seconds"]["queue"] > 8 and [a["end"] for a in found["attempts"]] == ["requeued", "finished"]
    k3("sync", run)
    tags = tracked(f"sqlite:///{tmp_path}/mlflow.db", "k3train")[1].data.tags
    assert (tags["k3.slurm_job"], tags["k3.nodes"].count("node"), tags["k3.ranks"]) == (job, 2, "2")
    assert tags.get("k3.commit", "")[:40] == (source_commit() or "")[:40]


@pytest.mark.slow
def test_a_real_spike_rollback_and_trace_are_shown(poisoned, text_data, mlflow_server, tmp_path, monkeypatch):  # noqa: F811
    run = RunDir(tmp_path / "run")
    settings = [*ENDLESS, *poisoned, "checkpoint.every_steps=4", "checkpoint.keep=1000"]
    settings += ["resilience.max_rollbacks=1", "resilience.rollback_margin_steps=5"]
    settings += ["mlflow.enabled=true", f"mlflow.uri={mlflow_server}", "mlflow.experiment=poisoned"]
    with listening() as webhook:
        monkeypatch.setenv("K3_WEBHOOK", webhook.url)
        with started(*training(run, text_data, *settings)) as job:
            wait_for_step(run.path, 30, attempt=2)
            k3("profile", run, "--steps", 1)
            k3("stop", run)
            assert job.wait(120) == 75
        k3("rollback", run, "--to", 28)
        k3("resume", run, "train.steps=32")
    alerts = "\n".join(webhook.texts)
    assert f"step {POISONED}" in alerts and alerts.count("rolled back from") == 1 and "fault" not in alerts

    runs, chart = runs_of(mlflow_server, SimpleNamespace(config=run.config()))
    assert [found.info.status for found in runs] == ["KILLED", "KILLED", "FINISHED"]
    for branch, found in enumerate(runs):
        records = [record for record in run.metrics.entries() if record.get("branch", 0) == branch]
        assert chart(found, "loss/train") == [(record["step"], record["loss"]) for record in records]
    assert connect(mlflow_server).list_artifacts(runs[1].info.run_id, "profiles")
    assert "speed/compute_seconds" in runs[1].data.metrics
    found = k3_json("report", run)
    assert found["lost_seconds"]["rollback"] > 0 == found["lost_seconds"]["crash"] == found["lost_seconds"]["replay"]
    assert found["step"] == 32 and found["stopped_seconds"] > 0 and abs(found["unexplained_seconds"]) < 0.05
