"""The plan of an RL run whose engines sample."""

import pytest

from k3train import load_config
from k3train.errors import InputError
from k3train.launch.memory_check import check_fit
from k3train.launch.slurm.submit import as_job
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.checkpoint_interval import Reliability
from k3train.planner.engines import EngineCost
from k3train.planner.hardware import GIB, KINDS
from k3train.planner.plan import Planner
from tests.support.commands import k3, k3_json


def full(*overrides):
    return as_job(load_config("k3-rl", ["model.pretrained=null", *overrides]))[0]


def cost(*overrides, gpu="h100"):
    return EngineCost.of(full(*overrides), KINDS[gpu], 100)


def test_a_replica_holds_the_released_size_and_a_cache_that_tp_does_not_divide():
    engines = cost()
    assert engines.update_bytes == pytest.approx(1.56e12, rel=0.005)
    assert engines.update_seconds == pytest.approx((1 + 4) * 15.6, rel=0.005)
    replica = engines.replica
    assert 1 < replica.weight_bytes * 64 / engines.update_bytes < 1.15
    latents = 24 * 16384 * 576 * 2 * 12 / 93  # Of the 12 layers of the fullest stage.
    assert latents < replica.rollout_bytes < 1.3 * latents
    assert cost("train.qat=false", gpu="h200").update_bytes == pytest.approx(2 * 2.78e12, rel=0.005)
    assert cost("train.lora.rank=16", "train.freeze=[]").update_bytes < engines.update_bytes / 10


def test_a_token_takes_at_least_the_reading_of_its_weights():
    replica = cost().replica
    floor = 104e9 * 17 / 32 / 8 / 3350e9  # One token's active parameters, all in MXFP4, on a stage's 8 GPUs.
    assert floor < replica.token_seconds(1, 100) < replica.token_seconds(448, 100) < replica.token_seconds(448, 16000)


def test_sampling_overlaps_training_only_with_staleness_and_by_one_round():
    engines = cost()
    sampling = 2 * engines.round_seconds
    assert (engines.rounds, engines.rollouts) == (2, 448)
    assert engines.added_seconds(100)["sampling"] == pytest.approx(sampling - 100)
    assert engines.added_seconds(1e6)["sampling"] == pytest.approx(sampling / 2)
    for staleness in ("null", "0"):
        assert cost(f"rl.engine.max_staleness={staleness}").added_seconds(100)["sampling"] == pytest.approx(sampling)
    assert cost("rl.engine.max_rollouts=100").rounds == 9


def test_the_step_and_the_gpu_hours_count_the_engines():
    config = full()
    layout = Planner(config, frozenset(), KINDS["h100"], Conditions.of(config), Reliability()).describe(config)
    engines = cost()
    assert layout["fits"] and layout["host_memory_gib"] * GIB < 1e12
    assert layout["step_seconds"] == pytest.approx(2 * engines.round_seconds + engines.update_seconds)
    assert layout["training_seconds"] < layout["step_seconds"] < 25 * 60
    assert layout["days"] == pytest.approx(500 * layout["step_seconds"] / 86400)
    assert layout["gpu_hours"] == pytest.approx(layout["days"] * 24 * (448 + 256))


def test_a_replica_without_room_is_refused_and_a_named_server_is_taken_to_have_it():
    small = ["rl.engine.nodes=1", "rl.engine.pp=1"]
    with pytest.raises(InputError, match=r"rl\.engine\.nodes=3 rl\.engine\.pp=3 would do.*--force"):
        check_fit(full(*small), 8, "h100")
    named = cost(*small, "rl.engine.replicas=0", "rl.engine.urls=[http://a:1, http://b:1]")
    assert (named.replicas, named.replica.layout.nodes, named.held_gpus) == (2, 3, 0)


def test_k3_plan_searches_tp_and_pp_and_shows_the_engines():
    arguments = "plan", "tiny-rl", "rl.engine.replicas=2", "--gpus", 4, "--top", 20
    plan = k3_json(*arguments)
    assert plan["engines"]["gpus"] == 2
    assert all(any(layout[axis] > 1 for layout in plan["layouts"]) for axis in ("tp", "pp"))
    text = k3(*arguments).stdout
    assert "Engines sample on 2 more" in text and "leave out sampling" not in text
