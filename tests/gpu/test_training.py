"""What only a GPU can show, on one of them: NCCL, the choice of kernels, pinned snapshots, and a fork before CUDA."""

import pytest
import torch

import k3train
from tests.support.commands import events, exact, k3, started, training, wait_for_step
from tests.support.faults import ranks_of
from tests.support.training import differing, quick, run_loop, saved_tensors

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("torch", "float32", 1e-4), ("triton", "float32", 1e-4), ("auto", "bfloat16", 2e-2)],
)
def test_the_first_step_is_the_cpus(backend, dtype, tolerance, text_data, tmp_path):
    run_loop(quick(tmp_path / "cpu", text_data, "train.steps=1"))
    settings = [f"train.device={DEVICE}", f"kernels.backend={backend}", f"train.dtype={dtype}", "train.steps=1"]
    if backend == "auto":  # This leaves out fla, which would tune itself for minutes.
        settings.append("train.deterministic=true")
    k3(*training(tmp_path / "gpu", text_data, *settings))
    (ours,), (expected,) = (k3train.Run(tmp_path / name).metrics() for name in ("gpu", "cpu"))
    assert [ours["loss"], ours["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=tolerance)
    assert not events(tmp_path / "gpu", "kernel_failed")


def test_a_killed_rank_restarts_warm_and_changes_nothing(text_data, tmp_path):
    settings = [f"train.device={DEVICE}", "kernels.backend=triton", "train.dtype=bfloat16", "train.deterministic=true"]
    settings += ["train.steps=200", f"checkpoint.local_dir={tmp_path}/local", "checkpoint.local_every_steps=1"]
    with started(*training(tmp_path / "broken", text_data, *settings)) as launcher:
        wait_for_step(tmp_path / "broken", 5)
        ranks_of(launcher.pid)[0].kill()
        assert launcher.wait(200) == 0, launcher.stdout.read()
    assert [event["tier"] for event in events(tmp_path / "broken", "resume")] == ["local"]
    assert "starts CUDA" not in next(tmp_path.glob("broken/logs/attempt-0001/*.log")).read_text()
    k3(*training(tmp_path / "whole", text_data, *settings))
    assert exact(k3train.Run(tmp_path / "broken").metrics()) == exact(k3train.Run(tmp_path / "whole").metrics())
    assert differing(saved_tensors(tmp_path / "broken"), saved_tensors(tmp_path / "whole")) == []
