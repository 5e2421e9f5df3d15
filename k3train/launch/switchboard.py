"""The supervisor's end of its channels. Only a caller with the invitation's token is heard."""

from __future__ import annotations

import hmac
import secrets
import socket
from contextlib import suppress

from k3train.launch.channel import Channel, Message, readable

_LONGEST_HELLO, _MOST_STRANGERS, _SEND_SECONDS = 4096, 8192, 10


class Switchboard:
    def __init__(self, *, private: bool) -> None:
        self._listener = socket.create_server(("127.0.0.1" if private else "", 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        host = "127.0.0.1" if private else socket.gethostname()
        self.invitation = {"host": host, "port": self._listener.getsockname()[1], "token": secrets.token_hex(16)}
        self._strangers: list[Channel] = []
        self._callers: dict[str, Channel] = {}

    def poll(self, seconds: float) -> list[tuple[str, Message]]:
        """What has come, by caller. Each caller's first message is ``hello``, and its last is ``gone``."""
        ready, news = set(readable([self._listener, *self._strangers, *self._callers.values()], seconds)), []
        for name, channel in list(self._callers.items()):
            if channel in ready:
                news += [(name, message) for message in channel.receive()]
            if channel.closed:
                news.append((name, {"type": "gone"}))
                del self._callers[name]
        for channel in [stranger for stranger in self._strangers if stranger in ready]:
            news += self._introduce(channel)
        with suppress(OSError):
            while self._listener in ready:
                connection = self._listener.accept()[0]
                connection.settimeout(_SEND_SECONDS)
                self._strangers.append(Channel(connection))
        while len(self._strangers) > _MOST_STRANGERS:
            self._strangers.pop(0).close()
        return news

    def _introduce(self, channel: Channel) -> list[tuple[str, Message]]:
        messages = channel.receive()
        if not (messages or channel.closed or len(channel.unread) > _LONGEST_HELLO):
            return []
        self._strangers.remove(channel)
        hello = messages[0] if messages and isinstance(messages[0], dict) else {}
        known = hmac.compare_digest(ascii(hello.get("token")), ascii(self.invitation["token"]))
        if not known or hello["name"] in self._callers:
            channel.close()
            return []
        self._callers[hello["name"]] = channel
        return [(hello["name"], message) for message in messages]

    def send(self, name: str, type: str, **fields: object) -> None:
        if name in self._callers:
            self._callers[name].send(type, **fields)

    def send_to_all(self, type: str, **fields: object) -> None:
        for channel in self._callers.values():
            channel.send(type, **fields)

    def hang_up(self, name: str) -> None:
        if channel := self._callers.pop(name, None):
            channel.close()

    def close(self) -> None:
        for channel in (*self._strangers, *self._callers.values()):
            channel.close()
        self._listener.close()
