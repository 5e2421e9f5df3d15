"""Jobs on a real Slurm cluster."""

import os
import subprocess

import pytest

import k3train
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.launch.slurm.client import JobState
from k3train.launch.slurm.submit import Submission
from k3train.monitoring.mlflow.client import connect
from k3train.oncall.status import status
from k3train.rundir import RunDir
from tests.support.commands import K3, QUICK, events, exact, k3, k3_json, refusal, submission, wait_for_step
from tests.support.services import wait_for
from tests.support.training import quick, run_loop

pytestmark = pytest.mark.xdist_group("slurm")


def state(run):
    return k3train.Run(run).status()["state"]


def test_a_signalled_job_requeues_and_finishes_as_one_mlflow_run(cluster, mlflow_server, text_data, tmp_path):
    """The first signal is Slurm's own warning of the time limit. It comes up to 30 s early, so 5 s after the start."""
    run = tmp_path / "it's a $(run)"
    uri = cluster.serve(mlflow_server).replace("://", "://me:hunter2@")
    settings = ["train.steps=100000", "optim.schedule=constant", "optim.warmup_steps=0", "checkpoint.every_steps=null"]
    k3(*submission(run, text_data, *settings, "slurm.time=1", "slurm.signal_seconds=25", f"mlflow.uri={uri}"))
    wait_for(lambda: events(run, "requeued"), "the time limit")
    first = events(run, "requeued")[0]
    assert first["reason"] == "SIGUSR2" and state(run) in ("queued", "running")

    # A requeued job reads the config afresh. It now has an end that it reaches after one more signal.
    folder = RunDir(run)
    job = k3_json("status", run)["job_id"]
    wait_for(lambda: cluster.field(job, "JobState") == "PENDING", "the requeue")
    subprocess.run(["scontrol", "update", f"JobId={job}", "TimeLimit=30"], check=True)
    folder.save_config(load_run_config(folder, [f"train.steps={first['step'] + 60}"]))
    wait_for_step(run, 1, attempt=2)
    subprocess.run(["scancel", "--signal=USR2", job], check=True)
    assert k3train.Run(run).wait(200)["state"] == "finished"
    wait_for(cluster.is_empty, "the job to end")

    lines = folder.metrics.entries()
    now = k3_json("status", run)
    assert (now["attempt"], now["job_id"], now["step"]) == (3, job, first["step"] + 60)
    assert sorted(file.name for file in folder.attempt_logs(3).iterdir()) == ["node1.log", "node2.log"]
    run_loop(quick(tmp_path / "unbroken", text_data, *settings, "parallel.dp=2", f"train.steps={len(lines)}"))
    assert exact(lines) == exact(k3train.Run(tmp_path / "unbroken").metrics())

    client = connect(mlflow_server)
    (tracked,) = client.search_runs([client.get_experiment_by_name("k3train").experiment_id])
    points = sorted((point.step, point.value) for point in client.get_metric_history(tracked.info.run_id, "loss/train"))
    assert points == [(line["step"], line["loss"]) for line in lines] and tracked.info.status == "FINISHED"
    assert "hunter2" not in str(tracked.data) and not [
        f for f in run.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()
    ]


def nodes_of(run, attempt):
    return [line.split()[0] for line in (run / f"attempts/{attempt:04d}/nodes.txt").read_text().splitlines()]


@pytest.mark.slow
def test_stop_resume_exclude_and_scancel(cluster, text_data, tmp_path):
    run = tmp_path / "run"
    k3(*submission(run, text_data, "train.steps=100000", "slurm.options.hold=true"))
    assert state(run) == "queued" and "is in use" in refusal(*submission(run, text_data))
    now = k3train.Run(run).status()
    assert "Held" in now["slurm_reason"] and now["next"][0]["command"] == f"scontrol release {now['job_id']}"
    assert "Did you mean node" in refusal("exclude", run, "nod1") and "has 1 nodes" in refusal(
        "exclude", run, "node[1-3]"
    )
    assert "in the queue will not get it" in k3("exclude", run, "node1").stdout
    assert "ExcNodeList=node1" in cluster("scontrol", "show", "job", now["job_id"])
    assert "stopped, with no checkpoint" in k3("stop", run).stdout and cluster.is_empty()

    k3("resume", run, "slurm.options.hold=false", "slurm.spare_nodes=1")
    wait_for_step(run, 2)
    assert k3_json("exclude", run, "node2")["changed"][0]["effect"] == "swap"
    wait_for_step(run, 1, attempt=2)
    assert [nodes_of(run, 1), nodes_of(run, 2)] == [["node2", "node3"], ["node4", "node3"]]
    k3("exclude", run, "node1", "--remove")
    assert "NO SPARE IS FREE" in k3("exclude", run, "node3").stdout
    assert state(run) == "running" and "is in use" in refusal("resume", run, "--local")
    k3("stop", run)
    assert k3_json("status", run)["checkpoint_step"] == k3_json("status", run)["step"]

    k3("resume", run, "slurm.nodes=1", "slurm.spare_nodes=0")
    wait_for_step(run, 1, attempt=3)
    subprocess.run(["scancel", k3_json("status", run)["job_id"]], check=True)
    wait_for(cluster.is_empty, "the job to end")
    now = k3_json("status", run)
    assert (now["state"], now["attempt"], now["checkpoint_step"]) == ("stopped", 3, now["step"])
    assert [event["ranks"] for event in events(run, "ready")] == [2, 2, 1] and "resumed from" in k3("logs", run).stdout
    excluded = cluster("scontrol", "show", "job", now["job_id"]).partition("ExcNodeList=")[2].split()[0]
    assert cluster("scontrol", "show", "hostnames", excluded).split() == ["node2", "node3"] and not events(run, "fault")
    assert [line["step"] for line in RunDir(run).metrics.entries()] == list(range(1, now["step"] + 1))
    assert [k3_json("why", run)[key] for key in ("class", "error")] == ["user_stop", "scancel"]
    assert not (tmp_path / "mlflow.db").exists()


def test_a_job_that_squeue_has_forgotten_ends_as_accounting_says(cluster, text_data, tmp_path):
    held = submission(tmp_path / "run", text_data, "slurm.options.hold=true", "slurm.time=5")
    assert "limit 5 min" in k3(*held).stdout
    run = RunDir(tmp_path / "run")
    cluster("scancel", status(run)["job_id"])

    def minutes_later():
        now = status(run, lambda _: JobState("GONE"))
        return now["state"], now["slurm_state"]

    wait_for(lambda: minutes_later() == ("stopped", "CANCELLED"), "accounting to have the job", seconds=60, pause=0.5)
    run.save_config(load_run_config(run, ["run.name=another"]))
    assert minutes_later() == ("failed", "GONE")


def test_what_slurm_refuses_and_what_fails_in_the_job_is_explained(cluster, text_data, tmp_path):
    assert "invalid partition" in refusal(*submission(tmp_path / "a", text_data, "slurm.partition=none")).lower()
    k3(*submission(tmp_path / "c", text_data, "slurm.python=/no/python"))
    k3(*submission(tmp_path / "b", text_data, "slurm.setup=[echo no such module, exit 3]"))
    assert (
        k3train.Run(tmp_path / "b").wait(100)["state"] == "failed"
        and "no such module" in k3("logs", tmp_path / "b").stdout
    )
    assert "| no such module" in k3("why", tmp_path / "b").stdout
    now = k3train.Run(tmp_path / "c").wait(100)
    assert (now["state"], now["bad_nodes"]) == ("failed", []) and "cannot be started" in now["reason"]


@pytest.mark.slow
def test_k3_train_joins_an_srun(cluster, text_data, tmp_path):
    command = [*K3, "train", "tiny", *QUICK, f"run.dir={tmp_path}", f"data.sources=[{text_data}]", "train.steps=2"]
    subprocess.run(["srun", "--nodes=2", "--ntasks=2", *command], check=True, timeout=200)
    assert events(tmp_path, "ready")[0]["ranks"] == 2 and state(tmp_path) == "finished"


def test_the_batch_script(tmp_path):
    def script(*overrides):
        return k3("submit", "tiny", *overrides, "--dry-run", cwd=tmp_path, env={"PATH": ""}).stdout.splitlines()

    lines = script(
        "slurm.time=12:00:00",
        "slurm.gpus_per_node=4",
        "run.name=a; rm $x",
        "slurm.setup=module load a",
        "slurm.options=--exclusive",
    )
    wanted = [
        "time=12:00:00",
        "gpus-per-node=4",
        "ntasks-per-node=1",
        "requeue",
        "exclusive",
        "signal=USR2@600",
        "job-name='a; rm $x'",
    ]
    assert {f"#SBATCH --{option}" for option in wanted} | {"module load a"} <= set(lines)
    contained = script("slurm.spare_nodes=1", "slurm.options.container-image=a.sqsh", "slurm.srun_options=--mpi=none")
    assert {"#SBATCH --nodes=2", "#SBATCH --no-kill"} <= set(contained)
    assert ["srun" in line and "--mpi=none" in line for line in contained if "a.sqsh" in line] == [True]
    assert not [line for line in script() if "gpu" in line] and not os.listdir(tmp_path)


def test_a_job_with_gpus_uses_them():
    def device(*overrides):
        return Submission(k3train.load_config("tiny", overrides)).config.train.device

    assert [device("slurm.gpus_per_node=2"), device("slurm.gpus_per_node=2", "train.device=cpu"), device()] == [
        "cuda",
        "cpu",
        "cpu",
    ]
    by_gres = Submission(k3train.load_config("tiny", ["slurm.options.gres=gpu:h100:4"]))
    assert (by_gres.config.train.device, by_gres.config.parallel.dp) == ("cuda", 4)
    with pytest.raises(ValueError, match=r"needs slurm.gpus_per_node above 0"):
        device("train.device=cuda", "slurm.gpus_per_node=0")
