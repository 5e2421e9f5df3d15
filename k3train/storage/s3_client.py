"""boto3's client for S3, and its errors as those of a file system."""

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
# They come with status 400. The answer to a HEAD has no body, so its code is the bare status.
_TOKEN_ERRORS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "400")
_BY_STATUS: dict[int, type[Exception]] = {404: FileNotFoundError, 416: EOFError}
_BY_STATUS |= dict.fromkeys((400, 405, 411, 413, 501, 507), Refused)


@functools.cache
def _client(pid: int, bulk: bool) -> Any:
    """One client a process: connections must not cross a fork."""
    import boto3
    from botocore.config import Config
    from botocore.credentials import RefreshableCredentials

    retries = _BULK_RETRIES if bulk else _SMALL_RETRIES
    # The time for connecting also limits each send.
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
    """boto3 would try the same expired token again for a minute. None leaves the decision to it."""
    is_expired = response is not None and response[1].get("Error", {}).get("Code") == "ExpiredToken"
    return False if is_expired else None


def forget_clients() -> None:
    """Makes the next request read the credentials and the endpoint afresh."""
    _client.cache_clear()


def request(operation: Callable[[Any], T], url: str, *, bulk: bool = False, repeatable: bool = True) -> T:
    """Calls `operation` with a client. Credentials that are missing or refused raise `PermissionError`.

    A client keeps the credentials that it was made with, so such an error is tried once more with a new one.
    """
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return operation(_client(os.getpid(), bulk))
    except (BotoCoreError, Boto3Error, ClientError, RuntimeError) as error:
        kind = _kind_of(error)
        if kind is PermissionError:
            forget_clients()
        if not (kind is PermissionError and repeatable):
            raise kind(f"{url}: {error}") from None
    return request(operation, url, bulk=bulk, repeatable=False)


def _kind_of(error: Exception) -> type[Exception]:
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
    if isinstance(error, without_credentials) or (isinstance(error, RuntimeError) and "expired" in str(error)):
        return PermissionError
    # A failed upload of a file is raised in the place of the server's answer.
    answer = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if status in (401, 403) or answer.get("Error", {}).get("Code") in _TOKEN_ERRORS:
        return PermissionError
    return _BY_STATUS.get(status, OSError)
