"""The parts of `make gpu`, the most telling first."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

# Under eight minutes, with room to end the part's processes.
LIMIT_SECONDS = 460


@dataclass(frozen=True)
class Part:
    """Some commands that run one after another, within one time limit. Each is a list of arguments for Python."""

    name: str
    description: str
    commands: list[list[str]]
    environment: dict[str, str] = field(default_factory=dict)
    limit_seconds: float = LIMIT_SECONDS


def pytest_command(*selection: str, workers: int) -> list[str]:
    """Runs tests in at most `workers` processes, each of which takes one test at a time."""
    plugins = ["-p", "xdist", "-p", "timeout", "-p", "scripts.gpu.pytest_plugin", "-p", "no:cacheprovider"]
    processes = min(workers, len(os.sched_getaffinity(0)))
    sharing = [f"--numprocesses={processes}", "--dist=load", "--maxschedchunk=1"]
    return ["-m", "pytest", "--quiet", "--tb=short", *plugins, *sharing, *selection]


def benchmark_command(name: str) -> list[str]:
    return ["-m", "benchmarks", name]


_KERNEL_TESTS = ["tests/gpu/test_kernels.py", "tests/kernels/triton", "tests/kernels/test_saving.py"]
_ONE_RANK_TESTS = [f"tests/gpu/test_{name}.py" for name in ("training", "host_state", "memory", "watches")]

PARTS = [
    # Compiling takes most of the time, so this part has many workers, and fills the cache for the later parts too.
    Part(
        "kernels",
        "each kernel against its reference",
        [pytest_command(*_KERNEL_TESTS, workers=16)],
        environment={"CUDA_LAUNCH_BLOCKING": "1"},  # An illegal access is raised by the kernel that made it.
    ),
    Part(
        "resume",
        "runs of one rank, with a kill, resumes and the memory policies",
        [pytest_command(*_ONE_RANK_TESTS, workers=8)],
    ),
    # Ranks take turns on the GPU, and wait for each other by spinning on it. So each further run slows the others.
    Part(
        "two-ranks",
        "each axis over NCCL, against one rank",
        [pytest_command("tests/gpu/test_ranks.py::test_two_ranks", workers=4)],
    ),
    Part(
        "four-ranks",
        "each axis and mixes of them over NCCL, against one rank",
        [pytest_command("tests/gpu/test_ranks.py::test_four_ranks", workers=3)],
    ),
    Part(
        "libraries",
        "the kernels of fla, cuDNN, FlashAttention and FlashKDA against the references",
        [pytest_command("tests/gpu/test_libraries.py", "tests/kernels/test_fla.py", workers=16)],
    ),
    Part(
        "operators",
        "the card's rates, attention timed beside SDPA, and each backend and launch setting beside its floor",
        [benchmark_command("rates"), benchmark_command("attention"), benchmark_command("operators")],
    ),
    Part("step", "the step of k3-1gpu, timed with our kernels, with SDPA and with fla", [benchmark_command("step")]),
]
