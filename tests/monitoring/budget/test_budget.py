"""The budget in k3 status, k3 list, k3 report and MLflow's metrics."""

import json
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from k3train.cli.render.oncall import status_lines
from k3train.cli.render.report import as_text
from k3train.config.flops import token_flops
from k3train.config.phases import tokens_between
from k3train.launch.slurm.client import JobState
from k3train.monitoring.budget.metrics import budget_metrics
from k3train.monitoring.report.html import as_html
from k3train.monitoring.report.plots import timeline
from k3train.oncall.inspect_batch import PastBatch
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.parent import Parent, write_parent
from k3train.rundir.scores import Evaluation, Score, write_evaluation
from tests.support.corpora import prepare, sentences, write_jsonl
from tests.support.oncall import invoke
from tests.support.reports import report
from tests.support.training import quick, resume, start
from tests.support.written_runs import FakeRun

NODES = ["slurm.nodes=1", "slurm.gpus_per_node=4", "parallel.dp=4", "budget.price=3"]


def gpu_seconds(gpu_hours):
    return {cause: round(3600 * hours, 2) for cause, hours in gpu_hours.items() if hours > 1e-6}


def test_each_attempt_is_charged_for_the_gpus_that_it_held(tmp_path):
    fake = FakeRun(tmp_path, *NODES, "slurm.spare_nodes=1").submit("7").start(after=100, job="7")  # 8 GPUs.
    fake.steps(1, 10).fault("hang", after=600, action="fail").end("failed")
    fake.change("slurm.nodes=2", "parallel.dp=8", "slurm.spare_nodes=2").submit("8", after=1000)  # 16 GPUs.
    fake.start(after=50, job="8").steps(6, 15).end("stopped")
    fake.change("parallel.dp=2").start(after=500).steps(16, 20).end("finished")  # No job, so only its 2 ranks.
    found = report(fake.run)
    summary = found.summary()
    lost = {"startup": 10 * (8 + 16 + 2), "hang": 600 * 8, "replay": 10 * 16}
    training = 20 * 8 + 10 * 16 + 10 * 2
    assert [attempt["gpus"] for attempt in summary["attempts"]] == [8, 16, 2]
    assert gpu_seconds(summary["lost_gpu_hours"]) == lost
    assert 3600 * summary["training_gpu_hours"] == pytest.approx(training)
    assert summary["cost"] == pytest.approx(3 * (training + sum(lost.values())) / 3600)
    assert summary["lost_cost"]["hang"] == pytest.approx(4)
    for page in (as_text(found, 110, unicode=True), as_html(found)):
        assert "Used 1.54 GPU-hours, costing 4.63. Lost 1.45 GPU-hours, costing 4.35" in page

    repriced = json.loads(invoke("report", fake.run, "--price", 6, "--json"))
    assert repriced["cost"] == pytest.approx(2 * summary["cost"])

    tenth, last = budget_metrics(found.history, found.breakdown, np.array([9, 24]))
    assert 3600 * tenth["budget/gpu_hours"] == pytest.approx(30 * 8)
    assert last["budget/cost"] == pytest.approx(summary["cost"])
    assert last["budget/tokens/python-stdlib"] == 20 * 8 * 64


def test_the_end_follows_each_phase_to_come(tmp_path):
    stages = "stages=[{steps: 30}, {steps: 10, global_batch: 32}, {steps: 5, seq_len: 4096}]"
    fake = FakeRun(tmp_path, stages, "budget.price=3", ago=50).start().steps(1, 20, stage=0).lease("running")
    model = fake.config.model
    long_step = 2 * 64 * token_flops(model, 2048) / token_flops(model, 32)
    now = status(fake.run)
    assert now["seconds_left"] == pytest.approx(10 * 2 + 10 * 8 + 5 * long_step) and long_step > 128
    assert now["expected_end"] == pytest.approx(time.time() + now["seconds_left"], abs=20)
    assert now["cost_left"] == pytest.approx(3 * now["seconds_left"] / 3600)
    assert time.strftime("%Y-%m-%d %H:%M", time.localtime(now["expected_end"])) in "\n".join(status_lines(now))
    # Neither the steps of the phase before nor the first of this one, which compiles, set the pace.
    fake.steps(21, 30, stage=0).steps(31, 31, seconds=300, stage=1).steps(32, 34, seconds=4, stage=1).lease("running")
    assert status(fake.run)["seconds_left"] == pytest.approx(6 * 4 + 5 * long_step / 2)


def test_a_slow_first_step_after_a_restart_does_not_move_the_end(tmp_path):
    fake = FakeRun(tmp_path, ago=330).start().steps(1, 5).fault("crash").start().steps(1, 1, seconds=300)
    assert status(fake.lease("running").run)["seconds_left"] == pytest.approx(19 * 2)


def test_a_run_that_waits_has_a_date_only_if_slurm_has_one(tmp_path):
    fake = FakeRun(tmp_path, *NODES).start().steps(1, 5).end("stopped")
    now = status(fake.run)  # It has no checkpoint, so all steps are left.
    assert (now["seconds_left"], now["expected_end"]) == (pytest.approx(40), None)
    text = invoke("status", fake.run, "--price", 90)
    assert "40 s after it is resumed" in text and "0.0444 GPU-hours, costing 4\n" in text

    fake.change("slurm.nodes=2", "parallel.dp=8", "slurm.spare_nodes=1").submit("7")
    begins = time.time() + 5000
    now = status(fake.run, lambda _: JobState("PENDING", start=begins))
    assert now["state"] == "queued" and now["expected_end"] == pytest.approx(begins + 20, abs=0.01)
    assert now["gpu_hours_left"] == pytest.approx(20 * 12 / 3600)
    assert status(fake.run, lambda _: JobState("PENDING"))["expected_end"] is None


def test_a_branch_names_its_parent_and_is_charged_only_for_itself(tmp_path):
    fake = FakeRun(tmp_path)
    write_parent(fake.run, Parent("id", "/runs/main", "main", 12, 0, "k3", "optim.lr 0.003 -> 0.001"))
    assert status(fake.run)["step"] == 12 and "not finite" not in invoke("status", tmp_path)
    assert "/runs/main, at step 12" in invoke("status", tmp_path)
    found = report(fake.start().steps(13, 20).end("finished").run)
    assert 3600 * found.summary()["gpu_hours"] == pytest.approx(10 + 16)
    assert "A branch of main (/runs/main) at step 12, with optim.lr" in as_html(found)
    assert timeline(found).axes[0].get_ylim()[0] == 12


def test_a_live_change_is_one_incident(tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 2).event("change_due", step=2).lease("restarted").start()
    fake.event("config_changed", changes={"optim.lr": [1, 2]}, step=2, users=["ada"], ids=["1"])
    assert [incident["kind"] for incident in report(fake.end("finished").run).incidents] == ["config_changed"]


def test_the_batches_of_a_ramp_are_not_slow_steps(tmp_path):
    fake = FakeRun(tmp_path).start().steps(1, 15, seconds=1, global_batch=1).steps(16, 20, seconds=8, global_batch=8)
    assert report(fake.end("finished").run).summary()["training_seconds"] == pytest.approx(55)


def validated(loss):
    return {"val_loss": loss, "val_loss/web": loss + 1, "val_bits_per_byte/web": loss + 2, "val_loss/$x^": loss + 3}


def test_validation_and_benchmarks_are_shown_without_what_a_rollback_undid(tmp_path):
    fake = FakeRun(tmp_path / "run").start().steps(1, 1, **validated(5)).steps(2, 2, **validated(4)).steps(3, 70)
    assert "VAL LOSS" in invoke("list", tmp_path) and "4.0000" in invoke("list", tmp_path)
    for step in (1, 2):
        write_evaluation(fake.run, Evaluation(step, 0, time.time(), [Score("hellaswag", "acc", step / 8, 0.01)]))
    assert "hellaswag/acc  0.2500  at step 2" in invoke("status", fake.run)
    found = report(fake.steps(71, 71, **validated(9)).rollback(70).steps(71, 72).end("stopped").run)
    summary = found.summary()
    assert summary["validation"]["web"] == {"step": 2, "loss": 5, "bits_per_byte": 6}
    assert summary["benchmarks"] == {"hellaswag/acc": {"step": 2, "value": 0.25, "stderr": 0.01}}
    for page in (as_text(found, 110, unicode=True), as_html(found)):
        assert "hellaswag/acc" in page and "7.0000" in page and "12.0000" not in page


def test_a_run_of_the_first_release_has_its_sources():
    run = RunDir(Path(__file__).parents[2] / "frozen" / "v1" / "run")
    for answer in (status(run), report(run).summary()):
        (source,) = answer["sources"]
        assert source["tokens"] == tokens_between(run.config()) == 384 and source["epochs"] > 0


@pytest.mark.slow
def test_the_sources_of_a_real_run_are_those_of_its_batches(text_data, tmp_path):
    other = prepare(write_jsonl(tmp_path / "other.jsonl", sentences(90, 1)), tmp_path / "other").folder
    run = tmp_path / "run"
    mixed = f"{{path: {text_data}, weight: 2}}, {{path: {other}, weight: 0.7}}"
    start(quick(run, text_data, "train.steps=14", "checkpoint.every_steps=4"), stop_after=4)
    resume(run, f"data.sources=[{mixed}]", stop_after=11)
    invoke("rollback", run, "--to", 8, "--skip", "9:10")
    expected_end = {source["name"]: source["tokens_at_end"] for source in status(RunDir(run))["sources"]}
    resume(run)
    tokens = Counter()
    for step in range(1, 15):
        batch = PastBatch(str(run), step, None).summary
        tokens.update({Path(source["path"]).name: source["rows"] * batch["seq_len"] for source in batch["sources"]})
    for answer in (status(RunDir(run)), report(RunDir(run)).summary()):
        assert {source["name"]: source["tokens"] for source in answer["sources"]} == tokens == expected_end
        assert sum(source["skipped_tokens"] for source in answer["sources"]) == 2 * 2 * 32


def test_a_long_validation_is_shown_and_is_no_stall(tmp_path):
    fake = FakeRun(tmp_path, ago=600).start().steps(1, 19).lease("running", after=552)
    assert status(fake.run)["state"] == "stalled"
    now = status(fake.event("evaluating", after=-300, step=20, done=3, total=8, unit="sequences").run)
    assert (now["state"], now["reason"]) == ("running", "validating step 20: 3 of 8 sequences") and now["expected_end"]
