"""The weights of one rank, in the units in which FSDP gathers and reduces them. It follows `parallel/sharding.py`."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from k3train.config import Config, ModelConfig, VisionConfig


class PlannedWeight(NamedTuple):
    """As the tensor or expert cut leaves it. `block` is the rows of Muon's unit, and 0 means AdamW.

    A stack of experts is given as the matrix whose rows FSDP shards; `matrix` then has each expert's own shape.
    """

    rows: int
    columns: int = 1
    block: int = 0
    cut: str = ""  # "rows" or "columns" over the tensor ranks, or "experts".
    matrix: tuple[int, int] | None = None


Weights = dict[str, PlannedWeight]  # By name, without its ".weight".


class Sharding(NamedTuple):
    """How many ranks share a unit's master weights, and how many such sets there are."""

    shards: int = 1
    replicas: int = 1


@dataclass(frozen=True, eq=False)
class Unit:
    """Sizes are in values, with the padding that lets every shard be the same size."""

    kind: str
    weights: tuple[PlannedWeight, ...]  # Those that are trained.
    frozen: frozenset[str]  # The last parts of the names of the others.
    sharding: Sharding
    width: int  # The bytes of a value in the passes.
    whole: int
    trained: int
    muon: int  # The part of `trained` that has one tensor of optimizer state. The rest has two.
    by_rows: bool  # A stack of experts that is sharded within each expert takes a copy to put in order.

    @property
    def shard(self) -> int:
        return self.whole // self.sharding.shards

    @property
    def trained_shard(self) -> int:
        return self.trained // self.sharding.shards


def _under(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: weight for name, weight in weights.items()}


def _whole(rows: int, columns: int) -> PlannedWeight:
    return PlannedWeight(rows, columns, rows)


def _feed_forward(m: ModelConfig, width: int, tp: int) -> Weights:
    up = PlannedWeight(width // tp, m.hidden_size, width, "rows")
    down = PlannedWeight(m.hidden_size, width // tp, m.hidden_size, "columns")
    return {"gate_proj": up, "up_proj": up, "down_proj": down}


def _kda(m: ModelConfig, tp: int) -> Weights:
    d = m.hidden_size
    heads = m.kda_num_heads // tp
    size = m.kda_head_dim
    return {f"{name}_proj": PlannedWeight(heads * size, d, size, "rows") for name in "qkvg"} | {
        "f_a_proj": _whole(size, d),
        "f_b_proj": PlannedWeight(heads * size, size, size, "rows"),
        "b_proj": PlannedWeight(heads, d, 0, "rows"),
        "o_proj": PlannedWeight(d, heads * size, d, "columns"),
    }


def _core(m: ModelConfig, tp: int) -> Weights:
    heads = m.kda_num_heads // tp
    size = m.kda_head_dim
    taps = {f"{name}_conv1d": PlannedWeight(heads * size, m.short_conv_kernel_size, 0, "rows") for name in "qkv"}
    gates = {"dt_bias": PlannedWeight(heads * size, 1, 0, "rows"), "A_log": PlannedWeight(heads, 1, 0, "rows")}
    return _under("self_attn.core.", taps | gates | {"o_norm": PlannedWeight(size)})


def _mla(m: ModelConfig, tp: int) -> Weights:
    d = m.hidden_size
    heads = m.num_attention_heads // tp
    query = m.qk_nope_head_dim + m.qk_rope_head_dim
    key_value = m.qk_nope_head_dim + m.v_head_dim
    return {
        "q_a_proj": _whole(m.q_lora_rank, d),
        "q_a_layernorm": PlannedWeight(m.q_lora_rank),
        "q_b_proj": PlannedWeight(heads * query, m.q_lora_rank, query, "rows"),
        "kv_a_proj_with_mqa": _whole(m.kv_lora_rank + m.qk_rope_head_dim, d),
        "kv_a_layernorm": PlannedWeight(m.kv_lora_rank),
        "kv_b_proj": PlannedWeight(heads * key_value, m.kv_lora_rank, key_value, "rows"),
        "g_proj": PlannedWeight(heads * m.v_head_dim, d, m.v_head_dim, "rows"),
        "o_proj": PlannedWeight(d, heads * m.v_head_dim, d, "columns"),
    }


def _layer(m: ModelConfig, mla: bool, dense: bool, tp: int) -> Weights:
    d = m.hidden_size
    latent = m.routed_expert_hidden_size
    norms = ("self_attention_res_norm", "input_layernorm", "mlp_res_norm", "post_attention_layernorm")
    weights = dict.fromkeys(norms, PlannedWeight(d)) | dict.fromkeys(
        ("self_attention_res_proj", "mlp_res_proj"), PlannedWeight(1, d)
    )
    weights |= _under("self_attn.", (_mla if mla else _kda)(m, tp))
    if dense:
        return weights | _under("mlp.", _feed_forward(m, m.intermediate_size, tp))
    routing = {"gate": _whole(m.num_experts, d), "routed_expert_norm": PlannedWeight(latent)}
    routing |= {"routed_expert_down_proj": _whole(latent, d), "routed_expert_up_proj": _whole(d, latent)}
    shared = _under("shared_experts.", _feed_forward(m, m.num_shared_experts * m.moe_intermediate_size, tp))
    return weights | _under("block_sparse_moe.", routing | shared)


def _experts(m: ModelConfig, ep: int, shards: int) -> Weights:
    count = m.num_experts // ep
    up = (m.moe_intermediate_size, m.routed_expert_hidden_size)
    stacks = {}
    for name, (rows, columns) in {"w1": up, "w2": up[::-1], "w3": up}.items():
        by_rows = count % shards and rows % shards == 0
        shape = (rows, count * columns, rows) if by_rows else (count, rows * columns, 1)
        stacks[name] = PlannedWeight(*shape, "experts", (rows, columns))
    return _under("block_sparse_moe.experts.", stacks)


def _vision(v: VisionConfig, text_width: int) -> Weights:
    d = v.hidden_size
    inner = v.intermediate_size
    merged = 4 * v.hidden_size
    block = {
        "norm0": PlannedWeight(d),
        "wqkv": PlannedWeight(3 * v.qkv_hidden_size, d),
        "wo": PlannedWeight(d, v.qkv_hidden_size),
    }
    block |= {"norm1": PlannedWeight(d), "fc0": PlannedWeight(inner, d), "fc1": PlannedWeight(d, inner)}
    return {f"blocks.{n}.{name}": weight for n in range(v.num_hidden_layers) for name, weight in block.items()} | {
        "patch_proj": PlannedWeight(d, 3 * 14 * 14),
        "pos_emb": PlannedWeight(v.pos_emb_height, v.pos_emb_width * d),
        "final_layernorm": PlannedWeight(d),
        "merge_proj": PlannedWeight(merged, merged),
        "text_proj": PlannedWeight(text_width, merged),
        "post_norm": PlannedWeight(text_width),
    }


class LayerUnits(NamedTuple):
    """In float32, KDA's small weights have no unit of their own."""

    own: Unit
    core: Unit | None
    experts: Unit | None


class Units:
    """A model's units under one layout. Those that are alike are one object."""

    def __init__(
        self, m: ModelConfig, width: int, tp: int, ep: int, dense: Sharding, expert: Sharding, frozen: frozenset[str]
    ) -> None:
        self._model = m
        self._width = width
        self._tp = tp
        self._ep = ep
        self._dense = dense
        self._expert = expert
        self._frozen = {name.removesuffix(".weight") for name in frozen}
        self._alike: dict[object, LayerUnits] = {}
        d = m.hidden_size
        mla = m.mla_layers
        self.layers = [
            self._layer(f"layers.{n}.", n in mla, n < m.first_k_dense_replace) for n in range(m.num_hidden_layers)
        ]
        table = PlannedWeight(m.vocab_size // tp, d, 0, "rows")
        self.embedding, self.head = (self._unit("table", "", {name: table}) for name in ("embed_tokens", "lm_head"))
        readout = {
            "output_attn_res_norm": PlannedWeight(d),
            "output_attn_res_proj": PlannedWeight(1, d),
            "norm": PlannedWeight(d),
        }
        self.readout, self.mtp_readout = (self._unit("readout", at, readout) for at in ("readout.", "mtp.readout."))
        self.vision = self._unit("vision", "vision.", _vision(m.vision, d)) if m.vision else None
        joining = {"feature_norm": PlannedWeight(d), "embedding_norm": PlannedWeight(d), "input_proj": _whole(d, 2 * d)}
        joining |= {"feature_proj": _whole(d, len(m.draft_blocks) * d)} if m.draft_blocks else {}
        self.mtp = self._unit("mtp", "mtp.", joining)
        self.mtp_layer = self._layer("mtp.layer.", True, False)
        self.everything = Counter(self.of_stage(range(m.num_hidden_layers)))

    def _unit(self, kind: str, prefix: str, weights: Weights) -> Unit:
        sharding = self._expert if kind == "experts" else self._dense
        trained = tuple(weight for name, weight in weights.items() if prefix + name not in self._frozen)
        frozen = frozenset(name.rpartition(".")[2] for name in weights if prefix + name in self._frozen)
        frozen -= {name.rpartition(".")[2] for name in weights if prefix + name not in self._frozen}

        def padded(some: Iterable[PlannedWeight]) -> int:
            return sum(-(-weight.rows // sharding.shards) * sharding.shards * weight.columns for weight in some)

        sizes = padded(weights.values()), padded(trained), padded(weight for weight in trained if weight.block)
        by_rows = kind == "experts" and any(weight.block > 1 for weight in weights.values())
        return Unit(kind, trained, frozen, sharding, 4 if kind == "core" else self._width, *sizes, by_rows)

    def _layer(self, prefix: str, mla: bool, dense: bool) -> LayerUnits:
        key = mla, dense, frozenset(name.removeprefix(prefix) for name in self._frozen if name.startswith(prefix))
        if key not in self._alike:
            m = self._model
            apart = self._width < 4 and not mla
            core = {} if mla else _core(m, self._tp)
            self._alike[key] = LayerUnits(
                self._unit("layer", prefix, _layer(m, mla, dense, self._tp) | ({} if apart else core)),
                self._unit("core", prefix, core) if apart else None,
                None if dense else self._unit("experts", prefix, _experts(m, self._ep, self._expert.shards)),
            )
        return self._alike[key]

    def of_stage(self, layers: range) -> list[Unit]:
        units: list[Unit | None] = [self.embedding, self.vision] if layers.start == 0 else []
        units += [unit for index in layers for unit in self.layers[index]]
        if layers.stop == len(self.layers):
            units += [self.readout, self.head]
            units += [self.mtp, *self.mtp_layer, self.mtp_readout] * self._model.num_nextn_predict_layers
        return list(filter(None, units))


units_for = functools.lru_cache(maxsize=1024)(Units)


def value_bytes(config: Config) -> int:
    return 2 if config.train.dtype == "bfloat16" else 4


def units_of(config: Config) -> Units:
    p = config.parallel
    holders = (p.dp or 1) * p.cp
    expert_holders = holders * p.tp // p.ep
    expert_replicas = math.gcd(p.replicas, expert_holders)
    dense = Sharding(holders // p.replicas, p.replicas)
    expert = Sharding(expert_holders // expert_replicas, expert_replicas)
    return units_for(config.model, value_bytes(config), p.tp, p.ep, dense, expert, config.frozen)
