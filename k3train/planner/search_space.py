"""The values that the layout search tries for each setting.

A layout is chosen in five parts: its *shape* (dp, tp, cp and pp), the *placement* of its weights, its micro-batch size,
its pipeline schedule, and its memory policies.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from k3train.config import Config
from k3train.config.memory import KINDS, MemoryConfig
from k3train.config.parallel_checks import is_valid, world_size
from k3train.config.phases import key_of, segments_of
from k3train.planner.fit import distinct_phases

# The config keys that a search may change.
SEARCHED = (
    *(f"parallel.{name}" for name in ("dp", "tp", "cp", "pp", "ep", "virtual_stages", "schedule", "stage_layers")),
    *(f"parallel.{name}" for name in ("sharding", "replicas", "balanced_experts")),
    "train.micro_batch",
    *(f"memory.{name}" for name in MemoryConfig.model_fields),
)
_CHEAP_RECOMPUTE = {"elementwise": "recompute"}
_FULL_RECOMPUTE = {"residuals": "recompute", "vision": "recompute"}
# The sets of memory policies that are tried, roughly from the fastest to the smallest.
_POLICIES: list[dict[str, Any]] = [
    {"dispatch": "keep"},
    {},
    _CHEAP_RECOMPUTE,
    _CHEAP_RECOMPUTE | {"activations": "fp8"},
    _CHEAP_RECOMPUTE | {"experts": "recompute"},
    _CHEAP_RECOMPUTE | {"activations": "fp8", "experts": "recompute"},
    _CHEAP_RECOMPUTE | {"activations": "offload"},
    _CHEAP_RECOMPUTE | {"activations": "offload", "experts": "recompute"},
    _CHEAP_RECOMPUTE | {"activations": "fp8_offload", "residuals": "fp8", "feed_forward": "fp8"},
    _CHEAP_RECOMPUTE | {"activations": "fp8_offload"},
    _CHEAP_RECOMPUTE | {"activations": "fp8_offload", "experts": "recompute"},
    {"activations": "recompute", "residuals": "keep"},
    {"activations": "recompute", "residuals": "offload", "mla": "offload"},  # Attention is not replayed.
    _FULL_RECOMPUTE,
    _FULL_RECOMPUTE | {"activations": "offload"},
]
_WINDOWS = (2, 5, 7)  # The default, about one layer's sublayers, and half as many again.
# The range of the tokens of a micro-batch on one rank, where there is a choice.
_FEWEST_TOKENS = 1024
_MOST_TOKENS = 16384
_MOST_TP = 8
# The longest FSDP ring that hybrid sharding aims at. The built-in sampler gathers for each token, and wants less.
_RING = 256
_SAMPLING_RING = 64


def divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def setting(config: Config, key: str) -> Any:
    """Returns the value of a key of the form ``section.name``."""
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


@dataclass(frozen=True)
class SearchSpace:
    """Lists the choices for each part of a layout, as variants of `config`.

    The keys in `fixed` keep their values. `domain` is the number of GPUs in an NVLink domain.
    """

    config: Config
    fixed: frozenset[str]
    domain: int

    def _values(self, key: str, free: Iterable[Any]) -> list[Any]:
        """Returns the values to try for a key: the config's own if it is fixed, and else `free`."""
        return [setting(self.config, key)] if key in self.fixed else list(free)

    def _combinations(self, config: Config, section: str, **free: Iterable[Any]) -> list[Config]:
        """Returns `config` with each combination of values for the given keys of one section."""
        values = [self._values(f"{section}.{name}", each) for name, each in free.items()]
        return [config.replace(**{section: dict(zip(free, one, strict=True))}) for one in itertools.product(*values)]

    def shapes(self, gpus: int) -> list[Config]:
        """Returns each valid way to divide the GPUs among dp, tp, cp and pp, with the simplest other settings."""
        plain = self._combinations(
            self.config, "parallel", ep=[1], virtual_stages=[1], replicas=[1], schedule=["1f1b"], stage_layers=[()]
        )
        config = self._combinations(plain[0], "train", micro_batch=[1])[0]
        phases = distinct_phases(self.config)
        batch = math.gcd(*(segment.global_batch for segment in segments_of(self.config)))
        length = math.gcd(*(phase.seq_len for phase in phases))
        tps = self._values("parallel.tp", [n for n in divisors(self.domain) if n <= _MOST_TP])
        dps = divisors(batch)
        if config.rl.tasks:  # Rollouts can be shared among any number of ranks. The built-in sampler needs dp alone.
            dps = divisors(gpus) if config.rl.engine.enabled else [gpus]
        found = []
        for tp, dp in itertools.product(tps, self._values("parallel.dp", dps)):
            if gpus % (tp * dp):
                continue
            rest = gpus // (tp * dp)
            for cp in self._values("parallel.cp", divisors(math.gcd(rest, length))):
                pp, remainder = divmod(rest, cp)
                if not remainder and pp <= config.model.num_hidden_layers and pp in self._values("parallel.pp", [pp]):
                    found.append(config.replace(parallel={"dp": dp, "tp": tp, "cp": cp, "pp": pp}))
        found = list(filter(is_valid, found))
        # Drop the shapes that spread a sequence over so many ranks that each has too few tokens.
        widths = [shape.parallel.tp * shape.parallel.cp for shape in found]
        widest = max(phases[0].seq_len // _FEWEST_TOKENS, 4 * min(widths, default=1), _MOST_TP)
        return [shape for shape, width in zip(found, widths, strict=True) if width <= widest]

    def placements(self, shape: Config) -> list[Config]:
        """Returns the shape with each way to place the weights, their gradients and the optimizer state."""
        parallel = shape.parallel
        degrees = divisors(math.gcd(shape.model.num_experts, world_size(shape) // parallel.pp))
        # The largest values of ep need the least memory, and those of a few NVLink domains send least over the network.
        near = (max(ep for ep in degrees if ep <= domains * self.domain) for domains in (1, 2, 4))
        degrees = sorted({*degrees[-3:], *near})
        # Try one replica, one for each NVLink domain, and as few as keep FSDP's rings short.
        holders = (parallel.dp or 1) * parallel.cp
        dp = parallel.dp or 1
        samples = shape.rl.tasks and not shape.rl.engine.enabled
        rings = holders, max(1, self.domain // parallel.tp), _SAMPLING_RING if samples else _RING
        replicas = sorted({math.gcd(dp, max(1, holders // n)) for n in rings})
        return [
            placed
            for config in self._combinations(
                shape, "parallel", ep=degrees, replicas=replicas, sharding=("zero1", "zero2", "zero3")
            )
            for balanced in self._combinations(config, "parallel", balanced_experts={False, config.parallel.ep > 1})
            for kept in self._combinations(balanced, "memory", optimizer=("device", "host"))
            # Gradients go to the host only if the optimizer state is there.
            for placed in self._combinations(kept, "memory", gradients=dict.fromkeys(("device", kept.memory.optimizer)))
            if self.fixed or (placed.parallel.sharding, placed.memory.gradients) != ("zero1", "host")
        ]

    def batches(self, shape: Config) -> list[Config]:
        """Returns the shape with each micro-batch size to try. A phase that sets its own leaves no choice."""
        phase = distinct_phases(shape)[0]
        parallel = shape.parallel
        if key_of(shape, phase, "micro_batch") != "train.micro_batch":
            return [shape]
        tokens = phase.seq_len // (parallel.tp * parallel.cp)
        batches = (segment.global_batch for segment in segments_of(shape) if segment.index == phase.index)
        possible = divisors(math.gcd(*batches) // (parallel.dp or 1))
        sizes = [n for n in possible if n * tokens <= _MOST_TOKENS]
        return self._combinations(shape, "train", micro_batch=sorted({1, *sizes[-4:]}))

    def schedules(self, batched: Config) -> list[Config]:
        """Returns the config with each valid pipeline schedule and number of virtual stages."""
        has_pipeline = batched.parallel.pp > 1
        virtual_stages = (1, 2, 3, 4, 6) if has_pipeline else (1,)
        schedules = ["1f1b", *["zero_bubble"] * has_pipeline, "overlapped"]
        options = self._combinations(batched, "parallel", virtual_stages=virtual_stages, schedule=schedules)
        return list(filter(is_valid, options))

    def policies(self) -> list[MemoryConfig]:
        """Returns the memory policies to try: the config's, and others unless ``memory.activations`` is fixed."""
        memory = self.config.memory
        policies = [MemoryConfig(**{name: getattr(memory, name) for name in ("activations", *KINDS)})]
        if "memory.activations" not in self.fixed:
            kept = {kind: getattr(memory, kind) for kind in KINDS if f"memory.{kind}" in self.fixed}
            unused = {} if self.config.model.vision else {"vision": None}
            policies = [*(MemoryConfig(**policy | unused | kept) for policy in _POLICIES), *policies]
        return [
            policy.model_copy(update={"offload_window": window})
            for policy in dict.fromkeys(policies)
            for window in self._values("memory.offload_window", _WINDOWS if offloads(policy) else _WINDOWS[:1])
        ]


def offloads(memory: MemoryConfig) -> bool:
    """Whether any activation waits on the host."""
    return any("offload" in policy for policy in (memory.activations, *map(memory.policy, KINDS)))
