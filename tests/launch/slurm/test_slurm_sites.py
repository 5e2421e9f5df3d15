"""Jobs on clusters as sites set them up: what a job gets, what its shell passes on, and Slurm's ways to end it."""

import json
import os
import subprocess

import pytest

import k3train
from k3train.launch.slurm import client
from k3train.launch.slurm.submit import Submission
from tests.support.commands import K3, events, k3, refusal, submission
from tests.support.faults import agents_of
from tests.support.jobs import Submitted, preempt
from tests.support.services import wait_for
from tests.support.written_runs import listening

WITH_ALL_GPUS = ["slurm.gpus_per_node=8", "train.device=cpu"]


@pytest.mark.xdist_group("slurm")
def test_a_job_with_all_gpus_gets_whole_nodes_whatever_its_shell_says(cluster, text_data, tmp_path):
    """It is submitted from inside another job, which also holds one socket of node1."""
    run = tmp_path / "run"
    neighbour = ["sbatch", "--nodelist=node1", "--cpus-per-task=32", "--output=/dev/null", "--wrap=sleep 300"]
    cluster(*neighbour)
    asked = {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "1", "SBATCH_NO_REQUEUE": "1", "SBATCH_EXPORT": "NONE"}
    asked |= {"SBATCH_MEM_PER_GPU": "1G", "SRUN_CPUS_PER_TASK": "3", "OF_THE_USER": "kept"}
    settings = [*WITH_ALL_GPUS, "slurm.partition=train", "slurm.cpus_per_rank=4", "train.steps=1e6"]
    outer = ["srun", "--nodelist=node1", "--mem=4G", "--gpus=1", "env", *(f"{k}={v}" for k, v in asked.items())]
    said = subprocess.run([*outer, *K3, *submission(run, text_data, *settings)], capture_output=True, text=True)
    assert said.returncode == 0 and "the job ignores SBATCH_EXPORT, SBATCH_MEM_PER_GPU" in said.stderr
    wait_for(lambda: events(run, "ready"), "the ranks")

    job = k3train.Run(run).status()["job_id"]
    fields = [cluster.field(job, name) for name in ("Partition", "TimeLimit", "Requeue", "NodeList")]
    assert fields == ["train", "04:00:00", "1", "node[2-3]"]
    assert "AllocMem=1048576" in cluster("scontrol", "show", "node", "node3")
    seen = agents_of(cluster.pid_of("node3"))[0].environ()
    assert [seen[name] for name in ("CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE", "OF_THE_USER")] == [
        "0,1,2,3,4,5,6,7",
        "64",
        "kept",
    ]
    k3("stop", run)
    wait_for(
        lambda: cluster("squeue", "--noheader", "--format=%j").split() == ["wrap"], "the job and its watchdog to go"
    )


@pytest.mark.xdist_group("slurm")
def test_the_shell_chooses_the_partition_where_the_config_does_not(cluster, text_data, tmp_path):
    k3(*submission(tmp_path / "run", text_data, "slurm.options.hold=true"), env={"SBATCH_PARTITION": "urgent"})
    assert cluster("squeue", "--noheader", "--format=%P").split() == ["urgent", "urgent"]  # With its watchdog.


@pytest.mark.xdist_group("slurm")
def test_the_flagship_job_asks_for_whole_nodes(cluster):
    config = k3train.load_config("k3-pretrain", ["data.sources=[builtin:python-stdlib]"])
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(Submission(config).script().splitlines())


@pytest.mark.parametrize("option", ["clusters=other", "parsable=true", "quiet=true"])
def test_an_option_that_would_hide_the_job_is_refused(option, text_data, tmp_path):
    with pytest.raises(ValueError, match=f"slurm.options cannot have {option.partition('=')[0]}"):
        Submission(k3train.load_config("tiny", [f"run.dir={tmp_path}", f"slurm.options.{option}"]))


def test_the_shell_may_not_name_another_cluster_and_a_session_token_is_warned_of(text_data, tmp_path):
    command = [*submission(tmp_path / "run", text_data), "--dry-run"]
    assert "SBATCH_CLUSTERS" in refusal(*command, env={"SBATCH_CLUSTERS": "other"})
    quick = {"AWS_SESSION_TOKEN": "temporary", "AWS_MAX_ATTEMPTS": "1"}
    assert "AWS_SESSION_TOKEN is temporary" in k3(*command, "checkpoint.remote=s3://bucket/run", env=quick).stderr


def test_on_slingshot_the_jobs_steps_share_a_network(tmp_path, monkeypatch):
    answer = subprocess.CompletedProcess([], 0, "SwitchType              = switch/hpe_slingshot\n", "")
    monkeypatch.setattr(client, "_call", lambda *_: answer)
    assert "#SBATCH --network=job_vni" in Submission(k3train.load_config("tiny", [f"run.dir={tmp_path}"])).script()


def test_an_expedited_job_is_waiting():
    assert client.JobState("EXPEDITING").is_waiting


@pytest.mark.xdist_group("cuts")
@pytest.mark.slow
def test_without_sacct_a_preemption_is_no_cancel_and_a_grace_time_no_second_life(
    cluster_without_accounting, text_data, tmp_path
):
    cluster = cluster_without_accounting
    job = Submitted(cluster, tmp_path / "run", text_data)
    job.trains_again()
    cluster("scontrol", "update", "PartitionName=train", "PreemptMode=CANCEL")
    preempt(cluster)
    job.trains_again()
    assert events(job.run, "requeued") and not events(job.run, "stopped")

    cluster("scontrol", "update", "PartitionName=train", "PreemptMode=REQUEUE", "GraceTime=60")
    preempt(cluster)
    job.finishes_after_the_requeue().as_if_unbroken()
    assert job.field("Restarts") == "2" and len(events(job.run, "start")) == 3


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_a_refused_requeue_fails_the_run_and_wakes_someone(cluster, text_data, tmp_path):
    with listening() as webhook:
        job = Submitted(cluster, tmp_path / "run", text_data, env={"K3_WEBHOOK": cluster.serve(webhook.url)})
        job.trains_again()
        cluster("scontrol", "update", f"JobId={job.id}", "Requeue=0")
        cluster("scancel", "--signal=USR2", "--batch", job.id)
        wait_for(cluster.is_empty, "the job to end")
    now = k3train.Run(job.run).status()
    assert (now["state"], now["checkpoint_step"]) == ("failed", now["step"]) and "Slurm refuses" in now["reason"]
    assert ["Slurm refuses" in text for text in webhook.texts] == [True]
    assert json.loads(k3("report", job.run, "--json").stdout)["state"] == "failed"


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_the_nodes_disks_are_left_empty_and_open_to_the_next_user(cluster, text_data, tmp_path):
    for node in cluster.nodes:
        cluster.disk_of(node).chmod(0o1777)
    job = Submitted(cluster, tmp_path / "run", text_data, f"checkpoint.local_dir={cluster.local}/k3")
    job.trains_again()
    wait_for(lambda: list(cluster.disk_of("node2").glob("k3/run-*/step-*/rank-*")), "a save on the nodes")
    job.stops_as_if_unbroken()
    wait_for(cluster.is_empty, "the job to end")
    for node in job.nodes():
        assert os.listdir(cluster.disk_of(node) / "k3") == []
        assert (cluster.disk_of(node) / "k3").stat().st_mode & 0o7777 == 0o1777
    assert k3train.Run(job.run).status()["local_checkpoint_step"] is None
