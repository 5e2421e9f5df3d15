"""The inputs of the activation model: all that decides the sizes of a micro-batch's tensors on one rank."""

from __future__ import annotations

from dataclasses import dataclass

from k3train.config import Config, ModelConfig
from k3train.config.flops import MEDIA_SHARE
from k3train.config.memory import MemoryConfig
from k3train.config.parallel_checks import uses_ulysses
from k3train.config.phases import PhaseSettings
from k3train.planner.activation_model.weights import value_bytes


@dataclass(frozen=True)
class Conditions:
    """The planner's assumptions about the machine and the data, which a config does not give.

    It also assumes that each sequence is one document.
    """

    gpu: bool
    triton: bool
    """Whether the operators use their Triton backend, and not PyTorch's."""
    media_share: float = MEDIA_SHARE
    """The share of the tokens that stand for images."""
    imbalance: float = 1.0
    """The load of the busiest expert rank divided by the mean. 1 is even routing."""
    borrowed: float | None = None
    """With balanced experts, how many a rank copies in each layer. None is the most that it can need."""
    teachers: tuple[ModelConfig, ...] = ()
    """The sizes of those distillation teachers that could be read."""

    @classmethod
    def of(cls, config: Config, media_share: float = MEDIA_SHARE) -> Conditions:
        """Returns the usual assumptions: a GPU, unless the config asks for the CPU."""
        gpu = config.train.device != "cpu"
        backend = config.kernels.backend
        triton = backend != "torch" if gpu else backend == "triton"
        return cls(gpu, triton, 0 if config.rl.tasks else media_share)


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
    balanced: bool
    """Whether hot experts are copied to other ranks."""
    ulysses: bool
    qk_clip: bool
    qat: bool

    @classmethod
    def of(cls, config: Config, phase: PhaseSettings, conditions: Conditions) -> MicroBatchSizes:
        parallel = config.parallel
        return cls(
            config.model,
            config.memory,
            conditions,
            itemsize=value_bytes(config),
            sequences=phase.micro_batch,
            length=phase.seq_len,
            tp=parallel.tp,
            cp=parallel.cp,
            ep=parallel.ep,
            balanced=parallel.balanced_experts and parallel.ep > 1,
            ulysses=uses_ulysses(config),
            qk_clip=bool(config.optim.qk_clip),
            qat=phase.qat,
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
