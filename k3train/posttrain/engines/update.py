"""Has replicas load a folder of weights, or of adapters, and answer the probe. Only rank 0 does this."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3train.config.engine import EngineConfig
from k3train.posttrain.engines.client import EngineClient, EngineError
from k3train.posttrain.engines.protocol import GenerateReply, GenerateRequest

_HEALTH_SECONDS = 1.0
_SLOWEST_LOAD = 3  # As a multiple of the first replica's time.


class Update:
    """One update of some replicas. A replica whose request fails is noted in `failures`, and left out from then on.

    A replica gets the label `version` only from `confirm`, after its probe. So one that an error or a crash leaves
    half-way is never taken for current.
    """

    def __init__(self, client: EngineClient, settings: EngineConfig, urls: Sequence[str], version: str) -> None:
        self._client = client
        self._settings = settings
        self._urls = urls
        self._version = version
        self._unchecked = f"{version}-unchecked"
        self.failures: dict[str, str] = {}

    def load(self, folder: Path, adapter: str | None) -> None:
        """Loads `folder`, as the adapter of that name if one is given, and empties the prefix caches."""
        # The pause ends any request that a failed attempt has left behind.
        self._post("/pause?mode=abort&clear_cache=true")
        self._post("/update_weight_version", {"new_version": self._unchecked})
        if adapter:
            self._unload_adapters(folder.parent)
            self._post_load("/v1/load_lora_adapter", {"lora_name": adapter, "lora_path": str(folder)}, folder)
        else:
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self._post_load("/collective_rpc", body, folder)
        self._post("/resume")

    def _unload_adapters(self, root: Path) -> None:
        """Unloads this run's earlier adapters.

        Each version has a new name, since vLLM reads an adapter that was replaced in place again for every request.
        """
        for url, listing in self._on_each(lambda url: self._client.call(url, "GET", "/v1/models")).items():
            with suppress(EngineError, LookupError, TypeError):  # One that stays costs only memory.
                for name in [model["id"] for model in listing["data"] if Path(model["root"]).parent == root]:
                    self._client.call(url, "POST", "/v1/unload_lora_adapter", {"lora_name": name}).result()

    def _post_load(self, path: str, body: Any, folder: Path) -> None:
        """Posts a request that takes minutes at full size, and for which all replicas wait.

        So a replica is given up before ``rl.engine.wait_seconds`` if it stops answering, or is far behind the first.
        """
        settings = self._settings
        start_time = time.monotonic()
        allowed = settings.wait_seconds
        loads = {url: self._client.call(url, "POST", path, body, seconds=allowed) for url in self._alive()}
        checks: dict[str, Future[Any]] = {}
        while loads:
            wait(loads.values(), _HEALTH_SECONDS)
            elapsed = time.monotonic() - start_time
            for url, load in list(loads.items()):
                check = checks.get(url)
                if load.done() and (error := load.exception()):
                    is_refusal = isinstance(error, EngineError) and error.status
                    self.failures[url] = f"{error}. Check that it can read {folder}" if is_refusal else str(error)
                elif load.done():
                    allowed = min(allowed, _SLOWEST_LOAD * elapsed + settings.timeout_seconds)
                elif check and check.done() and check.exception():
                    self.failures[url] = str(check.exception())
                elif elapsed > allowed:
                    self.failures[url] = f"it was still loading {folder} after {elapsed:.0f} s"
                else:
                    if not check or check.done():
                        checks[url] = self._client.call(url, "GET", "/health")
                    continue
                loads.pop(url).cancel()

    def sample(self, requests: Callable[[], list[GenerateRequest]]) -> dict[str, list[GenerateReply]]:
        """Returns each replica's replies to its own `requests()`."""
        futures = {url: [self._client.generate(url, request) for request in requests()] for url in self._alive()}
        deadline = time.monotonic() + self._settings.timeout_seconds
        replies = {}
        for url, own in futures.items():
            try:
                replies[url] = [self._whole(future.result(max(0, deadline - time.monotonic()))) for future in own]
            except (EngineError, TimeoutError) as error:
                reason = str(error) or f"no reply within {self._settings.timeout_seconds:g} s"
                self.failures[url] = f"its probe failed: {reason}"
                for future in own:
                    future.cancel()
        return replies

    def _whole(self, reply: GenerateReply) -> GenerateReply:
        """Returns a reply of the probe, unless it was cut short or is not from the weights that were just loaded."""
        if reply.finish == "abort" or {span.version for span in reply.versions} != {self._unchecked}:
            raise EngineError("it was restarted, or another client has paused or updated it")
        return reply

    def confirm(self) -> None:
        """Labels the replicas as current, except those that have been restarted since they loaded the weights."""
        for url, info in self._on_each(lambda url: self._client.call(url, "GET", "/weight_info")).items():
            if not isinstance(info, dict) or info.get("weight_version") != self._unchecked:
                self.failures[url] = "it was restarted, or another client has updated it"
        self._post("/update_weight_version", {"new_version": self._version})

    def _alive(self) -> list[str]:
        return [url for url in self._urls if url not in self.failures]

    def _post(self, path: str, body: Any = None) -> None:
        self._on_each(lambda url: self._client.call(url, "POST", path, body))

    def _on_each(self, call: Callable[[str], Future[Any]]) -> dict[str, Any]:
        """Makes a call to all replicas at once, and returns the results of those that succeed."""
        futures = {url: call(url) for url in self._alive()}
        results = {}
        for url, future in futures.items():
            try:
                results[url] = future.result()
            except EngineError as error:
                self.failures[url] = str(error)
        return results
