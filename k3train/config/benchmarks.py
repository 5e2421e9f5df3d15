"""The ``benchmarks`` section: the tasks of lm-evaluation-harness that score a run's milestones, and their side job."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator

from k3train.config.fields import Count, Line, LocalPath, Positive, PositiveReal, Real, Section, listed
from k3train.config.parallel import ParallelConfig
from k3train.config.slurm import SlurmConfig

# The settings that change a task's score. Scores are comparable only if these agree.
SCORE_KEYS = ("num_fewshot", "limit", "apply_chat_template", "max_length")
# The run's sbatch options that say where and when the training job itself runs.
_NOT_INHERITED = ("nodelist", "nodefile", "switches", "dependency", "begin", "deadline", "job-name", "output", "error")


def _names(value: Any) -> Any:
    """Accepts ``a,b`` as well as ``[a, b]``."""
    items = (str(item).split(",") for item in listed(value))
    return list(dict.fromkeys(name.strip() for names in items for name in names if name.strip()))


class SideJobConfig(Section):
    """What the side job asks of Slurm. All else is as in the run's ``slurm`` section."""

    nodes: Positive = 1
    """Together they must hold the weights in float32."""
    gpus_per_node: Count | None = None
    """By default, the run's."""
    ranks_per_node: Positive | None = None
    """By default, the run's."""
    partition: Line | None = None
    """By default, the run's."""
    account: Line | None = None
    """By default, the run's."""
    qos: Line | None = None
    """By default, the run's."""
    time: str = "04:00:00"
    """The time limit of one try."""
    options: dict[str, Line] = {}  # noqa: RUF012
    """More sbatch options, on top of the run's. `false` drops one of those."""

    @field_validator("time", "options", mode="before")
    @classmethod
    def _as_in_the_slurm_section(cls, value: Any, field: ValidationInfo) -> Any:
        try:
            return getattr(SlurmConfig.model_validate({field.field_name: value}), str(field.field_name))
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None

    def on_top_of(self, run: SlurmConfig) -> SlurmConfig:
        """Returns the side job's whole ``slurm`` section."""
        options = {name: value for name, value in run.options.items() if name not in _NOT_INHERITED}
        own = self.model_dump(exclude_none=True)
        if self.gpus_per_node is not None:
            options.pop("gres", None)
            own.setdefault("ranks_per_node", None)
        own |= {"options": options | self.options, "spare_nodes": 0, "signal_seconds": None}
        return run.model_copy(update=own)


class BenchmarksConfig(Section):
    """The ``benchmarks`` section: [scores](benchmarks.md) at each milestone and at the last step, from a side job."""

    tasks: Annotated[tuple[Line, ...], BeforeValidator(_names)] = ()
    """Tasks, groups or tags of lm-evaluation-harness, such as `[hellaswag, mmlu]`."""
    include_path: LocalPath | None = None
    """A folder of your own task files. The functions that they name are run."""
    num_fewshot: Count | None = None
    """The examples in each prompt. By default, each task's own number."""
    limit: Positive | None = None
    """Scores only this many documents of each task."""
    apply_chat_template: bool = False
    """Prompts in the chat format that the model was tuned on."""
    max_length: Positive | None = None
    """The window in tokens. A longer context loses its beginning. By default, `model.max_position_embeddings`."""
    confirm_run_unsafe_code: bool = False
    """Allows tasks that run the code which the model writes, with your rights and in no sandbox."""
    batch_tokens: Positive = 8192
    """The tokens that a data-parallel rank reads in one pass."""
    batch_size: Positive = 32
    """The sequences that a data-parallel rank generates at once."""
    every_steps: Positive | None = None
    """Also scores the first checkpoint at or after each multiple of this, which is kept only until then."""
    device: Literal["cpu", "cuda"] | None = None
    """By default, on Slurm the run's. A local run's side job uses the CPU, and leaves the GPUs to training."""
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    """The side job's layout, with the keys of `parallel`."""
    slurm: SideJobConfig = Field(default_factory=SideJobConfig)
    """The side job's resources."""
    max_tries: Positive = 3
    """How often a checkpoint's side job is started before it is given up."""
    retry_seconds: Real = 60.0
    """The pause before another try."""
    hold_hours: PositiveReal = 72.0
    """How long a checkpoint is held for its scores before its side job is cancelled and given up."""
