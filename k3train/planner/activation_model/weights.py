"""The planner's view of one rank's weights, in the units in which FSDP gathers and reduces them.

The weights come from `k3train.config.parameters`. Their sharding follows `parallel/sharding.py`, and the units follow
`parallel/fsdp.py`.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from k3train.config import Config, ModelConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import adapted_names, specs_with_lora
from k3train.config.parameters import ParameterSpec, Split, parameter_specs

# `PlannedWeight.cut` for each way to split a parameter.
_CUTS = {Split.NONE: "", Split.OUTPUTS: "rows", Split.INPUTS: "columns", Split.EXPERTS: "experts"}
PACKED_BYTES = 17 / 32  # Of a value in MXFP4, with its share of a scale.


class PlannedWeight(NamedTuple):
    """One rank's part of a weight under tensor or expert parallelism, flattened to a matrix whose rows FSDP shards."""

    rows: int
    columns: int = 1
    block: int = 0  # The rows that Muon treats together: a head, an expert or the whole matrix. 0 means AdamW.
    cut: str = ""  # "rows" or "columns" over the tensor-parallel ranks, "experts", or "" if it is replicated.
    matrix: tuple[int, int] | None = None  # For a stack of experts, the shape of one expert.


Specs = dict[str, ParameterSpec]  # By name within a module, without its ".weight".


class Sharding(NamedTuple):
    """The number of ranks over which a unit's master weights are sharded, and the number of such groups."""

    shards: int = 1
    replicas: int = 1


@dataclass(frozen=True, eq=False)
class Unit:
    """The weights that FSDP gathers and reduces together.

    Sizes count values on one tensor- or expert-parallel rank, with the padding that makes all FSDP shards equal.
    """

    kind: str  # "table" (the embedding or the head), "vision", "layer", "core", "experts", "readout" or "mtp".
    weights: tuple[PlannedWeight, ...]  # The trained weights.
    frozen: frozenset[str]  # The last parts of the frozen weights' names.
    sharding: Sharding
    width: int  # Bytes per value in the forward and backward passes.
    whole: int  # The size of all its weights, gathered.
    trained: int  # The part of `whole` that is not frozen.
    muon: int  # The part of `trained` that has one tensor of optimizer state. AdamW's part has two.
    by_rows: bool  # Whether FSDP shards each expert's rows. Gathering then needs a copy, to put them in order.
    gathered_bytes: int  # What FSDP gathers. That leaves out packed experts which are not sharded.
    stored_bytes: int  # Of a rank's shards: float32 master weights, or LoRA's base in its own precision.
    saved_bytes: int  # The part of `stored_bytes` that a checkpoint has.
    rounded_bytes: int  # Of the copy of its shards that quantization-aware training rounds.
    packed: int  # The part of `whole` that is packed in MXFP4.
    adapted: frozenset[str]  # The last parts of the names of the weights that have LoRA's adapters.

    @property
    def gradient_width(self) -> int:
        """The bytes per value of the gradient that a backward pass leaves."""
        return self.width if self.kind == "table" else 4

    @property
    def trained_shard(self) -> int:
        return self.trained // self.sharding.shards


@functools.lru_cache(maxsize=256)
def _specs_under(model: ModelConfig, prefix: str, lora: LoraConfig | None = None) -> Specs:
    """Returns the parameters, without buffers, whose names begin with `prefix`. No experts among them are packed."""
    return {
        name.removeprefix(prefix).removesuffix(".weight"): spec
        for name, spec in specs_with_lora(model, lora and lora.model_copy(update={"packed_base": False})).items()
        if name.startswith(prefix) and not spec.is_buffer
    }


@functools.lru_cache(maxsize=1024)
def _names_under(names: Iterable[str], prefix: str) -> frozenset[str]:
    return frozenset(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def _dense_weight(spec: ParameterSpec, tp: int) -> PlannedWeight:
    rows = spec.shape[0]
    columns = math.prod(spec.shape[1:])
    if spec.split is Split.OUTPUTS:
        rows //= tp
    elif spec.split is Split.INPUTS:
        columns //= tp
    return PlannedWeight(rows, columns, sum(spec.muon_blocks or ()), _CUTS[spec.split])


def _expert_stack(spec: ParameterSpec, ep: int, shards: int) -> PlannedWeight:
    all_experts, rows, columns = spec.shape
    experts = all_experts // ep
    has_muon = bool(spec.muon_blocks)
    if _is_sharded_by_rows(spec, ep, shards):
        return PlannedWeight(rows, experts * columns, has_muon * rows, _CUTS[spec.split], (rows, columns))
    return PlannedWeight(experts, rows * columns, int(has_muon), _CUTS[spec.split], (rows, columns))


def _is_sharded_by_rows(stack: ParameterSpec, ep: int, shards: int) -> bool:
    experts, rows, _ = stack.shape
    return bool(experts // ep % shards) and rows % shards == 0


class LayerUnits(NamedTuple):
    """The units of one decoder layer."""

    own: Unit
    core: Unit | None  # KDA's float32 weights, if the rest of the layer computes in a lower precision.
    experts: Unit | None


class Units:
    """A model's FSDP units under one layout. Layers that are alike share their `Unit` objects.

    `width` is the bytes per value of ``train.dtype``, and `frozen` has the names of the frozen tensors. `lora` is
    as `Config.lora` gives it.
    """

    def __init__(
        self,
        model: ModelConfig,
        width: int,
        tp: int,
        ep: int,
        dense: Sharding,
        expert: Sharding,
        frozen: frozenset[str],
        lora: LoraConfig | None,
    ) -> None:
        self.lora = lora
        self._model = model
        self._width = width
        self._tp = tp
        self._ep = ep
        self._dense = dense
        self._expert = expert
        self._frozen = frozen
        self._layers_by_kind: dict[object, LayerUnits] = {}
        mla_layers = model.mla_layers
        self.layers = [
            self._layer(f"layers.{index}.", mla=index in mla_layers, dense=index < model.first_k_dense_replace)
            for index in range(model.num_hidden_layers)
        ]
        specs = parameter_specs(model)
        self.embedding = self._unit("table", "", {"embed_tokens": specs["embed_tokens.weight"]})
        self.head = self._unit("table", "", {"lm_head": specs["lm_head.weight"]})
        self.readout = self._unit("readout", "readout.", _specs_under(model, "readout."))
        self.vision = self._unit("vision", "vision.", _specs_under(model, "vision.")) if model.vision else None

        # These exist even for a model without an MTP layer, which `of_stage` then leaves out.
        with_mtp = model.model_copy(update={"num_nextn_predict_layers": 1})
        mtp_inputs = {name: spec for name, spec in _specs_under(with_mtp, "mtp.").items() if "." not in name}
        self.mtp = self._unit("mtp", "mtp.", mtp_inputs)
        self.mtp_layer = self._layer("mtp.layer.", mla=True, dense=False, model=with_mtp)
        self.mtp_readout = self._unit("readout", "mtp.readout.", _specs_under(with_mtp, "mtp.readout."))
        self.everything = Counter(self.of_stage(range(model.num_hidden_layers)))

    def _unit(self, kind: str, prefix: str, specs: Specs) -> Unit:
        """Builds the unit of `specs`, whose full names begin with `prefix`."""
        if kind == "experts":
            sharding = self._expert
            weights = {name: _expert_stack(spec, self._ep, sharding.shards) for name, spec in specs.items()}
        else:
            sharding = self._dense
            weights = {name: _dense_weight(spec, self._tp) for name, spec in specs.items()}
        frozen_here = {name.removesuffix(".weight") for name in _names_under(self._frozen, prefix)}
        trained = {name: weight for name, weight in weights.items() if name not in frozen_here}
        frozen = _last_parts(weights) - _last_parts(trained)

        def padded_size(some: Iterable[PlannedWeight]) -> int:
            return sum(-(-weight.rows // sharding.shards) * sharding.shards * weight.columns for weight in some)

        width = 4 if kind == "core" else self._width
        whole = padded_size(weights.values())
        adapters = padded_size(weight for name, weight in weights.items() if specs[name].adapts)
        packed = whole - adapters if kind == "experts" and self.lora and self.lora.packed_base else 0
        packed_bytes = round(packed * PACKED_BYTES)
        floats = whole - adapters - packed
        # Only LoRA's base has no float32 master.
        stored = 4 * adapters + floats * (width if self.lora else 4) + packed_bytes
        return Unit(
            kind=kind,
            weights=tuple(trained.values()),
            frozen=frozen,
            sharding=sharding,
            width=width,
            whole=whole,
            trained=padded_size(trained.values()),
            muon=padded_size(weight for weight in trained.values() if weight.block),
            by_rows=kind == "experts"
            and any(_is_sharded_by_rows(s, self._ep, sharding.shards) for s in specs.values()),
            gathered_bytes=(whole - packed) * width + (packed_bytes if sharding.shards > 1 else 0),
            stored_bytes=stored // sharding.shards,
            saved_bytes=(4 * adapters if self.lora else stored) // sharding.shards,
            rounded_bytes=floats * width // sharding.shards if kind == "experts" else 0,
            packed=packed,
            adapted=_last_parts(spec.adapts.removesuffix(".weight") for spec in specs.values() if spec.adapts),
        )

    def _layer(self, prefix: str, *, mla: bool, dense: bool, model: ModelConfig | None = None) -> LayerUnits:
        adapted = adapted_names(self._model, self.lora) if self.lora else ()
        key = (mla, dense, _names_under(self._frozen, prefix), _names_under(adapted, prefix))
        if key not in self._layers_by_kind:
            own: Specs = {}
            core: Specs = {}
            experts: Specs = {}
            for name, spec in _specs_under(model or self._model, prefix, self.lora).items():
                if spec.is_expert_stack:
                    experts[name] = spec
                elif spec.float32 and self._width < 4:
                    core[name] = spec
                else:
                    own[name] = spec
            self._layers_by_kind[key] = LayerUnits(
                own=self._unit("layer", prefix, own),
                core=self._unit("core", prefix, core) if core else None,
                experts=self._unit("experts", prefix, experts) if experts else None,
            )
        return self._layers_by_kind[key]

    def of_stage(self, layers: range) -> list[Unit]:
        """Returns the units of the pipeline stage with these layers, in the order of the forward pass."""
        units: list[Unit | None] = [self.embedding, self.vision] if layers.start == 0 else []
        units += [unit for index in layers for unit in self.layers[index]]
        if layers.stop == len(self.layers):
            units += [self.readout, self.head]
            if self._model.num_nextn_predict_layers:
                units += [self.mtp, *self.mtp_layer, self.mtp_readout]
        return [unit for unit in units if unit is not None]


def _last_parts(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.rpartition(".")[2] for name in names)


units_for = functools.lru_cache(maxsize=1024)(Units)


def value_bytes(config: Config) -> int:
    """Returns the size of one value in the forward and backward passes."""
    return 2 if config.train.dtype == "bfloat16" else 4


def units_of(config: Config) -> Units:
    """Returns the units of a run's model under its layout."""
    parallel = config.parallel
    dense_holders = (parallel.dp or 1) * parallel.cp
    expert_holders = dense_holders * parallel.tp // parallel.ep
    expert_replicas = math.gcd(parallel.replicas, expert_holders)
    dense = Sharding(dense_holders // parallel.replicas, parallel.replicas)
    expert = Sharding(expert_holders // expert_replicas, expert_replicas)
    width = value_bytes(config)
    return units_for(config.model, width, parallel.tp, parallel.ep, dense, expert, config.frozen, config.lora)
