"""All that decides the sizes of the tensors of a micro-batch on one rank."""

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
    """What a config leaves to the machine and the data.

    A row is one document. Routing is even, unless `imbalance` gives the busiest expert rank's pairs over the mean.
    With balanced experts a rank copies `borrowed` experts in each layer; nothing means the most that it can need.
    """

    gpu: bool
    triton: bool
    media_share: float = MEDIA_SHARE
    imbalance: float = 1.0
    borrowed: float | None = None
    teachers: tuple[ModelConfig, ...] = ()  # The sizes of those that could be read.

    @classmethod
    def of(cls, config: Config, media_share: float = MEDIA_SHARE) -> Conditions:
        gpu = config.train.device != "cpu"
        backend = config.kernels.backend
        return cls(gpu, backend != "torch" if gpu else backend == "triton", 0 if config.rl.tasks else media_share)


@dataclass(frozen=True)
class MicroBatchSizes:
    model: ModelConfig
    memory: MemoryConfig
    conditions: Conditions
    width: int
    rows: int
    length: int
    tp: int
    cp: int
    ep: int
    balanced: bool
    ulysses: bool
    qk_clip: bool
    qat: bool

    @classmethod
    def of(cls, config: Config, stage: PhaseSettings, conditions: Conditions) -> MicroBatchSizes:
        p = config.parallel
        return cls(
            config.model,
            config.memory,
            conditions,
            width=value_bytes(config),
            rows=stage.micro_batch,
            length=stage.seq_len,
            tp=p.tp,
            cp=p.cp,
            ep=p.ep,
            balanced=p.balanced_experts and p.ep > 1,
            ulysses=uses_ulysses(config),
            qk_clip=bool(config.optim.qk_clip),
            qat=stage.qat,
        )

    @property
    def seen(self) -> int:
        """The tokens that a sublayer works on, once it has gathered them from the tensor ranks."""
        return self.rows * self.length // self.cp

    @property
    def own(self) -> int:
        """The tokens that a rank has between sublayers."""
        return self.seen // self.tp

    @property
    def widened(self) -> int:
        """The bytes that a value's float32 copy takes, where one is made."""
        return 4 if self.width < 4 else 0
