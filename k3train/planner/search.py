"""Finds the fastest layouts that fit. A rough estimate sorts all of them, and the best are then followed in full."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from k3train.config import Config
from k3train.config.flops import parameters
from k3train.config.memory import KINDS, MemoryConfig
from k3train.config.parallel_checks import is_valid, world_size
from k3train.planner.activation_model import rollouts
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.checkpoint_interval import checkpoint_bytes
from k3train.planner.costs import ComputeCost, PipelineCost, WeightCost, step_seconds
from k3train.planner.fit import PINNED, PROCESS_BYTES, distinct_stages, loads
from k3train.planner.hardware import Hardware
from k3train.planner.search_space import SearchSpace, setting

MOST_GPUS = 1 << 16
# What changes the gradients, or adds to what can go wrong, has to save this share of a step to be chosen.
ROUNDING = 0.05
_COMPLICATION = 0.003
_SLACK = 1.05  # The rough estimate may be this much too high.
_TRIES = 8  # For each shape.


class _Candidate(NamedTuple):
    score: float
    turn: int
    rough: float
    policy: MemoryConfig
    placed: Config
    ordered: Config

    def samples_like(self, other: _Candidate) -> bool:
        """No memory policy changes what sampling or a teacher's pass needs."""
        return self.placed is other.placed and self.ordered is other.ordered

    def config(self) -> Config:
        p = self.ordered.parallel
        return self.placed.replace(
            parallel={"virtual_stages": p.virtual_stages, "schedule": p.schedule},
            train={"micro_batch": self.ordered.train.micro_batch},
            memory={name: getattr(self.policy, name) for name in ("activations", *KINDS)},
        )


def rounds_activations(memory: MemoryConfig) -> bool:
    return any("fp8" in policy for policy in (memory.stored("residuals"), *map(memory.policy, KINDS)))


def _handicap(*unusual: bool) -> float:
    return 1 + _COMPLICATION * sum(unusual)


class Search:
    def __init__(self, config: Config, fixed: frozenset[str], hardware: Hardware, conditions: Conditions) -> None:
        self.hardware = hardware
        self._conditions = conditions
        self._fixed = fixed
        self.choices = SearchSpace(config, fixed, hardware.nvlink_gpus or hardware.gpus_per_node)
        self._policies = self.choices.policies()
        self._checkpoint = checkpoint_bytes(config)
        self._states: dict[tuple[object, ...], WeightCost] = {}
        self._ticks = rollouts.ticks(config)
        self._turns = itertools.count()

    def best(self, gpus: int) -> Iterator[Config]:
        """Of each shape, the best layout that fits. The best shape is first."""
        queues = [self._candidates(shape, gpus) for shape in self.choices.shapes(gpus)]
        heads = [(heapq.heappop(queue), queue, dict[object, float](), _TRIES) for queue in queues if queue]
        heapq.heapify(heads)
        while heads:
            candidate, queue, errors, tries = heapq.heappop(heads)
            # The rough estimate is out by much the same for layouts that differ only in their policies.
            alike = candidate.ordered.parallel.schedule, candidate.placed.parallel.sharding
            if candidate.rough + errors.get(alike, -math.inf) <= self.hardware.usable_bytes and is_valid(
                config := candidate.config()
            ):
                full = next((load for load in loads(config, self._conditions) if not load.fits(self.hardware)), None)
                if full is None:
                    yield config
                    continue
                if (peak := full.phases["training"].peak) <= self.hardware.usable_bytes < full.usage.peak:
                    queue[:] = sorted(other for other in queue if not other.samples_like(candidate))
                else:
                    errors[alike] = peak - candidate.rough
                    tries = tries - 1
            if queue and not tries:  # One last try: the one that takes least.
                queue[:] = [min(queue, key=lambda other: other.rough)]
            if queue and tries >= 0:
                heapq.heappush(heads, (heapq.heappop(queue), queue, errors, tries))

    def fewest(self) -> Config | None:
        """On the fewest GPUs on which something fits: a part of a node, or whole nodes."""
        hardware = self.hardware
        node = self.hardware.gpus_per_node
        # The master weights stay on the GPUs. All of a checkpoint is somewhere, and again in its snapshot.
        least = max(
            4 * parameters(self.choices.config.model).total / hardware.usable_bytes,
            2 * self._checkpoint / (hardware.usable_bytes + hardware.usable_host_bytes / node),
        )
        counts = [n for n in self._counts(MOST_GPUS + 1) if n >= least]
        # Doublings of what is fixed have the most layouts. If none of them fits, there is no use in trying the rest.
        keys = [f"parallel.{name}" for name in ("dp", "tp", "cp", "pp", "ep")]
        dp, tp, cp, pp, ep = (setting(self.choices.config, key) if key in self._fixed else 1 for key in keys)
        step = math.lcm(ep, dp * tp * cp) * pp
        step = step if step < node else math.lcm(step, node)
        likely = [n for n in counts if n % step == 0 and (n // step).bit_count() == 1]
        found = self._first(likely)
        return found and (self._first(n for n in counts if n < world_size(found) and n not in likely) or found)

    def most_below(self, gpus: int) -> Config | None:
        return self._first(reversed(self._counts(gpus)))

    def _counts(self, stop: int) -> list[int]:
        node = self.hardware.gpus_per_node
        return [*range(1, min(node, stop)), *range(node, stop, node)]

    def _first(self, counts: Iterable[int]) -> Config | None:
        return next((config for n in counts for config in self._on(min(n, self.hardware.gpus_per_node)).best(n)), None)

    def _on(self, gpus_per_node: int) -> Search:
        if gpus_per_node == self.hardware.gpus_per_node:
            return self
        hardware = replace(self.hardware, gpus_per_node=gpus_per_node)
        return Search(self.choices.config, self._fixed, hardware, self._conditions)

    def _state(self, config: Config) -> WeightCost:
        p = config.parallel
        memory = config.memory
        key = (
            p.tp,
            (p.dp or 1) * p.cp,
            p.ep,
            p.replicas,
            p.sharding,
            p.balanced_experts,
            memory.optimizer,
            memory.gradients,
        )
        if key not in self._states:
            self._states[key] = WeightCost.of(config, self.hardware)
        return self._states[key]

    def _candidates(self, shape: Config, gpus: int) -> list[_Candidate]:
        """Those that may fit, as a heap."""
        hardware = self.hardware
        pp = shape.parallel.pp
        found = []
        limit = hardware.usable_bytes * _SLACK
        host_limit = hardware.usable_host_bytes / hardware.gpus_per_node - self._checkpoint / gpus - PROCESS_BYTES
        states = [(config, self._state(config)) for config in self.choices.states(shape)]
        states = [(c, s) for c, s in states if s.resident / pp + s.passing < limit and s.host / pp < host_limit]
        if shape.rl.tasks:
            cache = rollouts.cache_bytes(shape)
            states = [(c, s) for c, s in states if s.resident + cache < limit]
        for batched, spread in itertools.product(self.choices.batches(shape), {c.parallel.ep > 1 for c, _ in states}):
            stage = distinct_stages(batched)[0]
            example = batched.replace(parallel={"ep": 1 + spread})
            pipes = [(config, PipelineCost.of(config, stage, hardware)) for config in self.choices.orders(batched)]
            works = [
                (
                    policy,
                    ComputeCost.of(example.model_copy(update={"memory": policy}), stage, self._conditions, hardware),
                )
                for policy in (self._policies if pipes else ())
            ]
            if not works:
                continue
            # A deferred weight gradient holds its product's input and its output's gradient, under any policy.
            deferred = max(work.saved + work.offloaded for _, work in works)
            frontier = _frontier(
                [(c, s) for c, s in states if (c.parallel.ep > 1) == spread], works[-1][1], pipes[0][1], self._ticks
            )
            for policy, work in works:
                unusual = work.offloaded > 0, policy.dispatch == "keep"
                handicap = _handicap(*unusual) + ROUNDING * rounds_activations(policy)
                for ordered, pipe in pipes:
                    held = max(pipe.layers_in_flight * work.saved, pipe.layers_deferred * deferred)
                    held += work.working + pipe.sources_in_flight * work.source
                    # Each stage keeps the buffer of its last reduction.
                    buffers = (1 + ordered.parallel.virtual_stages) / 2
                    host_room = host_limit - PINNED * _SLACK * pipe.layers_in_flight * work.offloaded
                    for placed, state, own_handicap in frontier:
                        rough = held + state.resident * pipe.fullest + state.passing * buffers
                        if rough <= limit and state.host * pipe.fullest <= host_room:
                            score = _seconds(work, state, pipe, self._ticks) * handicap * own_handicap
                            score *= _handicap(pipe.layers_deferred > 0)
                            found.append(_Candidate(score, next(self._turns), rough, policy, placed, ordered))
        heapq.heapify(found)
        return found


def _seconds(work: ComputeCost, state: WeightCost, pipe: PipelineCost, ticks: int) -> float:
    """A layout that moves weights in every pass does so for each token that is sampled."""
    return sum(step_seconds(work, state, pipe).values()) + ticks * state.fetching


def _frontier(
    states: list[tuple[Config, WeightCost]], work: ComputeCost, pipe: PipelineCost, ticks: int
) -> list[tuple[Config, WeightCost, float]]:
    """Those that take less memory than any that is faster, each with its handicap."""
    rated = []
    for config, state in states:
        p = config.parallel
        memory = config.memory
        handicap = _handicap(
            memory.optimizer == "host", memory.gradients == "host", p.replicas > 1, p.sharding != "zero2"
        )
        rated.append((_seconds(work, state, pipe, ticks) * handicap, config, state, handicap))
    frontier = []
    least = math.inf
    for _, config, state, handicap in sorted(rated, key=lambda entry: entry[0]):
        if (size := state.resident * pipe.fullest + state.passing) < least:
            least = size
            frontier.append((config, state, handicap))
    return frontier
