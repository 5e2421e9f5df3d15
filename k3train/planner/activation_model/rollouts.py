"""A rank's memory in RL while it samples rollouts, and during a teacher's pass. It mirrors `posttrain/rl/`.

Neither saves activations or has gradients. It assumes the worst case, in which every rollout fills ``data.seq_len``.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import replace

from k3train.config import Config, ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.memory import MemoryConfig
from k3train.config.pipeline_split import stage_layers
from k3train.planner.activation_model.fsdp import ShardedStage
from k3train.planner.activation_model.layers import trace_inference
from k3train.planner.activation_model.rank_memory import RankMemory, quantized_bytes, resting_usage, state_bytes
from k3train.planner.activation_model.usage import ACTIVATIONS, GATHERED, WEIGHTS, Usage
from k3train.planner.activation_model.weights import Unit, units_of, value_bytes

# As in `model/generation/`: the tokens in a page of MLA's cache, and the most scores that are computed at a time.
_PAGE = 64
_MOST_SCORES = 1 << 24
_cached_trace = functools.lru_cache(maxsize=256)(trace_inference)


def sequences(config: Config) -> int:
    """Returns the number of rollouts that one rank samples at a time. It is 0 if engines sample."""
    if config.rl.engine.enabled:
        return 0
    return -(-config.rl.prompts * config.rl.answers // (config.parallel.dp or 1))


def decode_steps(config: Config) -> int:
    """Returns the number of forward passes that the longest rollout takes, or 0 without RL."""
    limits = (task.max_new_tokens or config.rl.max_new_tokens or config.data.seq_len for task in config.rl.tasks)
    return min(max(limits, default=0), config.data.seq_len)


def _pool_size(entries: int) -> int:
    """Returns the size that a pool reaches to hold `entries`, if it grows by half each time."""
    size = 0
    while size < entries:
        size += max(1, size // 2)
    return size


def cache_bytes(config: Config) -> int:
    """Returns the bytes of a rank's generation cache: KDA's states and MLA's latents."""
    model = config.model
    width = value_bytes(config)
    count = sequences(config)
    inner = model.kda_num_heads * model.kda_head_dim
    mla = len(model.mla_layers)
    # One rollout's slot has, for each KDA layer, a float32 state and the last inputs of its three convolutions.
    slot = (
        (model.num_hidden_layers - mla)
        * inner
        * (4 * model.kda_head_dim + 3 * (model.short_conv_kernel_size - 1) * width)
    )
    page = mla * _PAGE * (model.kv_lora_rank + model.qk_rope_head_dim) * width
    pages = 1 + count * -(-config.data.seq_len // _PAGE) if count else 0
    return _pool_size(count) * slot + _pool_size(pages) * page


def table_bytes(config: Config) -> int:
    """Returns the bytes of a rank's share of the checkpoint's table of paused rollouts."""
    rows, width = config.rl.table_shape(config.data.seq_len)
    return -(-rows // (config.parallel.dp or 1)) * width if config.rl.tasks else 0


def _forward_usage(rank: RankMemory, config: Config, count: int, length: int) -> Usage:
    """Returns the memory of one forward pass of the model of `config` over `count` sequences.

    It leaves the weights gathered, except under zero3.
    """
    sizes = replace(rank.sizes, model=_text_only(config.model), memory=MemoryConfig(), sequences=count, length=length)
    usage = Usage()
    for layers in _own_stages(rank, config):
        usage.extend(Usage.of(ShardedStage(config, _cached_trace(sizes, units_of(config), layers)).forward()))
    return usage


def _own_stages(rank: RankMemory, config: Config) -> list[range]:
    """Returns the layers of the rank's pipeline stages, in the model of `config`."""
    is_alike = config.model.num_hidden_layers == rank.config.model.num_hidden_layers
    ranges = rank.ranges if is_alike else stage_layers(config.replace(parallel={"stage_layers": ()}))
    return ranges[rank.number :: config.parallel.pp]


def _text_only(model: ModelConfig) -> ModelConfig:
    return model.model_copy(update={"num_nextn_predict_layers": 0, "vision": None})


def sampling_usage(rank: RankMemory) -> Usage:
    """Returns a rank's memory while it samples. The cache counts as activations."""
    config = rank.config
    model = rank.config.model
    usage = resting_usage(rank)
    count = sequences(rank.config)
    tokens = min(config.rl.prefill_tokens + count, count * config.data.seq_len)
    if rank.phase.qat:
        usage.add(GATHERED, quantized_bytes(rank.units))
    usage.add(ACTIVATIONS, cache_bytes(config))
    usage.extend(_forward_usage(rank, config, 1, tokens))
    # Generation also needs the largest of: MLA's queries folded into the latent space (weight absorption) with its
    # scores, copies of one layer's KDA states, and the logits.
    folded = (
        tokens * model.num_attention_heads * (model.kv_lora_rank + model.qk_rope_head_dim) * (value_bytes(config) + 12)
    )
    scores = min(tokens * model.num_attention_heads * config.data.seq_len, _MOST_SCORES)
    states = count * model.kda_num_heads * model.kda_head_dim**2
    usage.add_briefly(max(folded + 8 * scores, 16 * states, 20 * count * model.vocab_size))
    return usage


def _teachers(rank: RankMemory) -> list[tuple[Config, Counter[Unit]]]:
    """Returns each teacher's config and this rank's FSDP units. One of unknown sizes is given the student's."""
    config = rank.config.replace(train={"freeze": (), "unfreeze": ()})
    known = rank.sizes.conditions.teachers
    models = [*known, *[config.model] * (len(config.distill.teachers) - len(known))]
    configs = [
        config.model_copy(update={"model": _text_only(model)}).replace(train={"lora": lora or LoraConfig()})
        for model, lora in itertools.zip_longest(models, rank.sizes.conditions.teacher_adapters)
    ]
    return [
        (each, Counter(unit for layers in _own_stages(rank, each) for unit in units_of(each).of_stage(layers)))
        for each in configs
    ]


def teacher_usage(rank: RankMemory) -> Usage | None:
    """Returns a rank's memory during the largest teacher's pass, or None if there is no teacher."""
    found = []
    for config, units in _teachers(rank):
        usage = resting_usage(rank)
        found.append(usage)
        usage.add(WEIGHTS, state_bytes(units)[0])
        if rank.phase.qat:
            usage.add(GATHERED, quantized_bytes(units))
        usage.extend(_forward_usage(rank, config, rank.phase.micro_batch, rank.phase.seq_len))
    return max(found, key=lambda usage: usage.peak, default=None)


def kept_teacher_bytes(rank: RankMemory) -> float:
    """Returns the host memory of the teachers' shards under ``distill.keep_on_host``."""
    return sum(state_bytes(units)[0] for _, units in _teachers(rank)) if rank.config.distill.keep_on_host else 0.0
