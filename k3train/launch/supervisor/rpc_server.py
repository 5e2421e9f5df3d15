"""The supervisor's end of its channels. Only a caller with the invitation's token is heard."""

from __future__ import annotations

import selectors
import socket
from collections.abc import Sequence

from k3train.launch.common.rpc import Connection, Message
from k3train.network.addresses import LOOPBACK, listen, reachable_address
from k3train.network.handshake import ServerHandshake, new_token

_SEND_SECONDS = 10


class RpcServer:
    """The supervisor's listener and its callers. A poll costs what has come, however many callers are silent.

    A `private` one listens on loopback, and any other on this machine's address towards `hosts`.
    """

    def __init__(self, *, private: bool, hosts: Sequence[str] = ()) -> None:
        token = new_token()
        self._gate = ServerHandshake(listen(LOOPBACK if private else reachable_address(hosts)), token)
        host, port = self._gate.endpoint
        self.invitation: Message = {"host": host, "port": port, "token": token}
        self._unnamed: dict[Connection, int] = {}  # With their descriptors, which a closed channel no longer knows.
        self._callers: dict[str, tuple[Connection, int]] = {}
        self._pids: dict[str, int] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._gate, selectors.EVENT_READ)

    def poll(self, seconds: float) -> list[tuple[str, Message]]:
        """What has come, by caller. Each caller's first message is ``hello``, and its last is ``gone``."""
        ready = [key.data for key, _ in self._selector.select(seconds)]
        news = []
        for name in (source for source in ready if isinstance(source, str)):
            channel = self._callers[name][0]
            news += [(name, message) for message in channel.receive()]
            if channel.closed:
                news.append((name, {"type": "gone", "is_cut": channel.is_cut}))
                self.hang_up(name)
        for channel in (source for source in ready if isinstance(source, Connection)):
            news += self._introduce(channel)
        if None in ready:
            for connection in self._gate.admit():
                self._add(connection)
        return news

    def _add(self, connection: socket.socket) -> None:
        connection.settimeout(_SEND_SECONDS)
        channel = Connection(connection)
        self._unnamed[channel] = self._selector.register(channel.fileno(), selectors.EVENT_READ, channel).fd

    def _drop(self, channel: Connection, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        channel.close()

    def _introduce(self, channel: Connection) -> list[tuple[str, Message]]:
        messages = channel.receive()
        if not (messages or channel.closed):
            return []
        descriptor = self._unnamed.pop(channel)
        if not messages or (name := messages[0]["name"]) in self._callers:
            self._drop(channel, descriptor)
            return self._hear_of_cut(messages[0]) if messages else []
        self._callers[name] = channel, descriptor
        self._pids[name] = messages[0]["pid"]
        self._selector.modify(descriptor, selectors.EVENT_READ, name)
        return [(name, message) for message in messages]

    def _hear_of_cut(self, hello: Message) -> list[tuple[str, Message]]:
        """A caller that is back shows that its old connection is dead. Its next call is taken."""
        name = hello["name"]
        if not (hello["again"] and hello["pid"] == self._pids[name]):
            return []
        self.hang_up(name)
        return [(name, {"type": "gone", "is_cut": True})]

    def send(self, name: str, type: str, **fields: object) -> None:
        if name in self._callers:
            self._callers[name][0].send(type, **fields)

    def callers(self) -> list[str]:
        return list(self._callers)

    def send_to_all(self, type: str, **fields: object) -> None:
        for channel, _ in self._callers.values():
            channel.send(type, **fields)

    def hang_up(self, name: str) -> None:
        if name in self._callers:
            self._drop(*self._callers.pop(name))

    def close(self) -> None:
        for channel, _ in (*self._unnamed.items(), *self._callers.values()):
            channel.close()
        self._selector.close()
        self._gate.close()
