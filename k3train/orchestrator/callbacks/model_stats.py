"""Now and then, looks inside a step: each expert's load, what AttnRes reads at each depth, and the machines."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.model.backbone import DecoderLayer, FinalNorm, Sources
from k3train.model.layers import RMSNorm, Weight
from k3train.model.moe import Router
from k3train.parallel.parallelize import ParallelModel
from k3train.rundir.events import NvmlUnread
from k3train.rundir.model_stats import ModelStats, interval, write_reading
from k3train.rundir.reporter import RankReporter
from k3train.storage.timeouts import in_background

_TOKENS = 64  # Of each rank's first micro-batch, for AttnRes.
_GIB = 2**30


class Gauges:
    """It only watches, so a run is the same bit for bit without it. All ranks call `around` together."""

    def __init__(self, model: ParallelModel, link: RankReporter) -> None:
        self._model = model
        self._run = link.run
        self._world = model.mesh.world
        self._link = link
        self._has_warned = False
        self._process = psutil.Process()
        self._process.cpu_percent()
        self._writing: Future[None] | None = None

    def around(self, step: int, train_step: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The line of `train_step`, with the system's figures if this step is one that is looked into."""
        steps = self._model.config.train.steps
        if step not in (1, steps) and step % interval(steps):
            return train_step()
        with ExitStack() as hooks:
            probe = _Probe(self._model, hooks)
            line = train_step()
        load, weights = (self._world.all_reduce(table) for table in (probe.load, probe.weights))
        if self._world.rank == 0:
            self._write(_reading(step, load.cpu(), weights.cpu()), wait=step == steps)
        return line | self._system()

    def _write(self, reading: ModelStats, *, wait: bool) -> None:
        """A file system that is slow or full costs a reading, and no step."""
        if wait and self._writing:
            with suppress(TimeoutError):
                self._writing.exception(timeout=1)
        if self._writing is None or self._writing.done():
            self._writing = in_background(functools.partial(write_reading, self._run, reading))
        if wait:
            with suppress(TimeoutError):
                self._writing.exception(timeout=1)

    def _system(self) -> dict[str, float]:
        """The highest over the ranks."""
        device = self._model.mesh.device
        own = {
            "rank_memory_gib": self._process.memory_info().rss / _GIB,
            "host_memory_percent": psutil.virtual_memory().percent,
            "rank_cpu_percent": self._process.cpu_percent(),
        }
        if device.type == "cuda":
            own["gpu_memory_gib"] = torch.cuda.max_memory_allocated(device) / _GIB
            own["gpu_reserved_gib"] = torch.cuda.memory_reserved(device) / _GIB
            own["gpu_busy_percent"] = self._sensor(torch.cuda.utilization, device)
            own["gpu_celsius"] = self._sensor(torch.cuda.temperature, device)
        highest = self._world.all_max(torch.tensor(list(own.values()), device=device)).tolist()
        return {name: round(value, 3) for name, value in zip(own, highest, strict=True) if math.isfinite(value)}

    def _sensor(self, read: Callable[[torch.device], int], device: torch.device) -> float:
        """A reading by NVML, or one that is never the highest. The first failure is reported."""
        try:
            return float(read(device))
        except Exception as error:  # NVML may be missing, and has errors of its own.
            if not self._has_warned:
                self._has_warned = True
                reason = f"{type(error).__name__}: {error}"
                if self._world.rank == 0:
                    self._link.record(NvmlUnread(reason=reason))
                else:  # Thousands of events would bury the journal.
                    self._link.log(f"warning: NVML cannot be read: {reason}")
            return -math.inf


class _Probe:
    """Hooks that fill this rank's terms of two tables. The last column of `weights` counts the ranks in a row."""

    def __init__(self, model: ParallelModel, hooks: ExitStack) -> None:
        sizes = model.config.model
        device = model.mesh.device
        depth = sizes.num_hidden_layers
        self.load = torch.zeros(depth, sizes.num_experts, dtype=torch.long, device=device)
        self.weights = torch.zeros(2 * depth + 1, -(-depth // sizes.attn_res_block_size) + 2, device=device)
        self._seen: set[int] = set()
        self._sources: Sources = ()
        for name, layer in model.modules(DecoderLayer):
            if name.startswith("layers."):
                index = int(name.removeprefix("layers."))
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(self._before_attention, index)))
                after = functools.partial(self._before_mlp, index, layer)
                hooks.enter_context(layer.self_attn.register_forward_hook(after))
                if not layer.dense:
                    routed = functools.partial(self._after_router, index)
                    hooks.enter_context(layer.block_sparse_moe.gate.register_forward_hook(routed))
        for name, readout in model.modules(FinalNorm):
            if name == "readout":
                hooks.enter_context(readout.register_forward_pre_hook(functools.partial(self._before_output, depth)))

    def _after_router(self, index: int, router: Router, *_: Any) -> None:
        """The tally runs over the step's micro-batches, and is cleared before the step returns."""
        if router.tally:
            self.load[index] = router.tally.load

    def _before_attention(self, index: int, layer: DecoderLayer, arguments: tuple[Any, ...]) -> None:
        if 2 * index not in self._seen:
            self._sources = tuple(map(_few, arguments[0]))
            self._weigh(2 * index, self._sources, layer.self_attention_res_norm, layer.self_attention_res_proj)

    def _before_mlp(self, index: int, layer: DecoderLayer, _: Any, __: Any, output: Tensor) -> None:
        if 2 * index + 1 not in self._seen:
            running = _few(output) if layer.opens_block else self._sources[-1] + _few(output)
            self._weigh(2 * index + 1, (*layer.blocks(self._sources), running), layer.mlp_res_norm, layer.mlp_res_proj)

    def _before_output(self, depth: int, readout: FinalNorm, arguments: tuple[Any, ...]) -> None:
        if 2 * depth not in self._seen:
            sources = tuple(map(_few, arguments[0]))
            self._weigh(2 * depth, sources, readout.output_attn_res_norm, readout.output_attn_res_proj)

    @torch.no_grad()
    def _weigh(self, row: int, sources: Sources, norm: RMSNorm, query: Weight) -> None:
        self._seen.add(row)
        keys = F.rms_norm(torch.stack(sources), sources[0].shape[-1:], norm.weight.float(), norm.eps)
        shares = (keys @ query.weight[0].float()).softmax(0).mean(1)
        # A weight of 0 would read as a source that does not exist.
        self.weights[row, : len(sources)] = shares.nan_to_num(0).clamp(min=1e-6)
        self.weights[row, -1] = 1


def _few(x: Tensor) -> Tensor:
    tokens = x.detach().flatten(0, -2)
    return tokens[:: -(-len(tokens) // _TOKENS)].float()


def _reading(step: int, load: Tensor, weights: Tensor) -> ModelStats:
    layers = load.sum(1).nonzero()[:, 0]
    means = (weights[:, :-1] / weights[:, -1:].clamp(min=1)).tolist()
    rows = [[round(weight, 5) for weight in row if weight] for row in means]
    return ModelStats(step, layers.tolist(), load[layers].tolist(), rows)
