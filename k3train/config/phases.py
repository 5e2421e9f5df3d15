"""What each stretch of a run trains on."""

from __future__ import annotations

from dataclasses import dataclass

from k3train.config.schema import Config, DataSource, TrainingPhase


@dataclass(frozen=True)
class PhaseSettings:
    index: int
    first_step: int
    seq_len: int
    global_batch: int
    micro_batch: int
    sources: tuple[DataSource, ...]
    qat: bool


def stages_of(config: Config) -> list[PhaseSettings]:
    """The run's stages with every setting filled in. A run without ``stages`` has one; the last has no end."""
    filled = []
    first_step = 1
    if config.rl.tasks:
        # A step's rows follow from its rollouts. This is what it would have if each of them filled a row.
        at_once = config.train.micro_batch * (config.parallel.dp or 1)
        rows = -(-config.rl.prompts * config.rl.answers // at_once) * at_once
        return [PhaseSettings(0, 1, config.data.seq_len, rows, config.train.micro_batch, (), config.train.qat)]
    for index, stage in enumerate(config.stages or (TrainingPhase(steps=config.train.steps),)):
        filled.append(
            PhaseSettings(
                index,
                first_step,
                stage.seq_len or config.data.seq_len,
                stage.global_batch or config.train.global_batch,
                stage.micro_batch or config.train.micro_batch,
                stage.sources or config.data.sources,
                config.train.qat if stage.qat is None else stage.qat,
            )
        )
        first_step += stage.steps
    return filled


def stage_at(config: Config, step: int) -> PhaseSettings:
    return [stage for stage in stages_of(config) if stage.first_step <= max(step, 1)][-1]


def key_of(config: Config, stage: PhaseSettings, field: str) -> str:
    """The config key from which a stage has one of its settings."""
    if config.stages and getattr(config.stages[stage.index], field) is not None:
        return f"stages.{stage.index}.{field}"
    return f"{'data' if field in ('seq_len', 'sources') else 'train'}.{field}"
