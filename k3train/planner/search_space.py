"""The values that a search tries for each setting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from k3train.config import Config
from k3train.config.memory import KINDS, MemoryConfig
from k3train.config.parallel_checks import is_valid, world_size
from k3train.config.phases import key_of
from k3train.planner.fit import distinct_stages

SEARCHED = (
    *(f"parallel.{name}" for name in ("dp", "tp", "cp", "pp", "ep", "virtual_stages", "schedule", "stage_layers")),
    *(f"parallel.{name}" for name in ("sharding", "replicas", "balanced_experts")),
    "train.micro_batch",
    *(f"memory.{name}" for name in MemoryConfig.model_fields),
)
_LIGHT = {"elementwise": "recompute"}
_LAYERS = {"residuals": "recompute", "vision": "recompute"}
_POLICIES: list[dict[str, Any]] = [
    {"dispatch": "keep"},
    {},
    _LIGHT,
    _LIGHT | {"experts": "recompute"},
    _LIGHT | {"activations": "fp8", "experts": "recompute"},
    _LIGHT | {"activations": "offload", "experts": "recompute"},
    _LIGHT | {"activations": "fp8_offload"},
    {"activations": "recompute", "residuals": "keep"},
    _LAYERS,
    _LAYERS | {"activations": "offload"},
]
_FEWEST_TOKENS, _MOST_TOKENS = 1024, 16384  # Of a micro-batch on a rank, where there is a choice.
_MOST_TP = 8
_RING = 256
_SAMPLING_RING = 64


def divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def setting(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


@dataclass(frozen=True)
class SearchSpace:
    """The keys in `fixed` keep the values that `config` has. `domain` GPUs share an NVLink."""

    config: Config
    fixed: frozenset[str]
    domain: int

    def _values(self, key: str, free: Iterable[Any]) -> list[Any]:
        return [setting(self.config, key)] if key in self.fixed else list(free)

    def _vary(self, config: Config, section: str, **free: Iterable[Any]) -> list[Config]:
        values = [self._values(f"{section}.{name}", each) for name, each in free.items()]
        return [config.replace(**{section: dict(zip(free, one, strict=True))}) for one in itertools.product(*values)]

    def shapes(self, gpus: int) -> list[Config]:
        """Each way to deal the GPUs to dp, tp, cp and pp, with all else at its plainest."""
        plain = self._vary(
            self.config, "parallel", ep=[1], virtual_stages=[1], replicas=[1], schedule=["1f1b"], stage_layers=[()]
        )
        config = self._vary(plain[0], "train", micro_batch=[1])[0]
        stages = distinct_stages(self.config)
        batch, length = (math.gcd(*(getattr(stage, name) for stage in stages)) for name in ("global_batch", "seq_len"))
        tps = self._values("parallel.tp", [n for n in divisors(self.domain) if n <= _MOST_TP])
        dps, found = [gpus] if config.rl.tasks else divisors(batch), []  # Rollouts are dealt to any number of ranks.
        for tp, dp in itertools.product(tps, self._values("parallel.dp", dps)):
            rest, left = divmod(gpus, tp * dp)
            for cp in () if left else self._values("parallel.cp", divisors(math.gcd(rest, length))):
                pp, left = divmod(rest, cp)
                if not left and pp <= config.model.num_hidden_layers and pp in self._values("parallel.pp", [pp]):
                    found.append(config.replace(parallel={"dp": dp, "tp": tp, "cp": cp, "pp": pp}))
        found = list(filter(is_valid, found))
        widths = [shape.parallel.tp * shape.parallel.cp for shape in found]
        widest = max(stages[0].seq_len // _FEWEST_TOKENS, 4 * min(widths, default=1), _MOST_TP)
        return [shape for shape, width in zip(found, widths, strict=True) if width <= widest]

    def states(self, shape: Config) -> list[Config]:
        """Where the weights, their gradients and the optimizer's state are."""
        p = shape.parallel
        degrees = divisors(math.gcd(shape.model.num_experts, world_size(shape) // p.pp))
        # The widest degrees hold least, and the widest within NVLink sends least over the network.
        degrees = sorted({*degrees[-3:], max(ep for ep in degrees if ep <= self.domain)})
        # One copy, or one for each NVLink domain, or as few as keep FSDP's rings short.
        holders = (p.dp or 1) * p.cp
        dp = p.dp or 1
        rings = holders, max(1, self.domain // p.tp), _SAMPLING_RING if shape.rl.tasks else _RING
        replicas = sorted({math.gcd(dp, max(1, holders // n)) for n in rings})
        return [
            placed
            for config in self._vary(
                shape, "parallel", ep=degrees, replicas=replicas, sharding=("zero1", "zero2", "zero3")
            )
            for balanced in self._vary(config, "parallel", balanced_experts={False, config.parallel.ep > 1})
            for kept in self._vary(balanced, "memory", optimizer=("device", "host"))
            for placed in self._vary(kept, "memory", gradients=dict.fromkeys(("device", kept.memory.optimizer)))
            if self.fixed or (placed.parallel.sharding, placed.memory.gradients) != ("zero1", "host")
        ]

    def batches(self, shape: Config) -> list[Config]:
        stage = distinct_stages(shape)[0]
        p = shape.parallel
        if key_of(shape, stage, "micro_batch") != "train.micro_batch":
            return [shape]
        tokens = stage.seq_len // (p.tp * p.cp)
        rows = divisors(stage.global_batch // (p.dp or 1))
        sizes = [n for n in rows if n * tokens <= _MOST_TOKENS]
        return self._vary(shape, "train", micro_batch=sorted({1, *sizes[-4:]}))

    def orders(self, batched: Config) -> list[Config]:
        if batched.parallel.pp == 1:
            return [batched] * is_valid(batched)
        options = self._vary(batched, "parallel", virtual_stages=(1, 2, 3, 4, 6), schedule=("1f1b", "zero_bubble"))
        return list(filter(is_valid, options))

    def policies(self) -> list[MemoryConfig]:
        """With ``memory.activations`` fixed, the kinds are left as they are."""
        memory = self.config.memory
        if "memory.activations" in self.fixed:
            return [memory]
        kept = {kind: getattr(memory, kind) for kind in KINDS if f"memory.{kind}" in self.fixed}
        unused = {} if self.config.model.vision else {"vision": None}
        return list(dict.fromkeys(MemoryConfig(**policy | unused | kept) for policy in _POLICIES))
