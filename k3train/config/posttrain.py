"""The settings of reinforcement learning and of distillation. docs/config.md says what each does."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from k3train.config.fields import AnyPath, Count, Line, Positive, PositiveReal, Real, Section, Share, listed

Effort = Literal["low", "high", "max"]


class RLTask(Section):
    environment: Line = "answers"
    path: AnyPath | None = None
    options: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    domain: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "general"
    effort: Annotated[tuple[Effort, ...], BeforeValidator(listed)] = ()
    weight: Real = 1.0
    max_new_tokens: Positive | None = None
    effort_budget: PositiveReal | None = None
    judge_weight: Share = 0.0

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class RLConfig(Section):
    tasks: Annotated[tuple[RLTask, ...], BeforeValidator(listed)] = ()
    prompts: Positive = 64
    answers: Positive = 8
    pause_share: Annotated[Share, Field(gt=0)] = 0.75
    backlog: Positive = 4
    max_rounds: Positive = 8
    max_new_tokens: Positive | None = None
    temperature: PositiveReal = 1.0
    ratio_bounds: tuple[Share, Annotated[float, Field(ge=1)]] = (0.5, 2.0)
    log_ratio_penalty: Real = 0.01
    effort_budget: PositiveReal | None = None
    reference_lengths: AnyPath | None = None
    tokenizer: Line | None = None
    prefill_tokens: Positive = 8192
    workers: Positive = 2
    call_timeout_seconds: PositiveReal = 60.0
    patience_seconds: Real | None = None
    snapshot_kb: Positive = 16
    samples: Count = 8

    @field_validator("tasks")
    @classmethod
    def _some_weight(cls, tasks: tuple[RLTask, ...]) -> tuple[RLTask, ...]:
        if tasks and not any(task.weight for task in tasks):
            raise ValueError("needs at least one task with a weight above 0")
        return tasks

    def table_shape(self, seq_len: int) -> tuple[int, int]:
        """The rollouts that can be begun and not yet trained on, and the bytes that a checkpoint has for each."""
        return self.backlog * self.prompts * self.answers, 16 * seq_len + (self.snapshot_kb + 1 << 10)

    def budget_of(self, task: RLTask) -> float | None:
        return task.effort_budget or self.effort_budget


class Teacher(Section):
    """It takes every domain or effort where it names none."""

    path: AnyPath
    domain: Line | None = None
    effort: Effort | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class DistillConfig(Section):
    teachers: Annotated[tuple[Teacher, ...], BeforeValidator(listed)] = ()
    max_advantage: PositiveReal = 5.0
    keep_on_host: bool = False

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        places = [(teacher.domain, teacher.effort) for teacher in self.teachers]
        for index, place in enumerate(places):
            if (first := places.index(place)) != index:
                raise ValueError(f"distill.teachers.{first} and {index} have the same domain and effort")
        return self

    def teacher_of(self, domain: str, effort: str | None) -> int | None:
        """The index of the one that fits most closely. The domain counts for more than the effort."""
        places = {(teacher.domain, teacher.effort): index for index, teacher in enumerate(self.teachers)}
        wanted: list[Any] = [(domain, effort), (domain, None), (None, effort), (None, None)]
        return next((places[place] for place in wanted if place in places), None)
