"""State in pinned host memory, whose copies run in FSDP's stream beside the backward pass."""

import pytest
import torch

import k3train
from k3train.parallel.state_offload import StateOffload
from tests.support.commands import exact, k3, training
from tests.support.training import differing, saved_tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")
HOST = ["memory.optimizer=host", "memory.gradients=host"]


def test_host_state_is_pinned_and_takes_no_room_on_the_device():
    like = {"a": torch.ones(1000, 300, device="cuda")}
    home = StateOffload("host", torch.device("cuda"))
    for _ in range(2):  # The second may get the address that the first has given back.
        before = torch.cuda.memory_allocated()
        state = home.zeros_like(like)["a"]
        assert torch.cuda.memory_allocated() == before and state.is_pinned()
        home.put_back(state, home.fetch(state).add_(like["a"]))
        torch.cuda.synchronize()
        assert (state == 1).all()
        del state


@pytest.mark.parametrize("more", ["train.dtype=float32", "train.dtype=bfloat16 parallel.sharding=zero3"])
def test_the_host_changes_no_bit_also_across_resumes(more, text_data, tmp_path):
    settings = ["train.device=cuda", "kernels.backend=triton", "train.deterministic=true", "train.global_batch=8"]
    settings += ["optim.schedule=constant", "optim.warmup_steps=0", "optim.clip_grad_norm=0.1", *more.split()]
    k3(*training(tmp_path / "device", text_data, *settings, "train.steps=30"))
    for steps, places in ((10, HOST), (20, HOST[:1]), (30, HOST[1:])):
        k3(*training(tmp_path / "host", text_data, *settings, *places, f"train.steps={steps}"))
    assert exact(k3train.Run(tmp_path / "host").metrics()) == exact(k3train.Run(tmp_path / "device").metrics())
    for prefix in ("model/", "optimizer/"):
        ours, expected = (saved_tensors(tmp_path / name, prefix) for name in ("host", "device"))
        assert ours and differing(ours, expected) == []
