"""The GPUs and nodes that a job can be planned for."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from k3train.errors import InputError, did_you_mean

GIB = 1 << 30
# Tensors may fill this much of a GPU. The rest is for the CUDA context, NCCL's buffers and fragmentation.
USABLE_SHARE = 0.88
USABLE_HOST_SHARE = 0.9


@dataclass(frozen=True)
class Rates:
    """What a GPU is assumed to reach, in FLOP/s, bytes a second, and seconds. No GPU has measured these."""

    # Products in bfloat16, by the kinds of `trace.events.Work`.
    matmul: float
    grouped_matmul: float
    attention: float
    attention_backward: float
    float32: float  # Any product in true float32, which does not use the tensor cores.
    memory: float
    # The links, for one GPU and one direction.
    network: float
    nvlink: float
    host: float
    float8_time: float = 0.68  # Of a product, relative to bfloat16.
    tf32_time: float = 2.0
    kda_slowness: float = 2.9  # A KDA kernel's time, over that of its memory traffic.
    speed_beside_collective: float = 0.92
    kernel_gap: float = 2e-6
    ring_latency: float = 10e-6
    hop_latency: float = 5e-6  # A ring takes at least this for each other member.
    exchange_latency: float = 20e-6  # Of an all-to-all, or of a batch of sends and receives.


@dataclass(frozen=True)
class Hardware:
    """A GPU and its usual node. Bandwidths are data-sheet peaks in GB/s; a link's is for one GPU and one direction."""

    name: str
    memory_gib: float
    tflops: float  # Dense bfloat16.
    memory_bandwidth: float
    nvlink_bandwidth: float
    network_bandwidth: float = 50
    host_bandwidth: float = 32  # Two GPUs share the link of a PCIe 5 switch.
    gpus_per_node: int = 8
    nvlink_gpus: int = 0  # The GPUs in one NVLink domain, if that is more than a node.
    host_memory_gib: float = 2000
    host_budget_gib: float = 1e12 / GIB  # What a search stays within if it can, since many nodes have only 1 TB.

    @property
    def usable_bytes(self) -> float:
        return self.memory_gib * GIB * USABLE_SHARE

    @property
    def usable_host_bytes(self) -> float:
        return self.host_memory_gib * GIB * USABLE_HOST_SHARE

    def peak_flops(self, itemsize: int) -> float:
        """Returns the peak FLOP/s for values of `itemsize` bytes. Float32 does not use the tensor cores."""
        return self.tflops * 1e12 * (1 if itemsize == 2 else 1 / 16)

    @property
    def rates(self) -> Rates:
        """The rates of an H100, each scaled by this GPU's peak over the H100's."""
        h100 = KINDS["h100"]
        arithmetic = self.tflops / h100.tflops
        return Rates(
            matmul=643e12 * arithmetic,
            grouped_matmul=600e12 * arithmetic,
            attention=470e12 * arithmetic,
            attention_backward=430e12 * arithmetic,
            float32=50e12 * arithmetic,
            memory=2680e9 * self.memory_bandwidth / h100.memory_bandwidth,
            network=43e9 * self.network_bandwidth / h100.network_bandwidth,
            nvlink=300e9 * self.nvlink_bandwidth / h100.nvlink_bandwidth,
            host=25.6e9 * self.host_bandwidth / h100.host_bandwidth,
        )

    def network_share(self, ranks: int, stride: int, *, all_to_all: bool = False) -> float:
        """Returns the share of a group's traffic that leaves its NVLink domain, for `ranks` ranks `stride` apart.

        The collective is a ring, unless it is `all_to_all`. A ring leaves a domain once, however many members it has
        there.
        """
        domain = self.nvlink_gpus or self.gpus_per_node
        if ranks * stride <= domain or ranks == 1:
            return 0.0
        in_one_domain = max(1, math.gcd(ranks * stride, domain) // stride)
        return (ranks - in_one_domain) / (ranks - 1) if all_to_all else 1 / in_one_domain


# The figures are in the order of the fields: GiB, TFLOP/s, and the bandwidths of memory, NVLink, network and host.
KINDS = {
    "h100": Hardware("H100", 79.6, 989, 3350, 450),
    "h200": Hardware("H200", 140.4, 989, 4800, 450),
    "b200": Hardware("B200", 179, 2250, 8000, 900),
    # Of the 72 GPUs of an NVL72 rack, a job's groups fill 64.
    "gb200": Hardware("GB200", 184, 2500, 8000, 900, 50, 225, gpus_per_node=4, nvlink_gpus=64, host_memory_gib=890),
}


def hardware_of(kind: str) -> Hardware:
    """Returns the hardware that ``--gpu`` names."""
    if kind.lower() not in KINDS:
        raise InputError(
            f"--gpu {kind} is not one of {', '.join(KINDS)}.{did_you_mean(kind.lower(), KINDS)} For another GPU, "
            "leave --gpu out and give its figures, beginning with --gpu-memory."
        )
    return KINDS[kind.lower()]


def kinds_named(text: str) -> set[str]:
    """Returns the `KINDS` that a Slurm gres, a constraint or a node's features name.

    An H100 NVL does not count as an H100, since its memory has another size.
    """
    # The lookahead rules out a longer number, "nvl" (but not "nvl72"), and a memory size such as "94gb".
    return set(re.findall(rf"(?<![a-z0-9])({'|'.join(KINDS)})(?![0-9]|.?nvl(?!\d)|.?9\d)", text.lower()))
