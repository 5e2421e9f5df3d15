"""LoRA's targets, its defaults and what it refuses."""

import shutil

import pytest

from k3train import load_config
from k3train.config import backends
from k3train.config.loader import with_overrides
from k3train.config.lora_parameters import adapted_names
from k3train.errors import InputError
from k3train.launch.validate import check_run
from tests.support.lora import save_base

RANK = "train.lora.rank=4"
SMALL = ("model.num_hidden_layers=2", "model.attn_res_block_size=1")
KDA = {f"layers.0.self_attn.{name}_proj" for name in "qkvgo"}
MLA = {f"layers.1.self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "g_proj", "o_proj")}
SHARED = {f"layers.1.block_sparse_moe.shared_experts.{name}_proj" for name in ("gate", "up", "down")}
ROUTED = {f"layers.1.block_sparse_moe.experts.w{number}" for number in (1, 2, 3)}


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("[]", KDA | MLA | SHARED | ROUTED),
        ("[attention,shared_experts,routed_experts]", KDA | MLA | SHARED | ROUTED),
        ("self_attn", KDA | MLA),
        ("experts", ROUTED),
        ("[q_proj,mlp.up_proj]", {"layers.0.self_attn.q_proj", "layers.0.mlp.up_proj"}),
    ],
)
def test_targets(targets, expected):
    config = load_config("tiny", [*SMALL, RANK, "model.num_nextn_predict_layers=1", f"train.lora.targets={targets}"])
    assert {name.removesuffix(".weight") for name in adapted_names(config.model, config.lora)} == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.freeze=experts", "train.freeze cannot go with train.lora"),
        ("draft.tune=true", "draft.tune=true cannot go with train.lora"),
        ("train.fp8_matmuls=true train.dtype=bfloat16", "train.fp8_matmuls=true cannot go with train.lora"),
        ("train.lora.targets=atention", "train.lora.targets has 'atention'.*Did you mean attention"),
        ("train.lora.targets=lm_head", "fits none of the adaptable tensors"),
        ("train.lora.packed_base=true", "not in MXFP4"),
        ("train.lora.packed_base=true model.moe_intermediate_size=24", "model.moe_intermediate_size=24"),
        ("train.lora.alpha=0", "train.lora.alpha"),
    ],
)
def test_refusals(setting, message):
    with pytest.raises(InputError, match=message):
        load_config("tiny", [RANK, *setting.split()])


def test_the_section_is_no_switch():
    with pytest.raises(InputError, match=r"train.lora.rank=16"):
        load_config("tiny", ["train.lora=true"])
    assert with_overrides(load_config("tiny", [RANK]), ["train.lora=null"]).lora is None


def test_what_would_change_the_base_is_off():
    config = load_config("tiny", [RANK])
    assert (config.train.balancing, config.optim.qk_clip) == ("off", None)


def test_a_base_is_packed_only_if_every_phase_has_qat():
    phases = "stages=[{steps: 2, qat: true}, {steps: 2}]"
    assert not load_config("tiny", [RANK, phases]).lora.packed_base
    assert load_config("tiny", [RANK, phases, "train.qat=true"]).lora.packed_base


def test_a_saved_config_remembers_that_its_base_is_in_mxfp4(tmp_path):
    base = save_base(load_config("tiny", SMALL).model, tmp_path / "base")
    config = with_overrides(load_config("tiny", [f"model.pretrained={base}"]), [RANK])
    assert config.lora.packed_base
    shutil.rmtree(base)
    assert with_overrides(config, ["train.steps=7"]).lora.packed_base


@pytest.mark.parametrize(
    ("setting", "message"),
    [("train.lora.packed_base=true", "are not in MXFP4"), ("model.num_nextn_predict_layers=1", "adds an MTP layer")],
)
def test_a_base_that_does_not_suit_is_refused_before_the_start(setting, message, text_data, tmp_path):
    base = save_base(load_config("tiny", SMALL).model, tmp_path / "base", packed=False)
    settings = [f"run.dir={tmp_path}/run", f"data.sources=[{text_data}]", f"model.pretrained={base}", RANK]
    check_run(load_config("tiny", settings))
    with pytest.raises(InputError, match=message):
        check_run(load_config("tiny", [*settings, setting]))


def test_a_packed_base_needs_a_recent_torch(monkeypatch):
    monkeypatch.setattr(backends, "installed_version", lambda _: "2.11.0+cu128")
    backends.check_torch_release(load_config("tiny", [RANK]))
    with pytest.raises(InputError, match=r"torch 2.12"):
        backends.check_torch_release(load_config("tiny", [RANK, "train.qat=true"]))
