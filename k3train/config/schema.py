"""`Config` and its general sections: every setting with its type, default, range and description.

The docstring under each field is its row in docs/config.md. Run ``python -m scripts.config_docs`` after changing one.
"""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from k3train.config.alerts import AlertsConfig
from k3train.config.architecture import MX_BLOCK_SIZE, ModelConfig
from k3train.config.deferred import is_deferred, resolved
from k3train.config.draft import DraftConfig
from k3train.config.fields import (
    AnyPath,
    Count,
    Decay,
    Line,
    LocalPath,
    Positive,
    PositiveReal,
    Real,
    Section,
    Share,
    listed,
)
from k3train.config.judge import JudgeConfig
from k3train.config.memory import MemoryConfig
from k3train.config.param_names import frozen_backbone, frozen_names, tensor_names
from k3train.config.plugins import PluginConfig, Plugins
from k3train.config.posttrain import DistillConfig, RLConfig
from k3train.config.resilience import CheckpointConfig, ResilienceConfig
from k3train.config.slurm import SlurmConfig
from k3train.errors import InputError


class RunConfig(Section):
    """The ``run`` section: the run's name, directory and seed."""

    name: Line
    """Names the Slurm job and the MLflow run. By default, the name of `run.dir` or of the config."""
    dir: LocalPath
    """The run directory, on a file system that all nodes share. By default, `runs/NAME`."""
    seed: Count = 0
    """Seeds the initial weights and the order of the data."""
    next_stage: bool = False
    """Lets `k3 train` and `k3 submit` [go on from a finished run](runs.md#the-same-experiment) with other data and
    `optim` settings. The long-context recipes set it.
    """


class DataSource(Section):
    """One dataset of a mixture. A path alone is short for ``{path: PATH}``."""

    path: AnyPath
    """A prepared dataset. Required."""
    weight: Real | None = None
    """Its weight in the mixture. With no weights, sources mix by size; beside a weight, a missing one is 1."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


DataSources = Annotated[tuple[DataSource, ...], BeforeValidator(listed)]


_NO_DATA = "needs at least one dataset with a weight above 0; k3 data prepare makes one"


def _check_mixture(sources: tuple[DataSource, ...] | None) -> tuple[DataSource, ...] | None:
    """Refuses a mixture in which no dataset has any weight."""
    if sources is not None and all(source.weight == 0 for source in sources):
        raise ValueError(_NO_DATA)
    return sources


class DataConfig(Section):
    """The ``data`` section: what the run trains and validates on."""

    sources: DataSources = ()
    """The datasets to train on, each a path or `{path, weight}`."""
    seq_len: Annotated[Positive, Field(ge=2)] = 8192
    """Tokens in a sequence."""
    validation: DataSources = ()
    """Datasets to validate on, in the form of `sources`. By default, the held-out ends of the [first
    mixture](data.md#validation).
    """
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """The share at the end of each source that is never trained on, up to 16M tokens."""
    cache_mb: Positive = 256
    """The size of each rank's cache of blocks read from S3."""

    @field_validator("sources")
    @classmethod
    def _mixture(cls, sources: tuple[DataSource, ...]) -> tuple[DataSource, ...] | None:
        return _check_mixture(sources) if sources else sources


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

    _mixture = field_validator("sources")(_check_mixture)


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
    peak_tflops: PositiveReal | None = None
    """A device's peak rate. It is known for A100, H100, H200, B200 and GB200 in bfloat16. Without one, no model FLOPs
    utilization (MFU) is reported.
    """
    callbacks: Plugins = ()
    """Your own [callbacks](extending.md#callbacks), as a list of [plugins](#plugins)."""
    loss: PluginConfig | None = None
    """Your own [loss](extending.md#losses), as a [plugin](#plugins). By default, cross-entropy."""


class OptimConfig(Section):
    """The ``optim`` section: the learning-rate schedule, Muon, AdamW and clipping."""

    lr: Real = 2e-4
    """The peak learning rate, for Muon and AdamW alike."""
    weight_decay: Real = 0.1
    """It applies to matrices."""
    clip_grad_norm: Real | None = 1.0
    """The largest norm of the gradient. `null` or 0 turns clipping off."""
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    """The learning-rate schedule. `wsd` is warm-up, stable, linear decay."""
    warmup_steps: Count | None = None
    """By default, 1% of the steps."""
    rewarm_steps: Count | None = None
    """Given to a resume, the steps in which the rate [rises to the schedule again](runs.md#the-learning-rate). It acts
    once.
    """
    decay_fraction: Annotated[Share, Field(gt=0)] = 0.2
    """The share of the steps over which `wsd` decays."""
    min_lr_ratio: Share = 0.1
    """The last step's rate divided by the peak."""
    momentum: Decay = 0.95
    """Muon's momentum."""
    nesterov: bool = True
    """Whether Muon uses Nesterov momentum."""
    newton_schulz_steps: Positive = 5
    """The iterations in which Muon orthogonalizes an update."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.95)
    """AdamW's decay rates."""
    adam_eps: PositiveReal = 1e-8
    """AdamW's epsilon."""
    qk_clip: Real | None = 100.0
    """The largest attention score that a head keeps. `null` or 0 turns QK-Clip off, with its extra pass."""
    max_skipped_steps: Count = 3
    """A step whose gradient is not finite changes nothing. More than this many in a row fail the run."""


class ParallelConfig(Section):
    """The ``parallel`` section: how the model and the batch are divided among the ranks."""

    dp: Positive | None = None
    """Data-parallel degree. By default 1, or under Slurm or torchrun what the number of ranks gives."""
    tp: Positive = 1
    """Tensor-parallel degree."""
    cp: Positive = 1
    """Context-parallel degree."""
    pp: Positive = 1
    """Pipeline-parallel degree."""
    ep: Positive = 1
    """Expert-parallel degree. It must divide dp × tp × cp."""
    virtual_stages: Positive = 1
    """Pipeline stages on each pipeline rank. Above 1, the schedule is interleaved."""
    sharding: Literal["zero1", "zero2", "zero3"] = "zero2"
    """What is sharded over the data-parallel ranks, by its ZeRO stage."""
    replicas: Positive = 1
    """Hybrid sharding: this many copies, each sharded over its part of dp."""
    balanced_experts: bool = False
    """Copies hot experts so that a node's expert ranks all compute the same amount."""
    ranks_per_node: Positive | None = None
    """How many consecutive ranks [count as one node](parallelism.md#nodes). By default, those that share a host."""
    dispatcher: Literal["all_to_all", "deepep"] = "all_to_all"
    """What sends the tokens to their experts in training: NCCL's all-to-alls, or [DeepEP](parallelism.md#deepep)."""
    context_attention: Literal["auto", "ulysses", "latent"] = "auto"
    """How MLA runs under context parallelism."""
    schedule: Literal["1f1b", "zero_bubble", "overlapped"] = "1f1b"
    """The order of the passes. `overlapped` [hides communication](parallelism.md#overlap), also without a pipeline."""
    stage_layers: Annotated[tuple[Positive, ...], BeforeValidator(listed)] = ()
    """The number of layers in each pipeline stage. By default, they are balanced by FLOPs."""
    timeout_seconds: PositiveReal = 1800.0
    """How long a rank waits for the others."""


class KernelsConfig(Section):
    """The ``kernels`` section: which implementation runs each operator."""

    backend: Literal["auto", "triton", "torch", "fla", "cudnn", "flash3", "flash4", "flash_kda"] = "auto"
    """`auto` [checks and times the others](kernels.md#the-choice) on a GPU, and is `torch` on a CPU. A
    [library](kernels.md#other-libraries) leaves the operators that it lacks to `auto`. A named backend that fails the
    check is an error.
    """
    compile: bool = False
    """Applies `torch.compile` to the RMSNorms, and to AttnRes, the gated norm and SiTU-GLU where they use `torch`."""


class MlflowConfig(Section):
    """The ``mlflow`` section: the server to which the run is mirrored."""

    enabled: bool = True
    """Whether to feed MLflow during training. `k3 ui` and `k3 sync` work either way."""
    uri: Line | None = None
    """The tracking URI. By default `MLFLOW_TRACKING_URI`, or else `mlflow.db` beside the run directory. A literal
    password in it is [never saved](#secrets).
    """
    experiment: Line = "k3train"
    """The experiment's name. On Databricks, a path."""

    @field_validator("uri")
    @classmethod
    def _usable(cls, uri: str | None) -> str | None:
        return uri if uri is None or is_deferred(uri) else _tracking_uri(uri)

    def resolved_uri(self) -> str | None:
        """Returns the URI with its environment variables filled in. The result is never saved."""
        uri = resolved("mlflow.uri", self.uri)
        try:
            return _tracking_uri(uri) if uri else None
        except ValueError as error:
            raise InputError(f"mlflow.uri, with its variables filled in, {error}") from None


class MonitoringConfig(Section):
    """The ``monitoring`` section: where metrics go besides MLflow."""

    sinks: Plugins = ()
    """[Metric sinks](monitoring.md#metric-sinks), as a list of [plugins](#plugins): `tensorboard`, `wandb`,
    `prometheus`, or your own.
    """


def _tracking_uri(uri: str) -> str:
    """Checks a tracking URI, and makes the path of an SQLite file absolute."""
    if uri.startswith("sqlite:///"):
        return "sqlite:///" + os.path.abspath(os.path.expanduser(uri.removeprefix("sqlite:///")))
    if "://" not in uri and uri != "databricks":
        raise ValueError("must be a URL such as http://host:5000 or sqlite:///mlflow.db")
    return uri


class Config(Section):
    """A run's settings, resolved and read-only. `load_config` makes one.

    Each field is a section of the file, which its own class describes.
    """

    run: RunConfig
    model: ModelConfig
    data: DataConfig
    stages: Annotated[tuple[TrainingPhase, ...], BeforeValidator(listed)] = ()
    train: TrainConfig = Field(default_factory=TrainConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    rl: RLConfig = Field(default_factory=RLConfig)
    judge: JudgeConfig = Field(default_factory=JudgeConfig)
    distill: DistillConfig = Field(default_factory=DistillConfig)
    draft: DraftConfig = Field(default_factory=DraftConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    memory: MemoryConfig = Field(default_factory=MemoryConfig)
    kernels: KernelsConfig = Field(default_factory=KernelsConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    resilience: ResilienceConfig = Field(default_factory=ResilienceConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)
    mlflow: MlflowConfig = Field(default_factory=MlflowConfig)
    monitoring: MonitoringConfig = Field(default_factory=MonitoringConfig)
    alerts: AlertsConfig = Field(default_factory=AlertsConfig)

    # The keys that the user gave, in a file or on the command line.
    _typed: frozenset[str] = PrivateAttr(default=frozenset())
    # The marker of each private value that the config was loaded with.
    _markers: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if self.distill.teachers and not self.rl.tasks:
            raise ValueError("distill.teachers needs rl.tasks, whose prompts the student answers")
        if not self.data.sources and not self.rl.tasks:
            raise ValueError(f"data.sources {_NO_DATA}")
        if self.rl.tasks and self.stages:
            raise ValueError("a run with rl.tasks has no stages. Resume it with other settings, or start a new one.")
        return self

    @model_validator(mode="after")
    def _can_quantize(self) -> Self:
        if self.model.width_unfit_for_mxfp4 and (self.train.qat or any(phase.qat for phase in self.stages)):
            raise ValueError(
                f"qat=true scales runs of {MX_BLOCK_SIZE} values, "
                f"so {self.model.width_unfit_for_mxfp4} must be a multiple"
            )
        return self

    @model_validator(mode="after")
    def _can_multiply_in_fp8(self) -> Self:
        if self.train.fp8_matmuls and self.train.dtype != "bfloat16":
            raise ValueError(f"train.fp8_matmuls=true needs train.dtype=bfloat16, not {self.train.dtype}")
        return self

    @model_validator(mode="after")
    def _fit_model_to_draft(self) -> Self:
        """Returns the config with a model that has a draft if, and only if, the run tunes one."""
        if self.draft.tune and self.rl.tasks:
            raise ValueError("draft.tune=true learns from data.sources, so it cannot go with rl.tasks")
        model = self.draft.fitted(self.model)
        return self if model == self.model else self.model_copy(update={"model": model})

    @model_validator(mode="after")
    def _uses_its_loss(self) -> Self:
        if self.train.loss and self.rl.tasks:
            raise ValueError("train.loss would have no effect with rl.tasks, which have an objective of their own")
        if self.train.loss and self.draft.tune and not self.steps_before_draft:
            raise ValueError("train.loss would have no effect with draft.tune, which has an objective of its own")
        return self

    @model_validator(mode="after")
    def _can_freeze(self) -> Self:
        frozen_names(self.model, self.train.freeze, self.train.unfreeze)  # It raises if a pattern matches nothing.
        return self

    @property
    def steps_before_draft(self) -> int:
        """The number of steps that train the whole model before the tuning of its draft begins."""
        return self.draft.pretrain_steps if self.draft.tune and not self.model.pretrained else 0

    @property
    def frozen(self) -> frozenset[str]:
        """The names of the tensors that no step changes. RL uses neither the MTP layer nor the vision tower."""
        unused = (n for n in tensor_names(self.model) if n.startswith(("mtp.", "vision."))) if self.rl.tasks else ()
        chosen = frozen_names(self.model, self.train.freeze, self.train.unfreeze).union(unused)
        return chosen | frozen_backbone(self.model) if self.draft.tune and not self.steps_before_draft else chosen

    @property
    def plugin_classes(self) -> dict[str, str]:
        """The class that each setting names, as ``module:Class`` or as the short name of a built-in one."""
        classes = {f"train.callbacks.{index}": each.class_name for index, each in enumerate(self.train.callbacks)}
        if self.train.loss:
            classes["train.loss"] = self.train.loss.class_name
        classes |= {f"monitoring.sinks.{index}": each.class_name for index, each in enumerate(self.monitoring.sinks)}
        classes |= {f"rl.tasks.{index}": task.environment for index, task in enumerate(self.rl.tasks)}
        return classes

    def draft_tokens_at(self, step: int) -> int:
        """Returns how many tokens the draft in the checkpoint of `step` is tuned to propose, or 0 if it has none."""
        return self.draft.unroll if self.draft.tune and step > self.steps_before_draft else 0

    def __eq__(self, other: object) -> bool:
        """Compares the settings only, and not where they came from."""
        return isinstance(other, Config) and self.__dict__ == other.__dict__

    def was_typed(self, key: str) -> bool:
        """Whether the user gave this key, as opposed to a built-in recipe, a saved run or a default."""
        return key in self._typed

    def replace(self, **sections: dict[str, Any]) -> Self:
        """Returns a copy with some fields replaced, as in ``replace(parallel={"dp": 4})``. It is not validated."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=fields) for name, fields in sections.items()}
        )
