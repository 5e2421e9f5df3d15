"""Every setting, with its type, default and range. docs/config.md says what each one does."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from k3train.config.alerts import AlertsConfig
from k3train.config.architecture import MX_RUN, ModelConfig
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
    name: Line
    dir: LocalPath
    seed: Count = 0
    next_stage: bool = False


class DataSource(Section):
    path: AnyPath
    weight: Real | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


Sources = Annotated[tuple[DataSource, ...], BeforeValidator(listed)]


_NO_DATA = "needs at least one dataset with a weight above 0; k3 data prepare makes one"


def _check_mixture(sources: tuple[DataSource, ...] | None) -> tuple[DataSource, ...] | None:
    if sources is not None and all(source.weight == 0 for source in sources):
        raise ValueError(_NO_DATA)
    return sources


class DataConfig(Section):
    sources: Sources = ()
    seq_len: Annotated[Positive, Field(ge=2)] = 8192
    validation: Sources = ()
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    cache_mb: Positive = 256

    @field_validator("sources")
    @classmethod
    def _mixture(cls, sources: tuple[DataSource, ...]) -> tuple[DataSource, ...] | None:
        return _check_mixture(sources) if sources else sources


class TrainingPhase(Section):
    """A stretch of steps. What it leaves out comes from ``data`` and ``train``."""

    steps: Positive
    seq_len: Annotated[Positive, Field(ge=2)] | None = None
    global_batch: Positive | None = None
    micro_batch: Positive | None = None
    sources: Sources | None = None
    qat: bool | None = None

    _mixture = field_validator("sources")(_check_mixture)


class TrainConfig(Section):
    steps: Positive = 1000
    global_batch: Positive = 8
    micro_batch: Positive = 1
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    deterministic: bool = False
    balancing: Literal["quantile", "off"] = "quantile"
    qat: bool = False
    freeze: Annotated[tuple[Line, ...], BeforeValidator(listed)] = ()
    unfreeze: Annotated[tuple[Line, ...], BeforeValidator(listed)] = ()
    mtp_loss_weight: Real = 0.1
    eval_every_steps: Positive | None = 1000
    eval_sequences: Count = 64
    peak_tflops: PositiveReal | None = None
    callbacks: Plugins = ()
    """Your own [callbacks](extending.md#callbacks), each `module:Class` or `{class, options}`."""
    loss: PluginConfig | None = None
    """Your own [loss](extending.md#losses), as `module:Class` or `{class, options}`. By default, cross-entropy."""


class OptimConfig(Section):
    lr: Real = 2e-4
    weight_decay: Real = 0.1
    clip_grad_norm: Real | None = 1.0
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    warmup_steps: Count | None = None
    rewarm_steps: Count | None = None
    decay_fraction: Annotated[Share, Field(gt=0)] = 0.2
    min_lr_ratio: Share = 0.1
    momentum: Decay = 0.95
    nesterov: bool = True
    newton_schulz_steps: Positive = 5
    adam_betas: tuple[Decay, Decay] = (0.9, 0.95)
    adam_eps: PositiveReal = 1e-8
    qk_clip: Real | None = 100.0
    max_skipped_steps: Count = 3


class ParallelConfig(Section):
    dp: Positive | None = None
    tp: Positive = 1
    cp: Positive = 1
    pp: Positive = 1
    ep: Positive = 1
    virtual_stages: Positive = 1
    sharding: Literal["zero1", "zero2", "zero3"] = "zero2"
    replicas: Positive = 1
    balanced_experts: bool = False
    context_attention: Literal["auto", "ulysses", "latent"] = "auto"
    schedule: Literal["1f1b", "zero_bubble"] = "1f1b"
    stage_layers: Annotated[tuple[Positive, ...], BeforeValidator(listed)] = ()
    timeout_seconds: PositiveReal = 1800.0


class KernelsConfig(Section):
    backend: Literal["auto", "triton", "fla", "torch"] = "auto"
    compile: bool = False


class MlflowConfig(Section):
    enabled: bool = True
    uri: Line | None = None
    experiment: Line = "k3train"

    @field_validator("uri")
    @classmethod
    def _usable(cls, uri: str | None) -> str | None:
        return uri if uri is None or is_deferred(uri) else _tracking_uri(uri)

    def resolved_uri(self) -> str | None:
        uri = resolved("mlflow.uri", self.uri)
        try:
            return _tracking_uri(uri) if uri else None
        except ValueError as error:
            raise InputError(f"mlflow.uri, with its variables filled in, {error}") from None


class MonitoringConfig(Section):
    """Where metrics go besides MLflow."""

    sinks: Plugins = ()
    """[Metric sinks](monitoring.md#metric-sinks): `tensorboard`, `wandb`, `prometheus`, or your own `module:Class`."""


def _tracking_uri(uri: str) -> str:
    if uri.startswith("sqlite:///"):
        return "sqlite:///" + os.path.abspath(os.path.expanduser(uri.removeprefix("sqlite:///")))
    if "://" not in uri and uri != "databricks":
        raise ValueError("must be a URL such as http://host:5000 or sqlite:///mlflow.db")
    return uri


class Config(Section):
    """A resolved, read-only config. `load_config` makes one."""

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

    _typed: frozenset[str] = PrivateAttr(default=frozenset())
    _markers: dict[str, str] = PrivateAttr(default_factory=dict)  # Of the private values that it was loaded with.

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
    def _can_quantise(self) -> Self:
        if self.model.unpackable and (self.train.qat or any(stage.qat for stage in self.stages)):
            raise ValueError(f"qat=true scales runs of {MX_RUN} values, so {self.model.unpackable} must be a multiple")
        return self

    @model_validator(mode="after")
    def _fit_model_to_draft(self) -> Self:
        """Returns the config with a model that has a draft if, and only if, the run tunes one."""
        if self.draft.tune and self.rl.tasks:
            raise ValueError("draft.tune=true learns from data.sources, so it cannot go with rl.tasks")
        model = self.draft.fitted(self.model)
        return self if model == self.model else self.model_copy(update={"model": model})

    @model_validator(mode="after")
    def _can_freeze(self) -> Self:
        frozen_names(self.model, self.train.freeze, self.train.unfreeze)
        return self

    @property
    def steps_before_draft(self) -> int:
        return self.draft.pretrain_steps if self.draft.tune and not self.model.pretrained else 0

    @property
    def frozen(self) -> frozenset[str]:
        """The tensors that no step of the run changes. Rollouts use neither the MTP layer nor the vision tower."""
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

    def drafts_at(self, step: int) -> int:
        """The tokens for which the draft in the checkpoint of `step` has been tuned."""
        return self.draft.unroll if self.draft.tune and step > self.steps_before_draft else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.__dict__ == other.__dict__

    def was_typed(self, key: str) -> bool:
        """Whether the user gave this key, as opposed to a built-in recipe, a saved run or a default."""
        return key in self._typed

    def replace(self, **sections: dict[str, Any]) -> Self:
        """A copy with some fields of some sections replaced."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=fields) for name, fields in sections.items()}
        )
