"""The settings of engines, the client, and the checks before the queue, against servers that misbehave."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from k3train import load_config
from k3train.errors import InputError
from k3train.posttrain.engines.check import check_engines
from k3train.posttrain.engines.client import EngineClient, EngineError
from k3train.posttrain.engines.protocol import ABORT_PATH, GENERATE_PATH, GenerateRequest
from k3train.posttrain.notes import Notes
from tests.support.services import free_ports

KEY = "the-secret-key"
FIT = {
    "/v1/models": (200, {"data": [{"id": "m", "root": "/m", "max_model_len": 64}]}),
    ABORT_PATH: (200, {}),
    "/health": (200, {}),
    "/weight_info": (200, {"weight_version": "default"}),
    "/metrics": (200, 'vllm:num_requests_running{engine="0"} 0.0\n'),
}


@contextlib.contextmanager
def answering(routes, location=""):
    """Gives the URL of a server with a (status, body) for each path, and the keys of the requests that it gets."""
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            keys.append(self.headers.get("Authorization"))
            status, body = routes.get(self.path, (404, {}))
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", keys
        server.shutdown()


def failure(url):
    with contextlib.closing(EngineClient(KEY, 10)) as client, pytest.raises(EngineError) as raised:
        client.generate(url, GenerateRequest([1], 2)).result()
    return str(raised.value)


def warnings(*urls):
    notes = Notes()
    check_engines(load_config("tiny-rl", [f"rl.engine.urls={json.dumps(urls)}"]), notes)
    return notes.warnings


@pytest.mark.parametrize("setting", ["rl.engine=http://a:1/v1/", "rl.engine=[http://a:1]", "rl.engine.urls=http://a:1"])
def test_urls_have_short_forms(setting):
    assert load_config("tiny-rl", [setting]).rl.engine.urls == ("http://a:1",)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("urls=a:8000", "takes http:// or https:// URLs"),
        ("urls=http://a:1,http://b:1", "takes http:// or https:// URLs"),
        ("urls=[http://a:1, http://a:1/]", "twice"),
        (f"urls=http://me:{KEY}@a:1", "a password"),
        (f"urls=http://a:1?key={KEY}", "a query"),
        (f"key_variable={KEY}", "not the name of a variable"),
    ],
)
def test_a_bad_setting_is_refused_without_its_secret(setting, said):
    with pytest.raises(InputError, match=said) as raised:
        load_config("tiny-rl", [f"rl.engine.{setting}"])
    assert KEY not in str(raised.value)


def test_the_key_reaches_no_proxy_no_other_server_and_no_message(monkeypatch):
    redirect = {GENERATE_PATH: (307, {"error": {"message": f"not with {KEY}"}})}
    with answering({}) as (other, leaked), answering(redirect, other + GENERATE_PATH) as (url, keys):
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, other)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert failure(url) == f"status 307 from {GENERATE_PATH}: not with [key]"
    assert keys == [f"Bearer {KEY}"] and not leaked


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ({"token_ids": [4], "finish_reason": "stop"}, "1 tokens and 0 log-probabilities"),
        ({"token_ids": [4], "finish_reason": "stop", "logprobs": {"content": [{"logprob": -9999}]}}, "not finite"),
        ({"token_ids": [], "finish_reason": "length"}, "no tokens"),
        ({"text": "Hello"}, "not that of vLLM's token API"),
    ],
)
def test_a_reply_that_cannot_be_trained_on_is_a_failure(choice, said):
    with answering({GENERATE_PATH: (200, {"choices": [choice]})}) as (url, _):
        assert said in failure(url)


@pytest.mark.parametrize(
    ("routes", "said"),
    [
        ({"/v1/models": (401, {})}, "Export its key as VLLM_API_KEY"),
        ({"/v1/models": (200, "<html>")}, "is not vLLM"),
        ({"/v1/models": (302, {})}, "redirects"),
        ({"/v1/models": (200, {"data": [{"max_model_len": 63}]})}, "--max-model-len 64"),
        ({ABORT_PATH: (404, {})}, "--enable-scale-out"),
        ({"/weight_info": (404, {})}, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_an_unfit_server_is_refused_with_the_fix(routes, said):
    with answering(FIT | routes) as (url, _), pytest.raises(InputError, match=said):
        warnings(url)


def test_a_server_that_is_down_or_busy_gets_a_warning():
    busy = {"/metrics": (200, 'vllm:num_requests_waiting{engine="0",model_name="a b"} 2.0\n')}
    with answering(FIT) as (fit, _), answering(FIT | busy) as (used, _):
        assert warnings(fit) == []
        down, in_use = warnings(fit, used, f"http://127.0.0.1:{free_ports(0)}")
    assert "1 of 3 engines do not answer" in down and in_use.endswith(f"in use: {used}")
