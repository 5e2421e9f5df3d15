"""Whether a job fits its GPUs and its nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.phases import PhaseSettings, stages_of
from k3train.planner.activation_model import rollouts
from k3train.planner.activation_model.rank_memory import RankMemory, step_usage
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.activation_model.usage import Usage
from k3train.planner.checkpoint_interval import LOCAL_COPIES, shard_bytes
from k3train.planner.hardware import GIB, Hardware

PINNED = 1.4  # PyTorch rounds each offloaded activation up to a power of two.
PROCESS_BYTES = 4 * GIB  # Python, torch, and the libraries of CUDA.


@dataclass(frozen=True)
class PeakMemory:
    """A pipeline rank's memory, in the stretch of the run that needs most."""

    rank: RankMemory
    phases: dict[str, Usage]  # Of a step: training, and before that perhaps sampling and a teacher's pass.

    @classmethod
    def of(cls, rank: RankMemory) -> PeakMemory:
        phases: dict[str, Usage | None] = {"training": step_usage(rank)}
        if rank.config.rl.tasks:
            phases |= {"sampling": rollouts.sampling_usage(rank), "teacher": rollouts.teacher_usage(rank)}
        return cls(rank, {name: usage for name, usage in phases.items() if usage})

    @property
    def usage(self) -> Usage:
        return max(self.phases.values(), key=lambda usage: usage.peak)

    @property
    def shard(self) -> float:
        return shard_bytes(self.rank.units) + rollouts.table_bytes(self.rank.config)

    def host(self) -> dict[str, float]:
        """The bytes of one rank, by use."""
        config = self.rank.config
        usage = self.phases["training"]
        in_memory = (config.checkpoint.local_dir or "").startswith("/dev/shm")
        more = {"paused_rollouts": rollouts.table_bytes(config), "teachers": rollouts.kept_teacher_bytes(self.rank)}
        return {
            "checkpoint_snapshot": self.shard,
            "local_checkpoints": LOCAL_COPIES * self.shard * in_memory,
            "state": usage.host,
            "activations": PINNED * (usage.host_peak - usage.host),
            "processes": PROCESS_BYTES + (config.data.cache_mb << 20),
        } | (more if config.rl.tasks else {})

    def fits(self, hardware: Hardware) -> bool:
        on_node = sum(self.host().values()) * hardware.gpus_per_node
        return self.usage.peak <= hardware.usable_bytes and on_node <= hardware.usable_host_bytes


def distinct_stages(config: Config) -> list[PhaseSettings]:
    """Of the run's stretches, those that need different memory. The one with the largest micro-batch is first."""
    stages = {
        (stage.seq_len, stage.micro_batch, stage.global_batch, stage.qat): stage
        for stage in reversed(stages_of(config))
    }
    return sorted(stages.values(), key=lambda s: (-s.seq_len * s.micro_batch, -s.seq_len, -s.global_batch, -s.qat))


def loads(config: Config, conditions: Conditions) -> Iterator[PeakMemory]:
    """Of each pipeline rank, the likeliest to be fullest first."""
    ranks = config.parallel.pp
    for number in dict.fromkeys([0, ranks - 1, *range(ranks)]):
        traced = [RankMemory.of(config, stage, conditions, number) for stage in distinct_stages(config)]
        yield max(map(PeakMemory.of, traced), key=lambda load: load.usage.peak)
