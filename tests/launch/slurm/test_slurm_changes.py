"""k3 change and run.group, for jobs on a real Slurm cluster."""

import pytest

import k3train
from k3train.rundir import RunDir
from tests.support.accounts import made_team, readable_copy
from tests.support.changes import assert_as_if_stopped_and_resumed
from tests.support.commands import events, k3, k3_json, refusal, submission, wait_for_step
from tests.support.faults import ENDLESS
from tests.support.services import wait_for
from tests.support.training import saved_steps

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.slow]
SETTINGS = [*ENDLESS, "checkpoint.every_steps=null", "mlflow.enabled=false"]


def test_one_job_takes_changes_in_the_queue_while_it_trains_and_across_a_requeue(cluster, text_data, tmp_path):
    run = tmp_path / "run"
    k3(*submission(run, text_data, *SETTINGS, "slurm.options.hold=true"))
    job = k3_json("status", run)["job_id"]
    assert "when the job starts" in k3("change", run, "optim.lr=2e-4").stdout
    callback = "train.callbacks=[tests.support.changes:Fragile]"
    assert "copy of your code lacks" in refusal("change", run, callback)

    # From here on the job's copy counts as another k3train, which has to do the checking.
    (code,) = run.glob("code/*")
    (code / "K3TRAIN_DIGEST").write_text("0" * 16)
    module = code / "k3train/rundir/changes.py"
    module.rename(module.with_suffix(".gone"))
    assert f"k3 resume {run} optim.lr=1 --new-code" in refusal("change", run, "optim.lr=1")
    module.with_suffix(".gone").rename(module)
    assert "own copy of k3train" in refusal("change", run, "slurm.time=30")

    cluster("scontrol", "release", job)
    wait_for_step(run, 2)
    first = k3_json("change", run, "train.global_batch=4", "--now")["step"]
    k3("change", run, "optim.lr=1e-4")
    cluster("scancel", "--signal=USR2", job)
    wait_for_step(run, 1, attempt=3)
    assert k3train.Run(run).stop()["job_id"] == job

    applied = events(run, "config_changed")
    assert [event["step"] for event in applied] == [0, first, events(run, "requeued")[0]["step"]]
    assert {event["job"] for event in events(run, "start")} == {job} and not events(run, "fault")
    lines = RunDir(run).metrics.entries()
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    history = {first: ["train.global_batch=4"], applied[2]["step"]: ["optim.lr=1e-4"]}
    assert_as_if_stopped_and_resumed(run, text_data, [*SETTINGS, "optim.lr=2e-4", "parallel.dp=2"], history)


def test_a_colleague_takes_over_a_job_that_only_its_owner_can_cancel(cluster, text_data):
    with made_team() as team:
        alice, bob = team.alice, team.bob
        alice.through = bob.through = cluster.on("node4")  # Only there can anyone but root call Slurm's commands.
        run = team.folder / "run"
        try:
            settings = [*SETTINGS, "slurm.nodes=1", "slurm.options.hold=true", f"run.group={team.group}"]
            alice.k3(*submission(run, readable_copy(text_data, team.folder), *settings))
            held = k3_json("status", run)["job_id"]
            assert f"Only its owner can cancel job {held}" in bob.k3("stop", run)
            bob.k3("resume", run, "slurm.options.hold=false")
            wait_for_step(run, 2)

            cluster("scontrol", "release", held)
            wait_for(lambda: cluster.field(held, "JobState") == "COMPLETED", "the first job to end")
            assert "saved step" in alice.k3("save", run)
            assert "changed after step" in alice.k3("change", run, "optim.lr=1e-4", "--now")
            assert "stopped" in alice.k3("stop", run)
            assert "removed step" in alice.k3("checkpoint", "prune", run, "--keep=1") and len(saved_steps(run)) == 1
            assert held not in {event["job"] for event in events(run, "start")}
            files = sorted(str(file) for file in run.rglob("*") if file.is_file() and not file.is_symlink())
            assert sorted(alice.readable_in(run)) == sorted(bob.readable_in(run)) == files
            assert team.eve.readable_in(run) == []
        finally:

            def clear():
                for account in (alice, bob):
                    cluster("scancel", f"--user={account.name}")
                return cluster.is_empty()

            wait_for(clear, "the jobs to end", pause=0.5)
