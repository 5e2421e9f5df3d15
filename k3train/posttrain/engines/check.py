"""Tries the servers of ``rl.engine.urls`` before any rank starts. It changes nothing on them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from k3train.config import Config
from k3train.errors import InputError, some
from k3train.posttrain.engines.addresses import engine_key
from k3train.posttrain.engines.client import EngineClient, EngineError
from k3train.posttrain.engines.protocol import ABORT_PATH, ReplicaStatus
from k3train.posttrain.notes import Notes

_TIMEOUT_SECONDS = 10.0
_MOST_AT_ONCE = 64


class Server(NamedTuple):
    """What a running server says of itself."""

    status: ReplicaStatus
    models: list[dict[str, Any]]  # The entries of ``/v1/models``: its model, and then any adapters.


def check_key(key: str, variable: str) -> None:
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the engines' key in {variable} is not one line of ASCII text. Export it again")


def inspect_server(client: EngineClient, url: str, key_variable: str) -> Server:
    """Returns what the server says of itself. Raises `EngineError` if it is down, and `InputError` if it is unfit."""
    not_vllm = "is not vLLM. Give the server's own address, without a path"
    fix = not_vllm
    try:
        listing = client.call(url, "GET", "/v1/models").result()
        models = listing.get("data") if isinstance(listing, dict) else None
        if not (models and isinstance(models, list) and all(isinstance(model, dict) for model in models)):
            raise InputError(f"the server at {url} {not_vllm}")
        fix = "has no token API. Start it with --enable-scale-out"
        client.call(url, "POST", ABORT_PATH, {"request_ids": ["none"]}).result()
        fix = "does not report its weights' version and its cache use. Start it with VLLM_SERVER_DEV_MODE=1"
        return Server(client.status(url).result(), models)
    except EngineError as error:
        if error.status is None or error.status >= 500:
            raise
        if error.status in (401, 403):
            fix = f"refuses the key. Export its key as {key_variable}"
        elif 300 <= error.status < 400:
            fix = "redirects, which is not followed, since the key would go along. Give the server's own address"
        raise InputError(f"the server at {url} {fix} ({error})") from None


def inspect_engines(config: Config) -> dict[str, Server | EngineError]:
    """Returns, by URL, what each of ``rl.engine.urls`` says of itself, or why it is down. Refuses one that is unfit."""
    settings = config.rl.engine
    key = engine_key(config)
    check_key(key, settings.key_variable)

    def inspect(url: str) -> Server | EngineError:
        try:
            server = inspect_server(client, url, settings.key_variable)
        except EngineError as error:
            return error
        longest = server.models[0].get("max_model_len")
        if isinstance(longest, int) and longest < config.data.seq_len:
            raise InputError(
                f"the engine at {url} takes {longest:,} tokens, fewer than data.seq_len={config.data.seq_len}. "
                f"Start it with --max-model-len {config.data.seq_len}."
            )
        return server

    with (
        closing(EngineClient(key, min(settings.timeout_seconds, _TIMEOUT_SECONDS))) as client,
        ThreadPoolExecutor(_MOST_AT_ONCE) as threads,
    ):
        return dict(zip(settings.urls, threads.map(inspect, settings.urls), strict=True))


def check_engines(config: Config, notes: Notes | None) -> None:
    """Refuses servers that cannot serve the run. They are tried only if `notes` is given, so never inside a job.

    No answer is only a warning: the compute nodes may reach what a login node cannot, or an engine may start later.
    """
    settings = config.rl.engine
    if not (notes and settings.urls):
        return
    servers = inspect_engines(config)
    if down := [f"{url}: {server}" for url, server in servers.items() if isinstance(server, EngineError)]:
        waiting = f". The run waits rl.engine.wait_seconds={settings.wait_seconds:g} for one"
        notes.warnings.append(
            f"{len(down)} of {len(servers)} engines do not answer here ({some(down, 3)})"
            + (waiting if len(down) == len(servers) else "")
        )
    if busy := busy_urls(servers):
        notes.warnings.append(f"the run will replace the weights of engines that are in use: {some(busy, 3)}")


def busy_urls(servers: dict[str, Server | EngineError]) -> list[str]:
    """Returns the servers that are working on requests."""
    return [url for url, server in servers.items() if isinstance(server, Server) and server.status.requests]
