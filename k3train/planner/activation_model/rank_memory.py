"""Finds the peak memory of one pipeline rank in a step, by joining its passes in the order of the schedule."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from k3train.config import Config
from k3train.config.phases import PhaseSettings
from k3train.config.pipeline_split import incoming_residuals, stage_layers
from k3train.planner.activation_model import pipeline_order
from k3train.planner.activation_model.fsdp import ShardedStage
from k3train.planner.activation_model.layers import trace_stage
from k3train.planner.activation_model.muon import working_bytes
from k3train.planner.activation_model.passes import Passes
from k3train.planner.activation_model.sizes import Conditions, MicroBatchSizes
from k3train.planner.activation_model.usage import ACTIVATIONS, GATHERED, OPTIMIZER, TEMPORARIES, WEIGHTS, Usage
from k3train.planner.activation_model.weights import Unit, Units, units_of
from k3train.planner.activation_model.window import Moves, SymbolicWindow

_HISTOGRAM_BINS = 1000  # For each expert, in Quantile Balancing.
_cached_trace = functools.lru_cache(maxsize=256)(trace_stage)


def micro_batches(config: Config, phase: PhaseSettings) -> int:
    """Returns the number of micro-batches that each data-parallel rank runs in a step."""
    return phase.global_batch // ((config.parallel.dp or 1) * phase.micro_batch)


def _first_alike(units: Units, layers: range, block_size: int) -> range:
    """Returns the earliest layers of the same kinds within the same AttnRes block, whose trace is the same."""
    first = layers.start - layers.start % block_size + 1
    if layers.stop < len(units.layers) and layers.stop <= first - 1 + block_size:
        for start in range(first, layers.start):
            if units.layers[start : start + len(layers)] == units.layers[layers.start : layers.stop]:
                return range(start, start + len(layers))
    return layers


@dataclass(frozen=True)
class RankMemory:
    """One pipeline rank's stages, each traced for one micro-batch of a training phase."""

    config: Config
    phase: PhaseSettings
    sizes: MicroBatchSizes
    number: int
    """The pipeline rank."""
    ranges: list[range]
    """The layers of every stage of the pipeline."""
    passes: dict[int, Passes]
    """The passes of each of this rank's stages, by the stage's index."""
    units: Counter[Unit]
    """This rank's FSDP units, each with how many like it there are."""

    @classmethod
    def of(cls, config: Config, phase: PhaseSettings, conditions: Conditions, number: int) -> RankMemory:
        sizes = MicroBatchSizes.of(config, phase, conditions)
        units = units_of(config)
        ranges = stage_layers(config)
        own = range(number, len(ranges), config.parallel.pp)
        zero_bubble = config.parallel.schedule == "zero_bubble"
        block = config.model.attn_res_block_size
        passes = {
            index: _cached_trace(sizes, units, _first_alike(units, ranges[index], block), zero_bubble=zero_bubble)
            for index in own
        }
        own_units = Counter(unit for index in own for unit in units.of_stage(ranges[index]))
        return cls(config, phase, sizes, number, ranges, passes, own_units)

    @property
    def residual_bytes(self) -> int:
        """The size of one residual tensor: an AttnRes block or the running sum."""
        return self.sizes.local_tokens * self.config.model.hidden_size * self.sizes.itemsize

    def sent_to(self, stage: int) -> range:
        """Returns the indices of the residual tensors that are sent to a stage."""
        if not 0 < stage < len(self.ranges):
            return range(0)
        return incoming_residuals(self.ranges, stage, self.config.parallel.pp, self.config.model)


def state_bytes(units: Counter[Unit]) -> tuple[float, float, float]:
    """Returns the bytes of a rank's stored weights, of their gradients, and of its optimizer state."""
    weights = 0.0
    gradients = 0.0
    state = 0.0
    for unit, count in units.items():
        weights += count * unit.stored_bytes
        gradients += 4 * count * unit.trained_shard
        # All is float32. AdamW has two tensors of state for a weight, and Muon one.
        state += 4 * count * (2 * unit.trained - unit.muon) / unit.sharding.shards
    return weights, gradients, state


def quantized_bytes(units: Counter[Unit]) -> float:
    """Returns the bytes of the rounded copy of the experts' shards, in quantization-aware training."""
    return sum(unit.rounded_bytes * count for unit, count in units.items())


def router_stats_bytes(config: Config) -> int:
    """Returns the bytes of the counts and the histogram that one router collects in a step."""
    histogram = 4 * _HISTOGRAM_BINS if config.train.balancing == "quantile" else 0
    return config.model.num_experts * (8 + histogram)


def host_state_bytes(config: Config, gradients: float, state: float) -> float:
    """Returns the bytes of those of the gradients and the optimizer state that the config keeps on the host."""
    memory = config.memory
    return (state if memory.optimizer == "host" else 0) + (gradients if memory.gradients == "host" else 0)


def resting_usage(rank: RankMemory) -> Usage:
    """Returns the memory that lasts from step to step: master weights, optimizer state and router statistics."""
    config = rank.config
    usage = Usage()
    weights, gradients, state = state_bytes(rank.units)
    routers = sum(count for unit, count in rank.units.items() if unit.kind == "experts")
    # The second term is the routers' biases.
    usage.add(WEIGHTS, weights + 4 * routers * config.model.num_experts)
    usage.add(OPTIMIZER, routers * router_stats_bytes(config) + (state if config.memory.optimizer == "device" else 0))
    usage.add_on_host(host_state_bytes(config, gradients, state))
    return usage


def step_usage(rank: RankMemory) -> Usage:
    """Returns the memory of a whole training step: the passes, and then the optimizer."""
    config = rank.config
    usage = resting_usage(rank)
    quantized = quantized_bytes(rank.units) if rank.phase.qat else 0
    usage.add(GATHERED, quantized)
    _PipelineSimulation(rank, usage).run()
    usage.add(GATHERED, -quantized)
    usage.add_briefly(working_bytes(config, rank.units, gpu=rank.sizes.conditions.gpu))
    return usage


class _Transfer(NamedTuple):
    """A send or a receive: the other rank, the index of the action that posted it, and its number of tensors."""

    peer: int
    turn: int
    tensors: int


class _PipelineSimulation:
    """Mirrors `parallel/pipeline/executor.py`, which holds a stage's inputs and outputs until backward."""

    def __init__(self, rank: RankMemory, usage: Usage) -> None:
        self._rank = rank
        self._usage = usage
        parallel = rank.config.parallel
        shape = parallel.pp, parallel.virtual_stages
        count = pipeline_order.enough_micro_batches(parallel.schedule, *shape, micro_batches(rank.config, rank.phase))
        self._count = count
        self._order = pipeline_order.orders(parallel.schedule, *shape, count)[rank.number]
        slots = pipeline_order.slots(parallel.schedule, rank.number, *shape, count)
        self._paired = {slot[0] for slot in slots if len(slot) > 1}  # The forward passes that wait for a backward pass.
        self._beside: list[Usage] = []  # The layers of such a pass, until that one comes.
        backward = [action[1:] for action in self._order if action.kind in ("backward", "backward_inputs")]
        self._following = dict(itertools.pairwise(backward))
        offloaded = {index: passes.offloaded for index, passes in rank.passes.items()}
        self._window = SymbolicWindow(rank.config.memory.offload_window, offloaded)
        self._stages = {index: ShardedStage(rank.config, passes) for index, passes in rank.passes.items()}
        self._steady: dict[tuple[str, int, Moves], list[Usage]] = {}
        self._receives: dict[tuple[int, int], _Transfer] = {}  # Those that are posted, by stage and micro-batch.
        self._sends: list[_Transfer] = []  # Gradients that are sent, and not yet known to have arrived.

    def _hold(self, residuals: float, use: int = ACTIVATIONS) -> None:
        """Allocates this many residual tensors, or frees them if the number is negative."""
        self._usage.add(use, residuals * self._rank.residual_bytes)

    def run(self) -> None:
        """Appends the whole schedule to the usage."""
        rank = self._rank
        ranks = rank.config.parallel.pp
        self._usage.extend(Usage.of(stage.before_passes() for stage in self._stages.values()))
        for turn, (kind, stage, micro_batch) in enumerate(self._order):
            inputs = rank.sent_to(stage)
            outputs = rank.sent_to(stage + 1)
            if kind == "receive_forward":
                self._hold(len(inputs))
                self._receives[stage, micro_batch] = _Transfer((stage - 1) % ranks, turn, len(inputs))
            elif kind == "receive_backward":
                self._hold(len(outputs), TEMPORARIES)
                self._receives[stage, micro_batch] = _Transfer((stage + 1) % ranks, turn, len(outputs))
            elif kind == "send_backward":
                self._sends.append(_Transfer((stage - 1) % ranks, turn, len(inputs)))
            elif kind != "send_forward":
                if kind == "backward" and rank.config.parallel.schedule == "overlapped":
                    self._free_sends(self._sends)  # They were in one batch with this pass's receive.
                if kind != "backward_weights" and (stage, micro_batch) in self._receives:
                    self._free_sends_before(self._receives.pop((stage, micro_batch)))
                if (kind, stage, micro_batch) in self._paired:
                    self._beside = self._pass(kind, stage, micro_batch)
                else:
                    self._extend(self._pass(kind, stage, micro_batch))
                if kind in ("backward", "backward_inputs"):
                    self._end_backward(stage, inputs, outputs)
        self._free_sends(self._sends)
        self._usage.extend(Usage.of(stage.after_passes() for stage in self._stages.values()))

    def _extend(self, layers: list[Usage]) -> None:
        """Appends a pass, and the forward pass beside it if there is one.

        Their turns are planned so that the forward pass is less than a layer ahead of an even pace. This takes it to be
        a whole layer ahead, and adds the peaks of the layers that run together.
        """
        done = 0
        for number, layer in enumerate(layers, 1):
            stop = min(len(self._beside), -(-number * len(self._beside) // len(layers)) + 1)
            if done < stop:
                self._usage.extend_together(Usage.of(self._beside[done:stop]), layer)
            else:
                self._usage.extend(layer)
            done = stop
        self._beside = []

    def _free_sends_before(self, receive: _Transfer) -> None:
        """Frees the gradients that were sent to a peer before a receive from it that has now finished."""
        self._free_sends([send for send in self._sends if send.peer == receive.peer and send.turn < receive.turn])

    def _free_sends(self, arrived: list[_Transfer]) -> None:
        self._sends = [send for send in self._sends if send not in arrived]
        self._hold(-sum(send.tensors for send in arrived), TEMPORARIES)

    def _end_backward(self, stage: int, inputs: range, outputs: range) -> None:
        """Frees a micro-batch's inputs, outputs and received gradients, and counts the gradients of its inputs."""
        layers = self._rank.ranges[stage]
        model = self._rank.config.model
        # The rank's next virtual stage is not sent the first `kept` residuals, since the rank has them already.
        kept = self._rank.sent_to(stage + self._rank.config.parallel.pp).start
        self._hold(inputs.stop - len(outputs) - kept, TEMPORARIES)
        # The running sum, and the blocks that were finished here.
        finished = model.residuals_before(layers.stop) - model.finished_blocks(layers.start)
        if layers.start == 0:  # The embeddings, if they are a block too.
            finished += model.finished_blocks(0)
        self._hold(-len(inputs) - (finished if outputs else 0))

    def _pass(self, kind: str, stage: int, micro_batch: int) -> list[Usage]:
        """Returns the memory of a pass's layers. Those between the first and the last micro-batch are cached."""
        last = micro_batch == self._count - 1
        sharded = self._stages[stage]
        moves: Moves = ()
        if kind == "forward":
            moves = self._window.forward((stage, micro_batch))
        elif kind != "backward_weights":
            moves = self._window.backward((stage, micro_batch), self._following.get((stage, micro_batch)))
        if not last and (kind, stage, moves) in self._steady:
            return self._steady[kind, stage, moves]
        if kind == "forward":
            layers = sharded.forward(moves)
        elif kind == "backward_weights":
            layers = sharded.weights(last=last)
        else:
            layers = sharded.backward(moves, last=last, weights_follow=kind == "backward_inputs")
        if micro_batch and kind in ("forward", "backward"):
            self._steady[kind, stage, moves] = layers
        return layers
