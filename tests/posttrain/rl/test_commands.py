"""tiny-rl, as a user runs it."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from k3train import Run, load_config
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.launch.validate import check_run
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from tests.support.commands import events, exact, k3, k3_json, refusal, started, wait_for_step
from tests.support.services import wait_for
from tests.support.training import differing, run_loop, saved_tensors

SMALL = "rl.prompts=6", "rl.answers=8", "train.eval_sequences=0", "mlflow.enabled=false"
SAMPLE = Path(__file__).parents[2] / "frozen" / "v1" / "rl"


@pytest.mark.parametrize("distilling", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.promise])])
def test_a_run_killed_with_rollouts_paused_resumes_bit_for_bit(tmp_path, terse, distilling):
    run = tmp_path / "killed"
    settings = [*SMALL, "train.steps=12", "checkpoint.every_steps=3"]
    settings += [f"distill.teachers=[{terse}]", "parallel.dp=2", "parallel.ep=2"] * distilling
    unbroken = load_config("tiny-rl", [*settings, f"run.dir={tmp_path}/unbroken"])
    assert run_loop(unbroken) == 0
    with started("train", "tiny-rl", *settings, f"run.dir={run}") as job:
        wait_for_step(run, 5)
        family = psutil.Process(job.pid).children(recursive=True)
        workers = [process for process in family if "environments" in " ".join(process.cmdline())]
        for process in (psutil.Process(job.pid), *(process for process in family if process not in workers)):
            process.kill()
    assert workers
    wait_for(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers), "no worker")
    k3("resume", run)

    lines = Run(run).metrics()
    (resume,) = events(run, "resume")
    assert resume["step"] < 12 and lines[resume["step"] - 1]["paused"]
    assert exact(lines) == exact(Run(unbroken.run.dir).metrics())
    assert differing(saved_tensors(run), saved_tensors(unbroken.run.dir)) == []
    removed = "rl.tasks=[]", "distill.teachers=[]", "data.sources=[/a]"
    assert "cannot add rl.tasks or remove them" in refusal("resume", run, *removed)


def test_version_1_paused_rollouts_go_on_as_they_did_then(tmp_path):
    run = RunDir.open(shutil.copytree(SAMPLE / "run", tmp_path / "run"))
    config = load_run_config(run, ["train.steps=5", "parallel.dp=1", "rl.max_rounds=1"])
    check_run(config, Intent.RESUME)
    assert run_loop(config) == 0
    lines = Run(run.path).metrics()
    expected = json.loads((SAMPLE / "continued.json").read_text())
    assert lines[1]["paused"] and max(line["max_staleness"] for line in lines[2:])
    assert [[line[key] for key in ("batch_hash", "reward", "staleness")] for line in lines] == expected


@pytest.mark.slow
def test_a_rollback_leaves_out_the_prompts_that_it_skips(tmp_path):
    run = tmp_path / "run"
    k3("train", "tiny-rl", *SMALL, "train.steps=4", "checkpoint.every_steps=2", f"run.dir={run}")
    before = Run(run).metrics()
    k3("rollback", run, "--to", 2, "--skip", "3:4")
    k3("resume", run)
    after = Run(run).metrics()
    assert exact(after[:2]) == exact(before[:2])
    assert after[2]["batch_hash"] != before[2]["batch_hash"] and after[2]["max_staleness"] == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_tiny_rl_learns_and_a_tight_budget_makes_it_brief(tmp_path):
    k3("train", "tiny-rl", f"run.dir={tmp_path}/free")
    k3("train", "tiny-rl", f"run.dir={tmp_path}/tight", "rl.effort_budget=1")
    free, tight = (Run(tmp_path / name).metrics() for name in ("free", "tight"))
    assert all(free[-1][key] - free[0][key] > 0.3 for key in ("reward", "val_reward"))
    assert tight[-1]["val_length"] < 0.6 * free[-1]["val_length"]
    assert "3" in k3_json("generate", tmp_path / "free", "372>", "--temperature", 0, "--max-new-tokens", 5)["text"]
