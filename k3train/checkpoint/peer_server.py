"""Serves a node's local shard files over HTTP, so that the job's other ranks can store and read copies."""

from __future__ import annotations

import http.client
import re
import socket
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from k3train.network.addresses import listen
from k3train.network.handshake import ServerHandshake, connect
from k3train.storage import StoragePath

# The only paths that are served, such as /step-00000100/rank-00003.safetensors.
_SHARD_PATH = re.compile(r"/(step-\d+/rank-\d+\.safetensors)")
_BLOCK_BYTES = 4 << 20
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class PeerAddress:
    """Where one rank's `ShardServer` listens."""

    node: str
    host: str
    port: int


class ShardServer:
    """Serves the shards under `root`, as long as this process lives, to clients that know the job's secret `token`."""

    def __init__(self, root: StoragePath, node: str, host: str, token: str) -> None:
        self.root = root
        self._handshake = ServerHandshake(listen(host), token)
        self.address = PeerAddress(node, *self._handshake.endpoint)
        threading.Thread(target=self._accept_forever, name="k3-shard-server", daemon=True).start()

    def _accept_forever(self) -> None:
        while True:
            for connection in self._handshake.admit(None):
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            _Handler(connection, connection.getpeername(), self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    """Handles one request for a shard file: PUT stores it, HEAD gives its size, and GET reads a range of bytes."""

    server: ShardServer  # type: ignore[assignment]
    timeout = _TIMEOUT_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        """Keeps requests out of the rank's log."""

    def _serve(self) -> None:
        shard = _SHARD_PATH.fullmatch(self.path)
        if not shard:
            self._respond(HTTPStatus.FORBIDDEN)
            return
        file = self.server.root / shard[1]
        # How many bytes of the request's body are still to be read.
        self._unread = int(self.headers.get("Content-Length", 0))
        try:
            if self.command == "PUT":
                with file.create() as stream:
                    while self._unread:
                        stream.write(self._next_block())
                self._respond(HTTPStatus.OK)
            elif self.command == "HEAD":
                self._respond(HTTPStatus.OK, size=file.size())
            else:
                # The header reads "bytes=FIRST-LAST", and both ends are included.
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                self._respond(HTTPStatus.OK, file.read_range(first, last + 1 - first))
        except ConnectionError:
            return
        except OSError as error:
            while self._unread:  # The client reads the response only after it has sent the whole body.
                self._next_block()
            missing = isinstance(error, FileNotFoundError)
            self._respond(HTTPStatus.NOT_FOUND if missing else HTTPStatus.INSUFFICIENT_STORAGE, str(error).encode())

    do_GET = do_HEAD = do_PUT = _serve

    def _next_block(self) -> bytes:
        """Reads the next block of the request's body."""
        block = self.rfile.read(min(self._unread, _BLOCK_BYTES))
        if not block:
            raise ConnectionError("the sender has gone")
        self._unread -= len(block)
        return block

    def _respond(self, status: HTTPStatus, body: bytes = b"", size: int | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if size is None else size))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@dataclass(frozen=True)
class PeerFile:
    """A shard file on another node, reached through a `ShardServer`. It is a `Readable`."""

    address: PeerAddress
    path: str
    token: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.path} on {self.address.node}"

    def _request(self, method: str, body: memoryview | None = None, **headers: str) -> tuple[int, bytes]:
        """Makes one request, and returns the response's Content-Length and body. Any failure raises `OSError`."""
        server = self.address.host, self.address.port
        headers["Content-Length"] = str(0 if body is None else len(body))
        # The body goes in blocks, since the socket's timeout applies to a whole send.
        blocks = None if body is None else (body[at : at + _BLOCK_BYTES] for at in range(0, len(body), _BLOCK_BYTES))
        try:
            with closing(http.client.HTTPConnection(*server)) as connection:
                connection.sock = connect(server, self.token, _TIMEOUT_SECONDS)
                connection.request(method, f"/{self.path}", blocks, headers)
                response = connection.getresponse()
                data = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise OSError(f"{self} cannot be reached: {error}") from None
        if response.status != HTTPStatus.OK:
            kind = FileNotFoundError if response.status == HTTPStatus.NOT_FOUND else OSError
            raise kind(f"{self}: {data.decode(errors='replace') or response.reason}")
        return int(response.headers["Content-Length"]), data

    def write_bytes(self, data: memoryview) -> None:
        self._request("PUT", data)

    def size(self) -> int:
        size, _ = self._request("HEAD")
        return size

    def read_range(self, start: int, length: int) -> bytes:
        if not length:
            return b""
        _, data = self._request("GET", Range=f"bytes={start}-{start + length - 1}")
        return data

    def read_into(self, start: int, buffer: memoryview) -> int:
        data = self.read_range(start, len(buffer))
        buffer[: len(data)] = data
        return len(data)
