"""All that Slurm and its nodes can do to a job, on a real cluster. Each test ends as the unbroken run does."""

import contextlib
import os
import shutil
from pathlib import Path

import psutil
import pytest

import k3train
from k3train.rundir import RunDir
from tests.support.commands import events, k3, k3_json
from tests.support.faults import ranks_of
from tests.support.jobs import Submitted, preempt
from tests.support.services import wait_for


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
@pytest.mark.promise
def test_preemption_and_a_requeue_by_hand_lose_no_step_and_keep_the_code(cluster, text_data, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(Path(k3train.__file__).parent, checkout / "k3train")
    job = Submitted(
        cluster, tmp_path / "run", text_data, "slurm.setup=set -eu", cwd=checkout, env={"PYTHONPATH": str(checkout)}
    )
    (checkout / "k3train/errors.py").write_text("raise SystemExit('the checkout has changed')")
    job.trains_again()
    preempt(cluster)
    job.trains_again()
    with cluster.configured("SlurmctldParameters=preempt_send_user_signal"):
        preempt(cluster)  # SIGUSR2 and SIGTERM now come together.
        job.trains_again()
    cluster("scontrol", "requeue", job.id)
    job.finishes_after_the_requeue().as_if_unbroken()
    assert [event["attempt"] for event in events(job.run, "signal")] == [1, 2, 3]
    steps = [line["step"] for line in RunDir(job.run).metrics.entries()]
    assert steps == list(range(1, len(steps) + 1)) and job.field("Restarts") == "3" and not events(job.run, "fault")


@pytest.mark.xdist_group("nodes")
@pytest.mark.slow
def test_sigkill_of_a_rank_of_the_step_of_the_supervisor_and_of_the_batch_script(cluster, text_data, tmp_path):
    job = Submitted(cluster, tmp_path / "run", text_data)
    job.trains_again()
    ranks_of(cluster.pid_of("node2"))[0].kill()
    job.trains_again()
    cluster("scancel", "--signal=KILL", f"{job.id}.0", f"{job.id}.1")
    job.trains_again()
    assert job.field("Restarts") == "0"
    for process in [*cluster.processes_on("node2"), *cluster.processes_on("node1")]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("python"):
                process.kill()
    job.trains_again()
    cluster("scancel", "--batch", "--signal=KILL", job.id)
    job.finishes_after_the_requeue().as_if_unbroken()
    assert job.field("Restarts") == "2" and k3_json("status", job.run)["bad_nodes"] == []


@pytest.mark.xdist_group("nodes")
@pytest.mark.slow
@pytest.mark.promise
def test_a_spare_takes_a_dead_nodes_place_and_then_the_queue_does(cluster, text_data, tmp_path):
    tiers = [f"checkpoint.local_dir={cluster.local}", "checkpoint.local_every_steps=2", "checkpoint.every_steps=null"]
    job = Submitted(cluster, tmp_path / "run", text_data, "slurm.spare_nodes=1", *tiers)
    job.trains_again()
    assert job.nodes() == ["node1", "node2"] and job.field("NumNodes") == "3"
    cluster.cut_power("node2")
    job.trains_again()
    (fault,) = events(job.run, "fault")
    (resume,) = events(job.run, "resume")
    assert job.nodes() == ["node1", "node3"] and job.field("Restarts") == "0"
    # Its shards came from their copies on the other node.
    assert [k3_json("why", job.run)[key] for key in ("class", "host")] == ["node", "node2"]
    assert (fault["node"], resume["tier"]) == ("node2", "local") and fault["step"] - resume["step"] <= 4

    cluster.cut_power("node3")
    wait_for(lambda: events(job.run, "requeued"), "the end of the spares")
    job.finishes_in_its_next_start()
    for node in ("node2", "node3"):
        cluster.sandbox("revive-node", node)
    job.as_if_unbroken()
    assert job.nodes() == ["node1", "node4"] and job.field("ExcNodeList") == "node2,node3"
    assert "#SBATCH --exclude=node2,node3" in k3("resume", job.run, "--dry-run", "train.steps=1e6").stdout


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_a_bad_node_never_trains_and_a_dead_batch_host_requeues_the_job(cluster, text_data, tmp_path):
    broken = cluster.disk_of("node2") / "broken"
    broken.touch()
    job = Submitted(
        cluster, tmp_path / "run", text_data, "slurm.spare_nodes=1", f"checkpoint.local_dir={cluster.local}/broken"
    )
    job.trains_again()
    assert job.nodes() == ["node1", "node3"] and "node2 cannot use" in events(job.run, "node_excluded")[0]["reason"]
    cluster.cut_power("node1")
    cluster.declare_down("node1")
    job.finishes_after_the_requeue().as_if_unbroken()
    assert job.nodes() == ["node3", "node4"] and k3_json("status", job.run)["bad_nodes"] == ["node2", "node1"]
    os.remove(broken)


@pytest.mark.xdist_group("nodes")
@pytest.mark.slow
def test_node_fail_with_no_spare(cluster, text_data, tmp_path):
    job = Submitted(cluster, tmp_path / "run", text_data)
    job.trains_again()
    cluster.cut_power("node2")
    cluster.declare_down("node2")
    wait_for(lambda: events(job.run, "requeued"), "the requeue")
    job.finishes_in_its_next_start()
    cluster.sandbox("revive-node", "node2")
    job.as_if_unbroken()
    assert "node2" not in job.nodes() and job.field("ExcNodeList") == "node2"


@pytest.mark.xdist_group("nodes")
@pytest.mark.slow
def test_nodes_that_a_person_excludes_and_lets_back_in(cluster, text_data, tmp_path):
    job = Submitted(
        cluster, tmp_path / "run", text_data, "slurm.spare_nodes=1", f"checkpoint.local_dir={cluster.local}"
    )

    def exclude(*arguments):
        return k3_json("exclude", job.run, *arguments, "--timeout=60")["changed"][0]["effect"]

    job.trains_again()
    assert [exclude("node4"), exclude("node4", "--remove")] == ["absent", "readmitted"]
    assert [exclude("node3"), exclude("node2")] == ["spare", "later"]
    exclude("node3", "--remove")  # It is a spare again, and node2 has waited for one.
    job.trains_again()
    assert job.nodes() == ["node1", "node3"] and job.field("Restarts") == "0" and not events(job.run, "fault")
    steps = [line["step"] for line in RunDir(job.run).metrics.entries()]
    assert steps == list(range(1, len(steps) + 1))

    ranks_of(cluster.pid_of("node3"))[0].suspend()
    answer = k3_json("stacks", job.run)
    assert [(suspect["rank"], suspect["host"]) for suspect in answer["suspects"]] == [(1, "node3")]
    assert exclude("node3", "--now") == "now"
    job.finishes_after_the_requeue().as_if_unbroken()
    assert job.nodes() == ["node1", "node4"] and job.field("ExcNodeList") == "node2,node3"
    assert "node3 was excluded" in k3("why", job.run).stdout
