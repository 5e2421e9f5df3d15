"""Finds out whether a kernel backend can run here, without importing it."""

from __future__ import annotations

import os
import re
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from k3train.config.schema import Config
from k3train.errors import InputError


class Library(NamedTuple):
    """Another project's kernels, for which k3train has an adapter."""

    distribution: str
    oldest: tuple[int, ...]  # The first version that has all that the adapter calls.
    operators: tuple[str, ...]
    how_to_install: str


# By the name of the backend. They are found by their distributions, since finding a submodule imports its package.
LIBRARIES = {
    "fla": Library("fla-core", (0, 6), ("kda", "residuals"), "pip install fla-core"),
    "cudnn": Library("nvidia-cudnn-frontend", (1, 35), ("attention", "kda"), "pip install -U nvidia-cudnn-frontend"),
    "flash3": Library("flash_attn_3", (3,), ("attention",), "build hopper/ of Dao-AILab/flash-attention"),
    "flash4": Library("flash-attn-4", (4,), ("attention",), "pip install --pre flash-attn-4"),
    "flash_kda": Library("flash_kda", (0,), ("kda",), "build MoonshotAI/FlashKDA"),
}


def installed_version(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def why_unavailable(backend: str, *, on_cpu: bool) -> str | None:
    """Returns the reason why the backend cannot run here, or None if it can."""
    if backend == "torch":
        return None
    if backend in LIBRARIES and (reason := _why_missing(LIBRARIES[backend])):
        return reason
    if find_spec("triton") is None:  # The adapters use it too.
        return "triton is not installed (pip install triton)"
    if on_cpu and backend in LIBRARIES:
        return f"{backend} needs a GPU"
    if on_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        return "triton needs a GPU, or TRITON_INTERPRET=1 for its slow interpreter"
    return None


def _why_missing(library: Library) -> str | None:
    version = installed_version(library.distribution)
    if version is None:
        return f"{library.distribution} is not installed ({library.how_to_install})"
    if tuple(map(int, re.findall(r"\d+", version))) < library.oldest:
        oldest = ".".join(map(str, library.oldest))
        return f"{library.distribution} {version} is older than {oldest} ({library.how_to_install})"
    return None


def check_backend(config: Config, *, on_cpu: bool) -> None:
    """Refuses a config that names a backend which cannot run here."""
    backend = config.kernels.backend
    if backend == "auto":
        return
    if reason := why_unavailable(backend, on_cpu=on_cpu):
        raise InputError(f"kernels.backend={backend} cannot be used: {reason}. kernels.backend=auto works anywhere.")


def check_torch_release(config: Config) -> None:
    """Refuses LoRA's packed base under torch 2.11, whose FSDP holds only floats."""
    version = installed_version("torch") if config.lora and config.lora.packed_base else None
    if version and version.startswith("2.11."):
        raise InputError(
            f"train.lora keeps the experts packed in MXFP4, which needs torch 2.12 or later, but {version} is "
            "installed. Upgrade it, or set train.lora.packed_base=false if the experts fit unpacked."
        )
