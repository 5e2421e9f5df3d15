"""The sizes at which kernels are checked. Later runs and benchmarks have the same, and so find them compiled."""

from k3train import load_config
from k3train.kernels.autoselect import limit_to_device, try_backends
from k3train.orchestrator.distributed import choose_device
from k3train.orchestrator.kernel_candidates import rank_sizes
from tests.support.commands import QUICK

RECIPES = {
    "k3": ("k3-pretrain", []),
    "k3-1m": ("k3-1m", []),
    "k3-1gpu": ("k3-1gpu", []),
    "tiny-bfloat16": ("tiny", [*QUICK, "train.dtype=bfloat16"]),
    "tiny-float32": ("tiny", QUICK),
}
# Many tests share the GPU's memory, and the PyTorch forms need much of it.
_TOKENS = 1024


def sizes_of(name):
    recipe, settings = RECIPES[name]
    return rank_sizes(load_config(recipe, ["data.sources=[builtin:python-stdlib]", *settings]))


def checked_error(operator, backend, sizes, tokens=_TOKENS):
    """How far a form is from the PyTorch one, in the check that a run makes as it starts. It must pass that check."""
    device = choose_device(load_config("tiny", ["train.device=cuda"]), 0)  # It also sets SDPA up as a run has it.
    sizes = limit_to_device(sizes, device).within(tokens)
    (trial,) = try_backends(operator, [backend], sizes, device, lambda _: None)
    assert trial.problem is None
    return trial.error
