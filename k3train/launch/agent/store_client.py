"""A rank's client of the job's key-value store, as a `torch.distributed.Store`."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from k3train.launch.agent.store_server import decode_frame, frame, is_complete
from k3train.network.handshake import connect

_BLOCK = 1 << 16
_RETRY_SECONDS = 0.5


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class JobStore(dist.Store):
    """A client of the store in `store_server`, which connects at its first use.

    The caller must keep a reference to it: a process group keeps only the C++ base alive, not this Python object.
    """

    timeout: timedelta  # torch's stubs lack it.

    def __init__(self, server: tuple[str, int], token: str, timeout: timedelta) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self._server = server
        self._token = token
        self._connection: socket.socket | None = None
        self._lock = threading.Lock()
        self._clones: list[JobStore] = []

    def _request(self, *request: Any, timeout: timedelta | None = None) -> Any:
        """Sends one request and returns the reply.

        It raises only torch's errors, which are classified as network faults. An `OSError` would count as a storage
        fault.
        """
        seconds = (timeout or self.timeout).total_seconds()
        with self._lock:
            connection = self._connection or self._connect()
            self._connection = None
            try:
                reply = _exchange(connection, request, seconds)
            except BaseException as error:
                connection.close()  # The reply may still come, and must not be taken for the next request's.
                if isinstance(error, TimeoutError):
                    what = f" for {request[1]!s:.500}" if request[0] in ("get", "wait") else ""
                    raise dist.DistStoreError(f"{self} has not answered in {seconds:g} s{what}") from None
                if isinstance(error, OSError):
                    raise dist.DistNetworkError(f"{self} is lost: {error}") from None
                raise
            self._connection = connection
            return reply

    def _connect(self) -> socket.socket:
        """Connects, retrying until the timeout. The listener's backlog may overflow before rank 0 serves it."""
        seconds = self.timeout.total_seconds()
        deadline = time.monotonic() + seconds
        while True:
            try:
                return connect(self._server, self._token, seconds)
            except OSError as error:
                if time.monotonic() + _RETRY_SECONDS > deadline:
                    raise dist.DistNetworkError(f"{self} cannot be reached: {error}") from None
            time.sleep(_RETRY_SECONDS)

    def __str__(self) -> str:
        return f"rank 0's store on port {self._server[1]} of {self._server[0]}"

    def set(self, key: str, value: str | bytes) -> None:
        self._request("set", {key: _as_bytes(value)})

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        self._request("set", dict(zip(keys, map(_as_bytes, values), strict=True)))

    def append(self, key: str, value: str | bytes) -> None:
        self._request("append", key, _as_bytes(value))

    def add(self, key: str, value: int) -> int:
        return self._request("add", key, value)

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return self._request("compare_set", key, _as_bytes(expected_value), _as_bytes(desired_value))

    def get(self, key: str) -> bytes:
        return self._request("get", [key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._request("get", list(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._request("wait", list(keys), timeout=timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return self._request("check", list(keys))

    def delete_key(self, key: str) -> bool:
        return self._request("delete", key)

    def num_keys(self) -> int:
        return self._request("count")

    # The names by which torch's C++ calls these two.
    deleteKey = delete_key
    getNumKeys = num_keys

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> JobStore:
        clone = JobStore(self._server, self._token, self.timeout)
        self._clones.append(clone)
        return clone


def _exchange(connection: socket.socket, request: object, seconds: float) -> Any:
    connection.settimeout(seconds)
    connection.sendall(frame(request))
    received = bytearray()
    while not is_complete(received):
        data = connection.recv(_BLOCK)
        if not data:
            raise ConnectionError("connection closed")
        received += data
    return decode_frame(received)
