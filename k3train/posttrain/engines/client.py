"""Sends requests to vLLM's servers from a background thread.

The key goes only to the addresses that the caller names: no proxy is used, and no redirect is followed. No error from
here contains it.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import orjson

from k3train.config.secrets import redact
from k3train.posttrain.engines.protocol import (
    ABORT_PATH,
    GENERATE_PATH,
    GenerateReply,
    GenerateRequest,
    ReplicaStatus,
    abort_body,
)

T = TypeVar("T")
_KEEPALIVE_SECONDS = 2.0  # Below the 5 s after which vLLM closes an idle connection.
_LONGEST_DETAIL = 300


class EngineError(Exception):
    """A request to a replica failed. `status` is the HTTP status, or None if no reply came."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class EngineClient:
    """An HTTP client for any number of replicas. Any thread may use it.

    Its methods return futures, which fail only with `EngineError`. Cancelling one closes its connection, upon which
    vLLM drops the request. `timeout_seconds` limits each call, except that a generation may take any time.
    """

    def __init__(self, key: str, timeout_seconds: float) -> None:
        self._key = key
        self._timeout = timeout_seconds
        self._session: aiohttp.ClientSession | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engines", daemon=True)
        self._thread.start()

    def generate(self, url: str, request: GenerateRequest) -> Future[GenerateReply]:
        return self._submit(self._generate(url, request))

    def abort(self, url: str, requests: Sequence[GenerateRequest]) -> Future[Any]:
        """Asks for the requests to end. It misses those that the server has not read yet."""
        return self.call(url, "POST", ABORT_PATH, abort_body(requests))

    def status(self, url: str) -> Future[ReplicaStatus]:
        return self._submit(self._status(url))

    def call(self, url: str, method: str, path: str, body: Any = None, *, seconds: float | None = None) -> Future[Any]:
        """Calls any route with the JSON value `body`. The result is the reply's JSON value, or else its text."""
        return self._submit(self._call(url, method, path, body, seconds or self._timeout))

    def close(self) -> None:
        """Cancels all requests, and ends the thread."""
        if self._loop.is_closed():
            return
        self._submit(self._cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _cancel_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._session:
            await self._session.close()

    async def _generate(self, url: str, request: GenerateRequest) -> GenerateReply:
        body = await self._call(url, "POST", GENERATE_PATH, request.body(), None)
        try:
            return GenerateReply.parse(body, request)
        except ValueError as error:
            raise EngineError(str(error), 200) from None

    async def _status(self, url: str) -> ReplicaStatus:
        await self._call(url, "GET", "/health", None, self._timeout)
        weights = await self._call(url, "GET", "/weight_info", None, self._timeout)
        metrics = await self._call(url, "GET", "/metrics", None, self._timeout)
        try:
            return ReplicaStatus.parse(str(weights["weight_version"]), metrics)
        except (ValueError, LookupError, TypeError, OverflowError):
            raise EngineError("its /weight_info or /metrics is not vLLM's", 200) from None

    async def _call(self, url: str, method: str, path: str, body: Any, seconds: float | None) -> Any:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout),
            trust_env=False,
        )
        content = None if body is None else aiohttp.BytesPayload(orjson.dumps(body), content_type="application/json")
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.request(method, url + path, data=content, allow_redirects=False) as response,
            ):
                data = await response.read()
        except TimeoutError:
            raise EngineError(f"no reply to {path} within {seconds or self._timeout:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:  # Their text may quote the headers.
            cause = getattr(getattr(error, "os_error", None), "errno", None)
            words = os.strerror(cause) if type(error) is aiohttp.ClientConnectorError and cause else ""
            raise EngineError(f"the connection failed ({words or type(error).__name__})") from None
        value = data
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(data)
        if response.status != 200:
            raise EngineError(f"status {response.status} from {path}{self._detail(value)}", response.status)
        return data.decode(errors="replace") if value is data else value

    def _detail(self, value: Any) -> str:
        """Returns the message of an error's JSON value as a suffix, without the key."""
        for name in ("error", "detail", "message"):
            value = (value.get(name) or value) if isinstance(value, dict) else value
        if not isinstance(value, str):
            return ""
        text = " ".join((value.replace(self._key, "[key]") if self._key else value).split())
        return ": " + "".join(filter(str.isprintable, redact(text)))[:_LONGEST_DETAIL]
