"""The ``parallel`` and ``kernels`` sections: where a step is computed, and by which implementations."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator

from k3train.config.fields import (
    Positive,
    PositiveReal,
    Section,
    listed,
)


class ParallelConfig(Section):
    """The ``parallel`` section: how the model and the batch are divided among the ranks."""

    dp: Positive | None = None
    """Data-parallel degree. By default 1, or under Slurm or torchrun what the number of ranks gives."""
    tp: Positive = 1
    """Tensor-parallel degree."""
    cp: Positive = 1
    """Context-parallel degree."""
    pp: Positive = 1
    """Pipeline-parallel degree."""
    ep: Positive = 1
    """Expert-parallel degree. It must divide dp × tp × cp."""
    virtual_stages: Positive = 1
    """Pipeline stages on each pipeline rank. Above 1, the schedule is interleaved."""
    sharding: Literal["zero1", "zero2", "zero3"] = "zero2"
    """What is sharded over the data-parallel ranks, by its ZeRO stage."""
    replicas: Positive = 1
    """Hybrid sharding: this many copies, each sharded over its part of dp."""
    balanced_experts: bool = False
    """Copies hot experts so that a node's expert ranks all compute the same amount."""
    ranks_per_node: Positive | None = None
    """How many consecutive ranks [count as one node](parallelism.md#nodes). By default, those that share a host."""
    dispatcher: Literal["all_to_all", "deepep"] = "all_to_all"
    """What sends the tokens to their experts in training: NCCL's all-to-alls, or [DeepEP](parallelism.md#deepep)."""
    context_attention: Literal["auto", "ulysses", "latent"] = "auto"
    """How MLA runs under context parallelism."""
    schedule: Literal["1f1b", "zero_bubble", "overlapped"] = "1f1b"
    """The order of the passes. `overlapped` [hides communication](parallelism.md#overlap), also without a pipeline."""
    stage_layers: Annotated[tuple[Positive, ...], BeforeValidator(listed)] = ()
    """The number of layers in each pipeline stage. By default, they are balanced by FLOPs."""
    timeout_seconds: PositiveReal = 1800.0
    """How long a rank waits for the others."""

    def runnable_micro_batches(self, at_least: int) -> int:
        """Returns the fewest micro-batches, from `at_least` on, that the schedule can run.

        An interleaved schedule deals them into equal rounds of at least pp.
        """
        is_interleaved = self.schedule == "zero_bubble" or (self.schedule == "1f1b" and self.virtual_stages > 1)
        count = at_least
        while is_interleaved and count % max(1, count // self.pp):
            count += 1
        return count


class KernelsConfig(Section):
    """The ``kernels`` section: which implementation runs each operator."""

    backend: Literal["auto", "triton", "torch", "fla", "cudnn", "flash3", "flash4", "flash_kda"] = "auto"
    """`auto` [checks and times the others](kernels.md#the-choice) on a GPU, and is `torch` on a CPU. A
    [library](kernels.md#other-libraries) leaves the operators that it lacks to `auto`. A named backend that fails the
    check is an error.
    """
    compile: bool = False
    """Applies `torch.compile` to the RMSNorms, and to AttnRes, the gated norm and SiTU-GLU where they use `torch`."""
