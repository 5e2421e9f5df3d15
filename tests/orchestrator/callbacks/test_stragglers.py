"""What holds the other ranks up."""

import functools
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from k3train.model.backbone import DecoderLayer
from k3train.model.moe import Experts, Router
from k3train.monitoring.straggler_detector import SAMPLES, RankTimes, StragglerDetector
from k3train.rundir import RunDir
from k3train.rundir.timing import read_timing
from tests.support.commands import events, k3, refusal, words_of
from tests.support.counting import lines_run
from tests.support.training import quick, run_loop

TIMED = ["train.steps=5", "train.eval_sequences=0", "resilience.timing_every_steps=1", "resilience.slow_host_ratio=2"]
DELAY_SECONDS = 3.2  # In a step. It has to dwarf the step's own time, even on a slow and busy machine.


def judged(change, ranks=4096, samples=SAMPLES):
    """Eight stages of nodes of eight ranks, with 3% of noise. `change` gets each sample and its number."""
    slowness = StragglerDetector([f"node{rank // 8}" for rank in range(ranks)], 8, 1.25)
    random = np.random.default_rng(0)
    for number in range(samples):
        sample = RankTimes(*(random.normal(mean, 0.03 * mean, ranks) for mean in (8, 2, 0.01, 1e5, 1e6)))
        change(sample, number)
        slowness.add(sample)
    return slowness


def scaled(ranks, skipping=None, **factors):
    def change(sample, number):
        for name, factor in factors.items():
            getattr(sample, name)[ranks] *= 1 if number == skipping else factor

    return change


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        (scaled(0), None, "no rank"),
        (scaled(slice(1000, 1008), compute=1.5), "slow_host", "node125 is slow"),
        (scaled(1001, compute=3, expert_rows=1.5), "slow_host", "rank 1001"),
        (scaled(1001, compute=3, skipping=1), None, "steadily"),
        (scaled(1001, compute=1.6, expert_rows=2), "hot_expert", "rank 1001 on node125"),
        (scaled(1001, compute=1.5, flops=1.5), "heavy_batch", "rank 1001"),
        (scaled(slice(3584, None), compute=1.5), "heavy_stage", "stage 7"),
        (scaled(77, data=300), "slow_data", "rank 77 on node9"),
    ],
)
def test_each_cause_is_told_from_the_others_among_4096_ranks(change, cause, words):
    slowness = judged(change)
    diagnosis = slowness.diagnosis()
    assert diagnosis["cause"] == cause and words in diagnosis["summary"]
    assert [host.node for host in slowness.slow_hosts()] == ["node125"] * (cause == "slow_host")


def test_a_sample_costs_rank_0_no_python_for_each_rank_and_one_alone_proves_nothing():
    def cost(ranks):
        slowness = judged(scaled(0), ranks)
        return lines_run(lambda: (slowness.add(RankTimes(*np.ones((5, ranks)))), slowness.slow_hosts()))

    assert cost(4096) == cost(64)
    assert judged(scaled(0, compute=9), samples=SAMPLES - 1).slow_hosts() == []


def sleeps_in_a_layer(rank, module, seconds=0.8):
    if dist.get_rank() == rank:
        next(module.model.modules(DecoderLayer))[1].register_forward_hook(lambda *_: time.sleep(seconds))


def test_a_slow_rank_is_flagged_and_its_peers_are_seen_to_wait(text_data, tmp_path):
    config = quick(tmp_path, text_data, *TIMED, "parallel.dp=2", "parallel.ep=2", "resilience.replace_slow_hosts=true")
    assert run_loop(config, prepare=functools.partial(sleeps_in_a_layer, 1), nodes="ab") == 0
    (event,) = events(tmp_path, "slow_host")
    assert (event["step"], event["node"], event["ranks"], event["swap"]) == (5, "b", [1], True)
    assert "b is slow: rank 1" in words_of(event)
    times = read_timing(RunDir(tmp_path))["ranks"]
    assert times["compute"][1] > 0.8 and times["wait"][0] > 0.5
    assert RunDir(tmp_path).metrics.entries()[-1]["slowest_rank_ratio"] > 2
    summary, _, first, _ = k3("profile", tmp_path, "--steps", 0).stdout.splitlines()
    assert "b is slow" in summary and first.split()[:2] == ["1", "b"]
    assert "no next steps" in refusal("profile", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=2", "dp=2 sharding=zero3", "dp=2 replicas=2", "tp=2", "cp=2", "cp=2 tp=2"])
def test_on_every_axis_a_peers_delay_counts_as_waiting(layout, text_data, tmp_path):
    config = quick(tmp_path, text_data, *TIMED, *(f"parallel.{each}" for each in layout.split()))
    assert run_loop(config, prepare=sleeps_in_every_layer_both_ways, nodes="abcd") == 0
    times = read_timing(RunDir(tmp_path))["ranks"]
    assert [event["node"] for event in events(tmp_path, "slow_host")] == ["b"]
    assert times["compute"][1] - times["compute"][0] > 0.8 * DELAY_SECONDS


def sleeps_in_every_layer_both_ways(module):
    """For DELAY_SECONDS a step, in two layers."""
    seconds = DELAY_SECONDS / 4 * module.mesh.dp.size / module.config.train.global_batch

    def hook(_, __, output):
        time.sleep(seconds)
        output.register_hook(lambda _: time.sleep(seconds))

    for _, layer in module.model.modules(DecoderLayer) if dist.get_rank() == 1 else ():
        layer.self_attn.o_proj.register_forward_hook(hook)


def overloads_the_last_experts(module):
    """And makes each token cost its expert enough to stand out on a busy machine."""
    for _, router in module.model.modules(Router):
        real = router.choose
        router.choose = lambda scores, real=real: real(scores + 9 * (torch.arange(scores.shape[1]) >= 4))
    for _, experts in module.model.modules(Experts):
        experts.register_forward_hook(lambda _, inputs, __: time.sleep(len(inputs[0][0]) / 200))


def test_a_hot_expert_is_not_taken_for_a_slow_host(text_data, tmp_path):
    config = quick(tmp_path, text_data, *TIMED, "parallel.dp=2", "parallel.ep=2")
    assert run_loop(config, prepare=overloads_the_last_experts, nodes="ab") == 0
    timing = read_timing(RunDir(tmp_path))
    assert (timing["cause"], timing["slowest"]["node"]) == ("hot_expert", "b") and not events(tmp_path, "slow_host")


@pytest.mark.slow
def test_a_heavy_stage_is_not_taken_for_a_slow_host(text_data, tmp_path):
    config = quick(tmp_path, text_data, *TIMED, "parallel.pp=2")
    in_each_micro_batch = functools.partial(sleeps_in_a_layer, 1, seconds=DELAY_SECONDS / 2)
    assert run_loop(config, prepare=in_each_micro_batch, nodes="ab") == 0
    timing = read_timing(RunDir(tmp_path))
    assert timing["cause"] == "heavy_stage" and "stage 1" in timing["summary"] and not events(tmp_path, "slow_host")
    assert timing["ranks"]["wait"][0] > 0.75 * DELAY_SECONDS
