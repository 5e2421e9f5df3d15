"""Checks the judge's URL, model and key with one request, before a job queues."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from k3train.config.judge import JudgeConfig
from k3train.errors import InputError
from k3train.posttrain.judge.endpoint import HEALTH_CHECK, Endpoint, RequestFailed, api_key
from k3train.posttrain.judge.verdict import Malformed

_TIMEOUT_SECONDS = 10.0


def check_judge(settings: JudgeConfig) -> bool:
    """Sends one request, and returns whether the judge answered. Raises `InputError` if it refuses.

    No answer is not an error: the compute nodes may reach what a login node cannot, or the judge may start later.
    """
    if missing := [f"judge.{name}" for name in ("url", "model") if not getattr(settings, name)]:
        raise InputError(
            f"a task with judge_weight needs {' and '.join(missing)}: an OpenAI-compatible endpoint, such as "
            "judge.url=http://host:8000/v1, and the model to ask there"
        )
    key = api_key(settings)
    variable = settings.key_variable
    if not key and variable != JudgeConfig.model_fields["key_variable"].default:
        raise InputError("judge.key_variable names a variable that is not set. Export it, with the judge's key")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the judge's key in {variable} is not one line of ASCII text. Export it again")
    with ThreadPoolExecutor(1) as thread:  # The caller may have an event loop, as a notebook does.
        error = thread.submit(asyncio.run, _check_health(settings)).result()
    if error is None:
        return True
    # Status 407 comes from a proxy. Status 200 here means a server that does not speak the protocol.
    is_unreachable = error.status == 407 or (error.is_transient and error.status != 200)
    if is_unreachable:
        return False
    if error.status in (401, 403):
        fix = f"Check the key in {variable}" if key else f"Export its key as {variable}"
    elif error.is_request_specific:
        fix = f"Check judge.model={settings.model}" + (" and judge.options" if settings.options else "")
    else:
        ending = "" if urlsplit(settings.url or "").path.strip("/") else ", which usually ends in /v1,"
        fix = f"Check judge.url{ending} and judge.model={settings.model}"
    raise InputError(f"the judge at {settings.url} refuses ({str(error).rstrip('.')}). {fix}")


async def _check_health(settings: JudgeConfig) -> RequestFailed | None:
    """Returns the failure of a trivial request, or None if the judge replied."""
    endpoint = Endpoint(settings)
    try:
        await endpoint.complete(HEALTH_CHECK, min(settings.timeout_seconds, _TIMEOUT_SECONDS))
    except RequestFailed as error:
        # A login node's proxy may refuse what the nodes reach directly.
        return RequestFailed(str(error)) if endpoint.proxy and error.status == 403 else error
    except Malformed:
        pass
    finally:
        await endpoint.close()
    return None
