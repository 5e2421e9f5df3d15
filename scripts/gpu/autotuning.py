"""Two ways to shorten Triton's autotuning, which compiles fla's hundreds of candidate kernels one after another.

The one place that replaces `Autotuner.prune_configs`, which Triton calls just before it times the candidates.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def first_candidate_only() -> Iterator[None]:
    """For a check of values, where the speed does not matter."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    with mock.patch.object(Autotuner, "prune_configs", lambda tuner, keywords: prune(tuner, keywords)[:1]):
        yield


@contextmanager
def candidates_compiled_in_parallel() -> Iterator[None]:
    """For a timing. The candidates and the choice among them stay the same."""
    import triton
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def prune_and_compile(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        candidates = prune(tuner, keywords)
        cores = len(os.sched_getaffinity(0))
        # One that does not compile fails again when it is timed, where the autotuner knows what to do.
        with (
            ThreadPoolExecutor(cores) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            for candidate in candidates:
                tuner.fn.run(*tuner.nargs.values(), **keywords | candidate.all_kwargs() | {"warmup": True})
        return candidates

    with mock.patch.object(Autotuner, "prune_configs", prune_and_compile):
        yield
