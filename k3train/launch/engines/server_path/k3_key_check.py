"""Middleware that makes vLLM ask for its key on every route: ``--middleware=k3_key_check.KeyCheck``.

vLLM itself guards only paths that begin with /v1, /v2, /inference or /cohere. So anyone could pause it, or have it load
weights and call its workers' methods through /collective_rpc.
"""

from __future__ import annotations

import hmac
import os
from typing import Any

_REFUSAL = b'{"error":"Unauthorized"}'


class KeyCheck:
    """ASGI middleware that admits only callers with the key in ``VLLM_API_KEY``, and anyone to ``GET /health``."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._key = os.environ.get("VLLM_API_KEY", "").encode()
        if not self._key:
            raise RuntimeError("k3_key_check.KeyCheck needs the key in the variable VLLM_API_KEY")

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_REFUSAL))]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})

    def _admits(self, scope: dict[str, Any]) -> bool:
        if (scope.get("method"), scope["path"]) == ("GET", "/health"):
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)
