"""Which checkpoints get a side job, and what becomes of their holds. The jobs here are processes that only wait."""

import shutil
from contextlib import suppress

import psutil
import pytest

import k3train
from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.checkpoint.store.rollback import carry_out_rollback, new_rollback
from k3train.errors import InputError
from k3train.launch.benchmarks import scheduler
from k3train.launch.benchmarks.job_config import check_side_job, side_job_config
from k3train.launch.benchmarks.scheduler import advance, held_checkpoints
from k3train.launch.benchmarks.sidecar import SideJobEvents
from k3train.oncall.release import release
from k3train.oncall.side_jobs import side_job_findings
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_number
from k3train.rundir.rollbacks import request_rollback
from k3train.rundir.scores import Evaluation, Score, score_history, write_evaluation
from k3train.rundir.side_jobs import SideJobEnd, side_jobs
from k3train.workflows.benchmarks.command import request_side_job
from tests.support.commands import events
from tests.support.services import ROOT, wait_for
from tests.support.training import quick, run_loop, saved_steps

SETTINGS = ["benchmarks.tasks=[hellaswag]", "benchmarks.max_tries=2", "benchmarks.retry_seconds=0"]


@pytest.fixture(scope="module")
def trained(text_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("held") / "run"
    saves = ["checkpoint.every_steps=2", "checkpoint.keep=1", "checkpoint.keep_every_steps=8", "train.steps=11"]
    assert run_loop(quick(run, text_data, *SETTINGS, *saves, "benchmarks.every_steps=3")) == 0
    return run


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    (tmp_path / "waiting.py").write_text("import time\ntime.sleep(300)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(scheduler, "_JOB_MODULE", "waiting")
    run = RunDir(shutil.copytree(trained, tmp_path / "run"))
    yield run
    for job in side_jobs(run):
        kill(job)


def is_alive(job):
    pid = job.start() and job.start().pid
    with suppress(psutil.NoSuchProcess):
        return bool(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def kill(job):
    if is_alive(job):
        psutil.Process(job.start().pid).kill()
        wait_for(lambda: not is_alive(job), "the side job to die", pause=0.01)


def advanced(run):
    advance(run, on_slurm=False)
    return [(job.step, job.number) for job in side_jobs(run)]


def held_steps(run):
    return [step for step, _ in held_checkpoints(run)]


def change(run, *overrides):
    run.save_config(load_run_config(run, overrides))


def test_milestones_intervals_and_the_last_step_are_held_until_they_are_scored(run):
    assert held_steps(run) == saved_steps(run.path) == [4, 6, 8, 10, 11]
    assert advanced(run) == advanced(run) == [(4, 1)]
    side_jobs(run)[0].write_end(SideJobEnd(1.0, scores={"hellaswag/acc": 0.5}), by_the_job=True)
    assert advanced(run) == [(4, 1), (6, 1)]
    catalog = Catalog(str(run), print)
    assert [checkpoint.step for checkpoint in catalog.prune(run.config().checkpoint, dry_run=False)] == [4]
    assert catalog.rows()[0]["held_for"] == ["benchmarks"] and side_job_findings(run) == []


def test_a_job_that_keeps_dying_is_given_up_aloud_and_can_be_asked_for_again(run):
    advanced(run)
    kill(side_jobs(run)[0])
    (finding,) = side_job_findings(run)
    assert "still held" in finding["text"] and "was killed" in finding["text"]
    assert advanced(run) == [(4, 1), (4, 2)]
    kill(side_jobs(run)[1])
    assert advanced(run) == [(4, 1), (4, 2), (6, 1)] and 4 not in held_steps(run)
    for _ in range(2):  # As after a restart of the sidecar.
        recorder = SideJobEvents(run)
        recorder.read()
        recorder.record_missing(lambda event: run.record(1, event))
    assert [event["gave_up"] for event in events(run.path, "benchmarks_failed", step=4)] == [False, True]
    (finding,) = k3train.Run(run.path).status()["findings"]
    assert "given up" in finding["text"] and finding["next"][0]["command"].endswith("--step 4 --side-job")
    request_side_job(str(run), 4)
    kill(side_jobs(run)[-1])
    assert (4, 3) in advanced(run)


def test_a_hold_ends_after_its_hours(run):
    advanced(run)
    change(run, "benchmarks.hold_hours=1e-9")
    advanced(run)
    assert held_steps(run) == [] and all(job.end().gave_up for job in side_jobs(run))
    wait_for(lambda: not is_alive(side_jobs(run)[0]), "the side job to be ended")


def test_a_release_calls_the_job_off_and_dropping_the_tasks_all(run):
    advanced(run)
    assert release(str(run), 4, print)["holders"] == ["benchmarks"] and side_jobs(run)[0].end().called_off
    assert advanced(run) == [(4, 1), (6, 1)]
    change(run, "benchmarks.tasks=[]")
    assert advanced(run) == [(4, 1), (6, 1)] and held_steps(run) == [] == side_job_findings(run)
    wait_for(lambda: not any(map(is_alive, side_jobs(run))), "the side jobs to be ended")


def test_a_copy_of_the_run_leaves_the_originals_job_alone(run, tmp_path):
    advanced(run)
    copy = RunDir(shutil.copytree(run.path, tmp_path / "copy"))
    change(copy, "benchmarks.tasks=[]")
    advanced(copy)
    assert is_alive(side_jobs(run)[0]) and side_jobs(copy)[0].end().called_off


def test_a_rollback_ends_the_holds_and_the_scores_of_the_steps_that_it_undoes(run):
    for step in (4, 6):
        write_evaluation(run, Evaluation(step, 0, 1.0, [Score("a", "acc", 0.25)]))
    release(str(run), 4, print)
    advanced(run)
    request_rollback(run, new_rollback(4, None, "a test", automatic=False, in_remote=False))
    carry_out_rollback(run, run.config(), latest_number(run), lambda _: None)
    assert advanced(run) == [(6, 1)] and side_jobs(run)[0].end().called_off
    assert not list(run.path.glob("rolled-back-1/*/holds/*"))
    assert list(score_history(run)["a/acc"]) == [4]
    write_evaluation(run, Evaluation(6, 1, 0.5, [Score("a", "acc", 0.75)]))
    assert score_history(run)["a/acc"][6].value == 0.75


def test_the_side_job_has_its_own_resources_and_the_runs_site_settings():
    site = "slurm.account=lab", "slurm.options={constraint: h100, nodelist: 'n[1-4]'}", "slurm.spare_nodes=1"
    own = "benchmarks.slurm={nodes: 2, time: 90, options: [--mem=0]}", "benchmarks.parallel.tp=2"
    config = k3train.load_config("tiny", [*SETTINGS, "slurm.nodes=4", "train.device=cuda", *site, *own])
    job = side_job_config(config, on_slurm=True)
    assert (job.slurm.nodes, job.slurm.spare_nodes, job.slurm.time, job.slurm.account) == (2, 0, "90", "lab")
    assert job.slurm.options == {"constraint": "h100", "mem": "0"} and job.parallel.tp == 2
    assert (job.train.device, side_job_config(config, on_slurm=False).train.device) == ("cuda", "cpu")


@pytest.mark.parametrize(
    "recipe, overrides, message",
    [
        ("tiny", ["benchmarks.limit=5"], "no effect without benchmarks.tasks"),
        ("tiny", [*SETTINGS, "benchmarks.parallel.tp=2"], "in the side job.* gives 1 ranks"),
        ("tiny", [*SETTINGS, "benchmarks.slurm.time=soon"], "benchmarks.slurm.time"),
        ("k3-pretrain", [*SETTINGS, "data.sources=[/corpus]"], r"alone need \d+ nodes"),
    ],
)
def test_a_side_job_that_cannot_work_is_refused_before_the_queue(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        check_side_job(k3train.load_config(recipe, overrides), on_slurm=True)


def test_version_1_scores_and_side_jobs():
    run = RunDir(ROOT / "tests/frozen/v1/benchmarks-run")
    assert score_history(run)["pick/acc"][24].documents == 6
    failed, scored = side_jobs(run)
    assert failed.start().on_slurm and "CANCELLED" in failed.end().reason
    assert scored.end().reason is None and "pick/acc" in scored.end().scores
