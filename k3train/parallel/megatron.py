"""Imports the one class that k3train uses from megatron-core, without its seconds of loading torch's compiler."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["RankGenerator"]

_NO_COMPILER = "TORCHDYNAMO_DISABLE"


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Disables `torch.compile`, which decorates Megatron's layers. Those are imported but never used."""
    before = os.environ.get(_NO_COMPILER)
    os.environ[_NO_COMPILER] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_COMPILER]
        else:
            os.environ[_NO_COMPILER] = before


with _uncompiled(), warnings.catch_warnings(action="ignore"):  # It warns that Transformer Engine and Apex are missing.
    from megatron.core.parallel_state import RankGenerator
