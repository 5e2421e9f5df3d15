"""The time of a whole step from its trace: model FLOPs utilization (MFU), and where the time goes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from k3train.config.flops import layer_flops, token_flops, tower_flops
from k3train.config.parallel_checks import world_size
from k3train.config.pipeline_split import stage_layers
from k3train.planner.activation_model.rank_memory import micro_batches
from k3train.planner.activation_model.weights import value_bytes
from k3train.planner.hardware import Hardware
from k3train.planner.trace import pricing
from k3train.planner.trace.copy_backlog import add_copy_backlog
from k3train.planner.trace.events import SETUP, UPDATE, Collective, Event, HostCopy, Kernel, RankTrace, StepTrace
from k3train.planner.trace.pipeline import finishing_time
from k3train.planner.trace.playback import play
from k3train.planner.trace.slots import kind_of, usual_predecessors

K = TypeVar("K")


class RankTime:
    """One pipeline rank's time in a whole step, without its waits for other stages.

    `kernels` and `waits` have the seconds of the passes, by kernel and by what was waited for. `update` is all else.
    """

    def __init__(self, step: StepTrace, trace: RankTrace, hardware: Hardware) -> None:
        count = micro_batches(step.config, step.phase)
        self.trace = trace
        kinds = [kind_of(slot, count) for slot in trace.slots if slot.passes]
        self.repeats = Counter(kinds)
        self.sections = play(trace, hardware)
        add_copy_backlog(self.sections, trace, usual_predecessors(kinds), hardware.rates.host)
        self.update = self.sections[SETUP].seconds + self.sections[UPDATE].seconds
        self.busy = 0.0
        self.slowdown = 0.0
        self.kernels: defaultdict[Kernel, float] = defaultdict(float)
        self.waits: defaultdict[HostCopy | Collective, float] = defaultdict(float)
        for kind, repeats in self.repeats.items():
            section = self.sections[kind]
            self.busy += repeats * section.seconds
            self.slowdown += repeats * section.slowdown
            for kernel, seconds in section.kernels.items():
                self.kernels[kernel] += repeats * seconds
            for awaited, seconds in section.waits.items():
                self.waits[awaited] += repeats * seconds
        self._hardware = hardware

    def events(self) -> Iterator[tuple[Event, int]]:
        """Yields the events of the timed sections, each with the number of times that it occurs in the step."""
        for label, events in self.trace.sections().items():
            repeats = 1 if isinstance(label, str) else self.repeats[label]
            yield from ((event, repeats) for event in events)

    def link_bytes(self) -> dict[str, int]:
        """Returns the bytes that the GPU sends over the network and NVLink, and copies to and from the host."""
        sizes = dict.fromkeys(("network", "nvlink", "to_host", "from_host"), 0)
        for event, repeats in self.events():
            if isinstance(event, HostCopy):
                sizes["to_host" if event.to_host else "from_host"] += repeats * event.bytes
            elif isinstance(event, Collective):
                by_link = pricing.link_bytes(event, self.trace.rank, self._hardware)
                for link in ("network", "nvlink"):
                    sizes[link] += repeats * by_link[link, "out"]
        return sizes


class StepTime:
    """The time of a step on `hardware`. The breakdown is that of the `busiest` pipeline rank.

    If only some ranks were traced, the pipeline cannot be run. `seconds` is then the busiest one's own time, and `mfu`
    that of its own layers in this time.
    """

    def __init__(self, step: StepTrace, hardware: Hardware) -> None:
        self.ranks = [RankTime(step, trace, hardware) for trace in step.ranks]
        self.busiest = max(self.ranks, key=lambda rank: rank.busy)
        self.update = max(rank.update for rank in self.ranks)  # Its collectives span all ranks.
        config = step.config
        self.complete = len(self.ranks) == config.parallel.pp
        passes = self.busiest.busy
        self.bubble = 0.0
        if self.complete and config.parallel.pp > 1:
            slots = [rank.trace.slots for rank in self.ranks]
            times = [rank.sections for rank in self.ranks]
            count = micro_batches(config, step.phase)
            self.bubble = finishing_time(slots, times, count, instant_sends=True) - passes
            passes = finishing_time(slots, times, count)
        self.stage_waits = passes - self.busiest.busy - self.bubble
        self.seconds = passes + self.update
        self.tokens = step.phase.global_batch * step.phase.seq_len
        flops = _flops_by_rank(step)
        per_token = sum(flops) if self.complete else len(flops) * flops[self.busiest.trace.pipeline_rank]
        peak = hardware.peak_flops(value_bytes(config)) * world_size(config)
        self.mfu = self.tokens * per_token / self.seconds / peak

    def summary(self) -> dict[str, Any]:
        """Returns the results as JSON values. The numbers under ``step_seconds_by_use`` add up to the step."""
        rank = self.busiest
        waits = grouped(rank.waits, lambda awaited: awaited.axis if isinstance(awaited, Collective) else "host")
        if self.stage_waits:
            waits["pp"] = waits.get("pp", 0.0) + self.stage_waits
        host_stalls = waits.pop("host", 0.0)
        return {
            "mfu": self.mfu,
            "step_seconds": self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
            "busiest_stage": rank.trace.pipeline_rank,
            "step_seconds_by_use": {
                "kernels": grouped(rank.kernels, pricing.category),
                "slowdown": rank.slowdown,
                "waits": waits,
                "offload_stalls": host_stalls,
                "bubble": self.bubble,
                "update": self.update,
            },
            "recomputation_seconds": sum(s for kernel, s in rank.kernels.items() if kernel.origin.part == "replay"),
            "link_bytes": rank.link_bytes(),
            "busy_seconds_by_stage": [one.busy for one in self.ranks],
        }


def grouped(seconds: Mapping[K, float], name_of: Callable[[K], str]) -> dict[str, float]:
    """Returns the sums of `seconds` by name, the largest first."""
    sums: defaultdict[str, float] = defaultdict(float)
    for key, value in seconds.items():
        sums[name_of(key)] += value
    return dict(sorted(sums.items(), key=lambda entry: -entry[1]))


def _flops_by_rank(step: StepTrace) -> list[float]:
    """Returns the model's FLOPs for one token, by pipeline rank. Recomputation does not count."""
    model = step.config.model
    length = step.phase.seq_len
    layers = layer_flops(model, length / 2, step.config.lora)
    layers[-1] += token_flops(model, length / 2, step.config.lora) - sum(layers)
    layers[0] += tower_flops(model, length, step.media_share, step.config.lora)
    stages = stage_layers(step.config)
    pp = step.config.parallel.pp
    return [sum(layers[layer] for stage in stages[rank::pp] for layer in stage) for rank in range(pp)]
