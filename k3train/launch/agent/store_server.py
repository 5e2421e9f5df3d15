"""The server of the ranks' key-value store. Unlike torch's `TCPStore`, it serves only clients with the job's token.

The token is a random secret that all processes of the job share (see `network.handshake`). The server is a child
process of rank 0, so that it does not compete with training for the GIL.
"""

from __future__ import annotations

import gc
import marshal
import os
import selectors
import socket
import struct
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from k3train.launch.common.subprocesses import die_with
from k3train.network.handshake import ServerHandshake

_HEADER = struct.Struct("!Q")  # The length of what follows.
_BLOCK = 1 << 16
_WAITING_OPERATIONS = ("get", "wait")


def frame(value: Any) -> bytes:
    """Encodes a request or a reply, after its length. A request is an operation's name and its arguments."""
    body = marshal.dumps(value)
    return _HEADER.pack(len(body)) + body


def is_complete(received: bytearray) -> bool:
    """Whether all of a frame has come. A client has one request open at a time, so nothing follows it."""
    return len(received) >= _HEADER.size and len(received) == _HEADER.size + _HEADER.unpack_from(received)[0]


def decode_frame(received: bytearray) -> Any:
    return marshal.loads(received[_HEADER.size :])


class _Table:
    """The keys and their values. Each public method is an operation, with the meaning that torch's stores give it."""

    def __init__(self) -> None:
        self.values: dict[str, bytearray] = {}
        self.new_keys: list[str] = []  # Those whose waiters have not been woken yet.
        self.operations: dict[str, Callable[..., Any]] = {
            "set": self.set,
            "append": self.append,
            "add": self.add,
            "compare_set": self.compare_set,
            "get": self.get,
            "wait": self.wait,
            "check": self.check,
            "delete": self.delete,
            "count": self.count,
        }

    def _entry(self, key: str) -> bytearray:
        if key not in self.values:
            self.values[key] = bytearray()
            self.new_keys.append(key)
        return self.values[key]

    def set(self, values: dict[str, bytes]) -> None:
        for key, value in values.items():
            self._entry(key)[:] = value

    def append(self, key: str, value: bytes) -> None:
        self._entry(key).extend(value)

    def add(self, key: str, amount: int) -> int:
        total = int(self.values.get(key, 0)) + amount
        self._entry(key)[:] = b"%d" % total
        return total

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self.values.get(key, b"") == expected:
            self._entry(key)[:] = desired
        return bytes(self.values.get(key, expected))

    def get(self, keys: list[str]) -> list[bytearray]:
        return [self.values[key] for key in keys]

    def wait(self, keys: list[str]) -> None:
        """Has nothing to do: the server holds the request back until the keys are there."""

    def check(self, keys: list[str]) -> bool:
        return all(key in self.values for key in keys)

    def delete(self, key: str) -> bool:
        return self.values.pop(key, None) is not None

    def count(self) -> int:
        return len(self.values)


@dataclass(eq=False)
class _Client:
    """One rank's connection, with its partly received request and its partly sent reply."""

    connection: socket.socket
    received: bytearray = field(default_factory=bytearray)
    unsent: memoryview = field(default_factory=lambda: memoryview(b""))
    is_slow: bool = False  # Whether the selector waits for room to send it more.
    is_gone: bool = False


class _Server:
    """The store's event loop. It never blocks on a client, so a frozen rank holds up no other."""

    def __init__(self, handshake: ServerHandshake) -> None:
        self._handshake = handshake
        self._table = _Table()
        self._waiting: dict[str, list[tuple[_Client, Any]]] = defaultdict(list)  # Requests, by a key that they lack.
        self._selector = selectors.DefaultSelector()
        self._selector.register(handshake, selectors.EVENT_READ)

    def serve_forever(self) -> None:
        while True:
            for key, _ in self._selector.select():
                client = key.data
                if client is None:
                    self._admit()
                elif client.is_gone:
                    continue
                elif client.is_slow:
                    self._send(client)
                else:
                    self._receive(client)

    def _admit(self) -> None:
        for connection in self._handshake.admit():
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ, _Client(connection))

    def _receive(self, client: _Client) -> None:
        try:
            data = client.connection.recv(_BLOCK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop(client)
            return
        client.received += data
        if is_complete(client.received):
            request = decode_frame(client.received)
            client.received.clear()
            self._handle(client, request)  # Reply first: once rank 0 is woken it may exit, which ends this server.
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        """Retries the requests that wait for a key that has just been set."""
        while self._table.new_keys:
            for client, request in self._waiting.pop(self._table.new_keys.pop(), ()):
                self._handle(client, request)

    def _handle(self, client: _Client, request: Any) -> None:
        """Answers a request, or parks it until the first key that it lacks is set."""
        if client.is_gone:
            return
        operation, *arguments = request
        if operation in _WAITING_OPERATIONS:
            for key in arguments[0]:
                if key not in self._table.values:
                    self._waiting[key].append((client, request))
                    return
        client.unsent = memoryview(frame(self._table.operations[operation](*arguments)))
        self._send(client)

    def _send(self, client: _Client) -> None:
        try:
            sent = client.connection.send(client.unsent)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._drop(client)
            return
        client.unsent = client.unsent[sent:] or memoryview(b"")  # An empty slice would keep the whole reply alive.
        if client.is_slow != bool(client.unsent):
            client.is_slow = bool(client.unsent)
            events = selectors.EVENT_WRITE if client.is_slow else selectors.EVENT_READ
            self._selector.modify(client.connection, events, client)

    def _drop(self, client: _Client) -> None:
        client.is_gone = True
        self._selector.unregister(client.connection)
        client.connection.close()


def _close_files_except(kept: int) -> None:
    """Closes all files inherited from rank 0, except `kept` and the standard streams.

    The agent learns of a rank's end when its files close, so this process must not hold them open.
    """
    gc.freeze()  # Or collecting an inherited file object would close whatever has its descriptor by then.
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2 and descriptor != kept:
            with suppress(OSError):  # The descriptor of the listing itself is closed already.
                os.close(descriptor)


def fork_server(listener: socket.socket, token: str) -> int:
    """Serves the store on `listener` in a child that ends with this process, and returns the child's pid.

    Call it before CUDA starts.
    """
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About forking with threads.
        child = os.fork()  # It is safe here: the child takes no lock that another thread may hold.
    if child:
        return child
    try:
        die_with(parent)
        _close_files_except(listener.fileno())
        _Server(ServerHandshake(listener, token)).serve_forever()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
