"""The ``train`` section, and the training phases of ``stages``."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from k3train.config.data import DataSources, check_mixture
from k3train.config.fields import (
    Count,
    Line,
    Positive,
    PositiveReal,
    Real,
    Section,
    Tokens,
    listed,
)
from k3train.config.lora import LoraConfig
from k3train.config.plugins import PluginConfig, Plugins


class TrainingPhase(Section):
    """An item of ``stages``: a training phase. What it leaves out comes from ``data`` and ``train``."""

    steps: Positive
    """The length of the phase. It or `tokens` is required."""
    tokens: Tokens | None = None
    """The length of the phase in [tokens](schedules.md#lengths-in-tokens), in place of `steps`."""
    seq_len: Annotated[Positive, Field(ge=2)] | None = None
    """Replaces `data.seq_len`."""
    global_batch: Positive | None = None
    """Replaces `train.global_batch`."""
    micro_batch: Positive | None = None
    """Replaces `train.micro_batch`."""
    sources: DataSources | None = None
    """Replaces `data.sources`."""
    qat: bool | None = None
    """Replaces `train.qat`."""

    _mixture = field_validator("sources")(check_mixture)

    @model_validator(mode="before")
    @classmethod
    def _with_steps(cls, value: Any) -> Any:
        """Gives a phase in tokens one step, until the loader has worked out its real number."""
        in_tokens = isinstance(value, dict) and value.get("tokens") is not None and value.get("steps") is None
        return value | {"steps": 1} if in_tokens else value

    @model_serializer(mode="wrap")
    def _without_absent_tokens(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if key != "tokens" or value is not None}


class TrainConfig(Section):
    """The ``train`` section: the run's length, batch sizes, precision, validation and plugins."""

    steps: Positive = 1000
    """The length of the run, in optimizer steps."""
    tokens: Tokens | None = None
    """The length of the run in [tokens](schedules.md#lengths-in-tokens), such as `15T`, in place of `steps`."""
    global_batch: Positive = 8
    """Sequences in a step. dp × `micro_batch` must divide it."""
    batch_ramp_start: Positive | None = None
    """The global batch of the first step, from which a [ramp](schedules.md#a-batch-ramp) rises to `global_batch`."""
    batch_ramp_increment: Positive | None = None
    """The sequences by which the ramp rises at a time. By default, `batch_ramp_start`."""
    batch_ramp_steps: Positive | None = None
    """The length of the ramp. The step after it has the full batch."""
    batch_ramp_tokens: Tokens | None = None
    """The length of the ramp in tokens, in place of `batch_ramp_steps`."""
    micro_batch: Positive = 1
    """Sequences in one forward pass of a data-parallel rank."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """The precision of the passes. Master weights, gradient sums and optimizer state are always float32."""
    fp8_matmuls: bool = False
    """Runs the decoder layers' large [matmuls in FP8](model.md#fp8-matmuls), which departs from Moonshot's recipe."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """A Slurm job that asks for GPUs uses them or fails, unless you set `cpu` yourself."""
    deterministic: bool = False
    """Uses only deterministic GPU kernels, which a bit-identical resume on GPUs needs."""
    balancing: Literal["quantile", "off"] = "quantile"
    """How the router biases balance the experts. `off` leaves them as they are, and is the default with `rl.tasks`."""
    qat: bool = False
    """[Quantization-aware training](posttraining.md#quantization-aware-training): the routed experts in MXFP4, on
    inputs in MXFP8.
    """
    freeze: Annotated[tuple[Line, ...], BeforeValidator(listed)] = ()
    """[Patterns](posttraining.md#freezing) for the tensors that are not trained."""
    unfreeze: Annotated[tuple[Line, ...], BeforeValidator(listed)] = ()
    """Patterns for exceptions to `freeze`."""
    lora: LoraConfig = Field(default_factory=LoraConfig)
    """[Low-rank adapters](lora.md), which are trained in place of the model."""
    mtp_loss_weight: Real = 0.1
    """The weight of the MTP layer's loss, in a model that has that layer."""
    eval_every_steps: Positive | None = 1000
    """How often to validate. There is also a validation after the last step."""
    eval_sequences: Count = 64
    """Sequences in a validation: evenly spaced, and the same each time. 0 turns validation off."""
    eval_source_sequences: Count | None = None
    """Sequences for each dataset's [`val_loss/NAME`](evaluation.md#cost). By default, `eval_sequences`. 0 leaves only
    `val_loss`.
    """
    peak_tflops: PositiveReal | None = None
    """A device's peak rate. It is known for A100, H100, H200, B200 and GB200 in bfloat16. Without one, no model FLOPs
    utilization (MFU) is reported.
    """
    callbacks: Plugins = ()
    """Your own [callbacks](extending.md#callbacks), as a list of [plugins](#plugins)."""
    loss: PluginConfig | None = None
    """Your own [loss](extending.md#losses), as a [plugin](#plugins). By default, cross-entropy."""

    @model_validator(mode="after")
    def _has_whole_ramp(self) -> Self:
        has_length = self.batch_ramp_steps or self.batch_ramp_tokens
        if self.batch_ramp_start and not has_length:
            raise ValueError("train.batch_ramp_start needs a length: train.batch_ramp_steps or train.batch_ramp_tokens")
        if not self.batch_ramp_start and (has_length or self.batch_ramp_increment):
            raise ValueError("train.batch_ramp_start is missing: a ramp needs the global batch of its first step")
        return self
