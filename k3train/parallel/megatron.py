"""What a trainer takes from megatron-core, without the seconds that its import would spend on loading a compiler."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["OptimizerParamScheduler", "RankGenerator"]

_NO_COMPILER = "TORCHDYNAMO_DISABLE"


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Its layers, which are not used, are decorated with `torch.compile`."""
    before = os.environ.get(_NO_COMPILER)
    os.environ[_NO_COMPILER] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_COMPILER]
        else:
            os.environ[_NO_COMPILER] = before


with _uncompiled(), warnings.catch_warnings(action="ignore"):  # It misses Transformer Engine and Apex.
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.parallel_state import RankGenerator
