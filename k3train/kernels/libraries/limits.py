"""The runs that a library's kernels are known not to serve. Whatever else it refuses shows in its trial."""

from __future__ import annotations

from k3train.kernels.selection_inputs import KernelSizes

_KDA_WIDTHS = {"cudnn": (64, 128), "flash_kda": (128,)}  # The channels of a head.


def why_unsuited(operator: str, backend: str, sizes: KernelSizes, deterministic: bool) -> str | None:
    """Returns the reason why `backend` cannot serve `operator` at these sizes, if one is known."""
    if backend in ("torch", "triton", "fla"):
        return None
    if sizes.dtype != "bfloat16":
        return f"it does not compute in {sizes.dtype}"
    if backend == "cudnn" and deterministic:
        # Its KDA promises no order of sums, and its attention keeps one only with memory that grows with length².
        return "its results need not repeat, and train.deterministic=true"
    if operator == "attention" and backend == "cudnn" and sizes.blocks:
        return "it would build a plan for each block of keys that context parallelism has without Ulysses"
    if operator == "kda" and sizes.segments:
        return "it does not take the values of twice the width that context parallelism needs"
    if operator == "kda" and sizes.kda_width not in _KDA_WIDTHS[backend]:
        return f"it does not take heads of {sizes.kda_width} channels"
    return None
