"""The inputs of the activation model: all that decides the sizes of a micro-batch's tensors on one rank."""

from __future__ import annotations

import math
from dataclasses import dataclass

from k3train.config import Config, ModelConfig
from k3train.config.context_methods import exchanges_kda_heads, is_short_kda_segment
from k3train.config.flops import MEDIA_SHARE
from k3train.config.lora import LoraConfig
from k3train.config.memory import MemoryConfig
from k3train.config.parallel_checks import ranks_per_node_asked, uses_ulysses
from k3train.config.phases import PhaseSettings
from k3train.planner.activation_model.weights import value_bytes
from k3train.planner.hardware import Hardware


@dataclass(frozen=True)
class Conditions:
    """The planner's assumptions about the machine and the data, which a config does not give.

    It also assumes that each sequence is one document, and that every expert has the same load.
    """

    gpu: bool
    triton: bool
    """Whether the operators use their Triton backend, and not PyTorch's."""
    media_share: float = MEDIA_SHARE
    """The share of the tokens that stand for images."""
    ranks_per_node: int = Hardware.gpus_per_node
    """The ranks that share a node, unless ``parallel.ranks_per_node`` says otherwise."""
    teachers: tuple[ModelConfig, ...] = ()
    """The sizes of those distillation teachers that could be read."""
    teacher_adapters: tuple[LoraConfig | None, ...] = ()
    """Their adapters, for those that are LoRA runs."""

    @classmethod
    def of(cls, config: Config, media_share: float = MEDIA_SHARE) -> Conditions:
        """Returns the usual assumptions: a GPU, unless the config asks for the CPU."""
        gpu = config.train.device != "cpu"
        backend = config.kernels.backend
        triton = backend != "torch" if gpu else backend == "triton"
        node = ranks_per_node_asked(config) or cls.ranks_per_node
        return cls(gpu, triton, 0 if config.rl.tasks else media_share, node)

    def expert_ranks_in_node(self, config: Config) -> int:
        """Returns how many ranks of an expert-parallel group share a node."""
        return math.gcd(config.parallel.ep, config.parallel.ranks_per_node or self.ranks_per_node)


@dataclass(frozen=True)
class MicroBatchSizes:
    """The sizes and settings of one micro-batch on one rank. It is hashable, so traces are cached by it."""

    model: ModelConfig
    memory: MemoryConfig
    conditions: Conditions
    itemsize: int
    """The bytes of one value in the precision of the passes."""
    sequences: int
    length: int
    tp: int
    cp: int
    ep: int
    ep_in_node: int
    balanced: bool
    """Whether hot experts are copied to other ranks of their node."""
    ulysses: bool
    kda_by_heads: bool
    """Whether KDA's context parallelism trades tokens for heads."""
    fp8_matmuls: bool
    qk_clip: bool
    qat: bool
    lora: LoraConfig | None

    @classmethod
    def of(cls, config: Config, phase: PhaseSettings, conditions: Conditions) -> MicroBatchSizes:
        parallel = config.parallel
        ep_in_node = conditions.expert_ranks_in_node(config)
        is_short = is_short_kda_segment(phase.seq_len // (2 * parallel.cp), config.model.kda_head_dim)
        return cls(
            config.model,
            # The window and the state's place change nothing within a pass.
            config.memory.model_copy(update={"offload_window": 1, "optimizer": "device", "gradients": "device"}),
            conditions,
            itemsize=value_bytes(config),
            sequences=phase.micro_batch,
            length=phase.seq_len,
            tp=parallel.tp,
            cp=parallel.cp,
            ep=parallel.ep,
            ep_in_node=ep_in_node,
            balanced=parallel.balanced_experts and ep_in_node > 1,
            ulysses=uses_ulysses(config),
            kda_by_heads=is_short and exchanges_kda_heads(config),
            fp8_matmuls=config.train.fp8_matmuls,
            qk_clip=bool(config.optim.qk_clip),
            qat=phase.qat,
            lora=config.lora,
        )

    @property
    def gathered_tokens(self) -> int:
        """The tokens that a sublayer works on, once it has gathered them from the tensor-parallel ranks."""
        return self.sequences * self.length // self.cp

    @property
    def local_tokens(self) -> int:
        """The tokens that a rank holds between sublayers."""
        return self.gathered_tokens // self.tp

    @property
    def upcast_bytes(self) -> int:
        """The bytes of one value's float32 copy, or 0 if the passes run in float32 and need none."""
        return 4 if self.itemsize < 4 else 0
