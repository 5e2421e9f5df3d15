"""What a job's own engines are started with, and what is refused before the queue."""

from pathlib import Path

import pytest

from k3train import load_config
from k3train.config.engine_layout import replica_layout
from k3train.config.loader import from_dict
from k3train.config.serialize import as_dict
from k3train.errors import InputError
from k3train.launch.change_checks import NeedsNewJob, fit_to_job
from k3train.launch.common.messages import EnginePorts
from k3train.launch.engines.checks import check_on_this_machine, local_devices
from k3train.launch.engines.command import server_command, server_environment
from k3train.launch.slurm import exclusion
from k3train.monitoring.budget.gpus import gpus_held

HEAD = EnginePorts("10.0.0.5", 8001, 8002, 8003)


def tiny(*overrides):
    return load_config("tiny-rl", ["rl.engine.replicas=2", *overrides])


def full(*overrides):
    return load_config("k3-rl", ["model.pretrained=null", *overrides])


def test_only_the_first_node_of_a_replica_serves_and_the_others_join_it():
    config = full("rl.engine.pp=2", "rl.engine.command=apptainer exec --nv 'my image.sif' vllm")
    layout = replica_layout(config, 8)
    assert layout == (8, 8, 2, 4)
    first, other = (server_command(config, Path("/w"), layout, HEAD, rank) for rank in (0, 3))
    assert first[:7] == ["apptainer", "exec", "--nv", "my image.sif", "vllm", "serve", "/w"]
    shared = {"--nnodes=8", "--master-addr=10.0.0.5", "--master-port=8002", "--data-parallel-rpc-port=8003"}
    shared |= {"--data-parallel-size=4", "--logprobs-mode=processed_logprobs", "--max-model-len=16385"}
    assert shared <= set(first) & set(other)
    assert set(other) - set(first) == {"--node-rank=3", "--headless"}
    assert {"--host=10.0.0.5", "--port=8001", "--middleware=k3_key_check.KeyCheck"} <= set(first) - set(other)


def test_adapters_and_replayed_experts_are_asked_for():
    config = tiny("train.lora.rank=12", "rl.engine.replay_experts=true")
    layout = replica_layout(config, 0)
    words = server_command(config, Path("/w"), layout, HEAD, 0)
    assert {"--enable-lora", "--max-lora-rank=16", "--enable-return-routed-experts"} <= set(words)
    assert server_environment(config, layout, "10.0.0.5", "key", {})["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"


def test_the_shell_cannot_open_a_servers_sockets_or_turn_its_statistics_on():
    config = tiny()
    shell = {"VLLM_HOST_IP": "0.0.0.0", "VLLM_NO_USAGE_STATS": "0", "VLLM_API_KEY": "old", "GLOO_SOCKET_IFNAME": "eth0"}
    found = server_environment(config, replica_layout(config, 0), "10.0.0.5", "new", shell | {"RANK": "0", "A": "b"})
    assert [found[name] for name in shell] == ["127.0.0.1", "1", "new", "lo"]
    assert found["A"] == "b" and "RANK" not in found


@pytest.mark.parametrize(
    "options",
    ["--enforce-eager --seed 3", "[--enforce-eager, --seed 3]", "[--enforce-eager, --seed, 3]"],
)
def test_options_are_a_line_or_a_list_and_survive_a_save(options):
    config = tiny(f"rl.engine.options={options}")
    assert config.rl.engine.options == ("--enforce-eager", "--seed", "3")
    assert from_dict(as_dict(config)).rl.engine == config.rl.engine


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rl.engine.options=--api-key hunter2", "draws a key"),
        ("rl.engine.options=--api_k=hunter2", "draws a key"),
        ("rl.engine.options=--hf-token=hunter2", "saved with the run"),
        ("rl.engine.command=env HF_TOKEN=hunter2 vllm", "sets HF_TOKEN"),
        ("rl.engine.options=--host 0.0.0.0", "chooses the address"),
        ("rl.engine.options=-tp 4", "rl.engine.tp"),
        ("rl.engine.command=vllm serve", "vllm alone"),
        ("rl.engine.command=A=b vllm", "begin it with env"),
        ("rl.engine.urls=http://host:8000", "rl.engine.replicas=0"),
    ],
)
def test_a_wrong_setting_is_refused_without_its_value(setting, message):
    with pytest.raises(InputError, match=message) as refusal:
        tiny(setting)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rl.engine.tp=5"], "does not divide the model's attention heads"),
        (["rl.engine.pp=3"], "does not fill"),
        (["rl.engine.nodes=3", "rl.engine.tp=6", "rl.engine.pp=1"], "does not fill"),
        (["rl.engine.replay_experts=true"], "rl.engine.pp=1"),
    ],
)
def test_a_layout_that_vllm_would_refuse_fails_early(overrides, message):
    with pytest.raises(InputError, match=message):
        replica_layout(full(*overrides), 8)


def test_one_machine_gives_its_engines_the_gpus_after_the_ranks():
    config = tiny("train.device=cuda", "rl.engine.tp=2")
    assert local_devices(config, 2, {"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2"}) == ["5,4", "3,2"]
    with pytest.raises(InputError, match="need 6 GPUs, and this machine has 5"):
        local_devices(config, 2, {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4"})
    with pytest.raises(InputError, match="needs k3 submit"):
        check_on_this_machine(tiny("rl.engine.nodes=2"), 1)
    with pytest.raises(InputError, match="no-such-vllm is not on the PATH"):
        check_on_this_machine(tiny("rl.engine.command=no-such-vllm"), 1)


def test_a_job_holds_its_engines_nodes_and_needs_those_of_one_replica():
    config = full("slurm.spare_nodes=2")
    job = exclusion.whole_job(config)
    assert (job.nodes, job.spare_nodes) == (56 + 8, 24 + 2)
    assert gpus_held(config, 448, submitted=True) == 704 + 16
    with pytest.raises(NeedsNewJob, match=r"rl\.engine\.replicas"):
        fit_to_job(config, full("slurm.spare_nodes=2", "rl.engine.replicas=5"))
