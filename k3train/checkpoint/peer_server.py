"""A node's local shards over HTTP, for the other ranks of the same attempt: they store copies here, and read them."""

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

_SHARD = re.compile(r"/(step-\d+/rank-\d+\.safetensors)")
_BLOCK = 4 << 20
_SILENCE_SECONDS = 60


@dataclass(frozen=True)
class PeerAddress:
    node: str
    host: str
    port: int


class ShardServer:
    """Serves the shards under `root`, as long as this process lives, to clients that prove the job's `token`."""

    def __init__(self, root: StoragePath, node: str, host: str, token: str) -> None:
        self.root = root
        self._gate = ServerHandshake(listen(host), token)
        self.address = PeerAddress(node, *self._gate.endpoint)
        threading.Thread(target=self._accept_forever, name="k3-depot", daemon=True).start()

    def _accept_forever(self) -> None:
        while True:
            for connection in self._gate.admit(None):
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            _Handler(connection, connection.getpeername(), self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: ShardServer  # type: ignore[assignment]
    timeout = _SILENCE_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _serve(self) -> None:
        if not (shard := _SHARD.fullmatch(self.path)):
            return self._answer(HTTPStatus.FORBIDDEN)
        file = self.server.root / shard[1]
        self._unread = int(self.headers.get("Content-Length", 0))
        try:
            if self.command == "PUT":
                with file.create() as stream:
                    while self._unread:
                        stream.write(self._next_block())
                self._answer(HTTPStatus.OK)
            elif self.command == "HEAD":
                self._answer(HTTPStatus.OK, size=file.size())
            else:
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                self._answer(HTTPStatus.OK, file.read_range(first, last + 1 - first))
        except ConnectionError:
            return
        except OSError as error:
            while self._unread:  # The sender hears the reason only once it has sent everything.
                self._next_block()
            missing = isinstance(error, FileNotFoundError)
            self._answer(HTTPStatus.NOT_FOUND if missing else HTTPStatus.INSUFFICIENT_STORAGE, str(error).encode())

    do_GET = do_HEAD = do_PUT = _serve

    def _next_block(self) -> bytes:
        if not (block := self.rfile.read(min(self._unread, _BLOCK))):
            raise ConnectionError("the sender has gone")
        self._unread -= len(block)
        return block

    def _answer(self, status: HTTPStatus, body: bytes = b"", size: int | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if size is None else size))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@dataclass(frozen=True)
class PeerFile:
    """A shard in another node's depot."""

    address: PeerAddress
    path: str
    token: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.path} on {self.address.node}"

    def _ask(self, method: str, body: memoryview | None = None, **headers: str) -> tuple[int, bytes]:
        server = self.address.host, self.address.port
        headers["Content-Length"] = str(0 if body is None else len(body))
        # In blocks, since the socket's timeout is for a whole send.
        blocks = None if body is None else (body[at : at + _BLOCK] for at in range(0, len(body), _BLOCK))
        try:
            with closing(http.client.HTTPConnection(*server)) as connection:
                connection.sock = connect(server, self.token, _SILENCE_SECONDS)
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
        self._ask("PUT", data)

    def size(self) -> int:
        return self._ask("HEAD")[0]

    def read_range(self, start: int, length: int) -> bytes:
        return self._ask("GET", Range=f"bytes={start}-{start + length - 1}")[1] if length else b""

    def read_into(self, start: int, buffer: memoryview) -> int:
        data = self.read_range(start, len(buffer))
        buffer[: len(data)] = data
        return len(data)
