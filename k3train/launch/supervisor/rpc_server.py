"""The supervisor's TCP server, which agents and monitors connect to. It admits only callers that prove the job's token.

The token is a random secret that is made here (see `network.handshake`). An agent runs a node's ranks, and a monitor
watches the supervisor from another node.
"""

from __future__ import annotations

import selectors
import socket
from collections.abc import Sequence
from typing import NamedTuple

from k3train.launch.common.messages import Disconnected, Hello, RpcMessage
from k3train.launch.common.rpc import Connection, SupervisorAddress
from k3train.network.addresses import LOOPBACK, listen, reachable_address
from k3train.network.handshake import ServerHandshake, new_token

_SEND_SECONDS = 10


class _Caller(NamedTuple):
    connection: Connection
    descriptor: int  # Kept for the selector, since a closed connection no longer knows it.
    pid: int


class RpcServer:
    """Accepts callers, and exchanges messages with them by the names that they give in their `Hello`.

    A poll's cost grows with the messages received, not with idle connections. A `private` server listens on loopback,
    and any other on this machine's address towards `hosts`.
    """

    def __init__(self, *, private: bool, hosts: Sequence[str] = ()) -> None:
        token = new_token()
        self._handshake = ServerHandshake(listen(LOOPBACK if private else reachable_address(hosts)), token)
        host, port = self._handshake.endpoint
        self.address = SupervisorAddress(host, port, token)
        self._unnamed: dict[Connection, int] = {}  # Those whose `Hello` has not come, with their descriptors.
        self._callers: dict[str, _Caller] = {}
        # A key's data is a caller's name, an unnamed connection, or None for the listener.
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._handshake, selectors.EVENT_READ)

    def poll(self, seconds: float) -> list[tuple[str, RpcMessage]]:
        """Waits up to `seconds`, and returns the messages that have come, each with its caller's name.

        A caller's first message is `Hello`, and its last is `Disconnected`.
        """
        ready = [key.data for key, _ in self._selector.select(seconds)]
        received: list[tuple[str, RpcMessage]] = []
        for name in (source for source in ready if isinstance(source, str)):
            connection = self._callers[name].connection
            received += [(name, message) for message in connection.receive()]
            if connection.closed:
                received.append((name, Disconnected(connection.is_cut)))
                self.disconnect(name)
        for connection in (source for source in ready if isinstance(source, Connection)):
            received += self._read_hello(connection)
        if None in ready:
            for accepted in self._handshake.admit():
                self._add(accepted)
        return received

    def _add(self, accepted: socket.socket) -> None:
        accepted.settimeout(_SEND_SECONDS)
        connection = Connection(accepted)
        self._unnamed[connection] = self._selector.register(connection.fileno(), selectors.EVENT_READ, connection).fd

    def _drop(self, connection: Connection, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        connection.close()

    def _read_hello(self, connection: Connection) -> list[tuple[str, RpcMessage]]:
        """Registers a new connection under its name and returns its messages. Drops it if that name is connected."""
        messages = connection.receive()
        if not (messages or connection.closed):
            return []
        descriptor = self._unnamed.pop(connection)
        hello = messages[0] if messages else None
        if not isinstance(hello, Hello):
            self._drop(connection, descriptor)
            return []
        if existing := self._callers.get(hello.name):
            self._drop(connection, descriptor)
            if hello.is_reconnect and hello.pid == existing.pid:
                # The same process is back, so its old connection is dead. Its next call will be accepted.
                self.disconnect(hello.name)
                return [(hello.name, Disconnected(is_cut=True))]
            return []
        self._callers[hello.name] = _Caller(connection, descriptor, hello.pid)
        self._selector.modify(descriptor, selectors.EVENT_READ, hello.name)
        return [(hello.name, message) for message in messages]

    def send(self, name: str, message: RpcMessage) -> None:
        """Sends a message to that caller, if it is connected."""
        if caller := self._callers.get(name):
            caller.connection.send(message)

    def callers(self) -> list[str]:
        return list(self._callers)

    def send_to_all(self, message: RpcMessage) -> None:
        for caller in self._callers.values():
            caller.connection.send(message)

    def disconnect(self, name: str) -> None:
        if caller := self._callers.pop(name, None):
            self._drop(caller.connection, caller.descriptor)

    def close(self) -> None:
        for connection in self._unnamed:
            connection.close()
        for caller in self._callers.values():
            caller.connection.close()
        self._selector.close()
        self._handshake.close()
