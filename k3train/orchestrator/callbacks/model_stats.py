"""Records, in some steps, each expert's load and the weights with which AttnRes mixes its blocks at each depth.

With Attention Residuals (AttnRes), a sublayer's input is a softmax-weighted mix of *sources*: the token embeddings, and
the summed outputs of each block of layers so far.
"""

from __future__ import annotations

import functools
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.model.backbone import DecoderLayer, FinalNorm, ResidualBlocks
from k3train.model.layers import RMSNorm, Weight
from k3train.model.moe import Router
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.parallel.parallelize import ParallelModel
from k3train.rundir import RunDir
from k3train.rundir.model_stats import ModelStats, interval, write_model_stats
from k3train.storage.timeouts import in_background

_SAMPLED_TOKENS = 64  # The AttnRes weights are averaged over this many tokens of each rank's first micro-batch.
_LAST_WRITE_TIMEOUT_SECONDS = 1.0


def is_stats_step(step: int, last_step: int) -> bool:
    """Returns whether statistics are taken in `step`: in the first, in the last, and at regular steps between."""
    return step in (1, last_step) or step % interval(last_step) == 0


class ModelStatsCallback(Callback):
    """Collects `ModelStats` through forward hooks, and has rank 0 write them. The hooks change no result."""

    def __init__(self) -> None:
        self._hooks = ExitStack()
        self._collector: _StatsCollector | None = None
        self._write: Future[None] | None = None

    def pre_step(self, trainer: TrainerView) -> None:
        if is_stats_step(trainer.step, trainer.config.train.steps):
            self._collector = _StatsCollector(trainer.model, self._hooks)

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        if self._collector is None:
            return
        self._hooks.close()
        load = trainer.mesh.world.all_reduce(self._collector.load)
        weights = trainer.mesh.world.all_reduce(self._collector.weights)
        self._collector = None
        if trainer.rank != 0:
            return
        stats = _stats_from_tables(trainer.step, load.cpu(), weights.cpu())
        is_last_step = trainer.step == trainer.config.train.steps
        if is_last_step:
            self._wait_for_write()
        self._start_write(trainer.reporter.run, stats)
        if is_last_step:
            self._wait_for_write()

    def close(self) -> None:
        self._hooks.close()

    def _start_write(self, run: RunDir, stats: ModelStats) -> None:
        """Writes in the background, or not at all while an earlier write lasts. A slow disk thus delays no step."""
        if self._write is None or self._write.done():
            self._write = in_background(functools.partial(write_model_stats, run, stats))

    def _wait_for_write(self) -> None:
        if self._write is not None:
            wait([self._write], _LAST_WRITE_TIMEOUT_SECONDS)


class _StatsCollector:
    """Forward hooks that fill this rank's part of two tables, which are then summed over all ranks.

    `load` is [layers, experts]: the tokens routed to each expert. `weights` is [2·layers + 1, blocks + 2], with a row
    for each AttnRes mix: before each attention, before each MLP, and before the output. It has a column for the
    embeddings and one for each block, and its last column counts the ranks that have filled the row.
    """

    def __init__(self, model: ParallelModel, hooks: ExitStack) -> None:
        sizes = model.config.model
        device = model.mesh.device
        depth = sizes.num_hidden_layers
        self.load = torch.zeros(depth, sizes.num_experts, dtype=torch.long, device=device)
        self.weights = torch.zeros(2 * depth + 1, -(-depth // sizes.attn_res_block_size) + 2, device=device)
        self._seen: set[int] = set()
        self._sources: ResidualBlocks = ()
        for name, layer in model.modules(DecoderLayer):
            if name.startswith("layers."):
                index = int(name.removeprefix("layers."))
                if sizes.attn_res:
                    before = functools.partial(self._before_attention, index)
                    hooks.enter_context(layer.register_forward_pre_hook(before))
                    after = functools.partial(self._before_mlp, index, layer)
                    hooks.enter_context(layer.self_attn.register_forward_hook(after))
                if not layer.dense:
                    routed = functools.partial(self._after_router, index)
                    hooks.enter_context(layer.block_sparse_moe.gate.register_forward_hook(routed))
        for name, readout in model.modules(FinalNorm):
            if name == "readout" and sizes.attn_res:
                hooks.enter_context(readout.register_forward_pre_hook(functools.partial(self._before_output, depth)))

    def _after_router(self, index: int, router: Router, *_: Any) -> None:
        """Copies the router's counts. They add up over the micro-batches, and the optimizer step clears them."""
        if router.stats:
            self.load[index] = router.stats.load

    def _before_attention(self, index: int, layer: DecoderLayer, arguments: tuple[Any, ...]) -> None:
        if 2 * index not in self._seen:
            self._sources = tuple(map(_sample_tokens, arguments[0]))
            self._record_mix(2 * index, self._sources, layer.self_attention_res_norm, layer.self_attention_res_proj)

    def _before_mlp(self, index: int, layer: DecoderLayer, _: Any, __: Any, output: Tensor) -> None:
        if 2 * index + 1 not in self._seen:
            # The sum of the current block so far, which includes this layer's attention output.
            running = _sample_tokens(output) if layer.opens_block else self._sources[-1] + _sample_tokens(output)
            self._record_mix(
                2 * index + 1, (*layer.blocks(self._sources), running), layer.mlp_res_norm, layer.mlp_res_proj
            )

    def _before_output(self, depth: int, readout: FinalNorm, arguments: tuple[Any, ...]) -> None:
        if 2 * depth not in self._seen:
            sources = tuple(map(_sample_tokens, arguments[0]))
            self._record_mix(2 * depth, sources, readout.output_attn_res_norm, readout.output_attn_res_proj)

    @torch.no_grad()
    def _record_mix(self, row: int, sources: ResidualBlocks, norm: RMSNorm, query: Weight) -> None:
        """Fills a row of `weights` with the mean softmax weight of each source."""
        self._seen.add(row)
        keys = F.rms_norm(torch.stack(sources), sources[0].shape[-1:], norm.weight.float(), norm.eps)
        shares = (keys @ query.weight[0].float()).softmax(0).mean(1)
        # A weight of 0 would read as a source that does not exist.
        self.weights[row, : len(sources)] = shares.nan_to_num(0).clamp(min=1e-6)
        self.weights[row, -1] = 1


def _sample_tokens(x: Tensor) -> Tensor:
    """Returns evenly spaced tokens of `x`, as [tokens, d] in float32."""
    tokens = x.detach().flatten(0, -2)
    return tokens[:: -(-len(tokens) // _SAMPLED_TOKENS)].float()


def _stats_from_tables(step: int, load: Tensor, weights: Tensor) -> ModelStats:
    """Converts the summed tables, leaving out the dense layers and the sources that a mix does not have."""
    layers = load.sum(1).nonzero()[:, 0]
    means = (weights[:, :-1] / weights[:, -1:].clamp(min=1)).tolist()
    rows = [[round(weight, 5) for weight in row if weight] for row in means]
    return ModelStats(step, layers.tolist(), load[layers].tolist(), rows)
