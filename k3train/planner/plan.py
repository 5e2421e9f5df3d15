"""A plan as plain values: what ``k3 plan --json`` prints."""

from __future__ import annotations

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

from k3train.config import Config
from k3train.config.flops import parameters, token_flops, tower_flops
from k3train.config.memory import KINDS
from k3train.config.parallel_checks import check_layout, fit_to_ranks, world_size
from k3train.errors import InputError
from k3train.planner import costs, fit
from k3train.planner.activation_model import rollouts
from k3train.planner.activation_model.rank_memory import micro_batches
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.activation_model.traffic import sharding_bytes, step_traffic
from k3train.planner.activation_model.usage import USES
from k3train.planner.activation_model.weights import value_bytes
from k3train.planner.checkpoint_interval import LOCAL_COPIES, Reliability, checkpoint_bytes, saving_plan
from k3train.planner.hardware import GIB, Hardware
from k3train.planner.search import ROUNDING, Search, rounds_activations
from k3train.planner.search_space import SEARCHED, divisors, setting

Values = dict[str, Any]


@dataclass(frozen=True)
class Planner:
    """The keys in `fixed` are not searched. `hardware` has whole nodes, of which a job may use a part."""

    config: Config
    fixed: frozenset[str]
    hardware: Hardware
    conditions: Conditions
    reliability: Reliability

    def _nodes_for(self, gpus: int) -> Hardware:
        """Every node of a job has as many ranks."""
        return replace(self.hardware, gpus_per_node=max(n for n in divisors(gpus) if n <= self.hardware.gpus_per_node))

    def plan(self, gpus: int, most: int) -> tuple[Values, dict[str, Config | None]]:
        """Also gives the configs of the best layout and of the given one, where there are such."""
        counts = parameters(self.config.model)
        hardware = self._nodes_for(gpus)
        search = Search(self.config, self.fixed, hardware, self.conditions)
        found = [(self.describe(config), config) for config in itertools.islice(search.best(gpus), most)]
        given = own = fault = fewest = below = None
        try:
            check_layout(given := fit_to_ranks(self.config, gpus, "--gpus"))
            own = self.describe(given)
        except InputError as error:
            given = None
            fault = str(error)
        found.sort(key=lambda entry: _score(entry[0]))
        if given and own and own["fits"] and (not found or _score(own) < 0.99 * _score(found[0][0])):
            found = [(own, given), *found][:most]  # It has a setting that the search does not try.
        if not found:
            search = Search(self.config, self.fixed, self.hardware, self.conditions)
            fewest = search.fewest()
            if fault and not fewest and not search.choices.shapes(gpus):
                raise InputError(fault)
            below = search.most_below(gpus) if fewest and world_size(fewest) < gpus else None
        configs = {"best": found[0][1] if found else None, "given": given}
        return {
            "parameters": asdict(counts) | {"total": counts.total},
            "gpus": gpus,
            "nodes": gpus // hardware.gpus_per_node,
            "hardware": asdict(hardware) | {"usable_memory_gib": hardware.usable_bytes / GIB},
            "fixed": [key for key in SEARCHED if key in self.fixed],
            "layouts": [layout for layout, _ in found],
            "given": own,
            "given_fault": fault,
            "fewest_gpus": fewest and world_size(fewest),
            "fewest_gpus_layout": fewest and self.describe(fewest),
            "nearest_gpus": below and world_size(below),
            "nearest_gpus_layout": below and self.describe(below),
            "assumptions": {
                "device": "cuda" if self.conditions.gpu else "cpu",
                "forms": "triton" if self.conditions.triton else "torch",
                "media_share": self.conditions.media_share if self.config.model.vision else None,
                "share_of_peak_flops": costs.ARITHMETIC,
                "share_of_peak_bandwidth": costs.BANDWIDTH,
                "expert_imbalance": costs.IMBALANCE,
                **asdict(self.reliability),
            },
        }, configs

    def describe(self, config: Config) -> Values:
        p = config.parallel
        hardware = self._nodes_for(world_size(config))
        loads = sorted(fit.loads(config, self.conditions), key=lambda load: load.rank.number)
        stage = fit.distinct_stages(config)[0]
        stages = [self._stage(load, hardware) for load in loads]
        work = costs.ComputeCost.of(config, stage, self.conditions, hardware)
        state = costs.WeightCost.of(config, hardware)
        spent = costs.step_seconds(work, state, costs.PipelineCost.of(config, stage, hardware))
        seconds = sum(spent.values())
        tokens = stage.global_batch * stage.seq_len
        flops = token_flops(config.model, stage.seq_len / 2) + tower_flops(
            config.model, stage.seq_len, self.conditions.media_share
        )
        fullest = max(loads, key=lambda load: sum(load.host().values()))
        shard = max(load.shard for load in loads)
        host = {use: size * hardware.gpus_per_node / GIB for use, size in fullest.host().items()}
        saving = saving_plan(config, hardware, self.reliability, shard, seconds)
        return {
            **{name: getattr(p, name) for name in ("dp", "tp", "cp", "pp", "ep", "virtual_stages", "schedule")},
            **{name: getattr(p, name) for name in ("sharding", "replicas", "balanced_experts")},
            "seq_len": stage.seq_len,
            "global_batch": stage.global_batch,
            "micro_batch": stage.micro_batch,
            "micro_batches": micro_batches(config, stage),
            "memory": config.memory.model_dump() | {kind: config.memory.policy(kind) for kind in KINDS},
            "rounds_activations": rounds_activations(config.memory),
            "fits": all(load.fits(hardware) for load in loads),
            "peak_memory_gib": max(entry["peak_memory_gib"] for entry in stages),
            "stages": stages,
            "rollouts": _rollouts(loads[0], state) if config.rl.tasks else None,
            "host_memory_gib": sum(host.values()),
            "host_memory_gib_by_use": host,
            "local_disk_bytes": LOCAL_COPIES * shard * hardware.gpus_per_node,
            "traffic": max(
                (entry["traffic"] for entry in stages), key=lambda axes: sum(a["bytes"] for a in axes.values())
            ),
            "step_seconds": seconds,
            "step_seconds_by_use": spent,
            "bubble": spent["bubble"] / seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": tokens * flops / seconds / (costs.flop_rate(hardware, value_bytes(config)) * world_size(config)),
            "checkpoint_bytes": checkpoint_bytes(config),
            "checkpoint_bytes_per_node": checkpoint_bytes(config) * hardware.gpus_per_node / world_size(config),
            "saving": saving,
            "goodput": saving["goodput"],
            "overrides": self._overrides(config, hardware),
        }

    def _stage(self, load: fit.PeakMemory, hardware: Hardware) -> Values:
        rank = load.rank
        config = load.rank.config
        sent = step_traffic(rank)
        count = micro_batches(config, rank.stage)
        network = {axis: sent[axis] * share for axis, share in costs.network_shares(config, hardware).items()} | {
            "optimizer": sent["optimizer"] * costs.optimizer_share(config, hardware, load.rank.units),
            "dp": 0.0,
        }
        for unit, copies in rank.units.items():
            each_time, once, replicas = sharding_bytes(config, unit)
            shares = costs.sharding_shares(config, hardware, unit.sharding, experts=unit.kind == "experts")
            network["dp"] += copies * ((each_time * count + once) * shares[0] + replicas * shares[1])
        return {
            "stage": rank.number,
            "layers": [[rank.ranges[index].start, rank.ranges[index].stop - 1] for index in rank.passes],
            "seq_len": rank.stage.seq_len,
            "peak_memory_gib": load.usage.peak / GIB,
            "peak_memory_gib_by_use": {
                use: max(0, size) / GIB for use, size in zip(USES, load.usage.at_peak, strict=True)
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
        """What turns the config into the layout, on its nodes."""
        degrees = [f"parallel.{name}" for name in ("dp", "tp", "cp", "pp", "ep")]
        changed = [key for key in SEARCHED if key in degrees or setting(layout, key) != setting(self.config, key)]
        values = {key: setting(layout, key) for key in changed}
        slurm = self.config.slurm
        each = hardware.gpus_per_node
        values["slurm.nodes"] = world_size(layout) // each
        if self.conditions.gpu and not slurm.gres_gpus and slurm.gpus_per_node != each:
            values["slurm.gpus_per_node"] = each
        gpus = slurm.gres_gpus or values.get("slurm.gpus_per_node", slurm.gpus_per_node)
        if (slurm.ranks_per_node or gpus or 1) != each:
            values["slurm.ranks_per_node"] = each
        return [f"{key}={_written(value)}" for key, value in values.items()]


def _rollouts(load: fit.PeakMemory, state: costs.WeightCost) -> Values:
    config = load.rank.config
    return {
        "sequences": rollouts.sequences(config),
        "cache_gib": rollouts.cache_bytes(config) / GIB,
        "peak_memory_gib_by_phase": {name: usage.peak / GIB for name, usage in load.phases.items()},
        "max_new_tokens": rollouts.ticks(config),
        "fetching_seconds": state.fetching,
    }


def _score(layout: Values) -> float:
    sampled = layout["rollouts"]
    fetching = sampled["max_new_tokens"] * sampled["fetching_seconds"] if sampled else 0
    return (layout["step_seconds"] + fetching) * (1 + ROUNDING * layout["rounds_activations"])


def _written(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(str, value))}]"
    return "null" if value is None else str(value).lower()
