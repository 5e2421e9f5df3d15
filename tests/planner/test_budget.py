"""The whole run in k3 plan: its days, GPU-hours, cost, data and schedule."""

import json
from pathlib import Path

import pytest

from k3train.cli.render.plan_run import schedule_text
from tests.support.oncall import invoke

SMALL = ["tiny", "--gpus", "1", "--top", "1", "memory.activations=keep", "train.micro_batch=1"]


def plan(*words):
    return json.loads(invoke("plan", *SMALL, *words, "--json"))


def seconds(layout):
    return 86400 * layout["days"]


def test_days_gpu_hours_and_cost_follow_from_the_step():
    found = plan("train.steps=1000", "slurm.spare_nodes=2", "budget.price=9", "--price", "2.5")
    for layout in (found["layouts"][0], found["given"]):
        assert seconds(layout) == pytest.approx(1000 * layout["step_seconds"])
        assert layout["gpu_hours"] == pytest.approx(3 * 24 * layout["days"])
        assert layout["cost"] == pytest.approx(2.5 * layout["gpu_hours"])
        assert layout["with_faults"]["days"] == pytest.approx(layout["days"] / layout["saving"]["configured_goodput"])
    assert plan()["given"]["cost"] is None


def test_each_phase_counts_at_its_own_length_and_batch():
    short = plan()["given"]["step_seconds"]
    long = plan("data.seq_len=1024", "train.global_batch=2")["given"]["step_seconds"]
    stages = "stages=[{steps: 100}, {steps: 7, seq_len: 1024, global_batch: 2}]"
    found = plan(stages)
    assert seconds(found["given"]) == pytest.approx(100 * short + 7 * long)
    assert found["tokens"] == found["sources"][0]["tokens"] == 100 * 512 + 7 * 2048
    rest = plan(stages, "--from-step", "98")
    assert seconds(rest["given"]) == pytest.approx(2 * short + 7 * long)
    assert rest["tokens"] == rest["sources"][0]["tokens"] == 2 * 512 + 7 * 2048
    assert "leaves no step" in invoke("plan", *SMALL, "--from-step", "20", may_refuse=True)


def test_a_ramp_counts_its_smaller_batches_and_limits_the_layouts():
    ramp = ["train.batch_ramp_start=2", "train.batch_ramp_increment=2", "train.batch_ramp_steps=9"]
    found = plan(*ramp)
    by_batch = {size: plan(f"train.global_batch={size}")["given"]["step_seconds"] for size in (2, 4, 6, 8)}
    phases = found["schedule"]["phases"]
    expected = sum((each["last_step"] - each["first_step"] + 1) * by_batch[each["global_batch"]] for each in phases)
    assert len(phases) == 4 and seconds(found["given"]) == pytest.approx(expected, rel=0.01)
    layouts = json.loads(invoke("plan", "tiny", "--gpus", "4", *ramp, "--json"))["layouts"]
    assert layouts and all(2 % (layout["dp"] * layout["micro_batch"]) == 0 for layout in layouts)


def test_the_rate_and_the_mixture_are_drawn_with_no_data_at_hand(tmp_path):
    late = f"[{{path: {tmp_path}/web, weight: 1}}, {{path: {tmp_path}/math, weight: 3}}]"
    words = [f"data.sources=[{tmp_path}/web]", f"stages=[{{steps: 800}}, {{steps: 200, sources: {late}}}]"]
    words += ["optim.schedule=wsd", "optim.warmup_steps=7"]
    schedule = plan(*words)["schedule"]
    rates = {point["step"]: point["lr"] for point in schedule["lr"]}
    assert [rates[step] for step in (1, 7, 800, 1000)] == pytest.approx([3e-3 / 7, 3e-3, 3e-3, 3e-4])
    assert [phase["mixture"] for phase in schedule["phases"]] == [{"web": 1}, {"web": 0.25, "math": 0.75}]
    text = invoke("plan", *SMALL, *words)
    (math,) = (line.partition("│")[2] for line in text.splitlines() if line.endswith("math 0% > 75%"))
    drawn = math.removesuffix("  math 0% > 75%")
    assert len(drawn.strip()) / len(drawn) == pytest.approx(0.2, abs=0.02)
    assert "? needs a dataset that was not read" in text


def test_the_drawing_speaks_only_of_the_steps_that_it_shows():
    found = plan("train.batch_ramp_start=2", "train.batch_ramp_steps=6")
    assert "batch: 2 > ... > 8" in schedule_text(found, 100, True)
    del found["schedule"]["lr"][:10]  # As in a branch, which has no rates of its parent's steps.
    assert "batch:" not in schedule_text(found, 100, True)


def test_a_run_is_planned_from_the_rate_that_it_has():
    run = Path(__file__).parents[1] / "frozen" / "v1" / "run"
    recorded = [json.loads(line)["lr"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    words = ["train.steps=12", "optim.rewarm_steps=4", "optim.schedule=constant", "optim.lr=7e-3"]
    found = json.loads(invoke("plan", run, "--gpus", "1", "--top", "1", *words, "--json"))
    rates = [point["lr"] for point in found["schedule"]["lr"]]
    assert rates == pytest.approx([*recorded, 4e-3, 5e-3, 6e-3, *[7e-3] * 7])
