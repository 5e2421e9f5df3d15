"""The peak memory of a pipeline rank's tensors in a step, by following its order of work."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.phases import PhaseSettings
from k3train.config.pipeline_split import incoming, stage_layers
from k3train.planner.activation_model import pipeline_order
from k3train.planner.activation_model.fsdp import ShardedStage
from k3train.planner.activation_model.layers import sources_before, trace_stage
from k3train.planner.activation_model.muon import working_bytes
from k3train.planner.activation_model.passes import Passes
from k3train.planner.activation_model.sizes import Conditions, MicroBatchSizes
from k3train.planner.activation_model.usage import ACTIVATIONS, GATHERED, OPTIMIZER, TEMPORARIES, WEIGHTS, Usage
from k3train.planner.activation_model.weights import Unit, units_of

_HISTOGRAM_BINS = 1000
_traced = functools.lru_cache(maxsize=256)(trace_stage)


def micro_batches(config: Config, stage: PhaseSettings) -> int:
    return stage.global_batch // ((config.parallel.dp or 1) * stage.micro_batch)


@dataclass(frozen=True)
class RankMemory:
    """A pipeline rank's stages, with one micro-batch through each."""

    config: Config
    stage: PhaseSettings
    sizes: MicroBatchSizes
    number: int
    ranges: list[range]
    passes: dict[int, Passes]
    units: Counter[Unit]

    @classmethod
    def of(cls, config: Config, stage: PhaseSettings, conditions: Conditions, number: int) -> RankMemory:
        sizes = MicroBatchSizes.of(config, stage, conditions)
        units = units_of(config)
        ranges = stage_layers(config)
        own = range(number, len(ranges), config.parallel.pp)
        deferring = config.parallel.schedule == "zero_bubble"
        passes = {index: _traced(sizes, units, ranges[index], deferring=deferring) for index in own}
        return cls(
            config, stage, sizes, number, ranges, passes, Counter(u for i in own for u in units.of_stage(ranges[i]))
        )

    @property
    def source_bytes(self) -> int:
        return self.sizes.own * self.config.model.hidden_size * self.sizes.width

    def sent_to(self, stage: int) -> range:
        """The sources that travel to a stage."""
        if not 0 < stage < len(self.ranges):
            return range(0)
        return incoming(self.ranges, stage, self.config.parallel.pp, self.config.model.attn_res_block_size)


def state_bytes(units: Counter[Unit]) -> tuple[float, float, float]:
    """A rank's master weights, their gradients, and its optimizer state."""
    weights = gradients = state = 0.0
    for unit, count in units.items():
        weights += 4 * count * unit.shard
        gradients += 4 * count * unit.trained_shard
        state += 4 * count * (2 * unit.trained - unit.muon) / unit.sharding.shards
    return weights, gradients, state


def quantised_bytes(units: Counter[Unit]) -> float:
    """The rounded copy of the experts' shards, in quantization-aware training."""
    return sum(unit.shard * unit.width * count for unit, count in units.items() if unit.kind == "experts")


def tally_bytes(config: Config) -> int:
    """What a router counts in a step."""
    return config.model.num_experts * (8 + 4 * _HISTOGRAM_BINS * (config.train.balancing == "quantile"))


def resting_usage(rank: RankMemory) -> Usage:
    """What lasts from step to step."""
    config = rank.config
    usage = Usage()
    weights, gradients, state = state_bytes(rank.units)
    routers = sum(count for unit, count in rank.units.items() if unit.kind == "experts")
    usage.add(WEIGHTS, weights + 4 * routers * config.model.num_experts)
    usage.add(OPTIMIZER, routers * tally_bytes(config) + state * (config.memory.optimizer == "device"))
    usage.add_on_host(state * (config.memory.optimizer == "host") + gradients * (config.memory.gradients == "host"))
    return usage


def step_usage(rank: RankMemory) -> Usage:
    config = rank.config
    usage = resting_usage(rank)
    usage.add(GATHERED, rounded := quantised_bytes(rank.units) * rank.stage.qat)
    _Pipeline(rank, usage).run()
    usage.add(GATHERED, -rounded)
    usage.borrow(working_bytes(config, rank.units, gpu=rank.sizes.conditions.gpu))
    return usage


class _Pipeline:
    """It follows `parallel/pipeline/executor.py`, which holds a stage's inputs and outputs until backward."""

    def __init__(self, rank: RankMemory, usage: Usage) -> None:
        self._rank = rank
        self._usage = usage
        parallel = rank.config.parallel
        in_rounds = parallel.virtual_stages > 1 or parallel.schedule == "zero_bubble"
        count = micro_batches(rank.config, rank.stage)
        self._count = pipeline_order.enough_micro_batches(parallel.pp, count, in_rounds=in_rounds)
        self._order = pipeline_order.orders(parallel.schedule, parallel.pp, parallel.virtual_stages, self._count)[
            rank.number
        ]
        self._stages = {index: ShardedStage(rank.config, passes) for index, passes in rank.passes.items()}
        self._steady: dict[tuple[str, int], Usage] = {}
        self._posted: dict[tuple[int, int], tuple[int, int]] = {}  # Each receive's peer and turn.
        self._sends: list[tuple[int, int, float]] = []  # The same for gradients under way, and their bytes.

    def _hold(self, sources: float, use: int = ACTIVATIONS) -> None:
        self._usage.add(use, sources * self._rank.source_bytes)

    def run(self) -> None:
        rank = self._rank
        ranks = self._rank.config.parallel.pp
        for turn, (kind, stage, micro) in enumerate(self._order):
            here = rank.sent_to(stage)
            onward = rank.sent_to(stage + 1)
            if kind.startswith("receive"):
                forward = kind == "receive_forward"
                self._hold(len(here)) if forward else self._hold(len(onward), TEMPORARIES)
                self._posted[stage, micro] = (stage - 1 if forward else stage + 1) % ranks, turn
            elif kind == "send_backward":
                self._sends.append(((stage - 1) % ranks, turn, len(here)))
            elif kind != "send_forward":
                if kind != "backward_weights" and (arrived := self._posted.pop((stage, micro), None)):
                    sent = [send for send in self._sends if send[0] == arrived[0] and send[1] < arrived[1]]
                    self._sends = [send for send in self._sends if send not in sent]
                    self._hold(-sum(send[2] for send in sent), TEMPORARIES)
                self._usage.follow(self._pass(kind, stage, micro))
                if kind in ("backward", "backward_inputs"):
                    self._end_backward(stage, here, onward)
        self._hold(-sum(send[2] for send in self._sends), TEMPORARIES)

    def _end_backward(self, stage: int, here: range, onward: range) -> None:
        layers = self._rank.ranges[stage]
        block = self._rank.config.model.attn_res_block_size
        kept = self._rank.sent_to(stage + self._rank.config.parallel.pp).start
        self._hold(here.stop - len(onward) - kept, TEMPORARIES)
        # The running sum, and the blocks that were finished here.
        finished = sources_before(layers.stop, block) - layers.start // block - 1 + (layers.start == 0)
        self._hold(-len(here) - (finished if onward else 0))

    def _pass(self, kind: str, stage: int, micro: int) -> Usage:
        """From the second to the last but one, a stage's passes are all alike."""
        last = micro == self._count - 1
        sharded = self._stages[stage]
        if not last and (kind, stage) in self._steady:
            return self._steady[kind, stage]
        if kind == "forward":
            usage = sharded.forward()
        elif kind == "backward_weights":
            usage = sharded.weights(last=last)
        else:
            usage = sharded.backward(last=last, weights_follow=kind == "backward_inputs")
        if micro and kind in ("forward", "backward"):
            self._steady[kind, stage] = usage
        return usage
