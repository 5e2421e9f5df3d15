"""The time that an event takes when it has the GPU and its links to itself."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from k3train.planner.hardware import Hardware, Rates
from k3train.planner.trace.events import Collective, Kernel, Work

# Groups for the report, by `Work.kind`.
_CATEGORIES = {
    "matmul": "dense matmuls",
    "grouped_matmul": "expert matmuls",
    "attention": "attention",
    "attention_backward": "attention",
    "kda": "KDA",
}


def kernel_seconds(work: Work, rates: Rates) -> float:
    """Returns the longer of a kernel's arithmetic and its memory traffic, with the gap before the next kernel."""
    moving = work.bytes / rates.memory * (rates.kda_slowness if work.kind == "kda" else 1)
    computing = work.flops / _flop_rate(work, rates) if work.flops else 0.0
    return max(moving, computing) + rates.kernel_gap


def _flop_rate(work: Work, rates: Rates) -> float:
    if work.precision == "float32":
        return rates.float32
    in_bfloat16: float = getattr(rates, work.kind)
    return in_bfloat16 / {"bfloat16": 1, "float8": rates.float8_time, "tf32": rates.tf32_time}[work.precision]


def category(kernel: Kernel) -> str:
    """Returns the group under which a kernel's time is reported."""
    work = kernel.work
    if work.kind == "matmul" and work.precision in ("float32", "tf32"):
        return "float32 matmuls"
    if work.kind in _CATEGORIES:
        return _CATEGORIES[work.kind]
    if kernel.triton:
        return "other Triton kernels"
    return "FSDP's copies and sums" if kernel.origin.site.startswith("fsdp") else "other operators"


def link_bytes(collective: Collective, rank: int, hardware: Hardware) -> Counter[tuple[str, str]]:
    """Returns the bytes of `rank` by link ("network" or "nvlink") and direction ("out" or "in").

    A ring enters and leaves an NVLink domain once. NCCL runs as many rings as the group has members there, each through
    another network card.
    """
    domain = hardware.nvlink_gpus or hardware.gpus_per_node
    sizes = Counter[tuple[str, str]]()
    near = sum(member // domain == rank // domain for member in collective.ring)
    on_network = collective.ring_bytes // near if near < len(collective.ring) else 0
    for direction, peers in (("out", collective.sent), ("in", collective.received)):
        sizes["network", direction] += on_network
        sizes["nvlink", direction] += collective.ring_bytes - on_network
        for peer, size in peers:
            sizes["nvlink" if peer // domain == rank // domain else "network", direction] += size
    return +sizes


class LinkTime(NamedTuple):
    """A collective's time on each link and direction, and its whole time if it shares none of them."""

    by_link: dict[tuple[str, str], float]
    alone: float


def collective_seconds(collective: Collective, rank: int, hardware: Hardware, rates: Rates) -> LinkTime:
    """Returns the time of a collective for `rank`. Its links work at the same time."""
    by_link = {key: size / getattr(rates, key[0]) for key, size in link_bytes(collective, rank, hardware).items()}
    slowest = max(by_link.values(), default=0.0)
    if collective.ring:
        return LinkTime(by_link, max(slowest + rates.ring_latency, (len(collective.ring) - 1) * rates.hop_latency))
    return LinkTime(by_link, slowest + rates.exchange_latency)
