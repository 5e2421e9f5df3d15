"""Sends one request to an OpenAI-compatible server.

No error from here contains the API key, or a private value of the judge's settings, such as one that came from an
environment variable.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import time
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from k3train.config.deferred import quotable_values
from k3train.config.judge import JudgeConfig
from k3train.config.secrets import redact, without_values
from k3train.posttrain.environments.protocol import Message
from k3train.posttrain.judge.verdict import Malformed

HEALTH_CHECK: list[Message] = [{"role": "user", "content": "Reply with the word OK and nothing else."}]
_PATH = "/chat/completions"
_MAX_BYTES = 4 * 2**20


class RequestFailed(Exception):
    """A request got no completion.

    `status` is the HTTP status, or None if no reply came. `retry_after` is the seconds that the server asked to wait.
    """

    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_transient(self) -> bool:
        """Whether a retry might succeed. Status 200 stands for a body that was no chat completion."""
        return self.status is None or self.status >= 500 or self.status in (200, 408, 409, 425, 429)

    @property
    def is_request_specific(self) -> bool:
        """Whether the server is up and refused only this request, as when the answers exceed its context."""
        return self.status in (400, 413, 422)


def api_key(settings: JudgeConfig) -> str:
    """Returns the judge's key from the environment, or ""."""
    return os.environ.get(settings.key_variable, "").strip()


class Endpoint:
    """An HTTP session with the judge's ``/chat/completions``. It belongs to the event loop that first uses it."""

    def __init__(self, settings: JudgeConfig) -> None:
        self._private_values = quotable_values("judge", settings.model_dump(include={"url", "instructions", "options"}))
        settings = settings.resolved()
        parts = urlsplit(settings.url or "")
        self._url = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
        self._body = {**_with_json_types(settings.options), "model": settings.model}
        self._key = api_key(settings)
        scheme = "" if self._key.startswith(("Basic ", "Bearer ")) else "Bearer "
        # A URL with "user:password@" brings its own credentials, so the key is not sent.
        self._headers = {"Authorization": scheme + self._key} if self._key and "@" not in parts.netloc else {}
        # The proxy is found here, since aiohttp's trust_env also takes credentials from ~/.netrc, which clash with
        # the key.
        is_direct = parts.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(parts.netloc)
        self.proxy = None if is_direct else urllib.request.getproxies().get(parts.scheme)
        self._session: aiohttp.ClientSession | None = None

    async def complete(self, messages: list[Message], seconds: float) -> str:
        """Returns the text of the judge's reply. `seconds` limits the whole exchange, however slowly its bytes come.

        Raises `RequestFailed`, or `Malformed` for a reply that was cut short.
        """
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2), timeout=aiohttp.ClientTimeout()
        )
        body = self._body | {"messages": messages}
        data = bytearray()
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.post(
                    self._url, json=body, headers=self._headers, proxy=self.proxy, allow_redirects=False
                ) as response,
            ):
                while len(data) <= _MAX_BYTES and (chunk := await response.content.readany()):
                    data += chunk
        except TimeoutError:
            raise RequestFailed(f"no whole reply within {seconds:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:  # Their text may quote the headers.
            cause = getattr(getattr(error, "os_error", None), "errno", None)
            words = os.strerror(cause) if type(error) is aiohttp.ClientConnectorError and cause else ""
            raise RequestFailed(f"the connection failed ({words or type(error).__name__})") from None
        if response.status != 200:
            retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
            raise RequestFailed(f"status {response.status}{self._error_detail(data)}", response.status, retry_after)
        try:
            choice = json.loads(data)["choices"][0]
            content = choice["message"].get("content")
            finish = choice.get("finish_reason")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise RequestFailed(f"the reply is not a chat completion{self._error_detail(data)}", 200) from None
        if finish in ("length", "content_filter"):
            raise Malformed(f"it was cut short (finish_reason: {finish})")
        if isinstance(content, list):
            return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
        return content if isinstance(content, str) else ""

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _error_detail(self, data: bytearray) -> str:
        """Returns the server's error message as a suffix, redacted: some servers repeat the key, whole or in part."""
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            return ""
        for name in ("error", "detail", "message"):
            value = (value.get(name) or value) if isinstance(value, dict) else value
        if not isinstance(value, str):
            return ""
        value = without_values(value, self._private_values)
        secret = self._key.rpartition(" ")[2]
        words = value.replace(secret, "[key]").split() if secret else value.split()
        # A word such as "sk-***abc" or "sk...abc" is a partly masked key.
        text = redact(" ".join("[key]" if re.search(r"\*{3}|\w\.{3}\w", word) else word for word in words[:60]))
        return ": " + "".join(filter(str.isprintable, text))[:300]


def _with_json_types(value: Any) -> Any:
    """Turns the text of numbers and booleans into those. A config keeps each option as the text that was typed."""
    if isinstance(value, dict):
        return {name: _with_json_types(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_json_types(item) for item in value]
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if isinstance(value, str) and re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", value):
        return int(value) if value.lstrip("-").isdecimal() else float(value)
    return value


def _parse_retry_after(retry_after: str) -> float:
    """Returns the seconds in a Retry-After header, which is a number or a date. An invalid one gives 0."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0.0)
    return 0.0
