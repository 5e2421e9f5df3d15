"""Builds the command line and the environment of ``vllm serve``, as vLLM 0.32 reads them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from k3train.config import Config
from k3train.config.engine_layout import ReplicaLayout
from k3train.config.phases import phases_of
from k3train.launch.common.messages import EnginePorts
from k3train.network.addresses import LOOPBACK, interface_of

SERVER_PATH = Path(__file__).with_name("server_path")
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # All that --max-lora-rank takes.
# What torchrun has set for the trainer. vLLM's own process groups would follow it.
_TRAINER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def replica_options(config: Config, layout: ReplicaLayout) -> list[str]:
    """Returns the options that all nodes of all replicas share. A later one overrides an earlier one."""
    settings = config.rl.engine
    # One more position, since a request for a full row's log-probabilities has to generate a token.
    longest = min(max(phase.seq_len for phase in phases_of(config)) + 1, config.model.max_position_embeddings)
    options = [
        "--skip-tokenizer-init",
        "--disable-uvicorn-access-log",
        "--enable-prefix-caching",
        f"--max-num-seqs={-(-settings.max_rollouts // layout.dp)}",
    ]
    if layout.tp * layout.dp > 1:
        options.append("--enable-expert-parallel")
    if layout.nodes > 1:  # On NFS, each node would otherwise read all files ahead, and not only its own part.
        options.append("--safetensors-load-strategy=lazy")
    if settings.replay_experts:
        options.append("--enable-return-routed-experts")
    if config.lora:
        rank = min(rank for rank in LORA_RANKS if rank >= (config.lora.rank or 0))
        options += ["--enable-lora", f"--max-lora-rank={rank}", "--max-loras=2"]
    return [
        *options,
        *settings.options,
        "--enable-scale-out",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        f"--max-model-len={longest}",
        f"--tensor-parallel-size={layout.tp}",
        f"--pipeline-parallel-size={layout.pp}",
        f"--data-parallel-size={layout.dp}",
    ]


def server_command(config: Config, folder: Path, layout: ReplicaLayout, head: EnginePorts, node_rank: int) -> list[str]:
    """Returns the command of a replica's node. It starts on the model in `folder`.

    Only the first node serves HTTP, at `head`. The others join it there.
    """
    words = [*config.rl.engine.command, "serve", str(folder), *replica_options(config, layout)]
    if layout.nodes > 1:
        words += [f"--nnodes={layout.nodes}", f"--node-rank={node_rank}"]
        words += [f"--master-addr={head.host}", f"--master-port={head.master_port}"]
    if layout.nodes > 1 and layout.dp > 1:
        words += [f"--data-parallel-address={head.host}", f"--data-parallel-rpc-port={head.rpc_port}"]
    if node_rank:
        return [*words, "--headless"]
    words += [f"--host={head.host}", f"--port={head.http_port}", "--api-server-count=1"]
    return [*words, "--middleware=k3_key_check.KeyCheck"]


def server_environment(
    config: Config, layout: ReplicaLayout, address: str, key: str, inherited: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Returns the environment of a server on the node that has `address` in the job's network.

    The sockets between vLLM's own processes ask for no key. On one node, they are kept on loopback.
    """
    kept = {name: value for name, value in inherited.items() if not name.startswith(_TRAINER_VARIABLES)}
    own = address if layout.nodes > 1 else LOOPBACK
    defaults = {"NCCL_RAS_ENABLE": "0", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    required = {
        "VLLM_API_KEY": key,
        "VLLM_HOST_IP": own,
        "VLLM_SERVER_DEV_MODE": "1",  # The routes that pause it and update its weights.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_RUST_FRONTEND": "0",  # It runs no middleware.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SERVER_PATH), kept.get("PYTHONPATH")])),
    }
    if config.lora:
        required["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if config.rl.engine.replay_experts:
        required["VLLM_USE_V2_MODEL_RUNNER"] = "1"  # The only one that returns the chosen experts.
    if interface := interface_of(own):
        if layout.nodes > 1:
            defaults["GLOO_SOCKET_IFNAME"] = interface
        else:
            required |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface)
    return defaults | kept | required
