"""Prints, as JSON, the card and the software that a result depends on."""

from __future__ import annotations

import json
import os
import platform
import subprocess
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch

_KERNEL_LIBRARIES = ["fla-core", "nvidia-cudnn-frontend", "flash_attn_3", "flash-attn-4", "flash_kda"]
_PACKAGES = ["triton", *_KERNEL_LIBRARIES, "deepspeed", "megatron-core", "numpy"]
# Variables with these prefixes change what Triton compiles, or how NCCL connects.
_SETTINGS = ("TRITON_", "DISABLE_MMA_", "DISABLE_PTXAS_", "NCCL_")


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _assembler(major: int) -> str | None:
    """The version of the ptxas that Triton uses for a card of that generation."""
    if not find_spec("triton"):
        return None
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(10 * major).version


def _card() -> dict[str, Any]:
    if not torch.cuda.is_available():
        return {"card": None}
    properties = torch.cuda.get_device_properties(0)
    drivers = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return {
        "card": properties.name,
        "capability": f"{properties.major}.{properties.minor}",
        "memory_gib": round(properties.total_memory / 2**30, 1),
        "driver": drivers.splitlines()[0] if drivers else None,
        "ptxas": _assembler(properties.major),
    }


def describe() -> dict[str, Any]:
    software = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else None,
        "commit": _output("git", "describe", "--always", "--dirty"),
        "cores": len(os.sched_getaffinity(0)),
    }
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    return _card() | software | {package: _version(package) for package in _PACKAGES} | {"settings": settings}


if __name__ == "__main__":
    print(json.dumps(describe()))
