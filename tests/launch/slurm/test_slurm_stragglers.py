"""A slow host and rollbacks, on a real cluster."""

import json

import pytest

import k3train
from k3train.rundir import RunDir
from tests.support.commands import events, k3, k3_json, wait_for_step
from tests.support.jobs import Submitted
from tests.support.services import wait_for

SLOW_NODE = """
import os, socket, sys, time

def plant():
    if socket.gethostname() == "node2" and "k3train.model.backbone" in sys.modules:
        head = sys.modules["k3train.model.backbone"].LMHead
        real = head.forward
        head.forward = lambda *arguments: (time.sleep(1.5), real(*arguments))[1]

os.register_at_fork(after_in_child=plant)
"""


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_a_slow_host_gives_way_to_a_spare_and_a_job_is_rolled_back_live_and_stopped(cluster, text_data, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_NODE)
    setup = json.dumps([f"export PYTHONPATH={tmp_path}"])
    watching = ["replace_slow_hosts=true", "timing_every_steps=1", "slow_host_ratio=3"]
    tiers = [f"checkpoint.local_dir={cluster.local}", "checkpoint.keep_every_steps=10"]
    settings = ["slurm.spare_nodes=1", f"slurm.setup={setup}", *tiers, *(f"resilience.{each}" for each in watching)]
    job = Submitted(cluster, run := tmp_path / "run", text_data, *settings)
    wait_for_step(run, 30, attempt=2)
    steps = [line["step"] for line in RunDir(run).metrics.entries()]
    assert [(e["node"], e["ranks"]) for e in events(run, "slow_host")] == [("node2", [1])]
    assert k3_json("status", run)["bad_nodes"] == ["node2"] and steps == list(range(1, len(steps) + 1))

    first = [line["batch_hash"] for line in k3train.Run(run).metrics()]
    assert k3_json("rollback", run, "--to", 20, "--skip", "23:24")["done"]
    wait_for_step(run, 26, attempt=3)
    assert job.field("Restarts") == "0" and len(k3_json("profile", run, "--ranks", "all")["trace"]["files"]) == 2
    k3("stop", run)
    wait_for(cluster.is_empty, "the job to end")
    assert k3_json("rollback", run, "--to", 10, "--skip", "11:11")["state"] == "stopped"
    assert "submitted job" in k3("resume", run, "train.steps=25").stdout
    assert k3train.Run(run).wait(300)["state"] == "finished" and not events(run, "divergence")
    assert [line["batch_hash"] for line in k3train.Run(run).metrics()] == first[:10] + first[11:22] + first[24:28]
