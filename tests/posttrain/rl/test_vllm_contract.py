"""What k3train assumes of vLLM's server. Each test runs against the stand-in, and as a peer against the real one."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import safetensors.torch
import torch

from k3train import load_model
from k3train.model.moe import Router
from tests.support.engines import ENGINES, command_of, random_export, serving
from tests.support.services import wait_for
from tests.support.vllm_stand_in.model import with_adapter

pytestmark = [pytest.mark.xdist_group("vllm-contract"), pytest.mark.timeout(900)]

# Larger weights than training starts from, so that the logits differ and temperature matters.
SIZES = ("model.initializer_range=0.1",)
PROMPT = [5, 17, 99, 3, 42]
LONG_PROMPT = [(7 * index) % 200 for index in range(300)]  # Several blocks of the prefix cache.
LONGEST = 2048
FLAGS = [f"--max-model-len={LONGEST}", "--enable-prompt-tokens-details", "--enable-lora"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [str(random_export(tmp_path_factory.mktemp("model"), seed, *SIZES)) for seed in (0, 1)]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def started(engine, folders):
    flags = [*FLAGS, "--enable-return-routed-experts"] if engine == "stand-in" else FLAGS
    with serving(folders[0], *flags, command=command_of(engine)) as server:
        yield server


@pytest.fixture
def server(started, folders):
    logged = started.log.stat().st_size
    yield started
    print(started.log.read_bytes()[logged:][-8000:].decode(errors="replace"))
    started.post("/pause")
    reload(started, folders[0])
    started.post("/resume")


def reload(server, folder):
    return server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


def ask(server, prompt=PROMPT, fields=None, **params):
    params = {"max_tokens": 6, "logprobs": 0, "ignore_eos": True, "detokenize": False} | params
    return server.post("/inference/v1/generate", {"token_ids": prompt, "sampling_params": params} | (fields or {}))


def generate(server, prompt=PROMPT, fields=None, **params):
    response = ask(server, prompt, fields, **params)
    assert response.ok, response.text
    return response.json()["choices"][0]


def gap(choice, model, prompt=PROMPT, temperature=1.0):
    """The largest difference between the engine's log-probabilities and those of `model` without a cache."""
    tokens = choice["token_ids"]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
    expected = (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]
    return float((torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]]) - expected).abs().max())


def under_way(server, pool, **fields):
    """Starts a long request, and returns its future once it has some tokens."""
    before = server.metric("generation_tokens_total")
    future = pool.submit(generate, server, PROMPT, fields, max_tokens=LONGEST - len(PROMPT))
    wait_for(lambda: server.metric("generation_tokens_total") >= before + 3, "the first tokens", pause=0.02)
    return future


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_ids_come_back_with_their_log_probabilities_after_temperature(server, folders, temperature):
    choice = generate(server, temperature=temperature)
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("length", 6)
    assert gap(choice, load_model(folders[0]), temperature=temperature) < 1e-4


def test_requests_in_one_batch_do_not_disturb_each_other(server, folders):
    prompts = [LONG_PROMPT[start : start + length] for start, length in enumerate([1, 2, 2, 9, 40, 150, 3, 1])]
    with ThreadPoolExecutor(len(prompts)) as pool:
        choices = list(pool.map(lambda prompt: generate(server, prompt, max_tokens=12), prompts))
    model = load_model(folders[0])
    assert max(gap(choice, model, prompt) for choice, prompt in zip(choices, prompts, strict=True)) < 1e-4


def test_a_seed_repeats_and_a_stop_id_is_the_last_token(server):
    tokens = generate(server, seed=3)["token_ids"]
    assert generate(server, seed=4)["token_ids"] != tokens
    stopped = generate(server, seed=3, stop_token_ids=[tokens[3]])
    assert stopped["token_ids"] == tokens[: tokens.index(tokens[3]) + 1]
    assert (stopped["finish_reason"], stopped["stop_reason"]) == ("stop", tokens[3])


def test_bad_requests_are_refused_with_a_message(server):
    for response, status in [
        (ask(server, [1] * (LONGEST + 1)), 400),
        (ask(server, max_tokens=0), 400),
        (ask(server, fields={"model": "another"}), 404),
    ]:
        assert response.status_code == status, response.text
        assert response.json()["error"]["message"]


def test_the_key_guards_sampling_but_not_the_control_routes(server):
    def status(path):
        return requests.post(server.url + path, json={"new_version": "1"}, timeout=60).status_code

    guarded = ["/inference/v1/generate", "/inference/v1/abort_requests", "/v1/load_lora_adapter"]
    assert [status(path) for path in guarded] == [401] * 3
    assert [status(path) for path in ("/pause", "/update_weight_version", "/resume")] == [200] * 3
    assert status("/collective_rpc") != 401


def test_a_pause_aborts_with_the_tokens_so_far_and_holds_new_requests(server, folders):
    with ThreadPoolExecutor(2) as pool:
        future = under_way(server, pool)
        assert server.post("/pause?mode=abort").ok
        choice = future.result()
        assert choice["finish_reason"] == "abort"
        assert len(choice["token_ids"]) >= 3
        assert gap(choice, load_model(folders[0])) < 1e-3
        held = pool.submit(generate, server)
        with pytest.raises(TimeoutError):
            held.result(0.3)
        assert server.get("/is_paused").json() == {"is_paused": True}
        server.post("/resume")
        assert held.result()["finish_reason"] == "length"


def test_a_request_is_aborted_by_its_id_with_a_prefix(server):
    with ThreadPoolExecutor(1) as pool:
        future = under_way(server, pool, request_id="mine")
        assert server.post("/inference/v1/abort_requests", {"request_ids": ["generate-tokens-mine"]}).ok
        assert future.result()["finish_reason"] == "abort"


def test_the_metrics_show_the_caches_use(server):
    with ThreadPoolExecutor(1) as pool:
        under_way(server, pool)
        assert server.metric("num_requests_running") == 1
        assert 0 < server.metric("kv_cache_usage_perc") <= 1
        assert server.post("/abort_requests", {}).json()["aborted"] == 1


def test_each_span_of_tokens_has_its_weights_version(server):
    server.post("/update_weight_version", {"new_version": "7"})
    with ThreadPoolExecutor(1) as pool:
        future = under_way(server, pool)
        server.post("/pause?mode=keep")
        server.post("/update_weight_version", {"new_version": "8"})
        before = server.metric("generation_tokens_total")
        server.post("/resume")
        wait_for(lambda: server.metric("generation_tokens_total") >= before + 3, "more tokens", pause=0.02)
        server.post("/pause")
        choice = future.result()
    first, second = choice["weight_versions"]
    assert (first["version"], second["version"]) == ("7", "8")
    assert (first["start"], first["end"], second["end"]) == (0, second["start"], len(choice["token_ids"]))
    assert server.get("/weight_info").json() == {"weight_version": "8"}


def test_a_reload_leaves_the_prefix_cache_stale_until_a_pause(server, folders):
    def cached_tokens():
        return ask(server, LONG_PROMPT).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    old, new = map(load_model, folders)
    assert cached_tokens() == 0
    assert cached_tokens() >= 256
    assert gap(generate(server, LONG_PROMPT), old, LONG_PROMPT) < 1e-3
    assert reload(server, folders[1]).ok
    assert gap(generate(server), new) < 1e-4
    assert gap(generate(server, LONG_PROMPT), new, LONG_PROMPT) > 1e-2
    server.post("/pause")
    server.post("/resume")
    assert gap(generate(server, LONG_PROMPT), new, LONG_PROMPT) < 1e-3


def test_a_reload_from_a_missing_folder_fails_and_the_engine_lives(server, tmp_path):
    assert reload(server, tmp_path / "missing").status_code >= 400
    assert server.get("/health").ok


def test_the_routed_experts_of_every_token_but_the_last_come_back(engine, server, folders):
    if engine != "stand-in":
        pytest.skip("vLLM returns them only from its model runner V2, which needs Triton kernels")

    def experts(choice):
        return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))

    choice = generate(server, LONG_PROMPT, seed=1)
    model = load_model(folders[0])
    chosen = []
    (router,) = (module for module in model.modules() if isinstance(module, Router))
    router.register_forward_hook(lambda _, __, output: chosen.append(output[0]))
    model(torch.tensor([LONG_PROMPT + choice["token_ids"][:-1]]))
    found = experts(choice)
    assert found.shape == (len(LONG_PROMPT) + 5, 2, model.config.num_experts_per_token)
    assert not found[:, 0].any()  # The dense layer.
    assert np.array_equal(np.sort(found[:, 1]), chosen[0].sort().values.numpy())
    assert np.array_equal(experts(generate(server, LONG_PROMPT, seed=1)), found)  # From the prefix cache.
    assert np.array_equal(experts(generate(server, LONG_PROMPT, seed=1, routed_experts_prompt_start=4)), found[4:])


def test_an_adapter_is_loaded_chosen_by_name_and_replaced(server, folders, tmp_path):
    base = load_model(folders[0])
    name = "language_model.model.layers.0.self_attn.o_proj"
    rows, columns = base.state_dict()["layers.0.self_attn.o_proj.weight"].shape
    for seed in (0, 1):
        folder = tmp_path / str(seed)
        folder.mkdir()
        torch.manual_seed(seed)
        tensors = {"lora_A": torch.randn(8, columns) / 8, "lora_B": torch.randn(rows, 8) / 8}
        tensors = {f"base_model.model.{name}.{part}.weight": tensor for part, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["o_proj"], "bias": "none"}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        body = {"lora_name": "policy", "lora_path": str(folder), "load_inplace": True}
        response = server.post("/v1/load_lora_adapter", body)
        assert response.ok, response.text
        adapted = generate(server, fields={"model": "policy"})
        assert gap(adapted, with_adapter(base, folder)) < 1e-3 < gap(adapted, base)
        assert gap(generate(server), base) < 1e-4
    assert server.post("/v1/unload_lora_adapter", {"lora_name": "policy"}).ok
    assert ask(server, fields={"model": "policy"}).status_code == 404
