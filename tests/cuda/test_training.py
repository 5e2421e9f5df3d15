"""Each axis, memory policy and method of training: on the device it saves, resumes and has the CPU's losses."""

import pytest

from k3train import Run, load_config
from tests.support.chats import numbered_chats
from tests.support.cuda_runs import SETTINGS, ZERO3_WITH_HOST_STATE, assert_trains_as_on_the_cpu
from tests.support.policies import save_terse_model, talking
from tests.support.training import quick

HOST = "memory.optimizer=host memory.gradients=host"
OFFLOAD = "memory.activations=offload memory.offload_window=3 train.micro_batch=1"
EXPERTS = "parallel.dp=2 parallel.ep=2"
FOUR_LAYERS = "model.num_hidden_layers=4 model.attn_res_block_size=2"
# Without patience, a GPU would go on sampling past an environment that is slow, and two runs could differ.
ROLLOUTS = f"{EXPERTS} kernels.backend=torch rl.prompts=2 rl.max_new_tokens=8 rl.patience_seconds=60"
LAYOUTS = {
    "one": "model.num_nextn_predict_layers=1",
    "dp": "parallel.dp=2 parallel.sharding=zero1 train.global_batch=4",
    "replicas": f"parallel.dp=2 parallel.replicas=2 {HOST}",
    "tp": f"parallel.tp=2 {HOST}",
    "ep": f"{EXPERTS} memory.dispatch=keep",
    "cp-latent": "parallel.cp=2 parallel.context_attention=latent memory.activations=offload",
    "cp-ulysses": "parallel.cp=2 parallel.context_attention=ulysses",
    "pp": "parallel.pp=2 memory.activations=offload",
    "pp-zero-bubble": f"{FOUR_LAYERS} parallel.pp=2 parallel.virtual_stages=2 parallel.schedule=zero_bubble {HOST}",
    "overlapped": f"{EXPERTS} parallel.schedule=overlapped parallel.sharding=zero3 train.global_batch=6 {OFFLOAD}",
    "plugins": "parallel.tp=2 train.loss=k3train:ZLoss train.callbacks=tests.support.plugins:RunningLoss",
    "tp-cp-ep": "parallel.tp=2 parallel.cp=2 parallel.ep=4 parallel.balanced_experts=true",
    "ep-nodes": "parallel.dp=4 parallel.ep=4 parallel.ranks_per_node=2 parallel.balanced_experts=true "
    "train.global_batch=4",
    "dp-pp-ep": f"{EXPERTS} parallel.pp=2 parallel.sharding=zero3 train.global_batch=4",
}


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    return save_terse_model(tmp_path_factory.mktemp("terse"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(layout, text_data, tmp_path):
    assert_trains_as_on_the_cpu(quick(tmp_path, text_data, *SETTINGS, *LAYOUTS[layout].split()))


@pytest.mark.parametrize("fp8", [False, True])
def test_zero3_with_state_on_the_host_in_bfloat16(fp8, text_data, tmp_path):
    settings = [*ZERO3_WITH_HOST_STATE.split(), "train.global_batch=4", f"train.fp8_matmuls={fp8}"]
    config = quick(tmp_path, text_data, *SETTINGS, *settings)
    assert_trains_as_on_the_cpu(config, rounds_coarsely=True)


def test_lora_on_a_packed_base(text_data, tmp_path):
    settings = [*ZERO3_WITH_HOST_STATE.split(), "train.global_batch=4", "train.qat=true", "train.lora.rank=4"]
    assert_trains_as_on_the_cpu(quick(tmp_path, text_data, *SETTINGS, *settings), rounds_coarsely=True)


def test_the_settings_of_k3_pretrain(text_data, tmp_path):
    recipe = load_config("k3-pretrain", ["data.sources=[x]"])
    layout = recipe.parallel.model_dump() | {"dp": 1, "tp": 2, "pp": 2, "virtual_stages": 2, "ep": 2}
    # At this width, SiTU-GLU saves its inputs in FP8 itself.
    settings = [*FOUR_LAYERS.split(), "model.moe_intermediate_size=128", "train.global_batch=4", "train.dtype=bfloat16"]
    config = quick(tmp_path, text_data, *SETTINGS, *settings)
    config = config.replace(parallel=layout, memory=recipe.memory.model_dump() | {"offload_window": 3})
    assert_trains_as_on_the_cpu(config, rounds_coarsely=True)


@pytest.mark.parametrize("policy", ["recompute", "fp8", "offload", "fp8_offload"])
def test_a_memory_policy(policy, text_data, tmp_path):
    settings = [*EXPERTS.split(), "parallel.balanced_experts=true", "parallel.sharding=zero3"]
    settings += [f"memory.activations={policy}", f"memory.dispatch={policy}"]
    assert_trains_as_on_the_cpu(quick(tmp_path, text_data, *SETTINGS, *settings), rounds_coarsely="fp8" in policy)


def test_vision(mixed_data, tmp_path):
    settings = ["parallel.cp=2", "parallel.sharding=zero3", "memory.activations=offload"]
    assert_trains_as_on_the_cpu(quick(tmp_path, mixed_data, *SETTINGS, *settings, recipe="tiny-vision"))


def test_supervised_tuning_with_qat(tmp_path):
    chats = numbered_chats(tmp_path, 200, longest=20).folder
    settings = [*EXPERTS.split(), "data.seq_len=128", "train.micro_batch=1"]
    config = quick(tmp_path, chats, *SETTINGS, *settings, recipe="tiny-sft")
    assert_trains_as_on_the_cpu(config, rounds_coarsely=True)


def test_the_draft(text_data, tmp_path):
    settings = ["parallel.dp=2", "train.micro_batch=1", "draft.pretrain_steps=1"]
    config = quick(tmp_path, text_data, *SETTINGS, *settings, recipe="tiny-draft")
    run = assert_trains_as_on_the_cpu(config, rounds_coarsely=True)
    assert Run(run).metrics()[-1]["val_accepted_length"] >= 1


def test_rl_with_rollouts_paused_at_the_save(terse, tmp_path):
    settings = [*ROLLOUTS.split(), "train.steps=3", "parallel.sharding=zero3", *HOST.split()]
    lines = Run(assert_trains_as_on_the_cpu(talking(tmp_path, terse, *settings))).metrics()
    assert lines[1]["paused"] and all(line["grad_norm"] for line in lines)


def test_distillation(terse, tmp_path):
    teacher = save_terse_model(tmp_path / "teacher", seed=1)
    settings = [*ROLLOUTS.split(), "train.steps=2", f"distill.teachers=[{teacher}]", "distill.keep_on_host=true"]
    lines = Run(assert_trains_as_on_the_cpu(talking(tmp_path, terse, *settings))).metrics()
    assert all(line["teacher_gap"] and line["grad_norm"] for line in lines)
