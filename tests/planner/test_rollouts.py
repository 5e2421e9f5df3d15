"""Plans of runs that learn from rollouts."""

import gc
import json

import pytest
import torch

from k3train import load_config
from k3train.config import hf_config
from k3train.launch.memory_check import check_fit, conditions_of
from k3train.model.generation.cache import Cache
from k3train.parallel.mesh import Mesh
from k3train.planner.activation_model.rollouts import cache_bytes
from k3train.planner.checkpoint_interval import Reliability
from k3train.planner.dry_run.measuring_mode import MeasuringMode
from k3train.planner.fit import peak_memories
from k3train.planner.hardware import KINDS
from k3train.planner.plan import Planner
from k3train.posttrain.rl.train_module import RLTrainModule
from k3train.rundir import RunDir
from k3train.rundir.reporter import RankReporter
from tests.support.commands import k3, k3_json, refusal
from tests.support.ranks import on_ranks

RL = ["rl.tasks=[problems.jsonl]", "data.seq_len=8192"]


def plan(recipe, gpus, *overrides, gpu="h100"):
    config = load_config(recipe, overrides)
    return Planner(config, frozenset(), KINDS[gpu], conditions_of(config), Reliability()).plan(gpus, 5)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_planned_cache_is_the_real_one(dtype):
    sizes = ["rl.prompts=5", "rl.answers=3", "parallel.dp=2", "data.seq_len=200", f"train.dtype={dtype}"]
    config = load_config("tiny-rl", sizes)
    cache = Cache(config.model, getattr(torch, dtype), torch.device("cpu"))
    for _ in range(8):
        cache.make_room(cache.open(), 200)
    assert cache_bytes(config) == sum(cache[name].nbytes for name in cache.shapes(1))


def test_only_layouts_that_can_sample_are_listed():
    found = plan("k3-8gpu", 24, *RL, "rl.prompts=10", "parallel.tp=2")
    assert [(each["dp"], each["tp"], each["cp"], each["pp"]) for each in found["layouts"]] == [(24, 1, 1, 1)]
    assert "cannot have parallel.tp=2" in found["given_fault"]
    assert found["layouts"][0]["rollouts"]["sequences"] == 4 and found["layouts"][0]["sharding"] != "zero3"


def test_the_cache_decides_whether_a_job_fits():
    few, many = (load_config("k3-8gpu", [*RL, "parallel.dp=8", f"rl.prompts={count}"]) for count in (8, 4096))
    assert check_fit(few, 8, "h100") == []
    with pytest.raises(ValueError, match="while it samples"):
        check_fit(many, 8, "h100")
    found = plan("k3-8gpu", 8, *RL, "rl.prompts=4096")
    assert not found["layouts"] and found["fewest_gpus_layout"]["fits"] and found["fewest_gpus"] > 8
    host = found["given"]["host_memory_gib_by_use"]
    assert host["paused_rollouts"] * 2**30 == pytest.approx(4 * 4096 * 8 * many.rl.table_shape(8192)[1])
    assert host["checkpoint_snapshot"] * 2**30 == pytest.approx(found["given"]["checkpoint_bytes"], rel=1e-3)


def test_one_teacher_is_on_the_gpu_and_all_may_be_on_the_host(tmp_path):
    def load(teachers, *more):
        config = load_config("tiny-rl", [f"distill.teachers=[{teachers}]", *more])
        return next(peak_memories(config, conditions_of(config)))

    one = load("a")
    two = load("a, {path: b, domain: x}", "distill.keep_on_host=true")
    assert one.phases["teacher"].peak == two.phases["teacher"].peak
    weights = one.phases["training"].at_peak[0]
    assert one.phases["teacher"].at_peak[0] == pytest.approx(2 * weights, rel=1e-3)
    assert (one.host()["teachers"], two.host()["teachers"]) == (0, pytest.approx(2 * weights, rel=1e-3))
    (tmp_path / "config.json").write_text(
        json.dumps(hf_config.config_json(load_config("small").model, "float32", mxfp4=False, origin={}))
    )
    assert load(tmp_path).phases["teacher"].at_peak[0] > 10 * weights


def _sampling_peak(config):
    """Returns a real rank's peak memory while it samples the rollouts of its second step."""
    mesh = Mesh(config.parallel, torch.device("cpu"))
    with MeasuringMode(mesh.device) as meter:
        train_module = RLTrainModule(config, mesh, RankReporter(RunDir(config.run.dir), 1))
        train_module.start()
        train_module.train_step()
        gc.collect()
        meter.restart()
        train_module._sample_rounds(2)
        train_module.close()
    return meter.reading()["peak_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.sharding=zero3", "parallel.ep=2 train.dtype=bfloat16 train.qat=true"])
def test_real_ranks_sample_within_the_plan(tmp_path, layout):
    problems = [{"prompt": f"{n:03}" + "x" * 176, "answer": "1"} for n in range(40)]
    (tmp_path / "long.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    sizes = ["data.seq_len=256", "rl.prompts=8", "rl.answers=4", "rl.prefill_tokens=512", "train.micro_batch=16"]
    tasks = [f"rl.tasks=[{tmp_path / 'long.jsonl'}]", "rl.samples=0", f"run.dir={tmp_path}", "rl.max_new_tokens=2"]
    config = load_config("tiny-rl", [*sizes, *tasks, "parallel.dp=2", *layout.split()])
    planned = next(peak_memories(config, conditions_of(config))).phases["sampling"].peak
    measured = max(on_ranks(2, _sampling_peak, config))
    assert measured <= planned <= 1.5 * measured


@pytest.mark.slow
def test_the_commands_say_what_they_leave_out():
    text = " ".join(k3("plan", "tiny-rl", "train.micro_batch=8", "--rehearse").stdout.split())
    assert "Step times leave out sampling" in text and "in sampling" in text and "no sampling, and no teacher" in text
    assert all(not row["failed"] for row in k3_json("doctor", "tiny-rl", "train.micro_batch=2")["kernels"])
    assert "cannot have parallel.tp=2" in refusal("doctor", "tiny-rl", "parallel.tp=2")
