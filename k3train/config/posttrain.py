"""The ``rl`` and ``distill`` sections."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from k3train.config.engine import EngineConfig
from k3train.config.fields import AnyPath, Count, Line, Positive, PositiveReal, Real, Section, Share, listed

Effort = Literal["low", "high", "max"]


class RLTask(Section):
    """One source of problems and rewards. A path alone is short for ``{path: PATH}``."""

    environment: Line = "answers"
    """`answers`, `mailbox`, or `package.module:Class` for [your own](environments.md)."""
    path: AnyPath | None = None
    """The environment's file of problems."""
    options: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """The environment's other arguments. They are [private](#secrets)."""
    domain: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "general"
    """Names the task's curves, and picks its teacher."""
    effort: Annotated[tuple[Effort, ...], BeforeValidator(listed)] = ()
    """The thinking effort, or a list from which each prompt draws one. Without it, the model does not think."""
    weight: Real = 1.0
    """The task's share of the prompts."""
    max_new_tokens: Positive | None = None
    """Replaces `rl.max_new_tokens`."""
    effort_budget: PositiveReal | None = None
    """Replaces `rl.effort_budget`."""
    judge_weight: Share = 0.0
    """The judge's share of the reward. The rest is the verifier's."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class RLConfig(Section):
    """The ``rl`` section: the tasks of reinforcement learning, how rollouts are sampled, and the policy loss."""

    tasks: Annotated[tuple[RLTask, ...], BeforeValidator(listed)] = ()
    """A list of tasks. A bare path stands for a file of checked answers."""
    prompts: Positive = 64
    """The number of prompts under way at the start of a step."""
    answers: Positive = 8
    """The number of rollouts for each prompt."""
    pause_share: Annotated[Share, Field(gt=0)] = 0.75
    """A step stops sampling once this share of them has finished. 1 waits for all."""
    backlog: Positive = 4
    """At most this many times `prompts` prompts wait for their last answers."""
    max_rounds: Positive = 8
    """A step samples at most this many times to get an answer with an advantage."""
    max_new_tokens: Positive | None = None
    """The limit of a rollout, over all its turns. `data.seq_len` limits it too, with its prompt and its tool output."""
    temperature: PositiveReal = 1.0
    """It is part of the policy, in sampling and in training."""
    ratio_bounds: tuple[Share, Annotated[float, Field(ge=1)]] = (0.5, 2.0)
    """A token whose probability has changed by a factor outside these gets no policy gradient."""
    log_ratio_penalty: Real = 0.01
    """The weight of the squared logarithm of that factor in the loss."""
    effort_budget: PositiveReal | None = None
    """An answer longer than this many times its problem's reference length gets a reward of −1."""
    reference_lengths: AnyPath | None = None
    """The file from `k3 lengths`."""
    tokenizer: Line | None = None
    """As `k3 data prepare` takes it. By default, that of `model.pretrained`, or else `bytes`."""
    prefill_tokens: Positive = 8192
    """The prompt tokens that a rank reads in one pass."""
    workers: Positive = 2
    """Each rank's processes for environments."""
    call_timeout_seconds: PositiveReal = 60.0
    """A call to an environment that takes longer fails its rollout."""
    patience_seconds: Real | None = None
    """How long the other rollouts wait for a slow call. By default, 10 on CPUs or with `train.deterministic`, and else
    0.
    """
    snapshot_kb: Positive = 16
    """The room for an environment's snapshot in a paused rollout."""
    samples: Count = 8
    """How many rollouts are kept now and then, for people to read."""
    dump_rollouts: bool = False
    """Writes [every rollout](rollouts.md#the-dump-of-all-rollouts) to `rollouts/` in the run directory."""
    eval_temperature: Real | None = None
    """The temperature of validation and of `k3 eval`. 0 is greedy. By default, `temperature`."""
    eval_answers: Positive | None = None
    """The answers to each prompt in validation and in `k3 eval`. By default, the largest `pass_at`, or else 1."""
    pass_at: Annotated[tuple[Positive, ...], BeforeValidator(listed)] = ()
    """Each k of [pass@k](rollouts.md#passk). By default, with several `eval_answers`: 1, 2, 4 and so on, and that
    number.
    """
    pass_score: float | None = None
    """An answer passes if its verifier's score is at least this. By default, 1."""
    engine: EngineConfig = Field(default_factory=EngineConfig)
    """A [serving engine](engines.md) that does the sampling."""

    @field_validator("tasks")
    @classmethod
    def _some_weight(cls, tasks: tuple[RLTask, ...]) -> tuple[RLTask, ...]:
        if tasks and not any(task.weight for task in tasks):
            raise ValueError("needs at least one task with a weight above 0")
        return tasks

    @model_validator(mode="after")
    def _enough_answers(self) -> Self:
        answers = self.validation_answers
        if max(self.pass_at, default=1) > answers:
            k = max(self.pass_at)
            raise ValueError(f"pass@{k} needs rl.eval_answers={k} or more, not {answers}. Or lower rl.pass_at")
        if self.eval_temperature == 0 and answers > 1:
            raise ValueError(
                f"rl.eval_temperature=0 is greedy, so all {answers} answers to a prompt would be the same. "
                "Raise it, or set rl.eval_answers=1 rl.pass_at=1"
            )
        return self

    @property
    def validation_answers(self) -> int:
        """The number of answers to each prompt of a validation."""
        return self.eval_answers or max(self.pass_at, default=1)

    def table_shape(self, seq_len: int) -> tuple[int, int]:
        """Returns the shape of the checkpoint's table of paused rollouts.

        It has a row for each rollout that can be begun and not yet trained on, and a column for each byte of one.
        """
        rollouts = self.backlog * self.prompts * self.answers
        # A rollout has three 4-byte arrays with an entry for each token, and 16 bytes a token leave room to spare. The
        # extra KiB is for its other fields.
        return rollouts, 16 * seq_len + (self.snapshot_kb + 1) * 1024

    def budget_of(self, task: RLTask) -> float | None:
        """Returns the task's effort budget, or else the section's."""
        return task.effort_budget or self.effort_budget


class Teacher(Section):
    """A model to distill from. A path alone is short for ``{path: PATH}``."""

    path: AnyPath
    """The teacher's model. Required."""
    domain: Line | None = None
    """The domain that it teaches. By default, all."""
    effort: Effort | None = None
    """The effort that it teaches. By default, all."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class DistillConfig(Section):
    """The ``distill`` section: on-policy distillation from one or more teachers."""

    teachers: Annotated[tuple[Teacher, ...], BeforeValidator(listed)] = ()
    """The models to learn from, each a path or `{path, domain, effort}`."""
    max_advantage: PositiveReal = 5.0
    """The bound of a token's log-ratio."""
    keep_on_host: bool = False
    """Keeps each rank's shard of every teacher in host memory, instead of reading it in each step."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        subjects = [(teacher.domain, teacher.effort) for teacher in self.teachers]
        for index, subject in enumerate(subjects):
            first = subjects.index(subject)
            if first != index:
                raise ValueError(f"distill.teachers.{first} and {index} have the same domain and effort")
        return self

    def teacher_of(self, domain: str, effort: str | None) -> int | None:
        """Returns the index of the teacher that matches best, or None. The domain counts for more than the effort."""
        subjects = {(teacher.domain, teacher.effort): index for index, teacher in enumerate(self.teachers)}
        wanted: list[Any] = [(domain, effort), (domain, None), (None, effort), (None, None)]
        return next((subjects[subject] for subject in wanted if subject in subjects), None)
