import pytest
import torch

from k3train import load_config
from k3train.config.memory import KINDS
from k3train.kernels.reference.fp8 import from_fp8, to_fp8
from tests.support.activations import saved_bytes, with_memory
from tests.support.ranks import on_ranks


def sizes(data, policies):
    settings = ["model.num_hidden_layers=4", "model.attn_res_block_size=2", "data.seq_len=64", "train.global_batch=1"]
    config = load_config("tiny-vision", [*settings, f"data.sources=[{data}]"])
    return [saved_bytes(with_memory(config, f"dispatch=keep {policy}"))[:2] for policy in policies]


@pytest.mark.slow
def test_each_kind_leaves_the_device_and_together_they_cut_four_times():
    together = ["activations=recompute", "activations=offload dispatch=offload", "activations=fp8_offload"]
    policies = ["", "activations=fp8", *together, *(f"{kind}=recompute" for kind in KINDS)]
    (kept, host), rounded, recomputed, offloaded, both, *alone = on_ranks(1, sizes, "builtin:colours", policies)[0]
    assert host == rounded[1] == recomputed[1] == 0 and rounded[0] < kept
    assert all(device < kept for device, _ in alone)
    assert max(recomputed[0], offloaded[0]) < kept / 4
    assert sum(offloaded) == pytest.approx(kept, rel=0.02), "each tensor is stored once"
    assert both[1] < offloaded[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [0, 1, 128 * 300 + 5])
def test_fp8_is_within_its_stated_error(length, dtype):
    torch.manual_seed(0)
    magnitudes = torch.logspace(-30, 30, 301).repeat_interleave(128)[:length]
    x = (torch.randn(length) * (4 * torch.randn(length)).exp() * magnitudes).to(dtype)
    x[128:256] = 0
    values, scales = to_fp8(x)
    assert values.element_size() == 1 and scales.numel() == -(-length // 128)
    largest = torch.nn.functional.pad(x, (0, -length % 128)).view(-1, 128).abs().amax(1).repeat_interleave(128)
    limit = torch.maximum(x.double().abs() * 2**-4, largest[:length].double() * 2**-17)
    assert ((from_fp8(values, scales, length).double() - x.double()).abs() <= limit).all()


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_fp8_hides_no_overflow(bad):
    x = torch.ones(256).index_fill(0, torch.tensor([3]), bad)
    back = from_fp8(*to_fp8(x), 256)
    assert not back[3].isfinite() and back[128:].equal(x[128:])
