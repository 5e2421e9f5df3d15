"""Runs on the simulated device beside the same runs on the CPU."""

from pathlib import Path

import pytest
import torch

from k3train import Run
from k3train.errors import EXIT_STOPPED
from tests.simulated_cuda.gpu_products import give_to_the_cpu
from tests.support.commands import events
from tests.support.training import run_loop

# Wide weights and large steps leave no term too small to show a mistake. Both kinds of clipping are active.
SETTINGS = [
    "model.initializer_range=0.1",
    "train.steps=3",
    "optim.lr=0.01",
    "optim.schedule=constant",
    "optim.warmup_steps=0",
    "optim.qk_clip=0.8",
    "optim.clip_grad_norm=0.5",
    "kernels.backend=torch",
    "resilience.timing_every_steps=1",
    "resilience.compare_every_steps=2",
    "parallel.timeout_seconds=90",
]
ZERO3_WITH_HOST_STATE = (
    "parallel.dp=2 parallel.ep=2 parallel.balanced_experts=true parallel.sharding=zero3 train.dtype=bfloat16 "
    "memory.activations=recompute memory.residuals=keep memory.optimizer=host memory.gradients=host"
)
_FIGURES = ("loss", "mtp_loss", "grad_norm", "val_loss", "reward", "val_reward", "val_accepted_length")


def assert_same_figures(run, reference, tolerance=1e-4):
    lines = Run(run).metrics()
    expected = Run(reference).metrics()
    assert [line["batch_hash"] for line in lines] == [line["batch_hash"] for line in expected]
    for line, wanted in zip(lines, expected, strict=True):
        figures = {name: wanted[name] for name in _FIGURES if name in wanted}
        near = pytest.approx(figures, rel=tolerance, abs=tolerance / 100)  # RL's first loss is 0.
        assert {name: line[name] for name in figures} == near, f"step {line['step']}"


def _add_in_the_gpus_order(module):
    """Makes a rank on the CPU take the branches of the PyTorch forms that are meant for a GPU."""
    torch.Tensor.is_cpu = False
    give_to_the_cpu()
    torch.backends.cuda.enable_flash_sdp(False)  # The CPU's own too, which the simulated device does not have.


def assert_trains_as_on_the_cpu(config, *, rounds_coarsely=False):
    """On the device it saves and stops before its last step, and resumes. Gives that run's folder.

    In bfloat16, FP8 or MXFP8 a last bit can tip a rounding, and grow. So for a run that `rounds_coarsely`, the CPU adds
    in the GPU's order, and the figures must be equal to the bit.
    """
    folder = Path(config.run.dir)
    on_cpu = config.replace(run={"dir": str(folder / "cpu")})
    assert run_loop(on_cpu, prepare=_add_in_the_gpus_order if rounds_coarsely else None) == 0
    on_device = config.replace(run={"dir": str(folder / "cuda")}, train={"device": "cuda"})
    assert run_loop(on_device, stop_after=config.train.steps - 1) == EXIT_STOPPED
    assert run_loop(on_device) == 0

    assert [event["step"] for event in events(folder / "cuda", "resume")] == [config.train.steps - 1]
    assert {event["device"] for event in events(folder / "cuda", "ready")} == {"Simulated H100"}
    assert_same_figures(folder / "cuda", folder / "cpu", tolerance=0 if rounds_coarsely else 1e-4)
    return folder / "cuda"
