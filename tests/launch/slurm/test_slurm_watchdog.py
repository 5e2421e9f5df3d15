"""What the watchdog does for a job of which no process is left, on a real cluster."""

import pytest

import k3train
from k3train.monitoring.mlflow.client import connect
from tests.support.cluster import started_cluster
from tests.support.commands import events, k3
from tests.support.jobs import Submitted
from tests.support.services import wait_for
from tests.support.written_runs import listening

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("watchdog")]


def watchdog_of(job):
    def find():
        return job.cluster("squeue", "--noheader", "--states=PENDING", f"--name=k3-watchdog-{job.id}", "--format=%i")

    return wait_for(find, "the watchdog").strip()


def wake_watchdog(job):
    """Starts the queued watchdog now, instead of minutes later."""
    job.cluster("scontrol", "update", f"JobId={watchdog_of(job)}", "StartTime=now")


def mlflow_status(uri, experiment):
    client = connect(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run.info.status


@pytest.mark.promise
def test_a_job_that_is_killed_whole_comes_back_and_never_stays_running(cluster, mlflow_server, text_data, tmp_path):
    tracked = ["mlflow.enabled=true", f"mlflow.uri={cluster.serve(mlflow_server)}", "mlflow.experiment=killed"]
    with listening() as webhook:
        job = Submitted(cluster, tmp_path / "run", text_data, *tracked, env={"K3_WEBHOOK": cluster.serve(webhook.url)})
        job.trains_again()
        cluster.kill_all_processes()
        job.trains_again()
        assert job.field("Restarts") == "1" and job.bad_nodes() == []
        assert any(f"back in the queue as job {job.id}" in text for text in webhook.texts)

        wait_for(lambda: mlflow_status(mlflow_server, "killed") == "RUNNING", "MLflow to follow")
        told = len(webhook.texts)
        cluster("scancel", "--signal=KILL", job.id)
        wait_for(cluster.is_empty, "the job and its watchdog to end")
        assert not [text for text in webhook.texts[told:] if "failed after" in text]
    assert mlflow_status(mlflow_server, "killed") == "KILLED" and k3train.Run(job.run).status()["state"] == "stopped"
    k3("resume", job.run, "--local", "mlflow.enabled=false", f"train.steps={len(k3train.Run(job.run).metrics()) + 2}")
    job.as_if_unbroken()


def test_a_job_that_slurm_has_forgotten_is_submitted_again_unless_it_was_cancelled(text_data, tmp_path, monkeypatch):
    with started_cluster(2, ACCOUNTING="0", CONF="MinJobAge=2") as cluster:
        cluster.use(monkeypatch)
        job = Submitted(cluster, tmp_path / "run", text_data)
        job.trains_again()
        watchdog = watchdog_of(job)
        cluster("scontrol", "hold", watchdog)  # As a full queue would.
        cluster.kill_all_processes()
        wait_for(lambda: k3train.Run(job.run).status()["slurm_state"] == "GONE", "Slurm to forget the job", pause=1)
        cluster("scontrol", "release", watchdog)
        job.trains_again()
        assert k3train.Run(job.run).status()["job_id"] == events(job.run, "job_revived")[0]["job"] != job.id
        job.stops_as_if_unbroken()

        wait_for(cluster.is_empty, "the job to end")
        k3("resume", job.run, "slurm.options.hold=true")
        job.id = k3train.Run(job.run).status()["job_id"]
        cluster("scancel", job.id)
        wait_for(lambda: k3train.Run(job.run).status()["slurm_state"] == "GONE", "Slurm to forget the job", pause=1)
        wake_watchdog(job)
        wait_for(cluster.is_empty, "the watchdog to end")
        assert len(events(job.run, "job_revived")) == 1


def test_a_watchdog_and_a_job_that_land_on_a_node_without_the_run_move_on(cluster, text_data, tmp_path):
    (tmp_path / "mount").mkdir()
    with cluster.hidden("node1", tmp_path / "mount"):
        job = Submitted(cluster, tmp_path / "mount/run", text_data)
        wait_for(lambda: job.field("JobState") == "FAILED", "the job to fail")
        wake_watchdog(job)
        job.trains_again()
    assert job.nodes() == ["node2", "node3"]
    job.stops_as_if_unbroken()


def test_a_job_that_is_killed_at_every_start_is_given_up(cluster, text_data, tmp_path):
    killer = "slurm.setup=if [[ $SLURM_JOB_NAME != k3-watchdog-* ]]; then kill -KILL $$; fi"
    with listening() as webhook:
        settings = killer, "resilience.max_restarts_without_progress=1"
        job = Submitted(cluster, tmp_path / "run", text_data, *settings, env={"K3_WEBHOOK": cluster.serve(webhook.url)})
        for restarts in ("0", "1"):
            wait_for(lambda at=restarts: (job.field("JobState"), job.field("Restarts")) == ("FAILED", at), "the kill")
            wake_watchdog(job)
        wait_for(cluster.is_empty, "the watchdog to give up")
    assert len(events(job.run, "job_revived")) == 1 and k3train.Run(job.run).status()["state"] == "failed"
    assert "has used the restarts" in webhook.texts[-1]


def test_a_held_job_wakes_someone_and_one_held_for_a_prolog_is_released(text_data, tmp_path, monkeypatch):
    broken = tmp_path / "broken"
    prolog = tmp_path / "prolog"
    prolog.write_text(f"#!/bin/sh\n! rm {broken}\n")  # It fails once.
    prolog.chmod(0o755)
    with started_cluster(3, ACCOUNTING="0", CONF=f"Prolog={prolog}") as cluster, listening() as webhook:
        cluster.use(monkeypatch)
        broken.touch()
        job = Submitted(cluster, tmp_path / "run", text_data, env={"K3_WEBHOOK": cluster.serve(webhook.url)})
        wait_for(lambda: (job.field("JobState"), job.field("Priority")) == ("PENDING", "0"), "the hold")
        wake_watchdog(job)
        job.trains_again()
        assert ["has been released" in text for text in webhook.texts] == [True]

        cluster("scontrol", "requeuehold", job.id)
        wait_for(lambda: job.field("JobState") == "PENDING", "the hold")
        first = watchdog_of(job)
        wake_watchdog(job)
        wait_for(lambda: cluster.field(first, "JobState") == "COMPLETED", "the watchdog's look")
        assert [f"scontrol release {job.id}" in text for text in webhook.texts] == [False, True]
        assert job.field("Priority") == "0"
        job.finishes_in_its_next_start()
        cluster("scontrol", "release", job.id)
        job.as_if_unbroken()
