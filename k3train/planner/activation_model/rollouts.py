"""What a rank holds while it samples and while a teacher reads, when it has no activations. It follows `posttrain/rl/`.

It has no gradients either. All is at its worst: every rollout fills ``data.seq_len``.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace

from k3train.config import Config, ModelConfig
from k3train.config.memory import MemoryConfig
from k3train.planner.activation_model.fsdp import ShardedStage
from k3train.planner.activation_model.layers import trace_inference
from k3train.planner.activation_model.rank_memory import RankMemory, quantised_bytes, resting_usage, state_bytes
from k3train.planner.activation_model.usage import ACTIVATIONS, GATHERED, WEIGHTS, Usage
from k3train.planner.activation_model.weights import Unit, units_of, value_bytes

_PAGE, _MOST_SCORES = 64, 1 << 24  # As in `model/generation/`.
_traced = functools.lru_cache(maxsize=256)(trace_inference)


def sequences(config: Config) -> int:
    """Of a rank, at one time."""
    return -(-config.rl.prompts * config.rl.answers // (config.parallel.dp or 1))


def ticks(config: Config) -> int:
    """The passes that the longest rollout takes."""
    limits = (task.max_new_tokens or config.rl.max_new_tokens or config.data.seq_len for task in config.rl.tasks)
    return min(max(limits, default=0), config.data.seq_len)


def _pool(entries: int) -> int:
    size = 0
    while size < entries:
        size += max(1, size // 2)
    return size


def cache_bytes(config: Config) -> int:
    """KDA's states and MLA's latents, in pools that grow by half."""
    m = config.model
    width = value_bytes(config)
    count = sequences(config)
    inner = m.kda_num_heads * m.kda_head_dim
    mla = len(m.mla_layers)
    slot = (m.num_hidden_layers - mla) * inner * (4 * m.kda_head_dim + 3 * (m.short_conv_kernel_size - 1) * width)
    page = mla * _PAGE * (m.kv_lora_rank + m.qk_rope_head_dim) * width
    return _pool(count) * slot + _pool(1 + count * -(-config.data.seq_len // _PAGE)) * page


def table_bytes(config: Config) -> int:
    """A rank's rows of the table in which a checkpoint has the paused rollouts."""
    rows, width = config.rl.table_shape(config.data.seq_len)
    return -(-rows // (config.parallel.dp or 1)) * width * bool(config.rl.tasks)


def _forward(rank: RankMemory, config: Config, rows: int, length: int) -> Usage:
    """Of the model of `config`, which leaves its weights gathered unless under zero3."""
    sizes = replace(rank.sizes, model=_bare(config.model), memory=MemoryConfig(), rows=rows, length=length)
    return ShardedStage(config, _traced(sizes, units_of(config))).forward()


def _bare(model: ModelConfig) -> ModelConfig:
    return model.model_copy(update={"num_nextn_predict_layers": 0, "vision": None})


def sampling_usage(rank: RankMemory) -> Usage:
    """The cache counts as activations."""
    config = rank.config
    m = rank.config.model
    usage = resting_usage(rank)
    count = sequences(rank.config)
    tokens = min(config.rl.prefill_tokens + count, count * config.data.seq_len)
    usage.add(GATHERED, quantised_bytes(rank.units) * rank.stage.qat)
    usage.add(ACTIVATIONS, cache_bytes(config))
    usage.follow(_forward(rank, config, 1, tokens))
    # Beside what training's operators need: MLA's folded queries and its scores, copies of a layer's states, or logits.
    folded = tokens * m.num_attention_heads * (m.kv_lora_rank + m.qk_rope_head_dim) * (value_bytes(config) + 12)
    scores = min(tokens * m.num_attention_heads * config.data.seq_len, _MOST_SCORES)
    states = count * m.kda_num_heads * m.kda_head_dim**2
    usage.borrow(max(folded + 8 * scores, 16 * states, 20 * count * m.vocab_size))
    return usage


def _teachers(rank: RankMemory) -> list[tuple[Config, Counter[Unit]]]:
    """One whose sizes are not known has the student's."""
    config = rank.config.replace(train={"freeze": (), "unfreeze": ()})
    known = rank.sizes.conditions.teachers
    models = [*known, *[config.model] * (len(config.distill.teachers) - len(known))]
    configs = [config.model_copy(update={"model": _bare(model)}) for model in models]
    return [(each, units_of(each).everything) for each in configs]


def teacher_usage(rank: RankMemory) -> Usage | None:
    """Under the largest teacher."""
    found = []
    for config, units in _teachers(rank):
        found.append(usage := resting_usage(rank))
        usage.add(WEIGHTS, state_bytes(units)[0])
        usage.add(GATHERED, quantised_bytes(units) * rank.stage.qat)
        usage.follow(_forward(rank, config, rank.stage.micro_batch, rank.stage.seq_len))
    return max(found, key=lambda usage: usage.peak, default=None)


def kept_teacher_bytes(rank: RankMemory) -> float:
    """On the host."""
    return sum(state_bytes(units)[0] for _, units in _teachers(rank)) if rank.config.distill.keep_on_host else 0.0
