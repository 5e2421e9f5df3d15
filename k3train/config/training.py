"""The ``train`` section, and the training phases of ``stages``."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from k3train.config.data import DataSources, check_mixture
from k3train.config.fields import (
    Count,
    Line,
    Positive,
    PositiveReal,
    Real,
    Section,
    listed,
)
from k3train.config.plugins import PluginConfig, Plugins


class TrainingPhase(Section):
    """An item of ``stages``: a training phase. What it leaves out comes from ``data`` and ``train``."""

    steps: Positive
    """The length of the phase. Required."""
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


class TrainConfig(Section):
    """The ``train`` section: the run's length, batch sizes, precision, validation and plugins."""

    steps: Positive = 1000
    """The length of the run, in optimizer steps."""
    global_batch: Positive = 8
    """Sequences in a step. dp × `micro_batch` must divide it."""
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
