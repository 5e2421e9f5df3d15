"""`Config`, and the rules that span its sections. Each section has a file of its own beside this one.

The docstring under a section's field is its row in docs/config.md. ``python -m scripts.config_docs`` rewrites those.
"""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from k3train.config.alerts import AlertsConfig
from k3train.config.architecture import MX_BLOCK_SIZE, ModelConfig
from k3train.config.benchmarks import BenchmarksConfig
from k3train.config.budget import BudgetConfig
from k3train.config.data import NO_DATA, DataConfig
from k3train.config.draft import DraftConfig
from k3train.config.fields import (
    Section,
    listed,
)
from k3train.config.judge import JudgeConfig
from k3train.config.lora import LoraConfig
from k3train.config.lora_checks import check_lora
from k3train.config.memory import MemoryConfig
from k3train.config.optim import OptimConfig
from k3train.config.parallel import KernelsConfig, ParallelConfig
from k3train.config.param_names import frozen_backbone, frozen_names, tensor_names
from k3train.config.posttrain import DistillConfig, RLConfig
from k3train.config.resilience import CheckpointConfig, ResilienceConfig
from k3train.config.run import RunConfig
from k3train.config.slurm import SlurmConfig
from k3train.config.tracking import MlflowConfig, MonitoringConfig
from k3train.config.training import TrainConfig, TrainingPhase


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
    benchmarks: BenchmarksConfig = Field(default_factory=BenchmarksConfig)
    budget: BudgetConfig = Field(default_factory=BudgetConfig)

    # The keys that the user gave, in a file or on the command line.
    _typed: frozenset[str] = PrivateAttr(default=frozenset())
    # The marker of each private value that the config was loaded with.
    _markers: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _has_data(self, info: ValidationInfo) -> Self:
        if self.distill.teachers and not self.rl.tasks:
            raise ValueError("distill.teachers needs rl.tasks, whose prompts the student answers")
        needs_data = (info.context or {}).get("needs_data", True)
        if needs_data and not self.data.sources and not self.rl.tasks:
            raise ValueError(f"data.sources {NO_DATA}")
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

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        check_lora(self)
        return self

    @property
    def always_has_qat(self) -> bool:
        """Whether every step of the run is quantization-aware."""
        by_phase = [self.train.qat if phase.qat is None else phase.qat for phase in self.stages]
        return all(by_phase or [self.train.qat])

    @property
    def lora(self) -> LoraConfig | None:
        """``train.lora`` with `packed_base` decided, or None in a run without adapters."""
        lora = self.train.lora
        if not lora.rank:
            return None
        return lora.model_copy(update={"packed_base": self.always_has_qat}) if lora.packed_base is None else lora

    @property
    def steps_before_draft(self) -> int:
        """The number of steps that train the whole model before the tuning of its draft begins."""
        return self.draft.pretrain_steps if self.draft.tune and not self.model.pretrained else 0

    @property
    def frozen(self) -> frozenset[str]:
        """The names of the tensors that no step changes. RL uses neither the MTP layer nor the vision tower."""
        if self.train.lora.rank:
            return frozenset(tensor_names(self.model))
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
