import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from k3train import load_config
from k3train.config.flops import parameters, peak_tflops, token_flops
from k3train.model.hf.names import model_shapes
from tests.support.numerics import new_model


def test_the_k3_preset_is_the_released_model():
    model = load_config("k3-pretrain", ["data.sources=[x]"]).model
    assert (model.num_attention_heads, model.kda_num_heads, model.mla_layers) == (96, 96, (*range(3, 92, 4), 92))
    assert parameters(model).total == 2_779_484_476_000
    counts = parameters(load_config("tiny", ["model.preset=k3-vision", "model.num_nextn_predict_layers=1"]).model)
    assert (counts.total, counts.active) == (2_779_931_834_976, 104_189_612_640)


@pytest.mark.parametrize("preset", ["k3-vision", "tiny-vision", "demo", "small"])
def test_the_arithmetic_agrees_with_the_modules(preset):
    model = load_config("tiny", [f"model.preset={preset}", "model.num_nextn_predict_layers=1"]).model
    assert parameters(model).total + parameters(model).mtp == sum(map(math.prod, model_shapes(model).values()))


def test_flops_agree_with_torch_counting_the_real_model(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # The counter does not know oneDNN's matmul.

    def grouped(x, weight, *args, **kwargs):
        return 2 * math.prod(x) * weight[-1]

    def causal(q, k, v, *args, **kwargs):
        return math.prod(q[:-1]) * (q[-2] + 1) * (q[-1] + model.config.v_head_dim)

    model = new_model("model.preset=small", "model.num_hidden_layers=4")
    length = 256
    aten = torch.ops.aten
    formulas = {
        aten._grouped_mm: grouped,
        aten._scaled_dot_product_flash_attention_for_cpu: causal,
        aten.baddbmm_: lambda _, a, b, **kwargs: 2 * math.prod(a) * b[-1],
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(torch.randint(256, (1, length)))
    # The chunked algorithm of KDA does a little more than the recurrence that is counted.
    assert 3 * counter.get_total_flops() / length == pytest.approx(
        token_flops(model.config, (length + 1) / 2), rel=0.015
    )


def test_an_unknown_device_has_no_peak():
    assert peak_tflops("NVIDIA H100 80GB HBM3", "bfloat16") == peak_tflops("NVIDIA H200", "bfloat16") == 989
    assert peak_tflops("NVIDIA H100 PCIe", "bfloat16") == 756
    for name in ("cpu", "NVIDIA RTX A1000", "NVIDIA H20", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"):
        assert peak_tflops(name, "bfloat16") is None
    assert peak_tflops("NVIDIA H200", "float32") is None
