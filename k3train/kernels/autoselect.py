"""Checks an operator's backends against the PyTorch reference on this device, and times those that pass."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from k3train.kernels.registry import load_backend
from k3train.kernels.selection_inputs import BackendFunctions, KernelSizes, Tensors, make_case
from k3train.kernels.trial_errors import TrialError, in_one_line, is_verdict

# The most that a result may differ from the reference, relative to the reference's largest magnitude. bfloat16 rounds
# by 2^−9 at every step, in both backends, and a float32 matmul on tensor cores by 2^−11.
TOLERANCES = {"float32": 5e-3, "bfloat16": 4e-2}
# Limits on the size of a trial: its tokens on a GPU, on a CPU and in Triton's interpreter, and its LM head on a CPU.
_GPU_TOKENS = 8192
_CPU_TOKENS = 256
_INTERPRETED_TOKENS = 48
_CPU_LM_HEAD_ELEMENTS = 1 << 24
_COMPARED_AT_ONCE = 1 << 26  # Results are compared in parts of this many elements.
# A timing is the fastest of this many rounds. Each round after the first repeats the call for about this long.
_ROUNDS = 3
_ROUND_SECONDS = 0.02


@dataclass(frozen=True)
class Trial:
    """The result of checking and timing one backend of one operator. The fields are stored in ``kernels.json``."""

    operator: str
    backend: str
    error: float | None = None  # The largest relative error of any output or gradient.
    seconds: float | None = None  # Of a forward and backward pass. Only a backend that passed is timed.
    problem: str | None = None  # Why the backend failed, or why it was not tried.
    failed: bool = False  # False for a backend that was not tried, although that has a `problem` too.


def limit_to_device(sizes: KernelSizes, device: torch.device) -> KernelSizes:
    """Returns `sizes`, reduced so that the PyTorch backends are quick on a CPU, or fit a third of a GPU's memory."""
    if device.type == "cpu":
        sizes = replace(sizes, vocabulary=min(sizes.vocabulary, _CPU_LM_HEAD_ELEMENTS // sizes.hidden))
        return sizes.within(_INTERPRETED_TOKENS if os.environ.get("TRITON_INTERPRET") == "1" else _CPU_TOKENS)
    # PyTorch's KDA needs the most memory: up to 30 float32 tensors of its inputs' size, and 2 states for each chunk.
    segments = 2 if sizes.segments else 1
    bytes_per_token = 4 * sizes.kda_heads * sizes.kda_width * segments * (30 + sizes.kda_width // 8)
    fitting_tokens = torch.cuda.get_device_properties(device).total_memory // 3 // bytes_per_token
    return sizes.within(max(_CPU_TOKENS, min(_GPU_TOKENS, fitting_tokens // _CPU_TOKENS * _CPU_TOKENS)))


def try_backends(
    operator: str, backends: Sequence[str], sizes: KernelSizes, device: torch.device, on_start: Callable[[str], None]
) -> list[Trial]:
    """Checks and times each of `backends` for `operator`, and returns their trials in the same order.

    `on_start` is called with a backend's name whenever work on it begins, so that the caller can set a watchdog
    deadline. Errors of the PyTorch backend are not caught, since it is the reference. The global random state is left
    unchanged.
    """
    trials = {backend: Trial(operator, backend, 0.0) for backend in backends}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        # The usual call comes last, and is the one that is timed.
        for variant in reversed(sizes.variants(operator)):
            on_start("torch")
            case = make_case(operator, variant, device)
            expected = case.run(load_backend(operator, "torch"))
            for backend, trial in trials.items():
                if backend != "torch" and not trial.failed:
                    on_start(backend)
                    check = partial(_check, trial, case.run, expected, sizes.dtype)
                    trials[backend] = _catch_failure(trial, device, check)
            del expected
        for backend, trial in trials.items():
            if not trial.failed:
                on_start(backend)
                timing = partial(_time, trial, case.run, device)
                trials[backend] = timing() if backend == "torch" else _catch_failure(trial, device, timing)
    return list(trials.values())


def _catch_failure(trial: Trial, device: torch.device, work: Callable[[], Trial]) -> Trial:
    """Returns the trial that `work` returns, or a failed trial if it raises an error that rules the backend out.

    Any other error, or a GPU that is unusable afterwards, ends all trials with a `TrialError` or an `OSError`.
    """
    remedy = f"kernels.backend={'torch' if trial.backend == 'triton' else 'triton'}"
    try:
        return work()
    except Exception as error:
        problem = f"it raised {in_one_line(error)}"
        if not is_verdict(error, trial.backend):
            # A storage error stays an OSError, because the restart policy waits for storage to recover.
            error_type = OSError if isinstance(error, OSError) else TrialError
            raise error_type(
                f"the {trial.backend} backend of {trial.operator} could not be tried: {problem.rstrip('.')}. "
                f"If that lasts, {remedy} avoids it"
            ) from error
    try:
        _synchronize(device)
    except RuntimeError:
        raise TrialError(
            f"the {trial.backend} backend of {trial.operator} left the GPU unusable, which {remedy} would "
            f"avoid: {problem}"
        ) from None
    return replace(trial, error=None, problem=problem, failed=True)


def _check(trial: Trial, run: Callable[[BackendFunctions], Tensors], expected: Tensors, dtype: str) -> Trial:
    """Runs the trial's backend, and returns the trial with its error, or as failed. Integers must match exactly."""
    actual = run(load_backend(trial.operator, trial.backend))
    worst = trial.error or 0.0
    for name, reference in expected.items():
        result = actual[name]
        allowed = TOLERANCES[dtype] if reference.is_floating_point() else 0.0
        if result.shape != reference.shape:
            problem = f"{name} has the shape {list(result.shape)} instead of {list(reference.shape)}"
            return replace(trial, error=None, problem=problem, failed=True)
        error = _relative_error(result, reference)
        if not math.isfinite(error):
            return replace(trial, error=None, problem=f"{name} is not finite", failed=True)
        if error > allowed:
            problem = f"{name} differs from PyTorch's by {error:.2g} of its largest value, and may by {allowed:g}"
            return replace(trial, error=error, problem=problem, failed=True)
        worst = max(worst, error)
    return replace(trial, error=worst)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns max|actual − expected| / max|expected|.

    It works in parts to save memory, since the gradient of the LM head has a billion values.
    """
    parts = list(zip(*(x.flatten().split(_COMPARED_AT_ONCE) for x in (actual, expected)), strict=True))
    difference = torch.stack([(result.float() - reference).abs().max() for result, reference in parts]).max()
    largest = torch.stack([reference.abs().max() for _, reference in parts]).max()
    return float(difference) / (float(largest) or 1.0)


def _time(trial: Trial, run: Callable[[BackendFunctions], Tensors], device: torch.device) -> Trial:
    return replace(trial, seconds=best_seconds(partial(run, load_backend(trial.operator, trial.backend)), device))


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def best_seconds(work: Callable[[], object], device: torch.device, rounds: int = _ROUNDS) -> float:
    """Returns the seconds that one call of `work` takes, in the fastest of `rounds` rounds.

    After the first round, a short call is queued many times between synchronizations. That is how it runs in a training
    step, where the host is ahead of the device.
    """
    best = math.inf
    calls = 1
    for _ in range(rounds):
        _synchronize(device)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        _synchronize(device)
        best = min(best, (time.perf_counter() - started) / calls)
        calls = math.ceil(_ROUND_SECONDS / best)
    return best
