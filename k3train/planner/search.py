"""Finds the fastest layouts that fit.

The rough estimates of `costs` rank all layouts. The best are then checked, one by one, with the activation model.

A layout's *shape* is its dp, tp, cp and pp. Its *placement* is how its weights are sharded (ep, replicas, ZeRO stage,
balanced experts), and whether gradients and optimizer state are on the host. Its *policies* say which activations are
recomputed, stored in FP8 or offloaded.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from k3train.config import Config
from k3train.config.memory import KINDS, MemoryConfig
from k3train.config.parallel_checks import is_valid, world_size
from k3train.planner.activation_model import rollouts
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.checkpoint_interval import checkpoint_bytes, weight_bytes
from k3train.planner.costs.compute import ComputeCost
from k3train.planner.costs.pipeline import PipelineCost
from k3train.planner.costs.step import step_seconds, uneven_seconds
from k3train.planner.costs.weights import WeightCost
from k3train.planner.fit import PINNED_OVERHEAD, PROCESS_BYTES, PeakMemory, distinct_phases, peak_memories
from k3train.planner.hardware import GIB, Hardware
from k3train.planner.search_space import SearchSpace, setting

MOST_GPUS = 1 << 16
# The share of a step that a setting must save to be chosen, if it changes the gradients or adds to what can go wrong.
_FP8_PENALTY = 0.05
_COMPLEXITY_PENALTY = 0.003
_SLACK = 1.05  # The rough estimate of memory may be too high by this factor.
_TRIES = 8  # How many candidates of a shape may fail the exact check of memory.


class _Candidate(NamedTuple):
    """One layout, as the three configs that have its memory policies, its placement, and its batch and schedule."""

    score: float
    """Its step time with the penalties. Lower is better."""
    serial: int
    """A unique number, which breaks ties."""
    rough_bytes: float
    """The rough estimate of its peak memory on a GPU."""
    policy: MemoryConfig
    placed: Config
    scheduled: Config

    @property
    def family(self) -> tuple[str, str]:
        """Its schedule and its sharding."""
        return self.scheduled.parallel.schedule, self.placed.parallel.sharding

    def samples_like(self, other: _Candidate) -> bool:
        """Whether the two differ only in memory policies, which change nothing in sampling or a teacher's pass."""
        return self.placed is other.placed and self.scheduled is other.scheduled

    def config(self) -> Config:
        """Returns the parts combined into one config."""
        parallel = self.scheduled.parallel
        return self.placed.replace(
            parallel={"virtual_stages": parallel.virtual_stages, "schedule": parallel.schedule},
            train={"micro_batch": self.scheduled.train.micro_batch},
            memory={name: getattr(self.policy, name) for name in ("activations", "offload_window", *KINDS)},
        )


def rounds_activations(memory: MemoryConfig) -> bool:
    """Whether any activation is stored in FP8, which changes the gradients."""
    return any("fp8" in policy for policy in (memory.stored("residuals"), *map(memory.policy, KINDS)))


def rounding_penalty(given: Config, rounds: bool) -> float:
    """Returns the factor on the step time of a layout that `rounds` activations, unless the `given` config does too."""
    return 1 + _FP8_PENALTY if rounds and not rounds_activations(given.memory) else 1


def _penalty(*unusual: bool) -> float:
    """Returns the factor on a step time for those of the `unusual` features that a layout has."""
    return 1 + _COMPLEXITY_PENALTY * unusual.count(True)


class _Untimed(NamedTuple):
    """The candidates that differ only in their placement. They are timed once no other can beat their bound."""

    score: float
    """The score of the likely best of them, without the pipeline's bubble."""
    serial: int
    candidates: Iterator[_Candidate]


class _Placement(NamedTuple):
    """A shape with one placement of its weights, the cost of that, and its `_penalty`."""

    config: Config
    cost: WeightCost
    penalty: float


@dataclass
class _ShapeSearch:
    """The state of the search within one shape."""

    queue: list[_Candidate | _Untimed]
    """The candidates that are left, as a heap."""
    errors: dict[tuple[str, str], float] = field(default_factory=dict)
    """How far the rough estimate of memory was too low, by family. It barely depends on the policies."""
    unfit: list[_Candidate] = field(default_factory=list)
    """Those that do not fit while they sample, or in a teacher's pass."""
    tries: int = _TRIES

    def keep_only_smallest(self) -> None:
        """Drops all candidates but the one that needs the least memory."""
        left = (each for entry in self.queue for each in (entry.candidates if isinstance(entry, _Untimed) else [entry]))
        self.queue = [min(left, key=lambda candidate: candidate.rough_bytes)]


class Search:
    """Searches the layouts of a config on some hardware. The keys in `fixed` keep the config's values."""

    def __init__(self, config: Config, fixed: frozenset[str], hardware: Hardware, conditions: Conditions) -> None:
        self.hardware = hardware
        self._rates = hardware.rates
        self._conditions = replace(conditions, ranks_per_node=hardware.gpus_per_node)
        self._fixed = fixed
        self.space = SearchSpace(config, fixed, hardware.nvlink_gpus or hardware.gpus_per_node)
        self._policies = self.space.policies()
        self._checkpoint = checkpoint_bytes(config)
        self._weight_costs: dict[tuple[object, ...], WeightCost] = {}
        self._decode_steps = 0 if config.rl.engine.enabled else rollouts.decode_steps(config)
        self._serials = itertools.count()

    def best(self, gpus: int) -> Iterator[list[PeakMemory]]:
        """Yields the ranks of the fastest layout that fits for each shape, the fastest of them first."""
        searches = [_ShapeSearch(self._candidates(shape, gpus)) for shape in self.space.shapes(gpus)]
        heads = [(heapq.heappop(search.queue), search) for search in searches if search.queue]
        heapq.heapify(heads)
        while heads:
            candidate, search = heapq.heappop(heads)
            if isinstance(candidate, _Untimed):
                for timed in candidate.candidates:
                    heapq.heappush(search.queue, timed)
            elif peaks := self._try(candidate, search):
                yield peaks
                continue
            if search.queue and search.tries == 0:  # One last try.
                search.keep_only_smallest()
            if search.queue and search.tries >= 0:
                heapq.heappush(heads, (heapq.heappop(search.queue), search))

    def _try(self, candidate: _Candidate, search: _ShapeSearch) -> list[PeakMemory] | None:
        """Returns the candidate's ranks if it fits. If not, it notes in `search` what that says about the others."""
        if candidate.rough_bytes + search.errors.get(candidate.family, -math.inf) > self.hardware.usable_bytes:
            return None
        if any(map(candidate.samples_like, search.unfit)):
            return None
        config = candidate.config()
        if not is_valid(config):
            return None
        peaks = []
        for peak in peak_memories(config, self._conditions):
            if not (peak.fits(self.hardware) and peak.within_budget(self.hardware)):
                self._note_failure(candidate, search, peak)
                return None
            peaks.append(peak)
        return peaks

    def _note_failure(self, candidate: _Candidate, search: _ShapeSearch, too_full: PeakMemory) -> None:
        usable = self.hardware.usable_bytes
        training_peak = too_full.phases["training"].peak
        if training_peak <= usable < too_full.usage.peak:  # Only sampling or a teacher's pass does not fit.
            search.unfit.append(candidate)
        else:
            search.errors[candidate.family] = training_peak - candidate.rough_bytes
            search.tries -= 1

    def fewest(self) -> Config | None:
        """Returns the best layout on the fewest GPUs on which one fits: a part of a node, or whole nodes."""
        hardware = self.hardware
        node = self.hardware.gpus_per_node
        # Two lower bounds: the weights stay on the GPUs, and a whole checkpoint is in memory twice, as the state
        # and as its snapshot.
        least = max(
            weight_bytes(self.space.config) / hardware.usable_bytes,
            2 * self._checkpoint / (hardware.usable_bytes + hardware.usable_host_bytes / node),
        )
        counts = [n for n in self._gpu_counts(MOST_GPUS + 1) if n >= least]
        # The fixed degrees times a power of two have the most layouts. If none of those fits, the rest is not tried.
        keys = [f"parallel.{name}" for name in ("dp", "tp", "cp", "pp", "ep")]
        dp, tp, cp, pp, ep = (setting(self.space.config, key) if key in self._fixed else 1 for key in keys)
        step = math.lcm(ep, dp * tp * cp) * pp
        step = step if step < node else math.lcm(step, node)
        likely = [n for n in counts if n % step == 0 and (n // step).bit_count() == 1]
        found = self._first_that_fits(likely)
        if found is None:
            return None
        return self._first_that_fits(n for n in counts if n < world_size(found) and n not in likely) or found

    def most_below(self, gpus: int) -> Config | None:
        """Returns the best layout on the largest number of GPUs below `gpus` on which one fits."""
        return self._first_that_fits(reversed(self._gpu_counts(gpus)))

    def _gpu_counts(self, stop: int) -> list[int]:
        """Returns the sizes of a job below `stop`: parts of one node, and then whole nodes."""
        node = self.hardware.gpus_per_node
        return [*range(1, min(node, stop)), *range(node, stop, node)]

    def _first_that_fits(self, counts: Iterable[int]) -> Config | None:
        found = (peaks for n in counts for peaks in self._with_node_size(min(n, self.hardware.gpus_per_node)).best(n))
        return next((peaks[0].rank.config for peaks in found), None)

    def _with_node_size(self, gpus_per_node: int) -> Search:
        if gpus_per_node == self.hardware.gpus_per_node:
            return self
        hardware = replace(self.hardware, gpus_per_node=gpus_per_node)
        return Search(self.space.config, self._fixed, hardware, self._conditions)

    def _weight_cost(self, config: Config) -> WeightCost:
        """Returns the `WeightCost`, cached by the settings that it depends on."""
        parallel = config.parallel
        memory = config.memory
        key = (
            parallel.tp,
            (parallel.dp or 1) * parallel.cp,
            parallel.ep,
            parallel.replicas,
            parallel.sharding,
            parallel.balanced_experts,
            memory.optimizer,
            memory.gradients,
        )
        if key not in self._weight_costs:
            self._weight_costs[key] = WeightCost.of(config, self._conditions, self.hardware)
        return self._weight_costs[key]

    def _placements(self, shape: Config, limit: float, host_limit: float) -> list[_Placement]:
        """Returns the shape's placements whose weights alone are within the limits of a GPU and of its host memory."""
        pp = shape.parallel.pp
        found = []
        for config in self.space.placements(shape):
            cost = self._weight_cost(config)
            if cost.resident_bytes / pp + cost.buffer_bytes >= limit or cost.host_bytes / pp >= host_limit:
                continue
            if shape.rl.tasks and cost.resident_bytes + rollouts.cache_bytes(shape) >= limit:
                continue
            penalty = _penalty(
                config.memory.optimizer == "host",
                config.memory.gradients == "host",
                config.parallel.replicas > 1,
                config.parallel.sharding != "zero2",
            )
            found.append(_Placement(config, cost, penalty))
        return found

    def _candidates(self, shape: Config, gpus: int) -> list[_Candidate | _Untimed]:
        """Returns a heap of the shape's layouts that may fit by the rough estimate."""
        hardware = self.hardware
        limit = hardware.usable_bytes * _SLACK
        on_node = min(hardware.usable_host_bytes, hardware.host_budget_gib * GIB)
        host_limit = on_node / hardware.gpus_per_node - self._checkpoint / gpus - PROCESS_BYTES
        placements = self._placements(shape, limit, host_limit)
        batches = self.space.batches(shape) if placements else []
        found: list[_Candidate | _Untimed] = [
            each for batched in batches for each in self._combine(batched, placements, limit, host_limit)
        ]
        heapq.heapify(found)
        return found

    def _combine(
        self, batched: Config, placements: list[_Placement], limit: float, host_limit: float
    ) -> Iterator[_Untimed]:
        """Yields each combination of memory policies and schedule, with the placements that are within the limits."""
        phase = distinct_phases(batched)[0]
        conditions = self._conditions
        computes = [
            ComputeCost.of(batched.model_copy(update={"memory": policy}), phase, conditions, self.hardware)
            for policy in self._policies
        ]
        # A deferred weight gradient holds its matmul's input and its output's gradient, under any policy.
        deferred_bytes = max(compute.saved_bytes + compute.offloaded_bytes for compute in computes)
        penalties = [self._policy_penalty(compute) for compute in computes]
        frontiers: dict[bool, list[_Placement]] = {}  # Without the overlapped schedule, and with it.
        for scheduled in self.space.schedules(batched):
            pipeline = PipelineCost.of(scheduled, phase, conditions, self.hardware, run=False)
            schedule = scheduled.parallel.schedule
            overlapped = schedule == "overlapped"
            if overlapped not in frontiers:
                frontiers[overlapped] = self._pareto_frontier(placements, computes[0], pipeline)
            # Each stage keeps the buffer of its last reduction.
            buffers = (1 + scheduled.parallel.virtual_stages) / 2
            share = pipeline.layer_share
            frontier = frontiers[overlapped]
            sizes = [each.cost.resident_bytes * share + each.cost.buffer_bytes * buffers for each in frontier]
            for compute, policy_penalty in zip(computes, penalties, strict=True):
                activations = max(
                    pipeline.layers_in_flight * compute.saved_bytes, pipeline.layers_deferred * deferred_bytes
                )
                activations += (1 + overlapped / 2) * compute.working_bytes + compute.window_bytes
                activations += pipeline.residuals_in_flight * compute.residual_bytes
                host_room = host_limit - PINNED_OVERHEAD * pipeline.layers_in_flight * compute.offloaded_bytes
                fitting = [
                    (each, activations + size)
                    for each, size in zip(frontier, sizes, strict=True)
                    if activations + size <= limit and each.cost.host_bytes * share <= host_room
                ]
                if fitting:
                    penalty = policy_penalty * _penalty(schedule != "1f1b")
                    bound = self._seconds(compute, fitting[0][0].cost, pipeline) * penalty
                    yield _Untimed(bound, next(self._serials), self._timed(fitting, scheduled, compute, penalty))

    def _timed(
        self, placements: list[tuple[_Placement, float]], scheduled: Config, compute: ComputeCost, penalty: float
    ) -> Iterator[_Candidate]:
        """Yields a candidate for each of the `placements`, which come with their rough memory."""
        pipeline = PipelineCost.of(scheduled, distinct_phases(scheduled)[0], self._conditions, self.hardware)
        for (placed, weights, its_penalty), rough_bytes in placements:
            score = self._seconds(compute, weights, pipeline) * penalty * its_penalty
            yield _Candidate(score, next(self._serials), rough_bytes, compute.memory, placed, scheduled)

    def _seconds(self, compute: ComputeCost, weights: WeightCost, pipeline: PipelineCost) -> float:
        """Returns the time of a step. In RL, a layout that fetches weights in every pass does so for each token."""
        seconds = sum(step_seconds(compute, weights, pipeline, self._rates))
        return seconds + uneven_seconds(compute, weights, pipeline) + self._decode_steps * weights.fetch_seconds

    def _pareto_frontier(
        self, placements: list[_Placement], compute: ComputeCost, pipeline: PipelineCost
    ) -> list[_Placement]:
        """Returns the placements that need less of the GPU's memory, or of the host's, than every faster one."""
        frontier: list[tuple[_Placement, float]] = []
        for placement in sorted(placements, key=lambda one: self._seconds(compute, one.cost, pipeline) * one.penalty):
            cost = placement.cost
            size = cost.resident_bytes * pipeline.layer_share + cost.buffer_bytes
            if all(size < its_size or cost.host_bytes < faster.cost.host_bytes for faster, its_size in frontier):
                frontier.append((placement, size))
        return [placement for placement, _ in frontier]

    def _policy_penalty(self, compute: ComputeCost) -> float:
        memory = compute.memory
        rounding = rounding_penalty(self.space.config, rounds_activations(memory))
        return rounding * _penalty(compute.offloaded_bytes > 0, memory.dispatch == "keep")
