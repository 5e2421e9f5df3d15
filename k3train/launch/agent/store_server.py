"""The server of the ranks' key-value store. Unlike torch's `TCPStore`, it serves only clients with the job's token.

It is a child process of rank 0, so that it does not compete with the steps for the GIL.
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
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from k3train.launch.common.subprocesses import die_with
from k3train.network.handshake import ServerHandshake

_HEADER = struct.Struct("!Q")  # The length of what follows.
_BLOCK = 1 << 16
_WAITING_OPERATIONS = ("get", "wait")


def frame(value: Any) -> bytes:
    """A request, which is an operation's name and its arguments, or the reply to one."""
    body = marshal.dumps(value)
    return _HEADER.pack(len(body)) + body


def is_whole(received: bytearray) -> bool:
    """Whether all of a frame has come. A client has one request open at a time, so nothing follows it."""
    return len(received) >= _HEADER.size and len(received) == _HEADER.size + _HEADER.unpack_from(received)[0]


def value_in(received: bytearray) -> Any:
    return marshal.loads(received[_HEADER.size :])


class _Table:
    """The keys and their values. Each public method is an operation, with the meaning that torch's stores give it."""

    def __init__(self) -> None:
        self.values: dict[str, bytearray] = {}
        self.new_keys: list[str] = []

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
    connection: socket.socket
    received: bytearray = field(default_factory=bytearray)
    unsent: memoryview = field(default_factory=lambda: memoryview(b""))
    is_slow: bool = False  # Whether the selector waits for room to send it more.
    is_gone: bool = False


class _Server:
    """One thread that never blocks on a client, so that a rank that is frozen holds up no other."""

    def __init__(self, gate: ServerHandshake) -> None:
        self._gate = gate
        self._table = _Table()
        self._waiting: dict[str, list[tuple[_Client, Any]]] = defaultdict(list)  # Requests, by a key that they lack.
        self._selector = selectors.DefaultSelector()
        self._selector.register(gate, selectors.EVENT_READ)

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
        for connection in self._gate.admit():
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
            return self._drop(client)
        client.received += data
        if is_whole(client.received):
            request = value_in(client.received)
            client.received.clear()
            self._handle(client, request)  # Its reply goes first: rank 0 may leave, and end this, once it is woken.
            self._wake()

    def _wake(self) -> None:
        while self._table.new_keys:
            for client, request in self._waiting.pop(self._table.new_keys.pop(), ()):
                self._handle(client, request)

    def _handle(self, client: _Client, request: Any) -> None:
        if client.is_gone:
            return
        operation, *arguments = request
        if operation in _WAITING_OPERATIONS:
            for key in arguments[0]:
                if key not in self._table.values:
                    return self._waiting[key].append((client, request))
        client.unsent = memoryview(frame(getattr(self._table, operation)(*arguments)))
        self._send(client)

    def _send(self, client: _Client) -> None:
        try:
            sent = client.connection.send(client.unsent)
        except BlockingIOError:
            sent = 0
        except OSError:
            return self._drop(client)
        client.unsent = client.unsent[sent:] or memoryview(b"")  # An empty slice would keep the whole reply alive.
        if client.is_slow != bool(client.unsent):
            client.is_slow = bool(client.unsent)
            events = selectors.EVENT_WRITE if client.is_slow else selectors.EVENT_READ
            self._selector.modify(client.connection, events, client)

    def _drop(self, client: _Client) -> None:
        client.is_gone = True
        self._selector.unregister(client.connection)
        client.connection.close()


def _close_files_but(kept: int) -> None:
    """The agent learns of a rank's end when its files close. Standard streams stay open."""
    gc.freeze()  # A collected file of the parent's would close whatever has its number by then.
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2 and descriptor != kept:
            with suppress(OSError):  # The listing's own.
                os.close(descriptor)


def fork_server(listener: socket.socket, token: str) -> int:
    """Serves the store on `listener` in a child that ends with this process, and gives its id. Call it before CUDA."""
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It needs no other thread's lock.
        child = os.fork()
    if child:
        return child
    try:
        die_with(parent)
        _close_files_but(listener.fileno())
        _Server(ServerHandshake(listener, token)).serve_forever()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
