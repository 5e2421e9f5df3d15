"""Makes boto3's S3 clients, and translates their errors into Python's `OSError` classes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from k3train.storage.base import Refused

T = TypeVar("T")
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
# S3 answers 503 for minutes while it splits a busy prefix. Small requests give up sooner, since a person may wait.
_BULK_RETRIES = {"mode": "adaptive", "total_max_attempts": 10}
_SMALL_RETRIES = {"mode": "standard", "total_max_attempts": 4}
# Codes for bad credentials that come with status 400. A HEAD response has no body, so its code is the bare status.
_TOKEN_ERRORS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "400")
# 416 means that a byte range begins past the end of the object.
_ERROR_BY_STATUS: dict[int, type[Exception]] = {404: FileNotFoundError, 416: EOFError}
# Bad request, method not allowed, length required, too large, not implemented, and out of storage.
_ERROR_BY_STATUS |= dict.fromkeys((400, 405, 411, 413, 501, 507), Refused)


@functools.cache
def _client(pid: int, bulk: bool) -> Any:
    """Returns this process's client. `pid` is part of the cache key, since connections must not cross a fork.

    A `bulk` client moves shards, and retries for longer.
    """
    import boto3
    from botocore.config import Config
    from botocore.credentials import RefreshableCredentials

    retries = _BULK_RETRIES if bulk else _SMALL_RETRIES
    # botocore applies the connect timeout to each send as well.
    settings = Config(connect_timeout=30 if bulk else 10, read_timeout=30, retries=retries, max_pool_connections=32)
    session = boto3.session.Session()
    client = session.client("s3", config=settings)
    if not (urlsplit(client.meta.endpoint_url).hostname or "").endswith(_AWS_DOMAINS):
        # Over HTTPS, boto3 sends a checksum in a trailer, which GCS and older stores refuse.
        plain = Config(request_checksum_calculation="when_required", response_checksum_validation="when_required")
        client = session.client("s3", config=settings.merge(plain))
    if not isinstance(session.get_credentials(), RefreshableCredentials):
        client.meta.events.register_first("needs-retry.s3", _refuse_retry_of_expired)
    return client


def _refuse_retry_of_expired(response: tuple[Any, dict[str, Any]] | None, **_: Any) -> bool | None:
    """Stops boto3 from retrying an expired token for a minute. Returning None leaves the decision to boto3."""
    is_expired = response is not None and response[1].get("Error", {}).get("Code") == "ExpiredToken"
    return False if is_expired else None


def forget_clients() -> None:
    """Makes the next request read the credentials and the endpoint afresh."""
    _client.cache_clear()


def request(operation: Callable[[Any], T], url: str, *, bulk: bool = False, repeatable: bool = True) -> T:
    """Calls `operation` with a client, and translates its errors. `url` names the object in their messages.

    Missing or refused credentials raise `PermissionError`. A client keeps the credentials that it was made with, so a
    `repeatable` operation is first tried once more with a new client.
    """
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return operation(_client(os.getpid(), bulk))
    except (BotoCoreError, Boto3Error, ClientError, RuntimeError) as error:
        error_class = _error_class(error)
        if error_class is PermissionError:
            forget_clients()
        if not (error_class is PermissionError and repeatable):
            raise error_class(f"{url}: {error}") from None
    return request(operation, url, bulk=bulk, repeatable=False)


def _error_class(error: Exception) -> type[Exception]:
    """Returns the built-in exception class that stands for an error of boto3."""
    from botocore import exceptions

    without_credentials = (
        exceptions.NoCredentialsError,
        exceptions.PartialCredentialsError,
        exceptions.CredentialRetrievalError,
        exceptions.ProfileNotFound,
        exceptions.SSOError,
        exceptions.TokenRetrievalError,
    )
    # botocore has no class for a source of credentials that gives expired ones.
    has_expired = isinstance(error, RuntimeError) and "expired" in str(error)
    if isinstance(error, without_credentials) or has_expired:
        return PermissionError
    # `upload_file` wraps the server's error in one of its own, so the response may be on the context.
    response = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if status in (401, 403) or response.get("Error", {}).get("Code") in _TOKEN_ERRORS:
        return PermissionError
    return _ERROR_BY_STATUS.get(status, OSError)
