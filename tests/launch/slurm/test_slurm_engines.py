"""Engines on nodes of their own, in jobs on a real Slurm cluster. They are the stand-in for vLLM."""

import pytest

import k3train
from tests.support.commands import events, k3, k3_json, refusal
from tests.support.job_engines import ENVIRONMENT, SETTINGS, await_events, await_step_with, server_at, servers_of
from tests.support.services import wait_for

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.slow]


def submission(run, *more):
    return ["submit", "tiny-rl", f"run.dir={run}", "slurm.nodes=1", "slurm.gpus_per_node=0", *SETTINGS, *more]


def test_a_lost_engine_moves_to_a_spare_or_waits_and_the_last_one_requeues_the_job(cluster, tmp_path):
    run = tmp_path / "run"
    settings = ["rl.engine.replicas=2", "slurm.spare_nodes=1", "resilience.hang_timeout_seconds=30"]
    assert "no-such-vllm is not on the PATH" in refusal(*submission(run, *settings, "rl.engine.command=no-such-vllm"))
    assert "2 more nodes for engines" in k3(*submission(run, *settings), env=ENVIRONMENT).stdout
    job = k3_json("status", run)["job_id"]
    await_step_with(run, 2)
    first, second = events(run, "engine_started")
    assert sorted(first["nodes"] + second["nodes"]) == ["node2", "node3"]

    def lose(node):
        cluster.cut_power(node)
        cluster.declare_down(node)

    lose(first["nodes"][0])
    moved = await_events(run, "engine_started", 3)[2]
    assert (moved["replica"], moved["nodes"]) == (first["replica"], ["node4"])
    await_step_with(run, 2)

    lose(second["nodes"][0])
    await_events(run, "engine_failed", 1, replica=second["replica"], action="wait")
    await_step_with(run, 1)
    assert len(events(run, "start")) == 1 and not events(run, "fault")
    assert sorted(k3_json("status", run)["bad_nodes"]) == ["node2", "node3"]

    cluster.sandbox("revive-node", "node2")
    lose("node4")
    await_events(run, "requeued", 1)
    assert "too few nodes left for an engine" in events(run, "fault")[0]["reason"]
    await_events(run, "engine_started", 4)
    await_step_with(run, 1)
    assert k3train.Run(run).stop()["job_id"] == job
    wait_for(cluster.is_empty, "the job to end")
    assert not servers_of(run)


def test_a_replica_spans_nodes_restarts_whole_and_serves_the_step_before_the_time_limit(cluster, tmp_path):
    run = tmp_path / "run"
    k3(*submission(run, "rl.engine.replicas=1", "rl.engine.nodes=2", "rl.engine.tp=2"), env=ENVIRONMENT)
    await_step_with(run, 1)
    (started,) = events(run, "engine_started")
    head = server_at(run, started["url"])
    (other,) = (server for server in servers_of(run) if server != head)
    assert started["nodes"] == ["node2", "node3"] and head in cluster.processes_on("node2")
    assert {"--headless", "--node-rank=1", f"--master-addr={head.environ()['VLLM_HOST_IP']}"} <= set(other.cmdline())
    assert started["url"].startswith("http://10.77.")

    other.kill()
    await_events(run, "engine_started", 2)
    await_step_with(run, 1)
    assert not head.is_running() and len(events(run, "start")) == 1

    cluster("scancel", "--signal=USR2", k3_json("status", run)["job_id"])
    assert await_events(run, "requeued", 1)[0]["step"] > 0
    assert [event["node"] for event in events(run, "engine_failed")] == ["node3"]
