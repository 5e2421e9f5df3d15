"""Messages between a supervisor, its agents and their ranks: lines of JSON on a socket."""

from __future__ import annotations

import errno
import json
import os
import socket
import threading
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from typing import Any

from k3train.network.handshake import ClientHandshake
from k3train.rundir.events import Event, from_entry

Message = dict[str, Any]
# How an agent finds its supervisor. It is in the environment because a command line is there for all to see.
INVITATION = "K3_SUPERVISOR"
SENTINEL = "sentinel"  # What the name of each begins with.
HEARTBEAT_SECONDS = 1.0
_DIAL_SECONDS = 5.0
_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_DEAD_PEER_SECONDS = 60
_BLOCK = 1 << 20


def _line(type: str, **fields: Any) -> bytes:
    return json.dumps({"type": type, **fields}).encode() + b"\n"


class Connection:
    """One end of a connection. It raises nothing: one whose other end has gone is `closed`."""

    def __init__(self, connection: socket.socket) -> None:
        self._lock = threading.RLock()
        self._unread = b""
        self._sent_at = 0.0
        self._unconfirmed: ClientHandshake | None = None
        self.closed = False
        self.is_cut = False  # Whether the network has ended it, so that the other end may still be there.
        self._use(connection)

    def _use(self, connection: socket.socket) -> None:
        self._socket = connection
        # A host without power sends no reset.
        if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _DEAD_PEER_SECONDS)

    @classmethod
    def to_supervisor(cls, name: str, invitation: Message, *, again: bool = False) -> Connection:
        """Does not wait for the supervisor. Nothing is received until that has proved the token too.

        `again` says that this process has lost its earlier connection.
        """
        server = invitation["host"], invitation["port"]
        hello = _line("hello", name=name, pid=os.getpid(), again=again)
        call = ClientHandshake(server, invitation["token"], _DIAL_SECONDS if again else _DEAD_PEER_SECONDS, hello)
        channel = cls(call.connection)
        channel._unconfirmed = call
        return channel

    @property
    def own_address(self) -> str:
        """This machine's address on its route to the other end."""
        return self._socket.getsockname()[0]

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, type: str, **fields: Any) -> None:
        with self._lock:
            try:
                self._socket.sendall(_line(type, **fields))
            except OSError as error:
                self.is_cut |= error.errno in _UNREACHABLE
                self._stop_sending()
            self._sent_at = time.monotonic()

    def _stop_sending(self) -> None:
        """What has already arrived can still be read, and then `receive` finds the end."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

    def beat(self) -> None:
        if time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS:
            self.send("beat")

    def receive(self, seconds: float = 0) -> list[Message]:
        """What has come, or comes within `seconds`."""
        if self.closed or not readable([self], seconds):
            return []
        if self._unconfirmed:
            self._confirm(self._unconfirmed)
            return self.receive()
        try:
            data = self._socket.recv(_BLOCK)
            *lines, self._unread = (self._unread + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError) as error:
            self.is_cut |= getattr(error, "errno", None) in _UNREACHABLE
            data = b""
            messages = []
        if not data:
            self.close()
        return messages

    def await_messages(self) -> list[Message]:
        """The next that come. There are none if it closes first."""
        messages: list[Message] = []
        while not (messages or self.closed):
            messages = self.receive(HEARTBEAT_SECONDS)
        return messages

    def _confirm(self, call: ClientHandshake) -> None:
        self._unconfirmed = None
        try:
            self._use(call.confirm())
            self._socket.settimeout(None)
        except OSError:
            self.close()

    def close(self) -> None:
        self.closed = True
        self._socket.close()


def dial(name: str, invitation: Message) -> Connection | None:
    """One try to reach the supervisor again. Raises `ConnectionRefusedError` if its host answers that it is gone."""
    try:
        return Connection.to_supervisor(name, invitation, again=True)
    except ConnectionRefusedError:
        raise
    except OSError:
        time.sleep(HEARTBEAT_SECONDS)
        return None


def readable(sources: Iterable[Any], seconds: float) -> list[Any]:
    return wait([source for source in sources if not getattr(source, "closed", False)], seconds)


def invitation() -> Message:
    return json.loads(os.environ.pop(INVITATION))


class SuspendAwareClock:
    """Stands still while this process does, so that no one looks hung after ``scontrol suspend`` or Ctrl-Z."""

    _LONGEST_TICK = 2.0

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._now = 0.0

    def __call__(self) -> float:
        last = self._last
        self._last = time.monotonic()
        self._now += min(self._last - last, self._LONGEST_TICK)
        return self._now


def event_in(message: Message) -> Event | None:
    """The event that a rank has sent in this message, if it is such a one."""
    return from_entry(message["event"]) if message.get("type") == "event" else None
