"""The handshake in which both ends of a connection prove that they have the job's token, without sending it.

The token is a random secret that the supervisor makes for each job. The client sends a greeting: a constant prefix, a
nonce and an HMAC. The server answers with another HMAC. Both cover the server's address and port, so a process that
takes over a port learns nothing that is valid on another.
"""

from __future__ import annotations

import hmac
import secrets
import selectors
import socket
import time
from contextlib import suppress

_PREFIX = b"k3train1"
_NONCE_BYTES = 16
_PROOF_BYTES = 32
_GREETING_BYTES = len(_PREFIX) + _NONCE_BYTES + _PROOF_BYTES
MOST_UNPROVEN = 64  # Connections whose greeting is incomplete. Beyond this many, the oldest is dropped.
_ACCEPTS_AT_ONCE = 256
_DISCARDED_BYTES = 1 << 16
_CONNECT_TRIES = 8
_RETRY_SECONDS = 0.02


def new_token() -> str:
    return secrets.token_hex(16)


def _proof(token: str, role: str, server: tuple[str, int], nonce: bytes) -> bytes:
    return hmac.digest(token.encode(), f"{role} {server[0]} {server[1]} ".encode() + nonce, "sha256")


class ServerHandshake:
    """Accepts connections on a listener, and returns only those that have proved the token.

    It never blocks, parses nothing, and holds one greeting for each of at most `MOST_UNPROVEN` connections. A selector
    can wait for it.
    """

    def __init__(self, listener: socket.socket, token: str) -> None:
        self.endpoint: tuple[str, int] = listener.getsockname()[:2]
        self._listener = listener
        self._token = token
        self._unproven: dict[socket.socket, bytes] = {}  # What each has sent so far, the oldest first.
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, listener)

    def fileno(self) -> int:
        return self._selector.fileno()

    def admit(self, seconds: float | None = 0) -> list[socket.socket]:
        """Returns the connections that prove the token within `seconds`. What follows a greeting is left unread."""
        ready = [key.data for key, _ in self._selector.select(seconds)]
        admitted = [each for each in ready if each is not self._listener and self._read_greeting(each)]
        if self._listener in ready:
            admitted += self._accept()
        return admitted

    def _accept(self) -> list[socket.socket]:
        admitted = []
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                connection = self._listener.accept()[0]
            except OSError:
                break
            connection.setblocking(False)
            self._unproven[connection] = b""
            self._selector.register(connection, selectors.EVENT_READ, connection)
            if self._read_greeting(connection):
                admitted.append(connection)
            elif len(self._unproven) > MOST_UNPROVEN:
                self._refuse(next(iter(self._unproven)))
        return admitted

    def _read_greeting(self, connection: socket.socket) -> bool:
        """Reads more of a greeting, and returns whether it is now complete and valid."""
        try:
            data = connection.recv(_GREETING_BYTES - len(self._unproven[connection]))
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        greeting = self._unproven[connection] + data
        if data and len(greeting) < _GREETING_BYTES and _PREFIX.startswith(greeting[: len(_PREFIX)]):
            self._unproven[connection] = greeting
            return False
        if self._answer(connection, greeting):
            self._forget(connection)
            return True
        self._refuse(connection)
        return False

    def _answer(self, connection: socket.socket, greeting: bytes) -> bool:
        """Sends the server's proof if the greeting is valid, and returns whether it has."""
        nonce = greeting[len(_PREFIX) : len(_PREFIX) + _NONCE_BYTES]
        if not hmac.compare_digest(greeting, _PREFIX + nonce + _proof(self._token, "client", self.endpoint, nonce)):
            return False
        try:
            connection.setblocking(True)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(_proof(self._token, "server", self.endpoint, nonce))
        except OSError:
            return False
        return True

    def _forget(self, connection: socket.socket) -> None:
        del self._unproven[connection]
        self._selector.unregister(connection)

    def _refuse(self, connection: socket.socket) -> None:
        self._forget(connection)
        with connection, suppress(OSError):
            connection.setblocking(False)
            connection.recv(_DISCARDED_BYTES)  # With bytes unread, closing would send a reset.

    def close(self) -> None:
        for connection in self._unproven:
            connection.close()
        self._selector.close()
        self._listener.close()


class ClientHandshake:
    """The client's side of the handshake. It connects, and sends its greeting followed by `opening`.

    Read nothing from `connection` before `confirm` has returned.
    """

    def __init__(self, server: tuple[str, int], token: str, seconds: float, opening: bytes = b"") -> None:
        self._server = server
        self._token = token
        self._seconds = seconds
        self._opening = opening
        self._connect()

    def _connect(self) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        greeting = _PREFIX + nonce + _proof(self._token, "client", self._server, nonce)
        self._expected = _proof(self._token, "server", self._server, nonce)
        self.connection = socket.create_connection(self._server, self._seconds)
        with suppress(OSError):  # `confirm` finds the connection closed.
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.connection.sendall(greeting + self._opening)

    def confirm(self) -> socket.socket:
        """Waits for the server's proof, and returns the connection. Raises `OSError` without a valid one.

        A crowded server may drop a connection whose greeting is late, so this connects again a few times.
        """
        answer = self._read_answer()
        for tries in range(1, _CONNECT_TRIES):
            if answer:
                break
            self.connection.close()
            time.sleep(tries * _RETRY_SECONDS)
            self._connect()
            answer = self._read_answer()
        if not hmac.compare_digest(answer, self._expected):
            self.connection.close()
            raise ConnectionError(f"port {self._server[1]} of {self._server[0]} does not have this job's token")
        return self.connection

    def _read_answer(self) -> bytes:
        answer = b""
        self.connection.settimeout(self._seconds)
        try:
            with suppress(ConnectionError):
                while len(answer) < _PROOF_BYTES:
                    data = self.connection.recv(_PROOF_BYTES - len(answer))
                    if not data:
                        break
                    answer += data
        except OSError:
            self.connection.close()
            raise
        return answer


def connect(server: tuple[str, int], token: str, seconds: float) -> socket.socket:
    """Returns a connection on which both ends have proved the token. Its timeout is `seconds`."""
    return ClientHandshake(server, token, seconds).confirm()
