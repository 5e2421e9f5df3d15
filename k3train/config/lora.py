"""The ``train.lora`` section."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from k3train.config.fields import Line, Positive, PositiveReal, Section, listed


class LoraConfig(Section):
    """The ``train.lora`` section: [low-rank adapters](lora.md) on a frozen base."""

    rank: Positive | None = None
    """The rank of each adapter. Setting it turns LoRA on."""
    alpha: PositiveReal = 32.0
    """An adapter's output is multiplied by `alpha` / `rank`."""
    targets: Annotated[tuple[Line, ...], BeforeValidator(listed)] = ()
    """[Patterns](lora.md#targets) for the matrices that get an adapter. By default `attention`, `shared_experts` and
    `routed_experts`.
    """
    packed_base: bool | None = None
    """Whether the base's routed experts are kept [packed in MXFP4](lora.md#the-base). By default they are if
    `model.pretrained` has them so, or under `train.qat`.
    """

    @model_validator(mode="before")
    @classmethod
    def _is_section(cls, value: Any) -> Any:
        """Lets ``train.lora=null`` turn LoRA off."""
        if isinstance(value, str | int):
            raise ValueError("is a section. Turn LoRA on with its rank, as in train.lora.rank=16")
        return {} if value is None else value

    @property
    def scale(self) -> float:
        """The factor of an adapter's output."""
        assert self.rank
        return self.alpha / self.rank
