"""Finds out whether a kernel backend can run here, without importing it."""

from __future__ import annotations

import os
from importlib.util import find_spec

from k3train.config.schema import Config
from k3train.errors import InputError

# The modules that each backend needs, each with the pip requirement that installs it.
_NEEDS = {"torch": {}, "triton": {"triton": "triton"}, "fla": {"fla": "'k3train[fla]'", "triton": "triton"}}


def why_unavailable(backend: str, *, on_cpu: bool) -> str | None:
    """Returns the reason why the backend cannot run here, or None if it can."""
    for module, requirement in _NEEDS[backend].items():
        if find_spec(module) is None:
            return f"{module} is not installed (pip install {requirement})"
    if on_cpu and backend == "fla":
        return "fla needs a GPU"
    if on_cpu and backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        return "triton needs a GPU, or TRITON_INTERPRET=1 for its slow interpreter"
    return None


def check_backend(config: Config, *, on_cpu: bool) -> None:
    """Refuses a config that names a backend which cannot run here."""
    backend = config.kernels.backend
    if backend == "auto":
        return
    if reason := why_unavailable(backend, on_cpu=on_cpu):
        raise InputError(f"kernels.backend={backend} cannot be used: {reason}. kernels.backend=auto works anywhere.")
