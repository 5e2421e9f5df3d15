"""how much of the experts' exchanges each schedule hides, on a rate-limited link between two network namespaces

It needs root. Each figure is for the steady state: the difference between steps of two sizes. A small model that sleeps
in each matmul stands for a GPU, whose compute takes no core from the transfers. Only one direction is limited, because
gloo's all-to-all often sends the two directions one after the other.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from benchmarks.measure import report, seconds
from k3train import load_config
from k3train.config import Config
from k3train.config.parallel_checks import world_size
from k3train.orchestrator.distributed import keep_freed_memory
from k3train.parallel import matmuls
from tests.support.namespaces import LINK, bytes_on_link, join_on, linked_hosts, run_on_both
from tests.support.ranks import new_module, on_ranks

_EXPERTS = "parallel.dp=2 parallel.ep=2 parallel.ranks_per_node=1 parallel.sharding=zero1 train.device=cpu"
_MICRO_BATCHES = (3, 9)
# The link is slowed until its bytes take this share of the compute's time. For k3-pretrain it is about a fifth.
_WIRE_SHARE = 0.25


class Case(NamedTuple):
    recipe: str
    settings: str
    sleep_per_multiply_add: float


_WIDE_ROWS = "model.routed_expert_hidden_size=256 model.num_hidden_layers=3 data.seq_len=64"
_CASES = {
    "no pipeline": Case("tiny", _WIDE_ROWS, 6e-7),
    # The first stage has only the dense layer, so all the exchanges are those of the slower stage.
    "pp=2": Case("tiny", f"{_WIDE_ROWS} parallel.pp=2 parallel.stage_layers=[1,2]", 6e-7),
    "no pipeline, real matmuls": Case("small", "model.num_hidden_layers=4 data.seq_len=256", 0),
}


def passes(config: Config, sleep_per_multiply_add: float) -> tuple[float, float]:
    """Returns the best time of a step's passes, and the bytes that cross the link each way meanwhile."""
    keep_freed_memory()
    announce = matmuls.before_matmul

    def announce_and_sleep(multiply_adds: int) -> None:
        announce(multiply_adds)
        time.sleep(multiply_adds * sleep_per_multiply_add)

    if sleep_per_multiply_add:
        matmuls.before_matmul = announce_and_sleep
    module = new_module(config)
    module.start()
    times = []
    before = bytes_on_link()
    for _ in range(2):
        dist.barrier()
        times.append(seconds(module.forward_backward))
    return min(times), (bytes_on_link() - before) / (2 * len(times))


def per_micro_batch(case: Case, schedule: str, hosts: list[str]) -> tuple[float, float]:
    """Returns the seconds and the bytes that one more micro-batch adds."""
    results = []
    for count in _MICRO_BATCHES:
        settings = f"{_EXPERTS} {case.settings} parallel.schedule={schedule} train.global_batch={2 * count}"
        config = load_config(case.recipe, settings.split())
        ranks = world_size(config)
        join: Any = join_on(hosts * (ranks // 2))  # Neighbours, which exchange tokens, are on different hosts.
        results.append(on_ranks(ranks, passes, config, case.sleep_per_multiply_add, join=join)[0])
    (few_seconds, few_bytes), (many_seconds, many_bytes) = results
    added = _MICRO_BATCHES[1] - _MICRO_BATCHES[0]
    return (many_seconds - few_seconds) / added, (many_bytes - few_bytes) / added


def main(_: Path) -> None:
    for name, case in _CASES.items():
        with linked_hosts() as hosts:
            free = {schedule: per_micro_batch(case, schedule, hosts) for schedule in ("1f1b", "overlapped")}
            compute, size = free["1f1b"]
            wire = _WIRE_SHARE * compute
            limit = f"tbf rate {8 * size / wire:.0f}bit burst 4kb limit 64mb"
            run_on_both(hosts[:1], f"tc qdisc add dev {LINK} root {limit}")
            report(f"{name}: a micro-batch", f"{compute:.3f} s of compute, {wire:.3f} s on the wire")
            for schedule, (unshaped, _) in free.items():
                shaped, _ = per_micro_batch(case, schedule, hosts)
                figure = f"{unshaped:.3f} s, {shaped:.3f} s when limited: {1 - (shaped - unshaped) / wire:.0%} hidden"
                report(f"  {schedule}", figure, "80%" if schedule == "overlapped" else "")
