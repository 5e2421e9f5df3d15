"""Cut links and lost mounts, on a real cluster. Each test ends as the unbroken run does."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import pytest

import k3train
from k3train.rundir import RunDir
from tests.support.commands import K3, events, k3, training, wait_for_step
from tests.support.faults import assert_as_if_unbroken
from tests.support.jobs import SETTINGS, Submitted
from tests.support.services import running, wait_for

pytestmark = pytest.mark.slow
IMPATIENT = "resilience.hang_timeout_seconds=10"


@pytest.fixture
def data(text_data, tmp_path):
    """A dataset that can be hidden or deleted."""
    return shutil.copytree(text_data, tmp_path / "mount/data")


@pytest.mark.xdist_group("links")
@pytest.mark.promise
def test_a_spare_takes_over_from_a_node_without_its_link_and_from_one_without_its_data(cluster, data, tmp_path):
    job = Submitted(cluster, tmp_path / "run", data, "slurm.spare_nodes=2", IMPATIENT)
    job.trains_again()
    with cluster.link_cut("node1", "ib0"):  # It still reaches Slurm, and every agent reaches the supervisor on it.
        job.trains_again()
        assert job.nodes() == ["node2", "node3"] and job.bad_nodes() == ["node1"]
        assert [event["node"] for event in events(job.run, "link_failed")] == ["node1"]
        with cluster.hidden("node3", data.parent):
            job.trains_again()
    assert job.nodes() == ["node2", "node4"] and job.field("Restarts") == "0"
    assert job.faults() == [("node", "restart", "node1"), ("node", "restart", "node3")]
    assert f"node3 does not see {data}" in k3("why", job.run).stdout
    steps = [line["step"] for line in RunDir(job.run).metrics.entries() if line["attempt"] > 1]
    assert len(steps) == len(set(steps))  # The ranks saved before they left the lost data.
    job.stops_as_if_unbroken()


@pytest.mark.xdist_group("links")
def test_nodes_that_are_cut_or_lack_the_data_from_the_start_never_train(cluster, data, tmp_path):
    with cluster.hidden("node1", data.parent), cluster.link_cut("node2", "ib0"):
        job = Submitted(cluster, tmp_path / "run", data, "slurm.spare_nodes=2", IMPATIENT)
        job.trains_again()
    assert job.nodes() == ["node3", "node4"] and sorted(job.bad_nodes()) == ["node1", "node2"]
    job.stops_as_if_unbroken()


@pytest.mark.xdist_group("links")
def test_a_node_and_then_the_batch_host_lose_the_run_directory(cluster, text_data, tmp_path):
    job = Submitted(cluster, tmp_path / "run", text_data, "slurm.spare_nodes=1", IMPATIENT)
    job.trains_again()
    with cluster.hidden("node2", job.run):
        job.trains_again()
    assert job.nodes() == ["node1", "node3"] and "node2 cannot write" in events(job.run, "node_excluded")[0]["reason"]
    with cluster.hidden("node1", job.run):
        job.finishes_after_the_requeue().as_if_unbroken()
    assert job.nodes() == ["node3", "node4"] and job.bad_nodes() == ["node2", "node1"]
    assert not list(job.run.glob("checkpoints/damaged-*"))


@pytest.mark.xdist_group("links")
def test_data_that_no_node_has_fails_the_run_and_blames_none(cluster, data, tmp_path):
    job = Submitted(cluster, tmp_path / "run", data, "slurm.spare_nodes=1")
    job.trains_again()
    shutil.rmtree(data)
    now = k3train.Run(job.run).wait(100)
    assert (now["state"], now["bad_nodes"], now["checkpoint_step"]) == ("failed", [], now["step"])
    assert job.faults()[0][:2] == ("bad_input", "fail") and "is missing" in now["reason"]


@pytest.mark.xdist_group("cuts")
def test_cuts_that_heal_cost_a_restart_each_and_no_node(cluster_without_accounting, text_data, tmp_path):
    cluster = cluster_without_accounting
    job = Submitted(cluster, tmp_path / "run", text_data, IMPATIENT)
    job.trains_again()
    for count, cut in enumerate([("node2", "ib0"), ("node2",), ("node1",)], 1):
        with cluster.link_cut(*cut):
            wait_for(lambda count=count: len(events(job.run, "node_awaited")) == count, "the supervisor to wait")
        job.trains_again()
    assert [action for _, action, _ in job.faults()] == ["restart"] * 3
    assert job.field("Restarts") == "0" and job.bad_nodes() == []
    job.stops_as_if_unbroken()


@pytest.mark.xdist_group("cuts")
def test_a_cut_that_stays_with_no_spare_sends_the_job_to_other_nodes(cluster_without_accounting, text_data, tmp_path):
    cluster = cluster_without_accounting
    job = Submitted(cluster, tmp_path / "run", text_data, IMPATIENT, "resilience.link_timeout_seconds=1")
    job.trains_again()
    with cluster.link_cut("node2", "ib0"):
        job.finishes_after_the_requeue().as_if_unbroken()
    assert job.nodes() == ["node1", "node3"] and job.faults() == [("node", "requeue", "node2")]


@pytest.mark.xdist_group("cuts")
def test_under_torchrun_a_cut_of_75_seconds_costs_one_restart(cluster_without_accounting, text_data, tmp_path):
    cluster = cluster_without_accounting
    run = tmp_path / "run"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node1", "--no-python"]
    with contextlib.ExitStack() as stack:
        launchers = [
            stack.enter_context(
                running(
                    cluster.on(node, *torchrun, f"--node-rank={rank}", *K3, *training(run, text_data, *SETTINGS)),
                    env=os.environ | {"SLURM_CONF": os.devnull},
                    stdout=subprocess.DEVNULL,
                )
            )
            for rank, node in enumerate(["node1", "node2"])
        ]
        wait_for_step(run, 25)
        with cluster.link_cut("node2"):
            time.sleep(75)
        wait_for_step(run, 45, attempt=2)
        assert [launcher.poll() for launcher in launchers] == [None, None]
        k3train.Run(run).stop()
    assert [(fault["class"], fault["action"]) for fault in events(run, "fault")] == [("node", "restart")]
    assert_as_if_unbroken(run, text_data, *SETTINGS, "parallel.dp=2", state="stopped")
