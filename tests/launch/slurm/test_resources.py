"""The CPUs and memory that a job asks for, and that its fit is judged by."""

import pytest

from k3train import load_config
from k3train.launch import memory_check
from k3train.launch.slurm.client import NodeKind
from k3train.launch.slurm.submit import Submission

GIB = 2**30
EIGHT = [("gpu:h100:8(S:0-1) ib", 2048 * GIB), ("(null) login", 64 * GIB)]


@pytest.fixture
def job(tmp_path, monkeypatch):
    def make(nodes, *settings, recipe="tiny", cpus=224):
        monkeypatch.setattr(memory_check, "node_kinds", lambda partition: [NodeKind(*node, cpus) for node in nodes])
        common = [f"run.dir={tmp_path}/run", "data.sources=[builtin:python-stdlib]"]
        return Submission(load_config(recipe, [*common, *settings]))

    return make


def memory_options(job):
    return [line.removeprefix("#SBATCH ") for line in job.script().splitlines() if line.startswith("#SBATCH --mem")]


@pytest.mark.parametrize(
    ("nodes", "settings", "options"),
    [
        (EIGHT, ["slurm.gpus_per_node=8"], ["--mem=0"]),
        (EIGHT, ["slurm.gpus_per_node=2"], ["--mem=524288M"]),
        (EIGHT, ["slurm.options.gres=gpu:h100:4"], ["--mem=1048576M"]),
        (EIGHT, ["slurm.gpus_per_node=2", "slurm.options=--exclusive"], ["--mem=0"]),
        ([("gpu:4090:2(S:0),gpu:2(S:1) ib", 64 * GIB)], ["slurm.gpus_per_node=1"], ["--mem=16384M"]),
        ([("gpu:8 ib", 2**20)], ["slurm.gpus_per_node=2"], ["--mem=0"]),
        ([], ["slurm.gpus_per_node=4"], ["--mem=0"]),
        ([("(null) login", 2**20)], ["slurm.gpus_per_node=0"], []),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem=1T"], ["--mem=1T"]),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem-per-cpu=8G"], ["--mem-per-cpu=8G"]),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem-per-gpu=90G"], ["--mem-per-gpu=90G"]),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem=false"], []),
    ],
)
def test_a_gpu_job_asks_for_its_gpus_share_of_the_memory_unless_told_otherwise(job, nodes, settings, options):
    assert memory_options(job(nodes, *settings)) == options


def asked_gib(job):
    (option,) = memory_options(job)
    return int(option.removeprefix("--mem=").removesuffix("M")) / 1024


def test_a_job_asks_for_what_it_needs_where_its_share_is_less(job):
    shared = job([("gpu:16", 256 * GIB)], recipe="k3-8gpu")
    assert 128 < asked_gib(shared) == pytest.approx(memory_check.node_bytes(shared.config, 8) / GIB, abs=0.01)
    one, four = (asked_gib(job(EIGHT, f"slurm.ranks_per_node={ranks}")) for ranks in (1, 4))
    assert 3 < one < 4 and 6 < four < 8  # On CPUs, a rank of tiny is mostly torch itself.


@pytest.mark.parametrize(
    ("nodes", "cpus", "settings", "is_exclusive", "asked"),
    [
        (EIGHT, 224, ["slurm.gpus_per_node=8"], True, 64),
        (EIGHT, 48, ["slurm.gpus_per_node=8"], True, 48),
        (EIGHT, 48, ["slurm.gpus_per_node=2"], False, 12),
        (EIGHT, 224, ["slurm.gpus_per_node=8", "slurm.options.exclusive=false", "slurm.cpus_per_rank=2"], False, 16),
        (EIGHT, 224, ["slurm.gpus_per_node=0"], False, 1),
        ([("gpu:gb200:4", 900 * GIB)], 144, ["slurm.gpus_per_node=4"], True, 32),
        ([], 0, ["slurm.gpus_per_node=8"], True, 64),
        ([], 0, ["slurm.gpus_per_node=2"], False, 16),
    ],
)
def test_a_job_with_all_of_a_nodes_gpus_takes_the_node(job, nodes, cpus, settings, is_exclusive, asked):
    lines = job(nodes, *settings, cpus=cpus).script().splitlines()
    assert ("#SBATCH --exclusive" in lines) == is_exclusive and f"#SBATCH --cpus-per-task={asked}" in lines


@pytest.mark.parametrize(
    ("nodes", "settings", "has"),
    [
        (EIGHT, ["slurm.options.mem-per-cpu=512"], 112),
        (EIGHT, ["slurm.options.mem-per-gpu=5G"], 40),
        ([("gpu:8", 56 * GIB)], [], 56),
    ],
)
def test_the_fit_is_judged_by_what_is_asked_for(job, nodes, settings, has):
    asked = job(nodes, *settings, recipe="k3-8gpu")
    with pytest.raises(ValueError, match=f"of a node's memory, but has {has} GiB"):
        memory_check.check_fit(asked.config, asked.ranks_per_node, "h200")
