"""Checks an operator's forms against the PyTorch one on this device, and times those that pass."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from k3train.kernels.registry import form
from k3train.kernels.selection_inputs import Form, KernelSizes, Tensors, make_case
from k3train.kernels.trial_errors import TrialError, in_one_line, is_verdict

# Of the largest difference over the reference's largest magnitude. bfloat16 rounds by 2^−9 at every step, in both
# forms, and a float32 product on tensor cores by 2^−11.
TOLERANCES = {"float32": 5e-3, "bfloat16": 4e-2}
_GPU_TOKENS = 8192
_CPU_TOKENS = 256
_INTERPRETED_TOKENS = 48
_CPU_HEAD = 1 << 24
_COMPARED_AT_ONCE = 1 << 26
_ROUNDS = 3
_ROUND_SECONDS = 0.02


@dataclass(frozen=True)
class Trial:
    """Only a form that passed has `seconds`. One that was not tried has a `problem`, but has not `failed`."""

    operator: str
    backend: str
    error: float | None = None
    seconds: float | None = None
    problem: str | None = None
    failed: bool = False


def affordable(sizes: KernelSizes, device: torch.device) -> KernelSizes:
    """With few enough tokens for the PyTorch forms. KDA's needs most: up to 30 tensors, and 2 states a chunk."""
    if device.type == "cpu":
        sizes = replace(sizes, vocabulary=min(sizes.vocabulary, _CPU_HEAD // sizes.hidden))
        return sizes.within(_INTERPRETED_TOKENS if os.environ.get("TRITON_INTERPRET") == "1" else _CPU_TOKENS)
    per_token = 4 * sizes.kda_heads * sizes.kda_width * (1 + sizes.segments) * (30 + sizes.kda_width // 8)
    fitting = torch.cuda.get_device_properties(device).total_memory // 3 // per_token
    return sizes.within(max(_CPU_TOKENS, min(_GPU_TOKENS, fitting // _CPU_TOKENS * _CPU_TOKENS)))


def try_forms(
    operator: str, backends: Sequence[str], sizes: KernelSizes, device: torch.device, begin: Callable[[str], None]
) -> list[Trial]:
    """`begin` is told each back end as work on it starts. The PyTorch form is the reference, so it may not raise."""
    trials = {backend: Trial(operator, backend, 0.0) for backend in backends}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        # The usual call comes last, and is the one that is timed.
        for variant in reversed(sizes.variants(operator)):
            begin("torch")
            case = make_case(operator, variant, device)
            expected = case.run(form(operator, "torch"))
            for backend, trial in trials.items():
                if backend != "torch" and not trial.failed:
                    begin(backend)
                    trials[backend] = _guarded(trial, device, partial(_checked, trial, case.run, expected, sizes.dtype))
            del expected
        for backend, trial in trials.items():
            if not trial.failed:
                begin(backend)
                timing = partial(_timed, trial, case.run, device)
                trials[backend] = timing() if backend == "torch" else _guarded(trial, device, timing)
    return list(trials.values())


def _guarded(trial: Trial, device: torch.device, work: Callable[[], Trial]) -> Trial:
    """The trial that `work` gives, or a failed one if it raises a verdict. Any other error ends the trials."""
    try:
        return work()
    except Exception as error:
        problem = f"it raised {in_one_line(error)}"
        if not is_verdict(error):
            # An error of storage stays one, because the restart policy waits for those to pass.
            kind = OSError if isinstance(error, OSError) else TrialError
            raise kind(
                f"the {trial.backend} form of {trial.operator} could not be tried: {problem.rstrip('.')}. "
                "If that lasts, kernels.backend=torch avoids it"
            ) from error
    try:
        _wait(device)
    except RuntimeError:
        raise TrialError(
            f"the {trial.backend} form of {trial.operator} left the GPU unusable, which kernels.backend=torch would "
            f"avoid: {problem}"
        ) from None
    return replace(trial, error=None, problem=problem, failed=True)


def _checked(trial: Trial, run: Callable[[Form], Tensors], expected: Tensors, dtype: str) -> Trial:
    actual = run(form(trial.operator, trial.backend))
    worst = trial.error or 0.0
    for name, theirs in expected.items():
        ours = actual[name]
        allowed = TOLERANCES[dtype] * theirs.is_floating_point()
        if ours.shape != theirs.shape:
            problem = f"{name} has the shape {list(ours.shape)} instead of {list(theirs.shape)}"
            return replace(trial, error=None, problem=problem, failed=True)
        if not math.isfinite(error := _error(ours, theirs)):
            return replace(trial, error=None, problem=f"{name} is not finite", failed=True)
        if error > allowed:
            problem = f"{name} differs from PyTorch's by {error:.2g} of its largest value, and may by {allowed:g}"
            return replace(trial, error=error, problem=problem, failed=True)
        worst = max(worst, error)
    return replace(trial, error=worst)


def _error(actual: Tensor, expected: Tensor) -> float:
    """In parts, since the head's gradient has a billion values."""
    parts = list(zip(*(x.flatten().split(_COMPARED_AT_ONCE) for x in (actual, expected)), strict=True))
    difference = torch.stack([(ours.float() - theirs).abs().max() for ours, theirs in parts]).max()
    largest = torch.stack([theirs.abs().max() for _, theirs in parts]).max()
    return float(difference) / (float(largest) or 1.0)


def _timed(trial: Trial, run: Callable[[Form], Tensors], device: torch.device) -> Trial:
    return replace(trial, seconds=best_seconds(partial(run, form(trial.operator, trial.backend)), device))


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def best_seconds(work: Callable[[], object], device: torch.device, rounds: int = _ROUNDS) -> float:
    """Of one call. A short one is queued many times over, as in a step, where the host runs ahead of the device."""
    best = math.inf
    calls = 1
    for _ in range(rounds):
        _wait(device)
        began = time.perf_counter()
        for _ in range(calls):
            work()
        _wait(device)
        best = min(best, (time.perf_counter() - began) / calls)
        calls = math.ceil(_ROUND_SECONDS / best)
    return best
