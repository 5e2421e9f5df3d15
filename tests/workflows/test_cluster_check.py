"""k3 doctor --cluster, on a real Slurm cluster."""

import json
import signal

import pytest

from k3train import load_config
from k3train.launch.slurm.submit import Submission
from k3train.workflows.cluster_check.job import cluster_check_config
from tests.support.commands import k3, refusal, started
from tests.support.services import wait_for

pytestmark = pytest.mark.xdist_group("slurm")
# On one node, a reduce-scatter is 5% off, and a resume loses the momentum.
FAULTY_NODE = """
import os, sys

def plant():
    if os.environ.get("SLURMD_NODENAME") == "node2" and "k3train.orchestrator.lm_module" in sys.modules:
        from k3train.orchestrator.lm_module import LMTrainModule
        from k3train.parallel.group import Group

        scatter = Group.begin_reduce_scatter
        load = LMTrainModule.load_checkpoint
        Group.begin_reduce_scatter = lambda group, x: scatter(group, x * 1.05 if group.axis == "tp" else x)

        def forgetful(train_module, reader):
            load(train_module, reader)
            next(iter(train_module.optimizer.muon.momentum.values())).data.zero_()

        LMTrainModule.load_checkpoint = forgetful

os.register_at_fork(after_in_child=plant)
"""


def doctor(folder, *more):
    cpus = ["slurm.gpus_per_node=0", "slurm.options.nodelist=node[1-2]", f"run.dir={folder}/runs/mine"]
    return ["doctor", "--cluster", *cpus, *more]


@pytest.mark.slow
def test_it_names_the_checks_that_a_faulty_node_fails_and_passes_the_rest(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_NODE)
    setup = json.dumps([f"export PYTHONPATH={tmp_path}"])
    done = k3(*doctor(tmp_path, "slurm.ranks_per_node=1", f"slurm.setup={setup}", "--json"), status=1)
    report = json.loads(done.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    others = {name: check["status"] for name, check in checks.items() if check["status"] != "passed"}
    assert others == {"within a node": "skipped", "dp=1 tp=2": "failed", "after SIGKILL of a rank": "failed"}
    assert not report["passed"] and "dp=1 tp=2" in done.stderr.splitlines()[-1]
    assert "differs from an unbroken run's" in checks["after SIGKILL of a rank"]["detail"]
    assert [check["error"] < 1e-4 for check in checks.values() if check["check"] == "layout"].count(True) == 7
    assert checks["between nodes"]["bytes_per_second"] > 0 and checks["shared files, read"]["bytes_per_second"] > 0


@pytest.mark.slow
def test_a_sound_cluster_passes(cluster, tmp_path):
    done = k3(*doctor(tmp_path, "slurm.ranks_per_node=2", "train.dtype=bfloat16"))
    rows = done.stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["link"] * 6 + ["layout"] * 8 + ["resume"]
    assert all(" passed " in row for row in rows) and "resumed after" in rows[-1] and "B/s a rank" in rows[0]
    assert "Submitted job" in done.stderr and not list(tmp_path.glob("runs/doctor-*/probe-*"))


@pytest.mark.slow
def test_a_job_that_cannot_start_is_a_failed_check(cluster, tmp_path):
    done = k3(*doctor(tmp_path, "slurm.ranks_per_node=1", "slurm.setup=[exit 3]"), status=1)
    assert "FAILED" in done.stdout and "ended before the trainer started" in done.stdout


def test_ctrl_c_cancels_the_job_and_a_refused_job_leaves_nothing(cluster, tmp_path):
    assert "Slurm refused the job" in refusal(*doctor(tmp_path, "slurm.partition=nowhere"))
    assert not list(tmp_path.glob("runs/*"))
    with started(*doctor(tmp_path, "slurm.options.hold=true")) as waiting:
        assert "Submitted job" in waiting.stdout.readline() and "queued" in waiting.stdout.readline()
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait(60) != 0
    wait_for(cluster.is_empty, "the job to be cancelled", 30)


def test_a_large_jobs_config_gives_a_short_job_on_two_of_its_nodes(tmp_path):
    user = load_config("k3-pretrain", ["data.sources=[x]", f"run.dir={tmp_path}/big", "slurm.account=ours"])
    submission = Submission(cluster_check_config(user, keep_time=False))
    for wanted in ("--nodes=2", "--gpus-per-node=8", "--time=00:30:00", "--account=ours"):
        assert f"#SBATCH {wanted}\n" in submission.script()
    assert submission.config.train.device == "cuda" and submission.config.run.dir.startswith(f"{tmp_path}/doctor-")
