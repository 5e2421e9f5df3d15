import itertools
import os
import subprocess

import pytest

import k3train
from k3train import load_config
from k3train.checkpoint.store.resume_checks import check_continues
from k3train.config.parallel_checks import world_size
from k3train.launch.memory_check import check_fit
from k3train.launch.slurm.submit import Submission
from k3train.optim.lr_schedule import learning_rate
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.checkpoint_interval import Reliability
from k3train.planner.dry_run.rehearse import rehearse
from k3train.planner.hardware import GIB, KINDS
from k3train.planner.plan import Planner
from k3train.planner.trace.step_time import StepTime
from tests.support.cluster import started_cluster
from tests.support.commands import k3

GPUS = {"k3-1gpu": 1, "k3-8gpu": 8, "k3-64gpu": 64, "k3-sft": 512, "k3-rl": 448, "k3-pretrain-4096": 4096}
GPUS |= dict.fromkeys(("k3-pretrain", "k3-64k", "k3-256k", "k3-1m", "k3-continue"), 1024)
GPUS |= {"k3-sft-lora": 64}
DATA = "data.sources=[builtin:python-stdlib]"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def phantoms():
    """A cluster of one node, and 512 that Slurm knows of and cannot start."""
    with started_cluster(1, PHANTOMS="512", ACCOUNTING="0") as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.use(patch)
        yield cluster


def submission(recipe, *overrides):
    data = ["rl.tasks=[builtin:digits]", "rl.engine.command=true"] if recipe == "k3-rl" else [DATA]
    return Submission(load_config(recipe, [*data, "model.pretrained=null", *overrides]))


def planned(config):
    return Planner(config, frozenset(), KINDS["h100"], Conditions.of(config), Reliability()).describe(config)


@pytest.mark.parametrize("recipe", GPUS)
def test_a_recipe_fits_its_h100s_and_slurm_accepts_it(recipe, phantoms):
    job = submission(recipe, "slurm.partition=phantom")
    assert world_size(job.config) == GPUS[recipe]
    assert job.warnings + check_fit(job.config, job.ranks_per_node, "h100") == []
    answer = subprocess.run(["sbatch", "--test-only"], input=job.script(), capture_output=True, text=True)
    assert answer.returncode == 0, answer.stderr
    assert "in partition phantom" in answer.stderr


def test_slurm_would_refuse_more_nodes_than_it_has(phantoms):
    script = submission("k3-pretrain-4096", "slurm.partition=phantom", "slurm.spare_nodes=1").script()
    assert subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True).returncode


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "recipe", [pytest.param(recipe, marks=pytest.mark.promise if recipe == "k3-pretrain" else ()) for recipe in GPUS]
)
def test_a_recipe_passes_its_rehearsal_as_planned(recipe):
    config = submission(recipe).config
    layout = planned(config)
    # A long pipeline takes minutes, so only its first ranks, which offload the most, and its fullest are rehearsed.
    stages = layout["stages"]
    ranks = range(len(stages))
    if len(stages) > 4:
        ranks = {0, 1, max(ranks, key=lambda rank: stages[rank]["peak_memory_gib"])}
    rehearsal = rehearse(config, pipeline_ranks=ranks)
    assert layout["fits"] and layout["host_memory_gib"] * GIB < 1e12
    if len(ranks) == len(stages):
        assert rehearsal["checkpoint_bytes"] == pytest.approx(layout["checkpoint_bytes"], rel=0.01)
    assert recipe != "k3-rl" or rehearsal["peers"] < 256
    for measured in rehearsal["stages"]:
        stage = stages[measured["stage"]]
        assert measured["peak_bytes"] < KINDS["h100"].usable_bytes
        assert 8 * (measured["host_bytes"] + measured["largest_shard_bytes"]) < 1e12
        assert stage["peak_memory_gib"] * GIB == pytest.approx(measured["peak_bytes"], rel=0.1)
        # What one rank sends for Muon depends on which blocks it owns. The plan has the mean.
        for axis in ("dp", "tp", "cp", "ep", "pp"):
            assert stage["traffic"][axis]["bytes"] == pytest.approx(measured["traffic"][axis]["bytes"], rel=0.02)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_traced_step_of_k3_pretrain_reaches_38_percent():
    trace = rehearse(submission("k3-pretrain").config, measured=False, traced=True)["trace"]
    assert StepTime(trace, KINDS["h100"]).mfu >= 0.38


def test_the_long_phases_go_on_from_each_other_without_a_jump_in_the_rate():
    phases = [load_config(name, [DATA]) for name in ("k3-pretrain", "k3-64k", "k3-256k", "k3-1m")]
    for before, after in itertools.pairwise(phases):
        last = before.train.steps
        check_continues(after, {"config": before.model_dump(mode="json"), "step": last})
        rates = learning_rate(before.optim, last, last), learning_rate(after.optim, after.train.steps, last + 1)
        assert rates[1] == pytest.approx(rates[0], rel=0.002)
        assert after.train.global_batch * after.data.seq_len == 2**26


def test_the_released_weights_are_not_left_out_in_silence():
    with pytest.raises(ValueError, match="Kimi-K3"):
        Submission(load_config("k3-continue", [DATA]))


def test_submit_refuses_what_cannot_fit_unless_forced(phantoms):
    too_large = ["k3-8gpu", DATA, "train.micro_batch=8"]
    refused = k3("submit", *too_large, status=2).stderr
    assert "but even a GB200 has 184 GiB" in refused
    assert "--force" in refused
    assert not os.path.exists("runs")
    assert "#SBATCH" in k3("submit", *too_large, "--dry-run", "--force").stdout
    with pytest.raises(ValueError, match="each H100 has"):
        k3train.submit(load_config("k3-8gpu", [DATA, "train.micro_batch=2"]), gpu="h100")
    assert phantoms.is_empty()


def test_the_kind_of_gpu_comes_from_the_job_or_from_slurm(phantoms):
    def check(*overrides):
        job = submission("k3-8gpu", "train.micro_batch=2", *overrides)
        return check_fit(job.config, job.ranks_per_node)

    assert "too much for H100s" in check()[0]
    assert check("slurm.options.gres=gpu:h200:8") == []
    with pytest.raises(ValueError, match="each H100 has"):
        check("slurm.options.constraint=h100")
    with pytest.raises(ValueError, match="of a node's memory, but has 64 GiB"):
        check("slurm.options.mem=64G")
    phantoms("scontrol", "update", "NodeName=node1", "AvailableFeatures=ib,h100")
    try:
        with pytest.raises(ValueError, match="each H100 has"):
            check()
        assert "too much for H100s" in check("slurm.partition=phantom")[0]
    finally:
        for features in ("ActiveFeatures=ib", "AvailableFeatures=ib"):
            phantoms("scontrol", "update", "NodeName=node1", features)
