"""Connections between the supervisor, its agents and their ranks. Each carries `messages` as lines of JSON.

A connection to the supervisor begins with a handshake in which both ends prove that they have the job's *token*, a
random secret (see `network.handshake`).
"""

from __future__ import annotations

import errno
import json
import os
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import wait
from typing import Any

from k3train.launch.common.messages import Heartbeat, Hello, RpcMessage, decode, encode
from k3train.network.handshake import ClientHandshake

# Holds the supervisor's address and token. They are in the environment because any user can read a command line.
SUPERVISOR_VARIABLE = "K3_SUPERVISOR"
MONITOR_PREFIX = "monitor "  # How `slurm.supervisor_monitor` begins its name.
ENGINE_PREFIX = "engine "  # The same for `engines.agent`. All other callers are the nodes' agents.
HEARTBEAT_SECONDS = 1.0
_RECONNECT_SECONDS = 5.0
_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_DEAD_PEER_SECONDS = 60
_BLOCK = 1 << 20


def engine_agent_name(start: int, node: str) -> str:
    """Returns the name by which the supervisor knows the engine agent on `node`, in one start of a replica."""
    return f"{ENGINE_PREFIX}{start} {node}"


@dataclass(frozen=True)
class SupervisorAddress:
    """Where the supervisor listens, and the job's token."""

    host: str
    port: int
    token: str = field(repr=False)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> SupervisorAddress:
        return cls(**json.loads(text))

    @classmethod
    def pop_from_environment(cls) -> SupervisorAddress:
        """Reads the address and removes its variable, so that child processes do not inherit the token."""
        return cls.from_json(os.environ.pop(SUPERVISOR_VARIABLE))


class Connection:
    """One end of a socket that carries messages. Any thread may send.

    Sending and receiving raise nothing: once the other end has gone, `receive` sets `closed`.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._lock = threading.RLock()
        self._unread = b""
        self._sent_at = 0.0
        self._pending_handshake: ClientHandshake | None = None
        self.closed = False
        self.is_cut = False  # Whether the network has ended it, so that the other end may still be there.
        self._set_socket(connection)

    def _set_socket(self, connection: socket.socket) -> None:
        self._socket = connection
        # A host without power sends no reset, so unacknowledged data must time out.
        if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _DEAD_PEER_SECONDS)

    @classmethod
    def to_supervisor(cls, name: str, address: SupervisorAddress, *, is_reconnect: bool = False) -> Connection:
        """Connects to the supervisor and sends `Hello`, without waiting for an answer.

        Nothing is received until the supervisor has proved the token too.
        """
        hello = encode(Hello(name, os.getpid(), is_reconnect))
        timeout = _RECONNECT_SECONDS if is_reconnect else _DEAD_PEER_SECONDS
        handshake = ClientHandshake((address.host, address.port), address.token, timeout, hello)
        connection = cls(handshake.connection)
        connection._pending_handshake = handshake
        return connection

    @property
    def own_address(self) -> str:
        """This machine's address on its route to the other end."""
        return self._socket.getsockname()[0]

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: RpcMessage) -> None:
        with self._lock:
            try:
                self._socket.sendall(encode(message))
            except OSError as error:
                self.is_cut |= error.errno in _UNREACHABLE
                self._stop_sending()
            self._sent_at = time.monotonic()

    def _stop_sending(self) -> None:
        """Shuts the socket down. What has already arrived can still be read, and then `receive` finds the end."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

    def heartbeat(self) -> None:
        """Sends a heartbeat, unless something was sent within the last `HEARTBEAT_SECONDS`."""
        if time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS:
            self.send(Heartbeat())

    def receive(self, seconds: float = 0) -> list[RpcMessage]:
        """Returns the messages that have come, waiting up to `seconds` for the first bytes."""
        if self.closed or not readable([self], seconds):
            return []
        if self._pending_handshake:
            self._confirm(self._pending_handshake)
            return self.receive()
        try:
            data = self._socket.recv(_BLOCK)
            *lines, self._unread = (self._unread + data).split(b"\n")
            messages = [decode(line) for line in lines]
        except (OSError, ValueError) as error:
            self.is_cut |= getattr(error, "errno", None) in _UNREACHABLE
            data = b""
            messages = []
        if not data:
            self.close()
        return messages

    def await_messages(self) -> list[RpcMessage]:
        """Blocks until messages come and returns them. Returns none if the connection closes first."""
        messages: list[RpcMessage] = []
        while not (messages or self.closed):
            messages = self.receive(HEARTBEAT_SECONDS)
        return messages

    def _confirm(self, handshake: ClientHandshake) -> None:
        """Completes the handshake, and closes the connection if the server cannot prove the token."""
        self._pending_handshake = None
        try:
            self._set_socket(handshake.confirm())
            self._socket.settimeout(None)
        except OSError:
            self.close()

    def close(self) -> None:
        self.closed = True
        self._socket.close()


def try_reconnect(name: str, address: SupervisorAddress) -> Connection | None:
    """Tries once to reach the supervisor again, and returns None if the network is still down.

    Raises `ConnectionRefusedError` if the supervisor's host is reachable but the supervisor is gone.
    """
    try:
        return Connection.to_supervisor(name, address, is_reconnect=True)
    except ConnectionRefusedError:
        raise
    except OSError:
        time.sleep(HEARTBEAT_SECONDS)
        return None


def readable(sources: Iterable[Any], seconds: float) -> list[Any]:
    """Waits up to `seconds`, and returns the connections and descriptors that can be read. Skips closed ones."""
    return wait([source for source in sources if not getattr(source, "closed", False)], seconds)


class SuspendAwareClock:
    """A monotonic clock that does not count the time in which this process was suspended.

    So nothing looks hung after ``scontrol suspend`` or Ctrl-Z. It must be read often: a longer gap than `_LONGEST_TICK`
    counts as a suspension.
    """

    _LONGEST_TICK = 2.0

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._now = 0.0

    def __call__(self) -> float:
        last = self._last
        self._last = time.monotonic()
        self._now += min(self._last - last, self._LONGEST_TICK)
        return self._now
