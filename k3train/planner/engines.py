"""Estimates the engines of an RL run: their memory, how long they sample, and how long new weights take to reach them.

It takes the worst case, as for training: every rollout fills ``data.seq_len``, with as many new tokens as it may have.
The sharding is that of vLLM 0.32's K3, and the rates are the trainer's. No GPU has checked any of it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from k3train.config import Config, ModelConfig
from k3train.config.engine_layout import ReplicaLayout, replica_layout
from k3train.config.flops import token_flops
from k3train.config.lora_parameters import adapter_specs
from k3train.config.parameters import Split, parameter_specs
from k3train.errors import InputError
from k3train.planner.activation_model.rollouts import decode_steps
from k3train.planner.activation_model.weights import value_bytes
from k3train.planner.costs.links import link_seconds
from k3train.planner.hardware import GIB, Hardware
from k3train.posttrain.engines.weight_folders import served_format

_MXFP4_BYTES = 17 / 32  # Four bits a value, and a byte of scale for 32 of them.
_KERNELS_PER_LAYER = 30
_PREFILL_EFFICIENCY = 0.5  # Of the rate of dense matmuls.
_MOST_NODES = 64  # Of a replica.


@dataclass(frozen=True)
class _WeightBytes:
    """The served model's bytes, by how a replica divides them within a pipeline stage."""

    experts: float  # Over tp × dp.
    split: float  # Over tp.
    feed_forward: float  # The dense and shared ones. Over tp, unless vLLM divides the tokens instead.
    whole: float  # Not at all.

    @property
    def total(self) -> float:
        return self.experts + self.split + self.feed_forward + self.whole


@functools.lru_cache(maxsize=16)
def _weight_bytes(model: ModelConfig, width: int, expert_width: float) -> _WeightBytes:
    sizes = dict.fromkeys(("experts", "split", "feed_forward", "whole"), 0.0)
    for name, spec in parameter_specs(model.without_mtp).items():
        values = math.prod(spec.shape)
        if spec.is_expert_stack:
            sizes["experts"] += values * expert_width
        elif spec.split is Split.NONE:
            sizes["whole"] += values * (4 if spec.float32 else width)
        else:
            is_feed_forward = ".shared_experts." in name or (name.startswith("layers.") and ".mlp." in name)
            sizes["feed_forward" if is_feed_forward else "split"] += values * (4 if spec.float32 else width)
    return _WeightBytes(**sizes)


@dataclass(frozen=True)
class Replica:
    """One replica of a config's engines, on some hardware."""

    config: Config
    layout: ReplicaLayout
    hardware: Hardware

    @classmethod
    def of(cls, config: Config, hardware: Hardware) -> Replica:
        """Raises `InputError` if a replica that the job starts has no room for the weights and one rollout.

        A server that the user names is taken to have as many nodes as it needs for that.
        """
        settings = config.rl.engine
        node_gpus = 0 if config.train.device == "cpu" else hardware.gpus_per_node
        heads = math.gcd(config.model.num_attention_heads, config.model.kda_num_heads)
        if settings.urls:
            tp = settings.tp or math.gcd(heads, node_gpus or 1)
            settings = settings.model_copy(update={"tp": tp, "replay_experts": False})

        def with_nodes(factor: int) -> Replica:
            pp = 1 if settings.replay_experts and settings.pp == 1 else factor * settings.pp
            grown = settings.model_copy(update={"nodes": factor * settings.nodes, "pp": pp})
            return cls(config, replica_layout(config.replace(rl={"engine": grown}), node_gpus), hardware)

        given = with_nodes(1)
        most = min(_MOST_NODES // settings.nodes, config.model.num_hidden_layers // settings.pp)
        fitting = next((each for each in map(with_nodes, range(1, max(most, 1) + 1)) if each.capacity), None)
        if fitting and (settings.urls or given.capacity):
            return fitting
        fix = f"rl.engine.nodes={fitting.layout.nodes} rl.engine.pp={fitting.layout.pp} would do" if fitting else ""
        raise InputError(
            f"an engine of {given.layout.gpus} {hardware.name}s needs {given.weight_bytes / GIB:,.1f} GiB of each for "
            f"the weights in {served_format(config)}, and {given.rollout_bytes / GIB:,.2f} GiB for one rollout, but "
            f"may take {hardware.usable_bytes / GIB:,.1f} GiB. {fix or 'Use larger GPUs, or shorter rollouts'}."
        )

    @property
    def weights(self) -> _WeightBytes:
        width = value_bytes(self.config)
        return _weight_bytes(self.config.model, width, _MXFP4_BYTES if served_format(self.config) == "mxfp4" else width)

    @property
    def _stage_share(self) -> float:
        """The share of the layers on the fullest pipeline stage."""
        layers = self.config.model.num_hidden_layers
        return -(-layers // self.layout.pp) / layers

    @property
    def _dense_bytes(self) -> float:
        """A GPU's share of all stages' weights outside the routed experts."""
        _, tp, pp, dp = self.layout
        weights = self.weights
        return weights.whole + weights.split / tp + weights.feed_forward / (1 if dp > 1 and pp == 1 else tp)

    @property
    def _expert_bytes(self) -> float:
        """A GPU's share of all stages' routed experts."""
        return self.weights.experts / (self.layout.tp * self.layout.dp)

    @property
    def weight_bytes(self) -> float:
        """The weights on a GPU of the fullest stage."""
        return (self._dense_bytes + self._expert_bytes) * self._stage_share

    def _cache_bytes(self, tokens: float) -> tuple[float, float]:
        """Returns a GPU's share of a sequence's MLA latents, which tp does not divide, and of its KDA states."""
        model = self.config.model
        mla = len(model.mla_layers)
        latents = mla * tokens * (model.kv_lora_rank + model.qk_rope_head_dim) * value_bytes(self.config)
        state = 4 * model.kda_head_dim + 3 * (model.short_conv_kernel_size - 1) * value_bytes(self.config)
        states = (model.num_hidden_layers - mla) * model.kda_num_heads * model.kda_head_dim * state
        return latents, states / self.layout.tp

    @property
    def rollout_bytes(self) -> float:
        """The cache of the longest rollout on a GPU. The prefix cache keeps a second copy of its KDA states."""
        latents, states = self._cache_bytes(self.config.data.seq_len)
        return (latents + 2 * states) * self._stage_share

    @property
    def cache_bytes(self) -> float:
        """What the weights leave of a GPU."""
        return max(0.0, self.hardware.usable_bytes - self.weight_bytes)

    @property
    def capacity(self) -> int:
        """How many of the longest rollouts it is given at a time."""
        settings = self.config.rl.engine
        cached = int(settings.max_cache_use * self.cache_bytes / self.rollout_bytes) * self.layout.dp
        return min(cached, settings.max_rollouts)

    def token_seconds(self, rollouts: float, context: float) -> float:
        """Returns the time in which each of `rollouts` sequences of `context` tokens gets one more.

        The pipeline's stages work on a part of them each, and a token passes through all stages in turn.
        """
        model = self.config.model
        rates = self.hardware.rates
        _, tp, pp, dp = self.layout
        tokens = max(1.0, rollouts / pp)  # Of one pass.
        own = max(1.0, tokens / dp)  # Of one data-parallel rank.
        used_experts = 1 - (1 - model.num_experts_per_token / model.num_experts) ** tokens
        latents, states = self._cache_bytes(context)
        moved = self._dense_bytes + self._expert_bytes * used_experts + own * (latents + 2 * states)
        arithmetic = tokens * self._forward_flops(context) / (tp * dp) / rates.grouped_matmul
        width = value_bytes(self.config)
        # In each layer, two all-reduces over tp. With dp, all its tokens are gathered for the experts and summed again.
        layer = _KERNELS_PER_LAYER * rates.kernel_gap + 2 * self._ring_seconds(tp, 2 * own * model.hidden_size * width)
        if dp > 1:
            layer += 2 * self._ring_seconds(tp * dp, tokens * model.routed_expert_hidden_size * width)
        residuals = model.residuals_before(model.num_hidden_layers // 2 + 1)
        hop = rates.exchange_latency + own * residuals * model.hidden_size * width / tp / rates.network
        return max(moved / rates.memory, arithmetic) + model.num_hidden_layers * layer + (pp - 1) * hop

    def prefill_seconds(self, tokens: int) -> float:
        """Returns the time for which one prompt occupies the whole replica."""
        rate = _PREFILL_EFFICIENCY * self.hardware.rates.matmul * self.layout.gpus
        return tokens * self._forward_flops(tokens / 2) / rate

    def _forward_flops(self, keys: float) -> float:
        return token_flops(self.config.model.without_mtp, keys) / 3

    def _ring_seconds(self, members: int, size: float) -> float:
        if members == 1:
            return 0.0
        rates = self.hardware.rates
        transfer = link_seconds(rates, size, self.hardware.network_share(members, 1))
        return rates.ring_latency + max(transfer, (members - 1) * rates.hop_latency)


@dataclass(frozen=True)
class EngineCost:
    """What a run's engines add to each of its steps. A replica samples its rollouts in equal `rounds`."""

    replica: Replica
    replicas: int
    rounds: int
    rollouts: float  # Of a replica, in a round.
    token_seconds: float
    round_seconds: float
    update_bytes: float
    update_seconds: float

    @classmethod
    def of(cls, config: Config, hardware: Hardware, storage_bandwidth: float) -> EngineCost | None:
        """Returns None unless engines sample. `storage_bandwidth` is the shared file system's, in GB/s."""
        settings = config.rl.engine
        if not (config.rl.tasks and settings.enabled):
            return None
        replica = Replica.of(config, hardware)
        replicas = settings.replicas or len(settings.urls)
        each = -(-config.rl.prompts * config.rl.answers // replicas)
        rounds = -(-each // replica.capacity)
        new = decode_steps(config)
        prompt = config.data.seq_len - new
        token_seconds = replica.token_seconds(each / rounds, prompt + new / 2)
        round_seconds = new * token_seconds + each / rounds * replica.prefill_seconds(prompt)

        size = replica.weights.total
        reads = replicas  # Each node reads its own part of the model, or else all adapters.
        if config.lora:
            adapters = adapter_specs(config.model.without_mtp, config.lora).values()
            size = sum(math.prod(spec.shape) for spec in adapters) * value_bytes(config)
            reads *= replica.layout.nodes
        # The ranks write one copy, and then the replicas read it. A GPU takes its part over its host's link.
        bandwidth = storage_bandwidth * 1e9
        reading = max(reads * size / bandwidth, size / replica.layout.gpus / hardware.rates.host)
        return cls(
            replica, replicas, rounds, each / rounds, token_seconds, round_seconds, size, size / bandwidth + reading
        )

    @property
    def held_gpus(self) -> int:
        """The GPUs that the job holds for them. Servers that the user names are not its own."""
        return self.replica.config.rl.engine.replicas * self.replica.layout.gpus

    def added_seconds(self, training_seconds: float) -> dict[str, float]:
        """Returns the time that a step waits for sampling, and for the update of the weights.

        With a staleness of 1 or more, the rollouts that the replicas hold when training begins run on meanwhile.
        """
        is_overlapped = bool(self.replica.config.rl.engine.max_staleness)
        hidden = min(training_seconds, self.round_seconds) if is_overlapped else 0.0
        return {"sampling": self.rounds * self.round_seconds - hidden, "weight_update": self.update_seconds}

    def describe(self) -> dict[str, Any]:
        """Returns the figures that ``k3 plan --json`` gives under ``engines``."""
        replica = self.replica
        config = replica.config
        return {
            "replicas": self.replicas,
            "gpus": self.held_gpus,
            **replica.layout._asdict(),
            "replica_gpus": replica.layout.gpus,
            "format": served_format(config),
            "weights_gib": replica.weight_bytes / GIB,
            "cache_gib": replica.cache_bytes / GIB,
            "capacity": replica.capacity,
            "rounds": self.rounds,
            "rollouts_per_round": self.rollouts,
            "max_new_tokens": decode_steps(config),
            "token_seconds": self.token_seconds,
            "answer_seconds": decode_steps(config) * self.token_seconds,
            "sampling_seconds": self.rounds * self.round_seconds,
            "max_staleness": config.rl.engine.max_staleness,
            "update_bytes": self.update_bytes,
            "update_seconds": self.update_seconds,
        }
