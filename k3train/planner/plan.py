"""Builds a plan: the best layouts for a config, as the plain values that ``k3 plan --json`` prints."""

from __future__ import annotations

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

from k3train.config import Config
from k3train.config.flops import parameters, token_flops, tower_flops
from k3train.config.memory import KINDS
from k3train.config.parallel_checks import check_layout, fit_to_ranks, world_size
from k3train.config.phases import PhaseSettings
from k3train.errors import InputError
from k3train.planner import fit
from k3train.planner.activation_model import rollouts
from k3train.planner.activation_model.rank_memory import micro_batches
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.activation_model.traffic import sharding_bytes, step_traffic
from k3train.planner.activation_model.usage import USES
from k3train.planner.activation_model.weights import value_bytes
from k3train.planner.budget import layout_budget, run_seconds
from k3train.planner.checkpoint_interval import LOCAL_COPIES, Reliability, checkpoint_bytes, saving_plan
from k3train.planner.costs import links
from k3train.planner.costs.compute import ComputeCost
from k3train.planner.costs.pipeline import PipelineCost
from k3train.planner.costs.step import IMBALANCE, StepSeconds, step_seconds, uneven_seconds
from k3train.planner.costs.weights import WeightCost
from k3train.planner.engines import EngineCost
from k3train.planner.hardware import GIB, Hardware
from k3train.planner.search import Search, rounding_penalty, rounds_activations
from k3train.planner.search_space import SEARCHED, divisors, setting

Values = dict[str, Any]
_SHAPE = ("dp", "tp", "cp", "pp")


@dataclass(frozen=True)
class Planner:
    """Plans one config on one kind of hardware.

    The keys in `fixed` are not searched. `hardware` describes a whole node, of which a job may use a part. Days
    and GPU-hours count the steps after `from_step`.
    """

    config: Config
    fixed: frozenset[str]
    hardware: Hardware
    conditions: Conditions
    reliability: Reliability
    from_step: int = 0

    def _hardware_for(self, gpus: int) -> Hardware:
        """Returns the hardware with as many GPUs in a node as a job of `gpus` uses. All its nodes use equally many."""
        return replace(self.hardware, gpus_per_node=max(n for n in divisors(gpus) if n <= self.hardware.gpus_per_node))

    def plan(self, gpus: int, top: int) -> tuple[Values, dict[str, Config | None]]:
        """Returns the plan for `gpus` GPUs, with up to `top` layouts.

        The second result has the configs of the "best" layout and of the "given" one, each None if there is no such
        layout.
        """
        counts = parameters(self.config.model)
        hardware = self._hardware_for(gpus)
        engines = self._engines(hardware)
        # The host's budget is only a preference.
        best = self._best(hardware, gpus, top) or self._best(_without_budget(hardware), gpus, top)
        found = [(self._describe(peaks), peaks[0].rank.config) for peaks in best]
        given: Config | None
        given_values = None
        fault = None
        try:
            given = fit_to_ranks(self.config, gpus, "--gpus")
            check_layout(given)
            given_values = self.describe(given)
        except InputError as error:
            given = None
            fault = str(error)
        found.sort(key=lambda entry: self._score(entry[0]))
        if given and given_values and given_values["fits"]:
            # The config's own layout can win, if it has a setting that the search does not try.
            is_best = not found or self._score(given_values) < self._score(found[0][0])
            if is_best:
                others = (entry for entry in found if any(entry[0][name] != given_values[name] for name in _SHAPE))
                found = [(given_values, given), *others][:top]
        # If nothing fits, the plan names the fewest GPUs that would do, and the most below `gpus` that would.
        fewest = None
        below = None
        if not found:
            search = Search(self.config, self.fixed, _without_budget(self.hardware), self.conditions)
            fewest = search.fewest()
            if fault and not fewest and not search.space.shapes(gpus):
                raise InputError(fault)
            below = search.most_below(gpus) if fewest and world_size(fewest) < gpus else None
        configs = {"best": found[0][1] if found else None, "given": given}
        return {
            "parameters": asdict(counts) | {"total": counts.total},
            "gpus": gpus,
            "nodes": gpus // hardware.gpus_per_node,
            "hardware": asdict(hardware) | {"usable_memory_gib": hardware.usable_bytes / GIB},
            "fixed": [key for key in SEARCHED if key in self.fixed],
            "engines": engines.describe() if engines else None,
            "layouts": [layout for layout, _ in found],
            "given": given_values,
            "given_fault": fault,
            "fewest_gpus": fewest and world_size(fewest),
            "fewest_gpus_layout": fewest and self.describe(fewest),
            "nearest_gpus": below and world_size(below),
            "nearest_gpus_layout": below and self.describe(below),
            "assumptions": {
                "device": "cuda" if self.conditions.gpu else "cpu",
                "forms": "triton" if self.conditions.triton else "torch",
                "media_share": self.conditions.media_share if self.config.model.vision else None,
                "share_of_peak_flops": hardware.rates.matmul / hardware.peak_flops(2),
                "rates": asdict(hardware.rates),
                "expert_imbalance": IMBALANCE,
                **asdict(self.reliability),
            },
        }, configs

    def _engines(self, hardware: Hardware) -> EngineCost | None:
        return EngineCost.of(self.config, hardware, self.reliability.storage_bandwidth)

    def _best(self, hardware: Hardware, gpus: int, top: int) -> list[list[fit.PeakMemory]]:
        return list(itertools.islice(Search(self.config, self.fixed, hardware, self.conditions).best(gpus), top))

    def _score(self, layout: Values) -> float:
        """Returns the time by which layouts are ranked: training with uneven routing and RL's fetches, penalized."""
        sampled = layout["rollouts"]
        fetching = sampled["max_new_tokens"] * sampled["fetching_seconds"] if sampled else 0
        seconds: float = layout["training_seconds"] + layout["uneven_routing_seconds"] + fetching
        return seconds * rounding_penalty(self.config, layout["rounds_activations"])

    def describe(self, config: Config) -> Values:
        """Returns one layout's settings, memory, traffic, step time and checkpoints, as a plan lists them."""
        conditions = replace(self.conditions, ranks_per_node=self._hardware_for(world_size(config)).gpus_per_node)
        return self._describe(list(fit.peak_memories(config, conditions)))

    def _describe(self, peaks: list[fit.PeakMemory]) -> Values:
        """Describes the layout whose pipeline ranks have these `peaks`."""
        peaks = sorted(peaks, key=lambda peak: peak.rank.number)
        config = peaks[0].rank.config
        conditions = peaks[0].rank.sizes.conditions
        parallel = config.parallel
        hardware = self._hardware_for(world_size(config))
        phase = fit.distinct_phases(config)[0]
        stages = [self._describe_rank(peak, hardware) for peak in peaks]
        compute = ComputeCost.of(config, phase, conditions, hardware)
        weights = WeightCost.of(config, conditions, hardware)
        pipeline = PipelineCost.of(config, phase, conditions, hardware)
        estimates = {_shape(phase): step_seconds(compute, weights, pipeline, hardware.rates)}
        spent = estimates[_shape(phase)]._asdict()
        training = sum(spent.values())
        engines = self._engines(hardware)
        engine_gpus = engines.held_gpus if engines else 0
        spent |= engines.added_seconds(training) if engines else {}
        seconds = sum(spent.values())
        tokens = phase.global_batch * phase.seq_len
        flops = token_flops(config.model, phase.seq_len / 2, config.lora)
        flops += tower_flops(config.model, phase.seq_len, self.conditions.media_share, config.lora)
        fullest = max(peaks, key=lambda peak: sum(peak.host().values()))
        shard = max(peak.shard for peak in peaks)
        host = {use: size * hardware.gpus_per_node / GIB for use, size in fullest.host().items()}
        saving = saving_plan(config, hardware, self.reliability, shard, seconds)

        def step_of(other: PhaseSettings) -> StepSeconds:
            if _shape(other) not in estimates:
                passes = ComputeCost.of(config, other, conditions, hardware)
                schedule = PipelineCost.of(config, other, conditions, hardware)
                estimates[_shape(other)] = step_seconds(passes, weights, schedule, hardware.rates)
            return estimates[_shape(other)]

        whole_run = run_seconds(config, self.from_step, step_of)
        whole_run += (seconds - training) * (config.train.steps - self.from_step)
        goodput = saving["configured_goodput"] or saving["goodput"] or 1
        return {
            **{name: getattr(parallel, name) for name in ("dp", "tp", "cp", "pp", "ep", "virtual_stages", "schedule")},
            **{name: getattr(parallel, name) for name in ("sharding", "replicas", "balanced_experts")},
            "seq_len": phase.seq_len,
            "global_batch": phase.global_batch,
            "micro_batch": phase.micro_batch,
            "micro_batches": micro_batches(config, phase),
            "memory": config.memory.model_dump() | {kind: config.memory.policy(kind) for kind in KINDS},
            "rounds_activations": rounds_activations(config.memory),
            "fits": all(peak.fits(hardware) for peak in peaks),
            "peak_memory_gib": max(entry["peak_memory_gib"] for entry in stages),
            "stages": stages,
            "rollouts": _describe_rollouts(peaks[0], weights) if config.rl.tasks else None,
            "host_memory_gib": sum(host.values()),
            "host_memory_gib_by_use": host,
            "local_disk_bytes": LOCAL_COPIES * shard * hardware.gpus_per_node,
            "traffic": max(
                (entry["traffic"] for entry in stages), key=lambda axes: sum(a["bytes"] for a in axes.values())
            ),
            "step_seconds": seconds,
            "training_seconds": training,
            "step_seconds_by_use": spent,
            "uneven_routing_seconds": uneven_seconds(compute, weights, pipeline),
            "bubble": spent["bubble"] / training,
            "tokens_per_second": tokens / seconds,
            "mfu": tokens * flops / training / (hardware.peak_flops(value_bytes(config)) * world_size(config)),
            "checkpoint_bytes": checkpoint_bytes(config),
            "checkpoint_bytes_per_node": checkpoint_bytes(config) * hardware.gpus_per_node / world_size(config),
            "saving": saving,
            "goodput": saving["goodput"],
            **layout_budget(config, hardware, whole_run, goodput, engine_gpus),
            "overrides": self._overrides(config, hardware),
        }

    def _describe_rank(self, peak: fit.PeakMemory, hardware: Hardware) -> Values:
        """Returns one pipeline rank's layers, peak memory and traffic."""
        rank = peak.rank
        config = peak.rank.config
        sent = step_traffic(rank)
        count = micro_batches(config, rank.phase)
        network = {axis: sent[axis] * share for axis, share in links.network_shares(config, hardware).items()} | {
            "ep": sent["ep"] * links.expert_share(rank, hardware),
            "optimizer": sent["optimizer"] * links.optimizer_share(config, hardware, peak.rank.units),
            "dp": 0.0,
        }
        for unit, copies in rank.units.items():
            fsdp = sharding_bytes(config, unit)
            is_experts = unit.kind == "experts"
            shard_share, replica_share = links.sharding_shares(config, hardware, unit.sharding, experts=is_experts)
            among_shards = fsdp.per_micro_batch * count + fsdp.per_step
            network["dp"] += copies * (among_shards * shard_share + fsdp.among_replicas * replica_share)
        return {
            "stage": rank.number,
            "layers": [[rank.ranges[index].start, rank.ranges[index].stop - 1] for index in rank.passes],
            "seq_len": rank.phase.seq_len,
            "peak_memory_gib": peak.usage.peak / GIB,
            "peak_memory_gib_by_use": {
                use: max(0, size) / GIB for use, size in zip(USES, peak.usage.at_peak, strict=True)
            },
            "traffic": {
                axis: {
                    "bytes": round(size),
                    "nvlink_bytes": round(size - network[axis]),
                    "network_bytes": round(network[axis]),
                }
                for axis, size in sent.items()
            },
        }

    def _overrides(self, layout: Config, hardware: Hardware) -> list[str]:
        """Returns the ``key=value`` overrides that turn the config into the layout, on the nodes that it needs."""
        degrees = [f"parallel.{name}" for name in ("dp", "tp", "cp", "pp", "ep")]
        changed = [key for key in SEARCHED if key in degrees or setting(layout, key) != setting(self.config, key)]
        values = {key: setting(layout, key) for key in changed}
        slurm = self.config.slurm
        per_node = hardware.gpus_per_node
        values["slurm.nodes"] = world_size(layout) // per_node
        if self.conditions.gpu and not slurm.gres_gpus and slurm.gpus_per_node != per_node:
            values["slurm.gpus_per_node"] = per_node
        gpus = slurm.gres_gpus or values.get("slurm.gpus_per_node", slurm.gpus_per_node)
        if (slurm.ranks_per_node or gpus or 1) != per_node:
            values["slurm.ranks_per_node"] = per_node
        return [f"{key}={_as_override_text(value)}" for key, value in values.items()]


def _shape(phase: PhaseSettings) -> tuple[int, int, int, bool]:
    """Returns the settings of a training phase on which its step time depends."""
    return phase.seq_len, phase.micro_batch, phase.global_batch, phase.qat


def _without_budget(hardware: Hardware) -> Hardware:
    return replace(hardware, host_budget_gib=hardware.host_memory_gib)


def _describe_rollouts(peak: fit.PeakMemory, weights: WeightCost) -> Values:
    config = peak.rank.config
    return {
        "sequences": rollouts.sequences(config),
        "cache_gib": rollouts.cache_bytes(config) / GIB,
        "peak_memory_gib_by_phase": {name: usage.peak / GIB for name, usage in peak.phases.items()},
        "max_new_tokens": rollouts.decode_steps(config),
        "fetching_seconds": 0.0 if config.rl.engine.enabled else weights.fetch_seconds,
    }


def _as_override_text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(str, value))}]"
    return "null" if value is None else str(value).lower()
