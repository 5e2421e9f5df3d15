"""The training phases of a run, which the config lists under ``stages``, and each step's batch within them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from k3train.config.batch_ramp import ramp_batch, ramp_boundaries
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

    @property
    def tokens_per_step(self) -> int:
        """The tokens in one step's batch, with any padding."""
        return self.global_batch * self.seq_len


def phases_of(config: Config) -> list[PhaseSettings]:
    """Returns the run's phases, each with its full batch. A run without ``stages`` has one. The last has no end."""
    phases = []
    first_step = 1
    if config.rl.tasks:
        # An RL step's batch depends on its rollouts. This is its size if each rollout fills one sequence.
        sequences_per_pass = config.train.micro_batch * (config.parallel.dp or 1)
        # It is rounded up to whole micro-batches on every data-parallel rank, in a number that the schedule can run.
        passes = -(-config.rl.prompts * config.rl.answers // sequences_per_pass)
        sequences = config.parallel.runnable_micro_batches(passes) * sequences_per_pass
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
    """Returns the phase to which a step belongs, with that step's batch, which is smaller during a ramp."""
    return _at(config, phases_of(config), max(step, 1))


def _at(config: Config, phases: list[PhaseSettings], step: int) -> PhaseSettings:
    phase = [phase for phase in phases if phase.first_step <= step][-1]
    batch = ramp_batch(config, step)
    return replace(phase, global_batch=batch) if batch and batch < phase.global_batch else phase


def segments_of(config: Config) -> list[PhaseSettings]:
    """Returns the run's segments: its phases, cut wherever the batch size changes within one.

    Each has its phase's `index`, and its own `first_step` and `global_batch`.
    """
    phases = phases_of(config)
    segments: list[PhaseSettings] = []
    for step in sorted(ramp_boundaries(config).union(phase.first_step for phase in phases)):
        segment = replace(_at(config, phases, step), first_step=step)
        if not segments or (segment.index, segment.global_batch) != (segments[-1].index, segments[-1].global_batch):
            segments.append(segment)
    return segments


def steps_by_segment(config: Config, after: int = 0, until: int | None = None) -> list[tuple[PhaseSettings, int]]:
    """Returns each segment with its number of steps after step `after`, up to `until` or else the run's last step."""
    last_step = config.train.steps if until is None else until
    segments = segments_of(config)
    ends = [*(segment.first_step - 1 for segment in segments[1:]), last_step]
    counts = [min(end, last_step) - max(each.first_step - 1, after) for each, end in zip(segments, ends, strict=True)]
    return [(segment, count) for segment, count in zip(segments, counts, strict=True) if count > 0]


def tokens_between(config: Config, after: int = 0, until: int | None = None) -> int:
    """Returns the tokens in the batches after step `after`, up to `until` or else the run's last step.

    It knows only this config. What a run read before a resume changed its batch is in its checkpoints' data state.
    """
    return sum(segment.tokens_per_step * steps for segment, steps in steps_by_segment(config, after, until))


def key_of(config: Config, phase: PhaseSettings, field: str) -> str:
    """Returns the config key from which a phase gets the setting `field`, for use in messages."""
    if config.stages and getattr(config.stages[phase.index], field) is not None:
        return f"stages.{phase.index}.{field}"
    return f"{'data' if field in ('seq_len', 'sources') else 'train'}.{field}"
