"""a whole step, optimizer included: of small beside transformers, or on a GPU of k3-1gpu beside SDPA and fla"""

from __future__ import annotations

import json
import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.measure import k3, report, seconds
from benchmarks.operators import matmul_rate, report_over_onednn
from k3train import load_config
from k3train.config import Config
from k3train.config.backends import why_unavailable
from k3train.kernels.registry import OPERATORS, ops
from k3train.orchestrator.distributed import choose_device, connected_mesh, join
from k3train.orchestrator.kernel_candidates import device_name
from k3train.orchestrator.lm_module import LMTrainModule
from scripts.gpu.autotuning import candidates_compiled_in_parallel

# What each timing on a GPU takes in the place of the Triton forms. The PyTorch form of attention is SDPA.
_REPLACED = {
    "triton": {},
    "attention by SDPA": {"attention": "torch"},
    "KDA by fla": {"kda": "fla"},
    "attention by SDPA and KDA by fla": {"attention": "torch", "kda": "fla"},
}


def _start_trainer(config: Config, device: torch.device) -> tuple[LMTrainModule, float]:
    """A trainer of one rank, whose MFU is a share of the measured matmul rate; and that rate."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    join(config, device, dist.HashStore(), 0, 1)
    rate = matmul_rate(device, getattr(torch, config.train.dtype))
    report(f"matrix products on {device_name(device)}", f"{rate / 1e9:,.0f} GFLOP/s")
    module = LMTrainModule(config.replace(train={"peak_tflops": rate / 1e12}), connected_mesh(config, device))
    module.start()
    return module, rate


def _best_step(module: LMTrainModule) -> dict[str, Any]:
    """The metrics of the faster of two steps."""
    return min((module.train_step() for _ in range(2)), key=lambda line: line["seconds"])


def theirs(config: Config) -> float:
    """Its experts have no latent space, so they are made narrower, to the same size. It steps with fused AdamW."""
    from transformers import KimiLinearConfig, KimiLinearForCausalLM

    m = config.model
    narrowing = config.model.hidden_size // config.model.routed_expert_hidden_size
    same = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads q_lora_rank kv_lora_rank"
    same += " qk_nope_head_dim qk_rope_head_dim v_head_dim bos_token_id eos_token_id pad_token_id"
    sizes = KimiLinearConfig(
        **{name: getattr(m, name) for name in same.split()},
        num_key_value_heads=m.num_attention_heads,
        linear_num_heads=m.kda_num_heads,
        linear_head_dim=m.kda_head_dim,
        num_local_experts=m.num_experts,
        num_experts_per_tok=m.num_experts_per_token,
        moe_intermediate_size=m.moe_intermediate_size // narrowing,
        n_shared_experts=m.num_shared_experts * narrowing,
        layer_types=["full_attention" if n in m.mla_layers else "linear_attention" for n in range(m.num_hidden_layers)],
        use_cache=False,
    )
    model = KimiLinearForCausalLM(sizes).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(m.vocab_size, (config.train.micro_batch, config.data.seq_len))
    # Its micro-batches are all alike, so one stands for each.
    micro = min(seconds(lambda: model(input_ids=ids, labels=ids).loss.backward()) for _ in range(2))
    return micro * config.train.global_batch / config.train.micro_batch + min(seconds(optimizer.step) for _ in range(2))


def on_a_cpu(config: Config) -> None:
    device = torch.device("cpu")
    tokens = config.train.global_batch * config.data.seq_len
    # Before `join` tunes the heap, which its users do not get.
    peer = theirs(config) if find_spec("transformers") else None
    module, rate = _start_trainer(config, device)
    module.train_step()  # To warm up.
    step = _best_step(module)
    module.close()
    report(f"{step['tokens_per_second']:,.0f} tokens/s, in model FLOPs over that", f"{step['mfu']:.0%}", "50%")
    report_over_onednn(step["mfu"] * rate, device, getattr(torch, config.train.dtype))
    if peer:
        report(f"speed over transformers' {tokens / peer:,.0f} tokens/s", f"{peer / step['seconds']:.1f}", "3")


def report_plan(recipe: str) -> None:
    """Reports the step's time and peak memory that `k3 plan` predicts on an H100."""
    planned = json.loads(k3("plan", recipe, "--given", "--gpu", "h100", "--json"))["given"]
    speed = f"{planned['step_seconds']:.2f} s, {planned['tokens_per_second']:,.0f} tokens/s"
    report("by k3 plan, for an H100", f"{speed}, {planned['peak_memory_gib']:.1f} GiB")


def on_a_gpu(config: Config) -> None:
    """One run goes on through all the timings, since drawing its first weights takes longer than they do."""
    module, _ = _start_trainer(config, choose_device(config, 0))
    for name, replaced in _REPLACED.items():
        if reasons := [reason for backend in replaced.values() if (reason := why_unavailable(backend, on_cpu=False))]:
            report(name, f"not measured: {reasons[0]}")
            continue
        ops.use(dict.fromkeys(OPERATORS, "triton") | replaced)
        torch.cuda.reset_peak_memory_stats()
        with candidates_compiled_in_parallel():
            module.train_step()  # It compiles the kernels.
            step = _best_step(module)
        speed = f"{step['seconds']:.2f} s, {step['tokens_per_second']:,.0f} tokens/s, {step['mfu']:.0%} of that rate"
        memory = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
        report(name, f"{speed}, {memory}; loss {step['loss']:.3f} at step {step['step']}")
        if not math.isfinite(step["grad_norm"]):
            raise SystemExit(f"with {name}, the gradient is not finite")
    module.close()


def main(_: Path) -> None:
    if torch.cuda.is_available():
        report_plan("k3-1gpu")
        on_a_gpu(load_config("k3-1gpu", ["data.sources=[builtin:python-stdlib]"]))
    else:
        on_a_cpu(load_config("small"))
    dist.destroy_process_group()
