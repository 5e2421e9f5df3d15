"""Runs on the real vLLM server. make test-peers runs them, in a network namespace that has only loopback."""

import contextlib
import json
import statistics

import pytest
import requests

from k3train import Run
from k3train.launch.engines.command import SERVER_PATH
from tests.support.commands import events, k3, started, wait_for_step
from tests.support.engines import KEY, command_of, random_export, serving
from tests.support.services import ROOT, wait_for

pytestmark = [pytest.mark.peers, pytest.mark.timeout(3000)]

KEY_CHECK = "--middleware=k3_key_check.KeyCheck"
SHORT = ["train.steps=4", "rl.prompts=12", "train.eval_sequences=0", "rl.max_rounds=8", "mlflow.enabled=false"]


def report(lines):
    """Prints the figures of docs/evidence.md. pytest shows them with -s."""
    for key in ("reward", "val_reward"):
        print(key, [(line["step"], round(line[key], 3)) for line in lines if "val_reward" in line])
    for key in ("rollout_seconds", "engine_update_seconds", "engine_write_seconds", "engine_probe_gap", "log_prob_gap"):
        values = [line[key] for line in lines if key in line]
        print(f"{key}: median {statistics.median(values):.3g}, largest {max(values):.3g}")


def test_tiny_rl_learns_through_a_real_vllm_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    run = tmp_path / "run"
    other_weights = random_export(tmp_path / "other", 5)
    options = {"command": command_of("real-vllm"), "environment": {"PYTHONPATH": str(SERVER_PATH)}}
    flags = KEY_CHECK, "--max-num-seqs=256"
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving(other_weights, *flags, **options))
        for path in ("/pause", "/collective_rpc", "/update_weight_version", "/sleep", "/invocations"):
            assert requests.post(server.url + path, json={}, timeout=60).status_code == 401
        settings = [f"rl.engine.urls={server.url}", "rl.temperature=0.9", "train.steps=100", "mlflow.enabled=false"]
        with started("train", "tiny-rl", f"run.dir={run}", *settings) as job:
            wait_for_step(run, 5)
            wait_for(lambda: server.metric("num_requests_running") > 20, "requests", pause=0.01)
            server.kill()
            stack.enter_context(serving(other_weights, *flags, port=server.port, **options))
            output = job.communicate()[0]
    assert job.returncode == 0, output
    lines = Run(run).metrics()
    report(lines)
    assert {line["attempt"] for line in lines} == {1} and not any(line["failed"] for line in lines)
    assert [len(events(run, kind)) for kind in ("engine_down", "engine_back")] == [1, 1]
    assert sum(line["engine_failed_requests"] for line in lines) > 0
    assert statistics.median(line["log_prob_gap"] for line in lines) < 1e-4
    assert lines[-1]["val_reward"] - lines[0]["val_reward"] > 0.3
    assert not (run / "engine-weights").exists()


def test_a_real_vllm_loads_adapters_and_then_mxfp4_weights_from_two_ranks(tmp_path):
    base = random_export(tmp_path / "base", packed=True)
    lora = ["train.lora.rank=8", "train.lora.targets=[attention,shared_experts]"]
    with serving(base, "--enable-lora", key=None, command=command_of("real-vllm")) as server:
        for name, more in [("lora", lora), ("full", ["parallel.tp=2", "parallel.ep=2", "rl.engine.max_staleness=1"])]:
            settings = [f"model.pretrained={base}", "rl.tokenizer=bytes", f"rl.engine.urls={server.url}", *SHORT, *more]
            k3("train", "tiny-rl", f"run.dir={tmp_path / name}", "train.qat=true", "train.dtype=bfloat16", *settings)
            lines = Run(tmp_path / name).metrics()
            assert [line["grad_norm"] > 0 for line in lines] == [True] * 4
            assert max(line["engine_probe_gap"] for line in lines) < 0.02
            assert not events(tmp_path / name, "engine_down")


def test_a_job_starts_a_real_vllm_itself(tmp_path):
    command = json.dumps(command_of("real-vllm"))
    settings = ["rl.engine.replicas=1", f"rl.engine.command={command}", *SHORT]
    k3("train", "tiny-rl", f"run.dir={tmp_path}/run", *settings, env={"PYTHONPATH": str(ROOT)})
    lines = Run(tmp_path / "run").metrics()
    assert [line["log_prob_gap"] < 1e-3 for line in lines] == [True] * 4
    assert not (tmp_path / "run/engine-weights").exists()
