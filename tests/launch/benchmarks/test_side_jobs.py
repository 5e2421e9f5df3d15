"""A run's side jobs score its milestones: beside k3 train, and on a real Slurm with a real MLflow."""

# ruff: noqa: F811

import json
from pathlib import Path

import pytest

import k3train
from k3train.launch.benchmarks.scheduler import held_checkpoints
from k3train.rundir import RunDir
from k3train.rundir.scores import score_history
from k3train.rundir.side_jobs import side_jobs
from tests.support.commands import events, k3, k3_json, refusal, submission, training
from tests.support.harness_tasks import offline, task_folder  # noqa: F401
from tests.support.jobs import OVER_THE_FABRIC
from tests.support.mlflow_runs import tracked
from tests.support.services import wait_for
from tests.support.training import quick, run_loop

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]


def scoring(task_folder):
    tasks = ["benchmarks.tasks=[pick,prose]", f"benchmarks.include_path={task_folder}", "benchmarks.retry_seconds=0"]
    return [*tasks, "checkpoint.keep_every_steps=4"]


def assert_charted(run, uri, experiment, steps):
    scores = {step: score.value for step, score in score_history(run)["prose/bits_per_byte"].items()}
    assert list(scores) == steps and len(set(scores.values())) == len(steps)
    _, found, chart = tracked(uri, experiment)
    assert chart("benchmarks/prose.bits_per_byte") == list(scores.items()) and found.info.status == "FINISHED"


def test_a_local_runs_scores_arrive_after_it_has_ended(text_data, task_folder, tmp_path):
    run = RunDir(tmp_path / "run")
    assert "has no task pik" in refusal(*training(run, text_data, *scoring(task_folder), "benchmarks.tasks=pik"))
    k3(*training(run, text_data, *scoring(task_folder), "train.steps=6", "mlflow.enabled=true"))
    wait_for(lambda: len(events(run.path, "benchmarks_scored")) == 2, "the scores")
    assert not held_checkpoints(run) and k3_json("status", run)["state"] == "finished"
    k3("sync", run)
    assert_charted(run, f"sqlite:///{tmp_path}/mlflow.db", run.config().mlflow.experiment, [4, 6])


def test_on_slurm_a_requeue_starts_no_second_job_and_a_cancelled_one_is_tried_again(
    cluster, mlflow_server, text_data, task_folder, tmp_path
):
    """The side jobs are submitted held, so that the test decides when they run."""
    run = RunDir(tmp_path / "run")
    tracking = f"mlflow.uri={cluster.serve(mlflow_server)}", "mlflow.experiment=side-jobs"
    side = "benchmarks.slurm.nodes=2", "benchmarks.parallel.pp=2", "benchmarks.slurm.options.hold=true"
    steps = "slurm.nodes=1", "train.steps=100000", "checkpoint.keep_every_steps=null", "checkpoint.every_steps=4"
    settings = *scoring(task_folder), *tracking, *side, *steps, "benchmarks.every_steps=100000", "checkpoint.keep=1"
    k3(*submission(run, text_data, *settings), env=OVER_THE_FABRIC)
    wait_for(lambda: events(run.path, "checkpoint"), "a checkpoint")
    k3("save", run)
    first = k3_json("eval", run, "--side-job", env=OVER_THE_FABRIC)["step"]
    wait_for(lambda: events(run.path, "benchmarks_started"), "the sidecar to see the side job")
    assert "held for benchmarks" in k3("checkpoint", "list", run).stdout

    training_job = k3_json("status", run)["job_id"]
    cluster("scontrol", "requeue", training_job)
    wait_for(lambda: cluster.field(training_job, "JobState") == "PENDING", "the requeue")
    last = next(run.metrics.backward())["step"] + 3
    run.save_config(run.config().replace(train={"steps": last}))
    assert [job.step for job in side_jobs(run)] == [first]
    cluster("scancel", side_jobs(run)[0].start().job)
    cluster("scontrol", "update", f"JobId={training_job}", "StartTime=now")
    assert k3train.Run(run.path).wait(200)["state"] == "finished"
    wait_for(lambda: len(events(run.path, "benchmarks_started")) == 3, "the last step's side job")
    assert [(job.step, job.number) for job in side_jobs(run)] == [(first, 1), (first, 2), (last, 1)]
    assert "CANCELLED" in events(run.path, "benchmarks_failed")[0]["reason"]

    for job in side_jobs(run)[:0:-1]:  # The last step's scores come first.
        cluster("scontrol", "release", job.start().job)
        assert wait_for(job.end, "the side job").reason is None
    wait_for(cluster.is_empty, "the jobs to end")
    assert not held_checkpoints(run) and len(events(run.path, "benchmarks_scored")) == 2
    assert_charted(run, mlflow_server, "side-jobs", [first, last])


def test_k3_eval_submits_itself(cluster, text_data, task_folder, tmp_path):
    run = RunDir(tmp_path / "run")
    assert run_loop(quick(run, text_data, "train.steps=2")) == 0
    command = "eval", run, "--tasks", "prose", "--include-path", task_folder, "--slurm", "slurm.nodes=2"
    assert "invalid partition" in refusal(*command, "slurm.partition=nowhere").lower()
    job = k3_json(*command, "parallel.tp=2", env=OVER_THE_FABRIC)
    wait_for(cluster.is_empty, "the job to end")
    printed = json.loads(Path(job["log"]).read_text().splitlines()[-1])
    assert [score["value"] for score in printed["scores"]] == [each[2].value for each in score_history(run).values()]
