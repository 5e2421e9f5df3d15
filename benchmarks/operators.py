"""each operator forward and backward in every backend that runs here, beside its floor"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import report
from k3train import load_config
from k3train.config.backends import why_unavailable
from k3train.kernels import cpu
from k3train.kernels.autoselect import best_seconds, try_backends
from k3train.kernels.launch_settings import ALTERNATIVES, with_alternatives
from k3train.kernels.libraries.limits import why_unsuited
from k3train.kernels.registry import OPERATORS
from k3train.kernels.selection_inputs import KernelSizes, make_case
from k3train.orchestrator.distributed import choose_device, keep_freed_memory
from k3train.orchestrator.kernel_candidates import backends_of, device_name, rank_sizes
from scripts.gpu.autotuning import candidates_compiled_in_parallel

_ROUNDS = 10


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOPs a second of `torch.mm`."""
    side = 8192 if device.type == "cuda" else 1024
    a, b, out = torch.randn(3, side, side, dtype=dtype, device=device)
    return 2 * side**3 / best_seconds(partial(torch.mm, a, b, out=out), device, _ROUNDS)


def onednn_rate(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the FLOPs a second of a matmul through oneDNN, or None where the model's matmuls do not use it."""
    a, b = torch.randn(2, 1024, 1024, dtype=dtype, device=device)
    return 2 * len(a) ** 3 / best_seconds(partial(cpu.linear, a, b), device, _ROUNDS) if cpu.uses_onednn(a, b) else None


def report_over_onednn(operations_per_second: float, device: torch.device, dtype: torch.dtype) -> None:
    """Reports a rate as a share of oneDNN's, where the model uses oneDNN."""
    if rate := onednn_rate(device, dtype):
        report(f"  the same over oneDNN's {rate / 1e9:,.0f} GFLOP/s", f"{operations_per_second / rate:.0%}")


def bandwidth(device: torch.device) -> float:
    """Returns the bytes read and written a second by a pass over more memory than any cache holds."""
    source, target = torch.ones(2, 1 << (28 if device.type == "cuda" else 26), device=device)
    return 2 * source.nbytes / best_seconds(partial(torch.neg, source, out=target), device, _ROUNDS)


def _measure(operator: str, sizes: KernelSizes, device: torch.device, rate: float, bytes_per_second: float) -> bool:
    """Reports each backend's time beside the operator's floor, and returns whether all passed their check.

    The floor is the roofline bound: the time for the operator's FLOPs at `rate`, or for its bytes, whichever is longer.
    """
    on_gpu = device.type == "cuda"
    case = make_case(operator, sizes, device)
    floor, bound = max((case.operations / rate, "operations"), (case.bytes / bytes_per_second, "bytes"))
    del case
    report(f"{operator}: the floor, by {bound}", f"{1000 * floor:9.3f} ms")
    # The interpreter's times say nothing.
    backends = [b for b in backends_of(operator) if b == "torch" or (on_gpu and not why_unavailable(b, on_cpu=False))]
    backends = [backend for backend in backends if not why_unsuited(operator, backend, sizes, deterministic=False)]
    if "triton" in backends:
        backends += [with_alternatives([name]) for name in ALTERNATIVES.get(operator, {})]
    with candidates_compiled_in_parallel() if "fla" in backends else nullcontext():
        trials = try_backends(operator, backends, sizes, device, lambda _: None)
    seconds = {trial.backend: trial.seconds for trial in trials if trial.seconds}
    for trial in trials:
        if trial.seconds is None:
            report(f"  {trial.backend}", f"FAILED: {trial.problem}")
            continue
        timing = f"{1000 * trial.seconds:9.3f} ms, {floor / trial.seconds:4.0%} of the floor's speed"
        is_memory_bound = trial.backend == "triton" and bound == "bytes" and operator != "kda"
        report(f"  {trial.backend}", timing, "80%" if is_memory_bound else "")
    # Not for the residuals, where our use of fla repeats its forward pass.
    if operator == "kda" and {"triton", "fla"} <= seconds.keys():
        ratio = seconds["fla"] / seconds["triton"]
        report("  triton's speed over fla's", f"{ratio:9.2f}", "1 or more, with a goal of 1.3")
    return not any(trial.failed for trial in trials)


def main(folder: Path) -> None:
    recipe = "k3-pretrain" if torch.cuda.is_available() else "small"
    config = load_config(recipe, ["data.sources=[builtin:python-stdlib]"])
    device = choose_device(config, 0)
    sizes = replace(rank_sizes(config), packed=False)
    if device.type == "cpu":
        keep_freed_memory()
    rate = matmul_rate(device, getattr(torch, sizes.dtype))
    bytes_per_second = bandwidth(device)
    report(f"{config.model.preset} on {device_name(device)}", f"{sizes.length} tokens in {sizes.dtype}")
    report("matmuls", f"{rate / 1e9:,.0f} GFLOP/s")
    if faster := onednn_rate(device, getattr(torch, sizes.dtype)):
        report("  through oneDNN, which the floors do not use", f"{faster / 1e9:,.0f} GFLOP/s")
    report("memory", f"{bytes_per_second / 1e9:,.1f} GB/s")
    # fla may tune its residuals for minutes, so they go last, in case the benchmark runs out of time.
    operators = sorted(OPERATORS, key=lambda name: name == "residuals")
    wrong = [name for name in operators if not _measure(name, sizes, device, rate, bytes_per_second)]
    if wrong:
        raise SystemExit(f"a backend of {', '.join(wrong)} failed its check")
