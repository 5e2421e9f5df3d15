"""Small layouts that really run, each planned and then measured."""

from statistics import mean

from k3train import load_config
from k3train.config.parallel_checks import world_size
from k3train.planner.activation_model.sizes import Conditions
from k3train.planner.checkpoint_interval import Reliability
from k3train.planner.dry_run.measuring import measure_step
from k3train.planner.hardware import GIB, KINDS
from k3train.planner.plan import Planner
from tests.support.ranks import on_ranks

# One layer of each kind. Sequences are long enough that activations outweigh the weights.
SHORT = "model.num_hidden_layers=3 model.attn_res_block_size=2 data.seq_len=256 train.global_batch=2"
BF16 = "train.dtype=bfloat16"
# A token goes once to each rank with any of its experts. With two of eight, a new router moves that 3% from the mean.
MANY_CHOSEN = "model.num_experts_per_token=4"
QUICK = [
    f"{SHORT} {layout}"
    for layout in (
        f"{BF16} train.qat=true",
        "memory.residuals=recompute data.seq_len=512 train.micro_batch=2",
        f"memory.activations=fp8 memory.elementwise=recompute {BF16}",
        "memory.activations=offload memory.optimizer=host memory.gradients=host",
        "data.seq_len=32 train.global_batch=1",
        "parallel.dp=2 parallel.sharding=zero3 data.seq_len=64 train.global_batch=4",
        f"parallel.dp=2 parallel.ep=2 parallel.sharding=zero1 memory.experts=recompute {MANY_CHOSEN} "
        "data.seq_len=32 train.global_batch=256 train.micro_batch=64",  # Many documents, so both ranks route alike.
        "parallel.tp=2 train.micro_batch=2 model.num_nextn_predict_layers=1 memory.elementwise=recompute",
        "parallel.cp=2 train.global_batch=1 memory.mla=recompute",
        f"parallel.cp=2 parallel.context_attention=latent train.global_batch=1 memory.kda=recompute {BF16}",
        "parallel.pp=2 parallel.schedule=zero_bubble",
        "parallel.pp=2 parallel.virtual_stages=2 model.num_hidden_layers=4 memory.activations=fp8_offload",
        "parallel.schedule=overlapped train.global_batch=4 memory.activations=offload memory.offload_window=4",
        "parallel.pp=2 parallel.schedule=overlapped train.global_batch=6",
    )
]
LORA = "train.lora.rank=8"
PACKED = f"{LORA} train.qat=true model.moe_intermediate_size=128 model.num_experts=16 {BF16}"
SLOW = [
    f"{SHORT} {LORA} memory.activations=fp8 memory.elementwise=recompute {BF16}",
    f"{SHORT} {PACKED} data.seq_len=32 train.global_batch=1",
    f"{SHORT} {PACKED} parallel.dp=2 parallel.sharding=zero3 data.seq_len=64 train.global_batch=4",
    f"{SHORT} {PACKED} parallel.tp=2 parallel.pp=2 memory.activations=recompute",
    f"{LORA} model.preset=tiny-vision data.sources=[builtin:colours] train.micro_batch=2 train.global_batch=4",
    *(  # At this width, SiTU-GLU saves its inputs in FP8 itself.
        f"{SHORT} model.moe_intermediate_size=256 memory.activations={policies} {BF16}"
        for policies in ("fp8", "fp8_offload memory.elementwise=recompute")
    ),
    f"{SHORT} model.attn_res=false parallel.pp=2",
    f"{SHORT} model.attn_res=false parallel.pp=2 parallel.virtual_stages=2 model.num_hidden_layers=4 "
    "model.num_nextn_predict_layers=1 memory.residuals=recompute",
    "parallel.dp=3 train.global_batch=6 parallel.sharding=zero3 data.seq_len=40 model.num_nextn_predict_layers=1",
    f"parallel.dp=4 parallel.replicas=2 parallel.sharding=zero1 {BF16}",
    "parallel.pp=4 train.global_batch=16 data.seq_len=128",
    f"parallel.pp=2 parallel.virtual_stages=2 parallel.schedule=zero_bubble memory.residuals=recompute {BF16}",
    "parallel.pp=2 parallel.dp=2 parallel.schedule=zero_bubble parallel.sharding=zero3 train.freeze=[self_attn]",
    f"parallel.tp=2 parallel.cp=2 parallel.ep=4 data.seq_len=1024 train.global_batch=2 memory.dispatch=keep {BF16}",
    "parallel.dp=2 parallel.tp=2 parallel.pp=2 memory.activations=recompute memory.residuals=keep train.global_batch=4",
    f"parallel.dp=4 parallel.ep=4 parallel.ranks_per_node=2 parallel.schedule=overlapped {MANY_CHOSEN} "
    "data.seq_len=32 train.global_batch=512 train.micro_batch=32",
    "parallel.pp=2 parallel.virtual_stages=2 parallel.dp=2 parallel.sharding=zero1 parallel.schedule=overlapped "
    f"train.global_batch=16 memory.activations=fp8_offload memory.elementwise=recompute memory.offload_window=5 {BF16}",
    f"{SHORT} parallel.cp=2 data.seq_len=64 train.micro_batch=8 train.global_batch=8 model.num_nextn_predict_layers=1",
    "model.preset=tiny-vision data.sources=[builtin:colours] train.micro_batch=2 train.global_batch=4",
    f"model.preset=demo parallel.dp=2 memory.activations=offload memory.residuals=recompute data.seq_len=512 {BF16} "
    "train.global_batch=4",
    "model.preset=small model.num_hidden_layers=4 parallel.tp=2 data.seq_len=512 train.global_batch=2",
]


def errors(overrides):
    """Runs a layout on real ranks, and returns the plan's relative errors.

    They are of the peak memory of each stage's fullest rank, and of the mean bytes sent for each stage and axis.
    """
    config = load_config("tiny", overrides.split())
    config = config.replace(parallel={"dp": config.parallel.dp or 1})
    layout = Planner(config, frozenset(), KINDS["h100"], Conditions.of(config), Reliability()).describe(config)
    readings = on_ranks(world_size(config), measure_step, config)
    memory = {}
    traffic = {}
    for planned in layout["stages"]:
        stage = planned["stage"]
        ranks = [reading for reading in readings if reading["stage"] == stage]
        memory[stage] = planned["peak_memory_gib"] * GIB / max(rank["peak_bytes"] for rank in ranks) - 1
        for axis, sent in planned["traffic"].items():
            measured = mean(rank["traffic"][axis]["bytes"] for rank in ranks)
            if measured or sent["bytes"]:
                traffic[stage, axis] = sent["bytes"] / max(measured, 1) - 1
    return memory, traffic
