"""Finds each pipeline rank's peak memory, on the GPU and on the host, and whether it fits the hardware."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.phases import PhaseSettings, phases_of
from k3train.planner.activation_model import rollouts
from k3train.planner.activation_model.rank_memory import RankMemory, step_usage
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.activation_model.usage import Usage
from k3train.planner.checkpoint_interval import LOCAL_COPIES, shard_bytes
from k3train.planner.hardware import GIB, Hardware

PINNED_OVERHEAD = 1.1  # PyTorch rounds the last pinned page of each offloaded activation up to a power of two.
PROCESS_BYTES = 4 * GIB  # Python, torch, and the libraries of CUDA.


@dataclass(frozen=True)
class PeakMemory:
    """One pipeline rank's memory, in the training phase that needs the most."""

    rank: RankMemory
    phases: dict[str, Usage]
    """The memory of each part of a step: "training", and in RL perhaps "sampling" and "teacher"."""

    @classmethod
    def of(cls, rank: RankMemory) -> PeakMemory:
        phases: dict[str, Usage | None] = {"training": step_usage(rank)}
        if rank.config.rl.tasks:
            sampling = None if rank.config.rl.engine.enabled else rollouts.sampling_usage(rank)
            phases |= {"sampling": sampling, "teacher": rollouts.teacher_usage(rank)}
        return cls(rank, {name: usage for name, usage in phases.items() if usage})

    @property
    def usage(self) -> Usage:
        """The part of a step with the highest peak on the device."""
        return max(self.phases.values(), key=lambda usage: usage.peak)

    @property
    def shard(self) -> float:
        """The bytes of the rank's checkpoint shard."""
        return shard_bytes(self.rank.units) + rollouts.table_bytes(self.rank.config)

    def host(self) -> dict[str, float]:
        """Returns the host memory of one rank, in bytes by use."""
        config = self.rank.config
        usage = self.phases["training"]
        in_memory = (config.checkpoint.local_dir or "").startswith("/dev/shm")
        by_use = {
            "checkpoint_snapshot": self.shard,
            "local_checkpoints": LOCAL_COPIES * self.shard if in_memory else 0.0,
            "state": usage.host,
            "activations": PINNED_OVERHEAD * (usage.host_peak - usage.host),
            "processes": PROCESS_BYTES + (config.data.cache_mb << 20),
        }
        if config.rl.tasks:
            by_use["paused_rollouts"] = rollouts.table_bytes(config)
            by_use["teachers"] = rollouts.kept_teacher_bytes(self.rank)
        return by_use

    def within_budget(self, hardware: Hardware) -> bool:
        """Whether a node's worth of such ranks stays within the host's budget."""
        return sum(self.host().values()) * hardware.gpus_per_node <= hardware.host_budget_gib * GIB

    def fits(self, hardware: Hardware) -> bool:
        """Whether the rank fits a GPU, and a node's worth of such ranks fits the host's memory."""
        on_node = sum(self.host().values()) * hardware.gpus_per_node
        return self.usage.peak <= hardware.usable_bytes and on_node <= hardware.usable_host_bytes


def distinct_phases(config: Config) -> list[PhaseSettings]:
    """Returns the training phases that differ in their memory, the one with the largest micro-batch first."""
    phases = {
        (phase.seq_len, phase.micro_batch, phase.global_batch, phase.qat): phase
        for phase in reversed(phases_of(config))
    }

    def size(phase: PhaseSettings) -> tuple[int, int, int, bool]:
        return phase.seq_len * phase.micro_batch, phase.seq_len, phase.global_batch, phase.qat

    return sorted(phases.values(), key=size, reverse=True)


def peak_memories(config: Config, conditions: Conditions) -> Iterator[PeakMemory]:
    """Yields the peak memory of each pipeline rank. The first and the last come first, as the likeliest not to fit."""
    ranks = config.parallel.pp
    for number in dict.fromkeys([0, ranks - 1, *range(ranks)]):
        traced = [RankMemory.of(config, phase, conditions, number) for phase in distinct_phases(config)]
        yield max(map(PeakMemory.of, traced), key=lambda peak: peak.usage.peak)
