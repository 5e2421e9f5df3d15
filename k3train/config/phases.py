"""The training phases of a run, which the config lists under ``stages``."""

from __future__ import annotations

from dataclasses import dataclass

from k3train.config.data import DataSource
from k3train.config.schema import Config
from k3train.config.training import TrainingPhase


@dataclass(frozen=True)
class PhaseSettings:
    """One phase, with the settings that it leaves out filled in. Steps are counted from 1."""

    index: int
    first_step: int
    seq_len: int
    global_batch: int
    micro_batch: int
    sources: tuple[DataSource, ...]
    qat: bool


def phases_of(config: Config) -> list[PhaseSettings]:
    """Returns the run's phases. A run without ``stages`` has one. The last phase lasts until the run ends."""
    phases = []
    first_step = 1
    if config.rl.tasks:
        # An RL step's batch depends on its rollouts. This is its size if each rollout fills one sequence.
        sequences_per_pass = config.train.micro_batch * (config.parallel.dp or 1)
        # It is rounded up to whole micro-batches on every data-parallel rank.
        sequences = -(-config.rl.prompts * config.rl.answers // sequences_per_pass) * sequences_per_pass
        return [PhaseSettings(0, 1, config.data.seq_len, sequences, config.train.micro_batch, (), config.train.qat)]
    for index, phase in enumerate(config.stages or (TrainingPhase(steps=config.train.steps),)):
        phases.append(
            PhaseSettings(
                index=index,
                first_step=first_step,
                seq_len=phase.seq_len or config.data.seq_len,
                global_batch=phase.global_batch or config.train.global_batch,
                micro_batch=phase.micro_batch or config.train.micro_batch,
                sources=phase.sources or config.data.sources,
                qat=config.train.qat if phase.qat is None else phase.qat,
            )
        )
        first_step += phase.steps
    return phases


def phase_at(config: Config, step: int) -> PhaseSettings:
    """Returns the phase to which a step belongs."""
    return [phase for phase in phases_of(config) if phase.first_step <= max(step, 1)][-1]


def key_of(config: Config, phase: PhaseSettings, field: str) -> str:
    """Returns the config key from which a phase gets the setting `field`, for use in messages."""
    if config.stages and getattr(config.stages[phase.index], field) is not None:
        return f"stages.{phase.index}.{field}"
    return f"{'data' if field in ('seq_len', 'sources') else 'train'}.{field}"
