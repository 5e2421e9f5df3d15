"""The memory that a GPU job asks for, and that its fit is judged by."""

import pytest

from k3train import load_config
from k3train.launch import fit
from k3train.launch.slurm import submission
from k3train.launch.slurm.submission import Submission

GIB = 2**30
EIGHT = [("gpu:h100:8(S:0-1) ib", 2048 * GIB), ("(null) login", 64 * GIB)]


@pytest.fixture
def job(tmp_path, monkeypatch):
    def make(nodes, *settings, recipe="tiny"):
        for module in (submission, fit):
            monkeypatch.setattr(module, "node_descriptions", lambda partition: nodes)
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
        (EIGHT, ["slurm.gpus_per_node=0"], []),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem=1T"], ["--mem=1T"]),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem-per-cpu=8G"], ["--mem-per-cpu=8G"]),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem-per-gpu=90G"], ["--mem-per-gpu=90G"]),
        (EIGHT, ["slurm.gpus_per_node=8", "slurm.options.mem=false"], []),
    ],
)
def test_a_gpu_job_asks_for_its_gpus_share_of_the_memory_unless_told_otherwise(job, nodes, settings, options):
    assert memory_options(job(nodes, *settings)) == options


def test_memory_that_the_environment_asks_for_is_not_asked_for_twice(job, monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_GPU", "90G")
    assert memory_options(job(EIGHT, "slurm.gpus_per_node=8")) == []


@pytest.mark.parametrize(
    ("nodes", "settings", "has"),
    [
        (EIGHT, ["slurm.options.mem-per-cpu=512"], 32),
        (EIGHT, ["slurm.options.mem-per-gpu=5G"], 40),
        ([("gpu:16", 96 * GIB)], [], 48),
        ([("gpu:8", 56 * GIB)], [], 56),
    ],
)
def test_the_fit_is_judged_by_what_is_asked_for(job, nodes, settings, has):
    asked = job(nodes, *settings, recipe="k3-8gpu")
    with pytest.raises(ValueError, match=f"of a node's memory, but has {has} GiB"):
        fit.check_fit(asked.config, asked.ranks_per_node, "h200")
