"""Faults of an engine, as middleware: ``--middleware tests.support.engine_faults.NAME``."""

import asyncio
import os
import signal

from fastapi.responses import JSONResponse

_LOADS = ("/collective_rpc", "/v1/load_lora_adapter")
_loads = 0


def _is_later_load(request):
    """Whether the request loads weights, and is not the first to."""
    global _loads
    _loads += request.url.path in _LOADS
    return request.url.path in _LOADS and _loads > 1


async def ignores_later_loads(request, call_next):
    return JSONResponse({"results": [None]}) if _is_later_load(request) else await call_next(request)


async def ignores_all_loads(request, call_next):
    return JSONResponse({"results": [None]}) if request.url.path in _LOADS else await call_next(request)


async def dies_in_later_loads(request, call_next):
    if _is_later_load(request):
        os.kill(os.getpid(), signal.SIGKILL)
    return await call_next(request)


async def freezes_in_later_loads(request, call_next):
    if _is_later_load(request):
        os.kill(os.getpid(), signal.SIGSTOP)
    return await call_next(request)


async def hangs_in_later_loads(request, call_next):
    """The server still answers its other routes, as when only a worker hangs."""
    if _is_later_load(request):
        await asyncio.Event().wait()
    return await call_next(request)
